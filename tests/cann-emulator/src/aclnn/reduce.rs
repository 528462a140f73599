//! Operators that sum or normalise along dimensions.

use super::descriptor::dtype;
use super::prelude::*;
use crate::math::{log_softmax, softmax};

operators! { call;
    aclnnSoftmax, aclnnSoftmaxGetWorkspaceSize(x, dim: i64, out) => normalise(call, x, dim, out, softmax);
    aclnnLogSoftmax, aclnnLogSoftmaxGetWorkspaceSize(x, dim: i64, out) => normalise(call, x, dim, out, log_softmax);
    aclnnCumsum, aclnnCumsumGetWorkspaceSize(x, dim: i64, data_type: i32, out) => {
        let x = call.input("self", x, NUMBERS)?;
        let out = call.output("out", out, &[dtype(data_type)?])?.shaped(&x.dims)?;
        running_totals(call, x, dim, Sweep { exclusive: false, reverse: false }, out)
    };
    aclnnCumsumV2, aclnnCumsumV2GetWorkspaceSize(x, dim: i64, exclusive: bool, reverse: bool, out) => {
        let x = call.input("self", x, NUMBERS)?;
        let out = call.output_like("out", out, &x)?;
        running_totals(call, x, dim, Sweep { exclusive, reverse }, out)
    };
    aclnnReduceSum, aclnnReduceSumGetWorkspaceSize(x, dims, keep: bool, data_type: i32, out) => {
        let x = call.input("self", x, REALS)?;
        let out = call.output("out", out, &[dtype(data_type)?])?;
        reduce(call, x, (dims, keep), out, |row| row.iter().sum())
    };
    aclnnAmax, aclnnAmaxGetWorkspaceSize(x, dims, keep: bool, out) => {
        let x = call.input("self", x, REALS)?;
        let out = call.output("out", out, &[x.dtype])?;
        let larger = |max: f64, &x: &f64| if x > max || x.is_nan() { x } else { max };
        reduce(call, x, (dims, keep), out, move |row| row.iter().fold(f64::NEG_INFINITY, larger))
    };
}

fn normalise(call: &mut Call, x: Handle, dim: i64, out: Handle, normalise: fn(&mut [f32])) -> Result<Planned> {
    let x = call.input("self", x, FLOATS)?;
    let axis = x.axis(dim)?;
    let out = call.output("out", out, FLOATS)?.shaped(&x.dims)?.axis_last(axis);
    let x = x.axis_last(axis);
    call.allow_in_place();
    call.kernel(move |memory| {
        let mut values = memory.floats(&x);
        values.chunks_mut(x.width()).for_each(normalise);
        // The result has the input's precision, however wide the output is.
        memory.put_floats(&out, &x.dtype.floats(&x.dtype.encode_floats(&values)));
        Ok(())
    })
}

struct Sweep {
    exclusive: bool,
    reverse: bool,
}

fn running_totals(call: &mut Call, x: Operand, dim: i64, sweep: Sweep, out: Operand) -> Result<Planned> {
    let axis = x.axis(dim)?;
    let dtype = out.dtype;
    check!(NUMBERS.contains(&dtype), "dtype is {dtype:?}; it must be one of {NUMBERS:?}");
    let out = out.axis_last(axis);
    let x = x.axis_last(axis);
    let sums = if dtype.is_float() { F32 } else { dtype };
    call.allow_in_place();
    call.kernel(move |memory| {
        let mut values = memory.numbers(&x);
        for row in values.chunks_mut(x.width()) {
            let mut total = 0.0;
            for step in 0..row.len() {
                let at = if sweep.reverse { row.len() - 1 - step } else { step };
                let before = total;
                total = sums.round(total + dtype.round(row[at]));
                row[at] = if sweep.exclusive { before } else { total };
            }
        }
        memory.put_numbers(&out, &values)
    })
}

/// Plans one `fold` over `dims`, or over all dimensions if there are none. The input is cast to the output's dtype.
fn reduce(
    call: &mut Call,
    mut x: Operand,
    (dims, keep): (Handle, bool),
    out: Operand,
    fold: impl Fn(&[f64]) -> f64 + Send + Sync + 'static,
) -> Result<Planned> {
    let mut axes = integers("dims", dims)?.into_iter().map(|dim| x.axis(dim)).collect::<Result<Vec<_>>>()?;
    if axes.is_empty() {
        axes.extend(0..x.dims.len());
    }
    axes.sort_unstable();
    check!(axes.windows(2).all(|pair| pair[0] < pair[1]), "dims names a dimension twice");
    let left = |(axis, &dim)| if axes.contains(&axis) { keep.then_some(1) } else { Some(dim) };
    let out = out.shaped(&x.dims.iter().enumerate().filter_map(left).collect::<Vec<_>>())?;
    let width: usize = axes.iter().map(|&axis| x.dims[axis]).product();
    check!(width > 0, "reducing an empty dimension is not emulated");
    for &axis in axes.iter().rev() {
        x = x.axis_last(axis);
    }
    call.needs_scratch(0);
    call.kernel(move |memory| {
        let values: Vec<_> = memory.numbers(&x).into_iter().map(|value| out.dtype.round(value)).collect();
        memory.put_numbers(&out, &values.chunks(width).map(&fold).collect::<Vec<_>>())
    })
}
