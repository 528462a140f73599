//! Operators that pick from, or reduce, one dimension.

use super::prelude::*;
use crate::math::{log_sum_exp, softmax, top};

second_phase!(aclnnEmbedding, aclnnIndexSelect, aclnnGather, aclnnArgMax, aclnnTopk);
second_phase!(aclnnSoftmax, aclnnLogSoftmax, aclnnLogSumExp, aclnnApplyTopKTopP);

fn pick(call: &Call, table: Operand, axis: usize, index: Operand, out: Operand) -> Result<Planned> {
    call.kernel(move |memory| {
        let (rows, row_bytes) =
            (table.dims[axis], table.dims[axis + 1..].iter().product::<usize>() * table.dtype.size());
        let (indices, mut picked) = (memory.integers(&index), Vec::new());
        for slab in memory.bytes(&table).chunks(rows * row_bytes) {
            for &row in &indices {
                picked.extend_from_slice(&slab[index.index_below(row, rows)? * row_bytes..][..row_bytes]);
            }
        }
        memory.put_bytes(&out, &picked);
        Ok(())
    })
}

/// Plans a lookup of rows. An index outside the table is a device fault.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnEmbeddingGetWorkspaceSize(
    weight: Handle,
    indices: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnEmbeddingGetWorkspaceSize", size, executor, |call| {
        let (weight, indices) = (call.input("weight", weight, ANY)?, call.input("indices", indices, INDICES)?);
        let [_, width] = weight.shape()?;
        let out = call.output("out", out, &[weight.dtype])?.shaped(&[&indices.dims[..], &[width]].concat())?;
        pick(call, weight, 0, indices, out)
    })
}

/// Plans a lookup along `dim`. An index outside it is a device fault.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnIndexSelectGetWorkspaceSize(
    x: Handle,
    dim: i64,
    index: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnIndexSelectGetWorkspaceSize", size, executor, |call| {
        let (x, index) = (call.input("self", x, ANY)?, call.input("index", index, INDICES)?);
        let (axis, [count]) = (x.axis(dim)?, index.shape()?);
        let out = call.output("out", out, &[x.dtype])?.shaped(&x.dims_with(axis, Some(count)))?;
        pick(call, x, axis, index, out)
    })
}

/// Plans a lookup along `dim` with other indices for every row, which only A2 and A3 offer.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnGatherGetWorkspaceSize(
    x: Handle,
    dim: i64,
    index: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnGatherGetWorkspaceSize", size, executor, |call| {
        call.offered(matches!(call.family, Family::A2 | Family::A3))?;
        let (x, index) = (call.input("self", x, ANY)?, call.input("index", index, INDICES)?);
        let axis = x.axis(dim)?;
        let dims = x.dims_with(axis, index.dims.get(axis).copied());
        let out = call.output("out", out, &[x.dtype])?.shaped(&dims)?.axis_last(axis);
        let (x, index) = (x.axis_last(axis), index.shaped(&dims)?.axis_last(axis));
        call.kernel(move |memory| {
            let (bytes, indices, size) = (memory.bytes(&x), memory.integers(&index), x.dtype.size());
            let mut picked = Vec::new();
            for (row, indices) in bytes.chunks(x.width() * size).zip(indices.chunks(index.width())) {
                for &at in indices {
                    let at = if at < 0 { at + x.width() as i64 } else { at };
                    picked.extend_from_slice(&row[index.index_below(at, x.width())? * size..][..size]);
                }
            }
            memory.put_bytes(&out, &picked);
            Ok(())
        })
    })
}

/// Plans the position of the maximum along `dim`. The first of equals wins, which the vendor does not promise.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnArgMaxGetWorkspaceSize(
    x: Handle,
    dim: i64,
    keep_dim: bool,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnArgMaxGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, NUMBERS)?;
        let axis = x.axis(dim)?;
        let out = call.output("out", out, INDICES)?.shaped(&x.dims_with(axis, keep_dim.then_some(1)))?;
        let x = x.axis_last(axis);
        call.needs_scratch(0);
        call.kernel(move |memory| {
            let best: Vec<_> = memory.floats(&x).chunks(x.width()).map(|row| top(row, 1, true)[0] as i64).collect();
            memory.put_integers(&out, &best);
            Ok(())
        })
    })
}

