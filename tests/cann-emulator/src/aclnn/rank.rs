//! Operators that order the values along a dimension.
//!
//! Only a stable sort promises an order among equal values. The others get one that differs from row to row.

use super::prelude::*;
use crate::math::{scramble, top_by};

operators! { call;
    aclnnTopk, aclnnTopkGetWorkspaceSize(x, k: i64, dim: i64, largest: bool, sorted: bool, values, indices) => {
        let x = call.input("self", x, NUMBERS)?;
        let axis = x.axis(dim)?;
        check!((0..=x.dims[axis] as i64).contains(&k), "k is {k}, and the dimension has {} values", x.dims[axis]);
        check!(sorted, "sorted must be true");
        Ranking { axis, k: k as usize, largest, stable: false }.with_values(call, x, [values, indices])
    };
    aclnnSort, aclnnSortGetWorkspaceSize(x, stable: bool, dim: i64, descending: bool, values, indices) => {
        let x = call.input("self", x, REALS)?;
        let axis = x.axis(dim)?;
        let k = x.dims[axis];
        check!(k > 1 || x.dtype != BF16 || call.family == Family::Ascend950, "bf16 needs two values or more to sort");
        Ranking { axis, k, largest: descending, stable }.with_values(call, x, [values, indices])
    };
    aclnnArgMax, aclnnArgMaxGetWorkspaceSize(x, dim: i64, keep: bool, out) => {
        let x = call.input("self", x, NUMBERS)?;
        let axis = x.axis(dim)?;
        check!(x.dims[axis] > 0, "the dimension is empty");
        let out = call.output("out", out, INDICES)?.shaped(&x.dims_with(axis, keep.then_some(1)))?;
        Ranking { axis, k: 1, largest: true, stable: false }.plan(call, x, None, out)
    };
    aclnnSearchSorted, aclnnSearchSortedGetWorkspaceSize(sorted, x, narrow: bool, right: bool, sorter, out) => {
        call.absent(&named!(sorter))?;
        search(call, [sorted, x, out], if narrow { I32 } else { I64 }, right)
    };
}

#[derive(Clone, Copy)]
struct Ranking {
    axis: usize,
    k: usize,
    largest: bool,
    stable: bool,
}

impl Ranking {
    fn with_values(self, call: &mut Call, x: Operand, [values, indices]: [Handle; 2]) -> Result<Planned> {
        let dims = x.dims_with(self.axis, Some(self.k));
        let values = call.output("valuesOut", values, &[x.dtype])?.shaped(&dims)?.axis_last(self.axis);
        let indices = call.output("indicesOut", indices, &[I64])?.shaped(&dims)?.axis_last(self.axis);
        self.plan(call, x, Some(values), indices)
    }

    fn plan(self, call: &mut Call, x: Operand, values: Option<Operand>, indices: Operand) -> Result<Planned> {
        let x = x.axis_last(self.axis);
        call.needs_scratch(indices.count() * 8);
        call.kernel(move |memory| {
            let mut best = Vec::new();
            let mut positions = Vec::new();
            for (number, row) in memory.numbers(&x).chunks(x.width()).enumerate() {
                let tie = |at: usize| if self.stable { at as u64 } else { scramble(number, at) };
                for at in top_by(row, self.k, self.largest, tie) {
                    best.push(row[at]);
                    positions.push(at as i64);
                }
            }
            memory.put_integers(&indices, &positions);
            values.as_ref().map_or(Ok(()), |values| memory.put_numbers(values, &best))
        })
    }
}

fn search(call: &mut Call, [sorted, x, out]: [Handle; 3], index: DType, right: bool) -> Result<Planned> {
    let dtypes = &[F16, F32, U8, I8, I16, I32, I64];
    let sorted = call.input("sortedSequence", sorted, dtypes)?;
    let x = call.input("self", x, dtypes)?;
    let out = call.output("out", out, &[index])?.shaped(&x.dims)?;
    let rows = |operand: &Operand| operand.dims.split_last().map(|(_, rows)| rows.to_vec());
    let shared = sorted.dims.len() == 1;
    check!(
        shared || rows(&sorted) == rows(&x),
        "sortedSequence {:?} has other rows than self {:?}",
        sorted.dims,
        x.dims
    );
    let promoted = sorted.dtype.promote(x.dtype);
    call.kernel(move |memory| {
        let bounds = memory.numbers(&sorted);
        let place = |(at, value): (usize, f64)| {
            let row = &bounds[if shared { 0 } else { at / x.width() * sorted.width() }..][..sorted.width()];
            let value = promoted.round(value);
            row.partition_point(|&bound| if right { bound <= value } else { bound < value }) as i64
        };
        memory.put_integers(&out, &memory.numbers(&x).into_iter().enumerate().map(place).collect::<Vec<_>>());
        Ok(())
    })
}
