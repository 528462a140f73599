//! Sampling, on all workers.
//!
//! Most samplers look only at a row's few largest logits. When all of a step's do, the output head is computed in
//! slices that stay in a core's cache, and only a shortlist of each row is kept. 200 rows of 152,000 logits would
//! otherwise go out to memory and back, 120 MB each way.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::products::{MIN_PRODUCTS, STRIDE};
use super::{Frame, factors};
use crate::cpu::matmul::{Epilogue, Product};
use crate::cpu::simd::{Vector, dispatch};
use crate::cpu::workers::Pool;
use crate::sampling::Logits;
use crate::{Span, SpanOutput, TokenId};

/// Logits in a slice of the head, over all rows: a quarter of a small second-level cache.
const SLICE: usize = 32 << 10;
/// Logits of a row that are compared with its bar at once.
const GROUP: usize = 64;

thread_local!(static LOGITS: RefCell<Vec<f32>> = RefCell::default());

impl Frame<'_> {
    /// Samples from the logits in the arena.
    ///
    /// # Safety
    /// No op runs meanwhile.
    pub(in crate::cpu) unsafe fn sample(&self, pool: &Pool) -> Vec<SpanOutput> {
        self.for_each_span(pool, &|span, first| {
            // SAFETY: each span has rows of its own.
            let row = |row| unsafe { self.values.rows_mut(self.values.plan.logits, row..row + 1) };
            let rows = (first..first + span.outputs).map(row);
            self.step.sample(span, rows.map(|row| Logits::Full(&mut row[..self.geometry.vocab_size])))
        })
    }

    /// Whether `node` is the output head, and every row may be sampled from a shortlist.
    pub(in crate::cpu) fn can_shortlist(&self, node: usize) -> bool {
        let plain = |node| factors(self.op(node)).is_some_and(|(_, weight)| self.weights.matrix(weight).parts() == 1);
        let mut sampled = self.step.spans.iter().filter(|span| span.outputs > 0).peekable();
        self.shortcuts.head == Some(node)
            && plain(node)
            && sampled.peek().is_some()
            && sampled.all(|span| span.sampler.candidates().is_some())
    }

    /// Runs the output head and samples, with the same results as [`Self::sample`] after it.
    ///
    /// # Safety
    /// No op runs meanwhile.
    pub(in crate::cpu) unsafe fn sample_from_shortlists(&self, pool: &Pool, head: usize) -> Vec<SpanOutput> {
        let samplers = || self.step.spans.iter().flat_map(|span| std::iter::repeat_n(&span.sampler, span.outputs));
        // Samplers ask for twice what they need, to allow for the ties of 16-bit logits.
        let lists: Vec<_> = samplers().map(|sampler| Shortlist::new(sampler.candidates().unwrap_or(2) / 2)).collect();
        // SAFETY: passed on from the caller.
        unsafe { self.fill_shortlists(pool, head, &lists) };
        let tops: Vec<_> = lists.into_iter().map(Shortlist::finish).collect();
        if !samplers().zip(&tops).all(|(sampler, top)| sampler.suffices(top)) {
            // SAFETY: passed on from the caller.
            return unsafe {
                self.multiply(pool, head);
                self.sample(pool)
            };
        }
        self.for_each_span(pool, &|span, first| {
            self.step.sample(span, tops[first..].iter().map(|top| Logits::Top(top)))
        })
    }

    /// # Safety
    /// No op runs meanwhile.
    unsafe fn fill_shortlists(&self, pool: &Pool, head: usize, lists: &[Shortlist]) {
        let (x, weight) = factors(self.op(head)).expect("the head is a matmul");
        let (matrix, level) = (self.weights.matrix(weight), self.crew.level);
        // SAFETY: passed on from the caller.
        let inputs = unsafe { self.prepare(pool, head, lists.len()) };
        let (panels, width) = (matrix.panels(0), matrix.panel_width());
        let slice = (SLICE / (lists.len() * width)).max(1).next_multiple_of(STRIDE);
        let grain = MIN_PRODUCTS / (STRIDE * width * self.values.width(x) * lists.len());
        pool.split(panels.div_ceil(STRIDE), grain, &|strides| {
            LOGITS.with_borrow_mut(|logits| {
                logits.resize(logits.len().max(lists.len() * slice * width), 0.0);
                let end = panels.min(strides.end * STRIDE);
                for first in (strides.start * STRIDE..end).step_by(slice) {
                    let product =
                        Product { matrix: 0, part: 0, panels: first..end.min(first + slice), epilogue: Epilogue::None };
                    // SAFETY: each row's outputs, from the slice's first on, land in that row of `logits`.
                    unsafe {
                        matrix.multiply(
                            &product,
                            inputs,
                            logits.as_mut_ptr().wrapping_sub(first * width),
                            slice * width,
                        )
                    };
                    let tokens = self.geometry.vocab_size.min(product.panels.end * width).saturating_sub(first * width);
                    for (list, row) in lists.iter().zip(logits.chunks(slice * width)) {
                        dispatch!(level, scan(list, first * width, &row[..tokens]));
                    }
                }
            });
        });
    }

    /// Calls `sample` with each span and its first row of logits.
    fn for_each_span(&self, pool: &Pool, sample: &(dyn Fn(&Span, usize) -> SpanOutput + Sync)) -> Vec<SpanOutput> {
        let spans = &self.step.spans;
        let firsts: Vec<_> =
            spans.iter().scan(0, |end, span| Some(std::mem::replace(end, *end + span.outputs))).collect();
        let outputs: Vec<_> = spans.iter().map(|_| OnceLock::new()).collect();
        pool.each(spans.len(), &|span| _ = outputs[span].set(sample(&spans[span], firsts[span])));
        outputs.into_iter().map(|output| output.into_inner().expect("every span was sampled")).collect()
    }
}