/// Plans the `k` extreme values along `dim`, with their positions.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnTopkGetWorkspaceSize(
    x: Handle,
    k: i64,
    dim: i64,
    largest: bool,
    sorted: bool,
    values: Handle,
    indices: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnTopkGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, NUMBERS)?;
        let axis = x.axis(dim)?;
        check!((0..=x.dims[axis] as i64).contains(&k), "k is {k}, and the dimension has {} values", x.dims[axis]);
        check!(sorted, "sorted must be true");
        let dims = x.dims_with(axis, Some(k as usize));
        let values = call.output("valuesOut", values, &[x.dtype])?.shaped(&dims)?.axis_last(axis);
        let indices = call.output("indicesOut", indices, &[I64])?.shaped(&dims)?.axis_last(axis);
        let x = x.axis_last(axis);
        call.needs_scratch(values.count() * 8);
        call.kernel(move |memory| {
            let (mut best, mut positions) = (Vec::new(), Vec::new());
            for row in memory.floats(&x).chunks(x.width()) {
                for at in top(row, k as usize, largest) {
                    best.push(row[at]);
                    positions.push(at as i64);
                }
            }
            memory.put_floats(&values, &best);
            memory.put_integers(&indices, &positions);
            Ok(())
        })
    })
}

fn normalise(call: &mut Call, x: Handle, dim: i64, out: Handle, per_row: fn(&mut [f32])) -> Result<Planned> {
    let x = call.input("self", x, FLOATS)?;
    let axis = x.axis(dim)?;
    let out = call.output("out", out, FLOATS)?.shaped(&x.dims)?.axis_last(axis);
    let x = x.axis_last(axis);
    call.allow_in_place();
    call.kernel(move |memory| {
        let mut values = memory.floats(&x);
        values.chunks_mut(x.width()).for_each(per_row);
        // The result has the input's precision, however wide the output is.
        memory.put_floats(&out, &x.dtype.floats(&x.dtype.encode_floats(&values)));
        Ok(())
    })
}

/// Plans a softmax along `dim`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnSoftmaxGetWorkspaceSize(
    x: Handle,
    dim: i64,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnSoftmaxGetWorkspaceSize", size, executor, |call| normalise(call, x, dim, out, softmax))
}

/// Plans the logarithm of a softmax along `dim`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnLogSoftmaxGetWorkspaceSize(
    x: Handle,
    dim: i64,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnLogSoftmaxGetWorkspaceSize", size, executor, |call| {
        normalise(call, x, dim, out, |row| {
            let total = log_sum_exp(row);
            row.iter_mut().for_each(|value| *value -= total);
        })
    })
}

/// Plans the logarithm of the sum of exponentials along one dimension.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnLogSumExpGetWorkspaceSize(
    x: Handle,
    dims: Handle,
    keep_dim: bool,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnLogSumExpGetWorkspaceSize", size, executor, |call| {
        let (x, dims) = (call.input("self", x, FLOATS)?, integers("dim", dims)?);
        check!(dims.len() == 1, "dim is {dims:?}; only one dimension is emulated");
        let axis = x.axis(dims[0])?;
        let out = call.output("out", out, FLOATS)?.shaped(&x.dims_with(axis, keep_dim.then_some(1)))?;
        let x = x.axis_last(axis);
        call.needs_scratch(0);
        call.kernel(move |memory| {
            memory.put_floats(&out, &memory.floats(&x).chunks(x.width()).map(log_sum_exp).collect::<Vec<_>>());
            Ok(())
        })
    })
}

/// Plans setting the logits outside each row's top `k`, and then outside its top `p`, to minus infinity.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnApplyTopKTopPGetWorkspaceSize(
    logits: Handle,
    p: Handle,
    k: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnApplyTopKTopPGetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        let logits = call.input("logits", logits, FLOATS)?;
        let [rows, width] = logits.shape()?;
        let (p, k) = (call.optional("p", p, &[logits.dtype], &[rows])?, call.optional("k", k, &[I32], &[rows])?);
        require!(p.is_some() || k.is_some(), NULL_ARGUMENT, "p and k are both NULL");
        let out = call.output_like("out", out, &logits)?;
        call.needs_scratch(0);
        call.kernel(move |memory| {
            let mut values = memory.floats(&logits);
            let ps = p.as_ref().map_or(vec![f32::INFINITY; rows], |p| memory.floats(p));
            let ks = k.as_ref().map_or(vec![width as i64; rows], |k| memory.integers(k));
            for ((row, p), k) in values.chunks_mut(width).zip(ps).zip(ks) {
                require!((1..=width as i64).contains(&k), CORE_FAULT, "k holds {k}, outside 1..={width}");
                let order = top(row, width, true);
                let least = row[order[k as usize - 1]];
                let mut shares: Vec<f32> =
                    order.iter().map(|&at| row[at]).take_while(|&value| value >= least).collect();
                softmax(&mut shares);
                let before = shares.iter().scan(0.0, |total, share| Some(std::mem::replace(total, *total + share)));
                let kept = before.take_while(|&before: &f32| before < p).count().max(1);
                order[kept..].iter().for_each(|&at| row[at] = f32::NEG_INFINITY);
            }
            memory.put_floats(&out, &values);
            Ok(())
        })
    })
}
