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
        Ranking { axis, k: k as usize, largest, stable: false }.plan(call, x, [values, indices])
    };
    aclnnSort, aclnnSortGetWorkspaceSize(x, stable: bool, dim: i64, descending: bool, values, indices) => {
        let x = call.input("self", x, REALS)?;
        let axis = x.axis(dim)?;
        let k = x.dims[axis];
        check!(k > 1 || x.dtype != BF16 || call.family == Family::Ascend950, "bf16 needs two values or more to sort");
        Ranking { axis, k, largest: descending, stable }.plan(call, x, [values, indices])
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
    fn plan(self, call: &mut Call, x: Operand, [values, indices]: [Handle; 2]) -> Result<Planned> {
        let dims = x.dims_with(self.axis, Some(self.k));
        let values = call.output("valuesOut", values, &[x.dtype])?.shaped(&dims)?.axis_last(self.axis);
        let indices = call.output("indicesOut", indices, &[I64])?.shaped(&dims)?.axis_last(self.axis);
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
            memory.put_numbers(&values, &best)
        })
    }
}
