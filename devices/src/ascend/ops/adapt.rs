//! Adds each row's adapter to the outputs of a matmul.

use super::Launcher;
use crate::ascend::cann::Tensor;
use crate::ascend::math::Math;
use crate::{Error, Result, ValueId, WeightId};

impl Launcher<'_> {
    pub(super) fn adapt(&mut self, x: ValueId, weight: WeightId, outs: &[ValueId]) -> Result<()> {
        let adapters = self.adapters.ok_or_else(|| Error::Fault("the program has no room for adapters".into()))?;
        let base = self.plan().value(x).rows.base;
        let x = self.value(x);
        let rows = x.size(0);
        let [mask, zero] = adapters.mask(base, rows);
        let slots = mask.size(1);
        for (output, &out) in outs.iter().enumerate() {
            let Some(stack) = adapters.stack(weight, output) else { continue };
            let [down, up] = stack.factors();
            let out = self.value(out);
            self.queue.recycle();

            let low = self.queue.temporary(x.dtype, &[rows, down.size(1)])?;
            self.multiply_floats(x, down, low)?;
            // Multiplying by the mask would let another adapter's overflow through, as zero times infinity is NaN.
            let by_slot = low.unflattened(1, low.size(1) / slots);
            let own = Math::new(self.queue, self.model.family).choose(mask, by_slot, zero)?;
            let change = self.temporary_like(out)?;
            self.multiply_floats(own.reshaped(&low.shape()), up, change)?;
            self.add_in_place(out, change)?;
        }
        Ok(())
    }

    fn add_in_place(&mut self, total: Tensor, term: Tensor) -> Result<()> {
        if self.model.family.add {
            return self.add(total, term, total);
        }
        // The norm that stands in for an addition cannot write over its input.
        let sum = self.temporary_like(total)?;
        self.add(total, term, sum)?;
        self.queue.stream.copy(sum.address, total.address, total.bytes())
    }
}
