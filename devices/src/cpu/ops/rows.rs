//! The ops in which each row, or each KV head of a row, is an item of work that depends on no other.

use std::ops::Range;

use super::Frame;
use super::experts::route;
use crate::cpu::attention::Head;
use crate::cpu::kernels;
use crate::{Norm, Op, ValueId};

/// Numbers that a worker takes at least. They cost about a microsecond, as does handing them to another core.
pub(super) const GRAIN: usize = 4096;
/// A key is scattered over cache lines that come from memory, which costs about as much as norming so many numbers.
const SCATTER_COST: usize = 16;

/// How an op can be shared.
pub(in crate::cpu) struct RowWork {
    pub(in crate::cpu) items: usize,
    /// Fewer items than this are not worth handing to another worker.
    pub(in crate::cpu) grain: usize,
}

impl Frame<'_> {
    /// The items of an op that [`Self::run_rows`] can run.
    pub(in crate::cpu) fn row_work(&self, node: usize) -> Option<RowWork> {
        let (values, tokens) = (&self.values, self.step.tokens.len());
        let (items, numbers) = match *self.op(node) {
            Op::Embed { out, .. }
            | Op::RmsNorm { out, .. }
            | Op::Add { out, .. }
            | Op::AddRmsNorm { out, .. }
            | Op::SwiGlu { out, .. }
            | Op::Select { out, .. } => (values.height(out), values.width(out)),
            Op::Route { logits, .. } => (values.height(logits), 8 * values.width(logits)),
            Op::Combine { places, out, .. } => (values.height(out), values.width(places) * values.width(out)),
            Op::Rope { q, .. } => (tokens, values.width(q)),
            Op::KvWrite { .. } | Op::NormRopeKvWrite { .. } => {
                (tokens * self.geometry.kv_heads, SCATTER_COST * self.geometry.head_dim)
            }
            _ => return None,
        };
        Some(RowWork { items, grain: GRAIN.div_ceil(numbers) })
    }

    /// Runs some of the items that [`Self::row_work`] counted.
    ///
    /// # Safety
    /// Nobody else runs these items, and no op that conflicts with this one runs meanwhile.
    pub(in crate::cpu) unsafe fn run_rows(&self, node: usize, items: Range<usize>) {
        // SAFETY: passed on from the caller.
        items.for_each(|item| unsafe { self.run_item(self.op(node), item) });
    }

    /// # Safety
    /// As for [`Self::run_rows`].
    unsafe fn run_item(&self, op: &Op, row: usize) {
        let (level, values) = (self.crew.level, &self.values);
        let input = |id| values.row::<f32>(id, row);
        // SAFETY: the row is this item's, and each arm takes each of its outputs once.
        let output = |id| unsafe { values.rows_mut::<f32>(id, row..row + 1) };
        match *op {
            Op::Embed { table, first_token, out } => {
                let table = self.weights.matrix(table);
                let held = self.inputs.tokens.get(row).and_then(|token| token.checked_sub(first_token));
                match held.map(|token| token as usize).filter(|&token| token < table.outputs(0)) {
                    Some(token) => table.row(token, output(out)),
                    None => output(out).fill(0.0),
                }
            }
            Op::RmsNorm { x, norm, out } => self.norm_into(input(x), norm, output(out)),
            Op::Add { a, b, out } => kernels::sum(level, &[input(a), input(b)], 0, output(out)),
            Op::AddRmsNorm { a, b, norm, sum, out } => {
                let sum = output(sum);
                kernels::sum(level, &[input(a), input(b)], 0, sum);
                self.norm_into(sum, norm, output(out));
            }
            Op::SwiGlu { x, out } => {
                let (gate, up) = input(x).split_at(values.width(out));
                kernels::swiglu(level, gate, up, output(out));
            }
            Op::Select { x, out } => match self.inputs.outputs.get(row) {
                Some(&from) => output(out).copy_from_slice(values.row(x, from)),
                None => output(out).fill(0.0),
            },
            Op::Route { logits, renormalise, experts, weights } => {
                // SAFETY: the row is this item's.
                let experts = unsafe { values.rows_mut(experts, row..row + 1) };
                route(level, input(logits), renormalise, experts, output(weights));
            }
            Op::Combine { x, places, weights, out } => {
                let out = output(out);
                out.fill(0.0);
                for (&place, &weight) in values.row::<i32>(places, row).iter().zip(input(weights)) {
                    if let Ok(place) = usize::try_from(place) {
                        kernels::add_scaled(level, out, weight, values.row(x, place));
                    }
                }
            }
            Op::Rope { q, k } => [q, k].into_iter().for_each(|x| self.rotate(output(x), row)),
            // SAFETY: passed on from the caller.
            _ => unsafe { self.run_kv_head(op, row / self.geometry.kv_heads, row % self.geometry.kv_heads) },
        }
    }

    /// One KV head of one token, with the query heads that attend to it.
    ///
    /// # Safety
    /// As for [`Self::run_rows`].
    unsafe fn run_kv_head(&self, op: &Op, row: usize, index: usize) {
        let share = |id: ValueId| {
            let width = self.values.width(id) / self.geometry.kv_heads;
            let first = row * self.values.width(id) + index * width;
            first..first + width
        };
        let (k, v, layer) = match *op {
            Op::KvWrite { k, v, layer } => (k, v, layer),
            Op::NormRopeKvWrite { q, k, v, norms, layer } => {
                for (which, id) in [q, k].into_iter().enumerate() {
                    // SAFETY: these heads of this row are this item's.
                    let heads = unsafe { self.values.part_mut(id, share(id)) };
                    norms.inspect(|norms| self.norm(heads, norms[which]));
                    self.rotate(heads, row);
                }
                (k, v, layer)
            }
            _ => unreachable!("{} does not work row by row", op.name()),
        };
        let [key, value] = [k, v].map(|id| self.values.part(id, share(id)));
        // SAFETY: the head is this item's, and no two rows of a step have the same slot.
        unsafe { self.cache.write(self.crew.level, Head { layer, index }, self.inputs.slots[row], key, value) };
    }

    fn norm_into(&self, x: &[f32], norm: Norm, out: &mut [f32]) {
        out.copy_from_slice(x);
        self.norm(out, norm);
    }

    fn norm(&self, x: &mut [f32], norm: Norm) {
        kernels::rms_norm(self.crew.level, x, self.weights.vector(norm.gain), norm.epsilon);
    }

    fn rotate(&self, heads: &mut [f32], row: usize) {
        kernels::rope(self.crew.level, heads, &self.inputs.angles[row]);
    }
}
