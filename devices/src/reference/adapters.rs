//! What an adapter does to a matmul's outputs.

use super::ops::{Context, Matrix, accumulate, dot};
use crate::{ValueId, WeightId};

impl Context<'_> {
    /// What is added to the product of each row of `x` and `weight`.
    pub(super) fn changes(&self, x: ValueId, weight: WeightId) -> Matrix {
        let weight = &self.program.weights[weight.index()];
        let inputs = self.read(x);
        let mut changes = vec![vec![0.0; weight.rows()]; inputs.len()];
        for (adapter, rows) in self.step.adapted_rows(self.plan.value(x).rows.base) {
            let numbers = |bits: &[u16]| Vec::from_iter(bits.iter().map(|&bits| adapter.number(bits)));
            let mut column = 0;
            for tensor in &weight.parts {
                if let Some(change) = adapter.changes.get(&tensor.name) {
                    for index in 0..change.rank {
                        let down = numbers(change.down_row(tensor, index));
                        let up = numbers(change.up_row(tensor, index));
                        for row in rows.clone() {
                            accumulate(&mut changes[row][column..], dot(&inputs[row], &down), &up);
                        }
                    }
                }
                column += tensor.rows.len();
            }
        }
        changes
    }
}
