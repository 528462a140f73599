//! Joins what several ranks have found by attending to their own positions.

use super::Launcher;
use crate::Result;
use crate::ascend::cann::{Communicator, DataType, Tensor};
use crate::ascend::math::Math;

impl Launcher<'_> {
    /// See [`Collective::MergeAttention`](crate::Collective::MergeAttention). The ranks exchange their log-sum-exps
    /// first, so that each can weigh its own results, and those are then summed in 16 bits.
    pub(super) fn merge_attention(&mut self, ranks: &Communicator, x: Tensor, width: usize, out: Tensor) -> Result<()> {
        let rows = x.size(0);
        let heads = out.size(1) / width;
        let count = x.size(1) / (width + 1) / heads;
        // Rank after rank, as the sum will deal them out.
        let x = x.reshaped(&[rows, count, heads, width + 1]).swapped(0, 1);
        let all_heads = count * rows * heads;
        let mut math = Math::new(self.queue, self.model.family);

        let own = math.queue.temporary(DataType::F32, &[count, rows, heads, 1])?;
        math.store(x.narrowed(3, width..width + 1), own)?;
        let all = math.queue.temporary(DataType::F32, &[count, all_heads])?;
        ranks.all_gather(own, all, &math.queue.stream)?;
        let by_head = math.queue.temporary(DataType::F32, &[all_heads, count])?;
        math.store(all.swapped(0, 1), by_head)?;
        let shares = math.softmax(by_head)?.reshaped(&[count, rows, heads, count]);

        let place = self.model.program.spread.place;
        let weighed = math.mul(x.narrowed(3, 0..width), shares.narrowed(3, place..place + 1))?;
        let terms = math.queue.temporary(out.dtype, &weighed.shape())?;
        math.store(weighed, terms)?;
        ranks.reduce_scatter(terms, out, &math.queue.stream)
    }
}
