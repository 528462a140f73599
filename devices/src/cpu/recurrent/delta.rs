//! The gated delta rule.
//!
//! The value columns of a head's state never meet, so the state is kept in narrow *strips* of them, as
//! `[strip][key column][value column]`. A strip fits the nearest cache. It takes in a run of tokens in one pass for
//! each, and a decode step reads it from memory once and writes it once.

use std::cell::RefCell;
use std::ops::Range;

use super::{Slots, share_out};
use crate::cpu::arena::Values;
use crate::cpu::workers::Pool;
use crate::simd::{Level, MAX_LANES, Vector, dispatch, prefetch};
use crate::{DeltaHeads, SlotId, Span, State, Step, StoreId, ValueId};

/// The value columns of the widest strip.
const WIDEST_STRIP: usize = 2 * MAX_LANES;

/// Tokens that one strip takes in before the next does. They and a head's state stay in the second-level cache.
const RUN: usize = 64;

/// A faster decay counts as forgetting all. What it would leave is subnormal, which is slow on some CPUs.
const LEAST_LOG_DECAY: f32 = -60.0;

/// The numbers of one head's state.
pub(super) fn head_len(heads: DeltaHeads) -> usize {
    heads.key_width * heads.value_width.next_multiple_of(WIDEST_STRIP)
}

/// Where a state's numbers lie, in the order `[head][value column][key column]`. The columns that pad a strip are left
/// out: they meet no others, and nobody reads what comes of them.
pub(super) fn offsets(heads: DeltaHeads, level: Level) -> impl Iterator<Item = usize> {
    let strip = strip_columns(level.lanes());
    let column = move |head: usize, column: usize| {
        let first = head * head_len(heads) + column / strip * strip * heads.key_width + column % strip;
        (0..heads.key_width).map(move |row| first + row * strip)
    };
    (0..heads.value).flat_map(move |head| (0..heads.value_width).flat_map(move |index| column(head, index)))
}

/// Enough value columns to hide the latency of their sums.
const fn strip_columns(lanes: usize) -> usize {
    if lanes == MAX_LANES { WIDEST_STRIP } else { WIDEST_STRIP / 2 }
}

/// One layer's delta rule in one step.
pub(in crate::cpu) struct DeltaRule<'a> {
    pub(in crate::cpu) level: Level,
    pub(in crate::cpu) slots: &'a Slots,
    pub(in crate::cpu) step: &'a Step,
    pub(in crate::cpu) values: Values<'a>,
    pub(in crate::cpu) store: StoreId,
    pub(in crate::cpu) log_rates: &'a [f32],
    pub(in crate::cpu) biases: &'a [f32],
    pub(in crate::cpu) qkv: ValueId,
    pub(in crate::cpu) a: ValueId,
    pub(in crate::cpu) b: ValueId,
    pub(in crate::cpu) out: ValueId,
}

/// Some strips of one value head of one span.
struct Task<'a> {
    heads: DeltaHeads,
    span: &'a Span,
    head: usize,
    strips: Range<usize>,
}

/// One head's part of a run of tokens.
#[derive(Default)]
struct Tokens {
    /// Normalised, and side by side for each token. In the step's rows they are a multiple of 4 KiB apart, and would
    /// evict one another.
    queries_and_keys: Vec<f32>,
    values: Vec<f32>,
    gates: Vec<Gates>,
}

#[derive(Clone, Copy)]
struct Gates {
    /// The share of the state that is kept.
    decay: f32,
    /// How far the state moves towards the token's value.
    strength: f32,
}

#[derive(Default)]
struct Scratch {
    tokens: Tokens,
    /// A head's state between the rows that save it.
    state: Vec<f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl DeltaRule<'_> {
    /// # Safety
    /// Nothing else uses `out` or the store, or writes the other values, meanwhile. The step keeps the rules of
    /// [`SpanState`](crate::SpanState).
    pub(in crate::cpu) unsafe fn run(&self, pool: &Pool) {
        let State::Delta(heads) = self.slots.state(self.store) else {
            unreachable!("a delta rule has a store of its kind")
        };
        let strips = heads.value_width.div_ceil(strip_columns(self.level.lanes()));
        let parts = pool.workers().div_ceil(heads.value).min(strips);
        share_out(pool, self.step, heads.value * parts, &|span, share| {
            let part = share % parts;
            let task =
                Task { heads, span, head: share / parts, strips: part * strips / parts..(part + 1) * strips / parts };
            // SAFETY: the caller's promise, and these strips of this span are the task's own.
            SCRATCH.with_borrow_mut(|scratch| unsafe { dispatch!(self.level, advance(self, &task, scratch)) });
        });
        let padding = self.step.tokens.len()..self.values.height(self.out);
        // SAFETY: the caller's promise.
        unsafe { self.values.rows_mut(self.out, padding) }.fill(0.0f32);
    }

