//! The causal convolution. Its state is the latest inputs, as `[token][channel]` with the oldest first.

use std::cell::RefCell;
use std::ops::Range;

use super::{Slots, share_out};
use crate::cpu::arena::Values;
use crate::cpu::workers::Pool;
use crate::simd::{Level, Vector, dispatch};
use crate::{SlotId, Span, State, Step, StoreId, ValueId};

/// The most channels in a task: a page of each row, so that the CPU's prefetcher follows it.
const MOST_CHANNELS: usize = 1024;
/// A prompt is cut finer if there are many workers, in multiples of this.
const FEWEST_CHANNELS: usize = 64;

thread_local!(static HISTORY: RefCell<Vec<f32>> = RefCell::default());

/// One layer's convolution in one step.
pub(in crate::cpu) struct Convolution<'a> {
    pub(in crate::cpu) level: Level,
    pub(in crate::cpu) slots: &'a Slots,
    pub(in crate::cpu) step: &'a Step,
    pub(in crate::cpu) values: Values<'a>,
    pub(in crate::cpu) store: StoreId,
    /// `[tap][channel]`.
    pub(in crate::cpu) taps: &'a [f32],
    pub(in crate::cpu) x: ValueId,
    pub(in crate::cpu) out: ValueId,
}

impl Convolution<'_> {
    /// # Safety
    /// Nothing else uses `out` or the store, or writes `x`, meanwhile. The step keeps the rules of
    /// [`SpanState`](crate::SpanState).
    pub(in crate::cpu) unsafe fn run(&self, pool: &Pool) {
        let State::Convolution { heads, taps } = self.slots.state(self.store) else {
            unreachable!("a convolution has a store of its kind")
        };
        let width = heads.channels();
        let is_decode = self.step.tokens.len() == self.step.spans.len();
        let tasks = if is_decode { 1 } else { 2 * pool.workers() };
        let each = width.div_ceil(tasks).next_multiple_of(FEWEST_CHANNELS).min(MOST_CHANNELS);
        share_out(pool, self.step, width.div_ceil(each), &|span, share| {
            let channels = share * each..width.min((share + 1) * each);
            // SAFETY: the caller's promise, and these channels of this span are the task's own.
            HISTORY.with_borrow_mut(|history| unsafe { self.convolve(span, channels, taps - 1, history) });
        });
        let padding = self.step.tokens.len()..self.values.height(self.out);
        // SAFETY: the caller's promise.
        unsafe { self.values.rows_mut(self.out, padding) }.fill(0.0f32);
    }

    /// The state holds `kept` inputs.
    ///
    /// # Safety
    /// As for [`Self::run`], and no other worker has these channels of this span.
    unsafe fn convolve(&self, span: &Span, channels: Range<usize>, kept: usize, history: &mut Vec<f32>) {
        let width = self.values.width(self.x);
        let within = |row: usize| row * width + channels.start..row * width + channels.end;
        let stored = |slot: SlotId, row: usize| self.slots.locate(slot, self.store, within(row));
        // A copy, since the span may save to the slot that it starts from.
        history.clear();
        if let Some(slot) = span.state.from {
            for row in 0..kept {
                // SAFETY: only this task can write these channels of the slot.
                history.extend_from_slice(unsafe { &*stored(slot, row) });
            }
        }
        history.resize(kept * channels.len(), 0.0);

        let before = history.chunks_exact(channels.len());
        let inputs: Vec<&[f32]> =
            before.chain(span.rows.clone().map(|row| self.values.part(self.x, within(row)))).collect();
        for (window, row) in inputs.windows(kept + 1).zip(span.rows.clone()) {
            // SAFETY: these channels of the span's rows are the task's own.
            let out = unsafe { self.values.part_mut(self.out, within(row)) };
            dispatch!(self.level, weigh(window, &self.taps[channels.start..], width, out));
        }
        for save in &span.state.saves {
            for (row, input) in inputs[save.rows..][..kept].iter().enumerate() {
                // SAFETY: no other span uses a slot that this one saves to.
                unsafe { &mut *stored(save.slot, row) }.copy_from_slice(input);
            }
        }
    }
}

/// `out = silu(Σ window[tap] * taps[tap])`, where one tap is `stride` numbers from the next.
#[inline(always)]
fn weigh<V: Vector>(window: &[&[f32]], taps: &[f32], stride: usize, out: &mut [f32]) {
    // Tap by tap, so that each loop is a plain one over a row that stays in the nearest cache.
    out.fill(0.0);
    for (tap, input) in window.iter().enumerate() {
        let factors = input.chunks(V::LANES).zip(taps[tap * stride..].chunks(V::LANES));
        for (out, (input, tap)) in out.chunks_mut(V::LANES).zip(factors) {
            V::load_padded(input, 0.0).mul_add(V::load_padded(tap, 0.0), V::load_padded(out, 0.0)).store_clipped(out);
        }
    }
    for out in out.chunks_mut(V::LANES) {
        V::load_padded(out, 0.0).silu().store_clipped(out);
    }
}
