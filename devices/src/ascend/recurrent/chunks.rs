//! The delta rule a chunk at a time, as products of matrices.
//!
//! Let `r[i]` be the share of the chunk's first state `S` that is left at row `i`, and `D[i, j]` the share of what row
//! `j` wrote. With `A = β · D ∘ K Kᵀ` below the diagonal, the rows write `U = (I + A)⁻¹ β (V - r K Sᵀ)`. Their results
//! are `r Q Sᵀ + (D ∘ Q Kᵀ) U`, and the next state is `r[last] S + Uᵀ (D[last] K)`.

use std::ops::Range;

use super::algebra::Algebra;
use super::constants::Constants;
use super::delta::{Recurrence, Terms};
use super::schedule::CHUNK;
use crate::Result;
use crate::ascend::cann::{DataType, Tensor};

/// All that does not depend on the states, as stacks of a matrix for each chunk and value head.
pub struct Chunks {
    value_heads: usize,
    /// `(I + A)⁻¹ β V`, which becomes `U`.
    written: Tensor,
    /// `(I + A)⁻¹ β r K`.
    recalling: Tensor,
    /// `r Q`.
    queries: Tensor,
    /// `D[last] K`.
    keys: Tensor,
    /// `r[last]`.
    decay: Tensor,
    /// `D ∘ Q Kᵀ`.
    scores: Tensor,
    out: Tensor,
}

impl Chunks {
    /// `counted` is 0 for the rows that only fill a chunk, and 1 for the others.
    pub fn new(algebra: &mut Algebra, terms: Terms, counted: Tensor, constants: &Constants) -> Result<Self> {
        let Terms { queries, keys, values, log_decay, strength } = terms;
        let counted = counted.reshaped(&[values.size(0), 1, CHUNK, 1]);
        algebra.scale(log_decay, counted)?;
        algebra.scale(strength, counted)?;
        let value_heads = values.size(1);
        let [queries, keys, values, log_decay, strength] = [queries, keys, values, log_decay, strength]
            .map(|x| x.reshaped(&[x.size(0) * x.size(1), CHUNK, x.size(3)]));
        let count = values.size(0);

        let left_of_state = algebra.running_sum(log_decay, 1)?;
        algebra.exp(left_of_state)?;
        // Summing each column afresh loses no digits, as a difference of two long sums would.
        let steps = algebra.product(log_decay, constants.earlier)?;
        let left_of_row = algebra.running_sum(steps, 1)?;
        algebra.exp(left_of_row)?;
        algebra.scale(left_of_row, constants.causal)?;

        let overlaps = algebra.matmul(keys, keys.swapped(1, 2))?;
        let overlaps = for_value_heads(algebra, overlaps, left_of_row)?;
        algebra.scale(overlaps, strength)?;
        let solution = inverse(algebra, overlaps, constants)?;
        algebra.scale(solution, strength.reshaped(&[count, 1, CHUNK]))?;

        let scores = algebra.matmul(queries, keys.swapped(1, 2))?;
        let faded_keys = for_value_heads(algebra, keys, left_of_state)?;
        let [decay, left_at_end] = [left_of_state, left_of_row].map(|x| x.narrowed(1, CHUNK - 1..CHUNK));
        let left_at_end = algebra.dense(left_at_end, DataType::F32)?.reshaped(&[count, CHUNK, 1]);
        Ok(Self {
            value_heads,
            written: algebra.matmul(solution, values)?,
            recalling: algebra.matmul(solution, faded_keys)?,
            queries: for_value_heads(algebra, queries, left_of_state)?,
            keys: for_value_heads(algebra, keys, left_at_end)?,
            decay: algebra.dense(decay, DataType::F32)?,
            scores: for_value_heads(algebra, scores, left_of_row)?,
            // The values are not needed again.
            out: values,
        })
    }
}

impl Recurrence for Chunks {
    fn advance(&self, algebra: &mut Algebra, states: Tensor, stretches: Range<usize>) -> Result<()> {
        let heads = stretches.start * self.value_heads..stretches.end * self.value_heads;
        let states = states.reshaped(&[heads.len(), states.size(2), states.size(3)]);
        let [written, recalling, queries, keys, decay, out] =
            [self.written, self.recalling, self.queries, self.keys, self.decay, self.out]
                .map(|x| x.narrowed(0, heads.clone()));

        let recalled = algebra.matmul(recalling, states.swapped(1, 2))?;
        algebra.subtract(written, recalled)?;
        algebra.matmul_into(queries, states.swapped(1, 2), out)?;
        let change = algebra.matmul(written.swapped(1, 2), keys)?;
        algebra.scale(states, decay)?;
        algebra.add(states, change)
    }

    fn results(&self, algebra: &mut Algebra) -> Result<Tensor> {
        let within = algebra.matmul(self.scores, self.written)?;
        algebra.add(self.out, within)?;
        Ok(self.out.unflattened(0, self.value_heads))
    }
}

/// `shared * own`, where `shared` has a matrix for each key head and `own` one for each value head.
fn for_value_heads(algebra: &mut Algebra, shared: Tensor, own: Tensor) -> Result<Tensor> {
    let group = own.size(0) / shared.size(0);
    let product = algebra.product(shared.unflattened(0, 1), own.unflattened(0, group))?;
    Ok(product.reshaped(&[own.size(0), CHUNK, product.size(3)]))
}

/// `(I + A)⁻¹` for the part `A` of `matrices` that is below the diagonal.
///
/// It inverts the blocks along the diagonal, and doubles their size in each pass. The shorter product of powers of `A`
/// overflows when keys are nearly parallel, and CANN's solver runs on the slow AI CPU.
fn inverse(algebra: &mut Algebra, matrices: Tensor, constants: &Constants) -> Result<Tensor> {
    let inverse = algebra.product(matrices, constants.corners[0])?;
    algebra.add(inverse, constants.identity)?;
    for &corners in &constants.corners[1..] {
        algebra.scope(|algebra| {
            let corners = algebra.product(matrices, corners)?;
            let partial = algebra.matmul(inverse, corners)?;
            algebra.matmul_into(partial, inverse, corners)?;
            algebra.add(inverse, corners)
        })?;
    }
    Ok(inverse)
}
