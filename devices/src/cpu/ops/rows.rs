//! The ops in which each row, or each KV head of a row, is an item of work that depends on no other.

#![deny(clippy::wildcard_enum_match_arm)]

use std::ops::Range;

use super::Frame;
use super::experts::route;
use crate::cpu::kernels;
use crate::{Activation, Norm, Op, StoreId, ValueId};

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

/// One KV head of one token, with the query heads that attend to it.
#[derive(Clone, Copy)]
struct HeadItem {
    store: StoreId,
    row: usize,
    head: usize,
    kv_heads: usize,
}

impl HeadItem {
    /// Its part of a value that is `width` wide, counted row after row.
    fn numbers(self, width: usize) -> Range<usize> {
        let own = width / self.kv_heads;
        let first = self.row * width + self.head * own;
        first..first + own
    }
}

impl Frame<'_> {
    /// The items of an op that [`Self::run_rows`] can run.
    pub(in crate::cpu) fn row_work(&self, node: usize) -> Option<RowWork> {
        let values = &self.values;
        let tokens = self.step.tokens.len();
        let (items, numbers) = match *self.op(node) {
            Op::Embed { out, .. }
            | Op::RmsNorm { out, .. }
            | Op::Add { out, .. }
            | Op::Join { out, .. }
            | Op::AddRmsNorm { out, .. }
            | Op::SwiGlu { out, .. }
            | Op::Gate { out, .. }
            | Op::Select { out, .. } => (values.height(out), values.width(out)),
            Op::Route { logits, .. } => (values.height(logits), 8 * values.width(logits)),
            Op::Combine { places, out, .. } => (values.height(out), values.width(places) * values.width(out)),
            Op::Rope { q, .. } => (tokens, values.width(q)),
            Op::KvWrite { store, .. } | Op::NormRopeKvWrite { store, .. } => {
                let heads = self.cache.heads(store);
                (tokens * heads.kv, SCATTER_COST * heads.width)
            }
            Op::Matmul { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmul { .. }
            | Op::GroupedMatmulSwiGlu { .. }
            | Op::Adapt { .. }
            | Op::Attention { .. }
            | Op::Convolve { .. }
            | Op::DeltaRule { .. }
            | Op::Dispatch { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Picture(_)
            | Op::Prefetch { .. } => return None,
        };
        Some(RowWork { items, grain: GRAIN.div_ceil(numbers) })
    }

    /// Runs some of the items that [`Self::row_work`] counted.
    ///
    /// # Safety
    /// Nobody else runs these items, and no op that conflicts with this one runs meanwhile.
    pub(in crate::cpu) unsafe fn run_rows(&self, node: usize, items: Range<usize>) {
        for item in items {
            // SAFETY: passed on from the caller.
            unsafe { self.run_item(self.op(node), item) };
        }
    }

    /// # Safety
    /// As for [`Self::run_rows`].
    unsafe fn run_item(&self, op: &Op, row: usize) {
        let level = self.crew.level;
        let values = &self.values;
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
            Op::Join { a, b, out } => {
                let (left, right) = output(out).split_at_mut(values.width(a));
                left.copy_from_slice(input(a));
                right.copy_from_slice(input(b));
            }
            Op::AddRmsNorm { a, b, norm, sum, out } => {
                let sum = output(sum);
                kernels::sum(level, &[input(a), input(b)], 0, sum);
                self.norm_into(sum, norm, output(out));
            }
            Op::SwiGlu { x, out } => {
                let (gate, up) = input(x).split_at(values.width(out));
                kernels::gate(level, up, gate, Activation::Silu, output(out));
            }
            Op::Gate { x, gate, activation, out } => {
                kernels::gate(level, input(x), input(gate), activation, output(out))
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
            Op::Rope { q, k, head_width } => {
                self.rotate(output(q), head_width, row);
                self.rotate(output(k), head_width, row);
            }
            // SAFETY: passed on from the caller.
            Op::KvWrite { k, v, store } => unsafe { self.write_kv(k, v, self.head_item(store, row)) },
            Op::NormRopeKvWrite { q, k, v, norms, store } => {
                let item = self.head_item(store, row);
                for (which, id) in [q, k].into_iter().enumerate() {
                    // SAFETY: these heads of this row are this item's.
                    let heads = unsafe { values.part_mut(id, item.numbers(values.width(id))) };
                    if let Some(norms) = norms {
                        self.norm(heads, norms[which]);
                    }
                    self.rotate(heads, self.cache.heads(store).width, item.row);
                }
                // SAFETY: passed on from the caller.
                unsafe { self.write_kv(k, v, item) };
            }
            Op::Matmul { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmul { .. }
            | Op::GroupedMatmulSwiGlu { .. }
            | Op::Adapt { .. }
            | Op::Attention { .. }
            | Op::Convolve { .. }
            | Op::DeltaRule { .. }
            | Op::Dispatch { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Picture(_)
            | Op::Prefetch { .. } => unreachable!("{} does not work row by row", op.name()),
        }
    }

    fn head_item(&self, store: StoreId, item: usize) -> HeadItem {
        let kv_heads = self.cache.heads(store).kv;
        HeadItem { store, row: item / kv_heads, head: item % kv_heads, kv_heads }
    }

    /// # Safety
    /// As for [`Self::run_rows`].
    unsafe fn write_kv(&self, k: ValueId, v: ValueId, item: HeadItem) {
        let Some(slot) = self.inputs.slots[item.row] else { return };
        let [key, value] = [k, v].map(|id| self.values.part(id, item.numbers(self.values.width(id))));
        let head = self.cache.head(item.store, item.head);
        // SAFETY: the head is this item's, and no two rows of a step have the same slot.
        unsafe { self.cache.write(head, slot, key, value) };
    }

    fn norm_into(&self, x: &[f32], norm: Norm, out: &mut [f32]) {
        out.copy_from_slice(x);
        self.norm(out, norm);
    }

    fn norm(&self, x: &mut [f32], norm: Norm) {
        kernels::rms_norm(self.crew.level, x, self.weights.vector(norm.gain), norm.epsilon);
    }

    fn rotate(&self, heads: &mut [f32], head_width: usize, row: usize) {
        kernels::rope(self.crew.level, heads, head_width, &self.inputs.angles[row]);
    }
}