/// The largest logits of a row so far, from all workers.
struct Shortlist {
    length: usize,
    /// The bits of a logit that at least `length` listed ones reach. Only those above it can change the list's values.
    bar: AtomicU32,
    listed: Mutex<Vec<(TokenId, f32)>>,
    /// The row has a NaN or an infinity, which is for the sampler to judge.
    unsound: AtomicBool,
}

impl Shortlist {
    fn new(length: usize) -> Self {
        let (bar, listed) = (f32::NEG_INFINITY.to_bits().into(), Vec::with_capacity(2 * length + GROUP).into());
        Self { length, bar, listed, unsound: false.into() }
    }

    fn bar(&self) -> f32 {
        f32::from_bits(self.bar.load(Relaxed))
    }

    /// Lists the logits that `chosen` has a bit for.
    fn add(&self, first_token: usize, logits: &[f32], mut chosen: u64) {
        let mut listed = self.listed();
        while chosen != 0 {
            let at = chosen.trailing_zeros() as usize;
            listed.push(((first_token + at) as TokenId, logits[at]));
            chosen &= chosen - 1;
        }
        if listed.len() >= 2 * self.length {
            let least = listed.select_nth_unstable_by(self.length - 1, |a, b| b.1.total_cmp(&a.1)).1.1;
            listed.truncate(self.length);
            self.bar.store(least.to_bits(), Relaxed);
        }
    }

    /// Largest first; empty if the row is unsound. Which of the tokens that tie with the last are there depends on
    /// timing, but a sampler to which that matters finds that the list does not suffice.
    fn finish(self) -> Vec<(TokenId, f32)> {
        let mut listed = std::mem::take(&mut *self.listed());
        listed.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        listed.truncate(if self.unsound.into_inner() { 0 } else { self.length });
        listed
    }

    fn listed(&self) -> MutexGuard<'_, Vec<(TokenId, f32)>> {
        self.listed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[inline(always)]
fn scan<V: Vector>(list: &Shortlist, first_token: usize, logits: &[f32]) {
    let (groups, rest) = logits.as_chunks::<GROUP>();
    // A comparison overlooks a NaN, and a sum does not.
    let (mut sum, mut bar) = (V::zero(), V::splat(list.bar()));
    for (index, group) in groups.iter().enumerate() {
        let (mut largest, mut group_sum) = (V::load(group), V::load(group));
        for at in (V::LANES..GROUP).step_by(V::LANES) {
            (largest, group_sum) = (largest.max(V::load(&group[at..])), group_sum + V::load(&group[at..]));
        }
        sum = sum + group_sum;
        if largest.above(bar) != 0 {
            let mut chosen = 0;
            for at in (0..GROUP).step_by(V::LANES) {
                chosen |= u64::from(V::load(&group[at..]).above(bar)) << at;
            }
            list.add(first_token + index * GROUP, group, chosen);
            bar = V::splat(list.bar());
        }
    }
    if !rest.is_empty() {
        let chosen = rest.iter().enumerate().map(|(at, &logit)| u64::from(logit > list.bar()) << at).sum();
        list.add(first_token + groups.len() * GROUP, rest, chosen);
    }
    if !(sum.sum() + rest.iter().sum::<f32>()).is_finite() {
        list.unsound.store(true, Relaxed);
    }
}
