//! The rotation of queries and keys, over whole heads or over their first columns.

use super::Launcher;
use crate::ascend::cann::operators::{ApplyRotaryPosEmbV2, Muls};
use crate::ascend::cann::{Scalar, Tensor};
use crate::ascend::math::Math;
use crate::{Error, Result};

impl Launcher<'_> {
    pub(super) fn rope(&mut self, q: Tensor, k: Tensor, head_width: usize) -> Result<()> {
        let rows = q.size(0);
        let width = self.plan().rope.width();
        let angles = self.angles.ok_or_else(|| Error::Fault("the program has no rope table".into()))?;
        let angles = angles.of_rows(rows).map(|x| x.reshaped(&[1, rows, 1, width]));
        let [q, k] = [q, k].map(|x| x.reshaped(&[1, rows, x.size(1) / head_width, head_width]).narrowed(3, 0..width));
        let mut math = Math::new(self.queue, self.model.family);
        if !self.model.family.rope_widths.contains(&width) {
            return [q, k].into_iter().try_for_each(|x| compose(&mut math, x, angles));
        }
        if width == head_width {
            return math.queue.launch(operator(q, k, angles));
        }
        // The operator turns whole heads, so the columns are taken out and put back.
        let own_q = math.cast(q, q.dtype)?;
        let own_k = math.cast(k, k.dtype)?;
        math.queue.launch(operator(own_q, own_k, angles))?;
        math.store(own_q, q)?;
        math.store(own_k, k)
    }
}

fn operator(query_ref: Tensor, key_ref: Tensor, [cos, sin]: [Tensor; 2]) -> ApplyRotaryPosEmbV2 {
    const BATCH_TOKENS_HEADS_COLUMNS: i64 = 1;
    ApplyRotaryPosEmbV2 { query_ref, key_ref, cos, sin, layout: BATCH_TOKENS_HEADS_COLUMNS, rotary_mode: c"half" }
}

/// Rotates `[1, rows, heads, width]` in place, for a width that the operator does not take or without a key.
pub fn compose(math: &mut Math, x: Tensor, [cos, sin]: [Tensor; 2]) -> Result<()> {
    let width = x.size(3);
    let halves = |x: Tensor| [0..width / 2, width / 2..width].map(|columns| x.narrowed(3, columns));
    let turned = math.queue.temporary(x.dtype, &x.shape())?;
    let [low, high] = halves(x);
    let [turned_low, turned_high] = halves(turned);
    math.queue.launch(Muls { this: high, other: Scalar(-1), out: turned_low })?;
    math.store(low, turned_high)?;
    let along = math.mul(x, cos)?;
    let across = math.mul(turned, sin)?;
    let rotated = math.add(along, across)?;
    math.store(rotated, x)
}