    #[inline(always)]
    fn gather<V: Vector>(&self, task: &Task<'_>, rows: Range<usize>, tokens: &mut Tokens) {
        let &Task { heads, head, .. } = task;
        let DeltaHeads { key_width, value_width, .. } = heads;
        let query_at = head / heads.group() * key_width;
        let key_at = query_at + heads.key * key_width;
        let value_at = 2 * heads.key * key_width + head * value_width;
        let rate = self.log_rates[head].exp();
        tokens.queries_and_keys.clear();
        tokens.values.clear();
        tokens.gates.clear();
        for row in rows {
            let qkv = self.values.row::<f32>(self.qkv, row);
            push_normalised::<V>(
                &qkv[query_at..][..key_width],
                (key_width as f32).sqrt(),
                &mut tokens.queries_and_keys,
            );
            push_normalised::<V>(&qkv[key_at..][..key_width], 1.0, &mut tokens.queries_and_keys);
            tokens.values.extend_from_slice(&qkv[value_at..][..value_width]);
            let log_decay = -rate * softplus(self.values.row::<f32>(self.a, row)[head] + self.biases[head]);
            tokens.gates.push(Gates {
                decay: if log_decay < LEAST_LOG_DECAY { 0.0 } else { log_decay.exp() },
                strength: (1.0 + (-self.values.row::<f32>(self.b, row)[head]).exp()).recip(),
            });
        }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// Appends `x` at a length of `1 / divisor`.
#[inline(always)]
fn push_normalised<V: Vector>(x: &[f32], divisor: f32, to: &mut Vec<f32>) {
    let mut squares = V::zero();
    for x in x.chunks(V::LANES) {
        let x = V::load_padded(x, 0.0);
        squares = x.mul_add(x, squares);
    }
    let scale = ((squares.sum() + DeltaHeads::EPSILON).sqrt() * divisor).recip();
    to.extend(x.iter().map(|x| x * scale));
}

/// # Safety
/// As for [`DeltaRule::run`], and no other worker has the task's strips.
#[inline(always)]
unsafe fn advance<V: Vector>(rule: &DeltaRule<'_>, task: &Task<'_>, scratch: &mut Scratch) {
    // SAFETY: passed on from the caller.
    unsafe {
        match const { strip_columns(V::LANES) / V::LANES } {
            2 => advance_strips::<V, 2>(rule, task, scratch),
            _ => advance_strips::<V, 4>(rule, task, scratch),
        }
    }
}

/// Takes strips of `C` vectors through a span.
///
/// # Safety
/// As for [`advance`].
#[inline(always)]
unsafe fn advance_strips<V: Vector, const C: usize>(rule: &DeltaRule<'_>, task: &Task<'_>, scratch: &mut Scratch) {
    let &Task { heads, span, head, .. } = task;
    let DeltaHeads { key_width, value_width, .. } = heads;
    let Scratch { tokens, state } = scratch;
    let head_len = head_len(heads);
    let head_in =
        |slot: SlotId| rule.slots.locate(slot, rule.store, head * head_len..(head + 1) * head_len).cast::<f32>();
    state.resize(head_len + MAX_LANES, 0.0);
    if span.state.from.is_none() {
        state.fill(0.0);
    }
    let unsaved = state.as_mut_ptr().map_addr(|address| address.next_multiple_of(size_of::<[f32; MAX_LANES]>()));

    // Where the head's state lies before each token of a run, and after the last.
    let mut places = [span.state.from.map_or(unsaved, head_in); RUN + 1];
    let mut saves = span.state.saves.iter().peekable();
    for start in (0..span.rows.len()).step_by(RUN) {
        let count = RUN.min(span.rows.len() - start);
        let first_row = span.rows.start + start;
        rule.gather::<V>(task, first_row..first_row + count, tokens);
        places[0] = places[RUN];
        for (taken, place) in (start + 1..).zip(&mut places[1..=count]) {
            *place = saves.next_if(|save| save.rows == taken).map_or(unsaved, |save| head_in(save.slot));
        }
        let vector = |index: usize| &tokens.queries_and_keys[index * key_width..][..key_width];

        for strip in task.strips.clone() {
            let columns = strip * C * V::LANES..value_width.min((strip + 1) * C * V::LANES);
            let at = columns.start * key_width;
            // SAFETY: each place holds a head's state, of which this strip is the task's own. So are its outputs.
            unsafe {
                let mut recalled = recall::<V, C>(places[0].add(at), vector(1));
                for (token, &gates) in tokens.gates.iter().enumerate() {
                    let value = &tokens.values[token * value_width..][columns.clone()];
                    let pass = Pass::<V, C> {
                        from: places[token].add(at),
                        to: places[token + 1].add(at),
                        decay: V::splat(gates.decay),
                        change: change(value, recalled, gates),
                    };
                    let next_key = vector(2 * (token + 1).min(count - 1) + 1);
                    let read;
                    (read, recalled) = pass.run(vector(2 * token), vector(2 * token + 1), next_key);
                    let first = (first_row + token) * heads.value * value_width + head * value_width;
                    let out = rule.values.part_mut::<f32>(rule.out, first + columns.start..first + columns.end);
                    for (read, out) in read.iter().zip(out.chunks_mut(V::LANES)) {
                        read.store_clipped(out);
                    }
                }
            }
        }
    }
}

/// What a strip holds for a key. It sums in the same order as a [`Pass`] does for the next key.
///
/// # Safety
/// `strip` has a row for each column of `key`.
#[inline(always)]
unsafe fn recall<V: Vector, const C: usize>(strip: *const f32, key: &[f32]) -> [V; C] {
    let mut sums = [V::zero(); C];
    for (row, &key) in key.iter().enumerate() {
        for (index, sum) in sums.iter_mut().enumerate() {
            // SAFETY: as the caller vouches.
            *sum = unsafe { V::read(strip.add((row * C + index) * V::LANES)) }.mul_add(V::splat(key), *sum);
        }
    }
    sums
}

/// What a token adds under its key: a share of the gap between its value and what the decayed state recalls.
#[inline(always)]
fn change<V: Vector, const C: usize>(value: &[f32], recalled: [V; C], gates: Gates) -> [V; C] {
    let mut change = [V::zero(); C];
    for ((change, value), recalled) in change.iter_mut().zip(value.chunks(V::LANES)).zip(recalled) {
        *change = recalled.mul_add(V::splat(-gates.decay), V::load_padded(value, 0.0)) * V::splat(gates.strength);
    }
    change
}

/// One token's pass over one strip.
struct Pass<V, const C: usize> {
    from: *const f32,
    /// It may be `from`.
    to: *mut f32,
    decay: V,
    change: [V; C],
}

impl<V: Vector, const C: usize> Pass<V, C> {
    /// Updates the strip, and gives what it then holds for the query and for the next key.
    ///
    /// # Safety
    /// `from` and `to` have a row for each column of `key`, and nobody else uses `to` or writes `from` meanwhile.
    #[inline(always)]
    unsafe fn run(&self, query: &[f32], key: &[f32], next_key: &[f32]) -> ([V; C], [V; C]) {
        let next_strip = self.from.wrapping_add(key.len() * C * V::LANES);
        let mut read = [V::zero(); C];
        let mut recalled = [V::zero(); C];
        for (row, ((&query, &key), &next_key)) in query.iter().zip(key).zip(next_key).enumerate() {
            for index in 0..C {
                let at = (row * C + index) * V::LANES;
                if (index * V::LANES).is_multiple_of(MAX_LANES) {
                    prefetch(next_strip.wrapping_add(at));
                }
                // SAFETY: as the caller vouches.
                let kept = unsafe { V::read(self.from.add(at)) } * self.decay;
                let state = self.change[index].mul_add(V::splat(key), kept);
                // SAFETY: as the caller vouches.
                unsafe { state.write(self.to.add(at)) };
                read[index] = state.mul_add(V::splat(query), read[index]);
                recalled[index] = state.mul_add(V::splat(next_key), recalled[index]);
            }
        }
        (read, recalled)
    }
}
