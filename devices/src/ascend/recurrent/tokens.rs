//! The delta rule as it is defined, a row at a time.

use std::ops::Range;

use super::algebra::Algebra;
use super::delta::{Recurrence, Terms};
use crate::Result;
use crate::ascend::cann::{DataType, Tensor};

/// Stretches of one row.
pub struct Tokens {
    terms: Terms,
    decay: Tensor,
    out: Tensor,
}

impl Tokens {
    pub fn new(algebra: &mut Algebra, terms: Terms) -> Result<Self> {
        let decay = terms.log_decay;
        algebra.exp(decay)?;
        Ok(Self { terms, decay, out: algebra.fresh(DataType::F32, &terms.values.shape()) })
    }
}

impl Recurrence for Tokens {
    fn advance(&self, algebra: &mut Algebra, states: Tensor, stretches: Range<usize>) -> Result<()> {
        let Terms { queries, keys, values, strength, .. } = self.terms;
        let [queries, keys, values, strength, decay, out] =
            [queries, keys, values, strength, self.decay, self.out].map(|x| x.narrowed(0, stretches.clone()));
        // The value heads of one key head make one tall matrix.
        let count = keys.size(0) * keys.size(1);
        let width = keys.size(3);
        let height = values.elements() / count;
        let matrices = states.reshaped(&[count, height, width]);
        let [queries, keys] = [queries, keys].map(|x| x.reshaped(&[count, 1, width]));
        let column = |x: Tensor| x.reshaped(&[count, height, 1]);

        algebra.scale(states, decay)?;
        let recalled = algebra.fresh(DataType::F32, &values.shape());
        algebra.apply(matrices, keys, column(recalled))?;
        algebra.subtract(values, recalled)?;
        algebra.scale(values, strength)?;
        algebra.add_product(matrices, column(values), keys)?;
        algebra.apply(matrices, queries, column(out))
    }

    fn results(&self, _: &mut Algebra) -> Result<Tensor> {
        Ok(self.out)
    }
}
