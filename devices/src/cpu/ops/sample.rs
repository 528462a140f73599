//! Sampling, on all workers.
//!
//! Most samplers look only at a row's few largest logits. When all of a step's do, the output head is computed in
//! slices that stay in a core's cache, and only a shortlist of each row is kept. 200 rows of 152,000 logits would
//! otherwise go out to memory and back, 120 MB each way.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::Frame;
use super::products::{MIN_PRODUCTS, STRIDE};
use crate::cpu::matmul::{Epilogue, Product};
use crate::cpu::workers::Pool;
use crate::sampling::{Logits, StepMasks};
use crate::simd::{Vector, dispatch};
use crate::{Answer, Factors, LogitRows, SpanOutput, TokenId};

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
    pub(in crate::cpu) unsafe fn sample(&self, pool: &Pool, logits: LogitRows, masks: &StepMasks) -> Vec<SpanOutput> {
        self.for_each_span(pool, &|index, rows| {
            // SAFETY: each span has rows of its own.
            let row = |row| unsafe { self.values.rows_mut(logits.value, row..row + 1) };
            let rows = rows.map(row).map(|row| Logits::Full(&mut row[..logits.vocabulary]));
            self.samplers.sample(self.step, index, masks, rows).map(Answer::Sampled)
        })
    }

    /// Whether `node` is the output head, and every row may be sampled from a shortlist.
    pub(in crate::cpu) fn can_shortlist(&self, node: usize) -> bool {
        let plain = |node| self.op(node).factors().is_some_and(|head| self.weights.matrix(head.weight).parts() == 1);
        let mut sampled = self.step.spans.iter().filter(|span| span.outputs > 0).peekable();
        self.shortcuts.head == Some(node)
            && plain(node)
            && sampled.peek().is_some()
            && sampled.all(|span| span.sampling.candidates().is_some())
    }

    /// Runs the output head and samples, with the same results as [`Self::sample`] after it.
    ///
    /// # Safety
    /// No op runs meanwhile.
    pub(in crate::cpu) unsafe fn sample_from_shortlists(
        &self,
        pool: &Pool,
        logits: LogitRows,
        head: usize,
    ) -> Vec<SpanOutput> {
        let spans = self.step.spans.iter();
        let samplings: Vec<_> = spans.flat_map(|span| std::iter::repeat_n(&span.sampling, span.outputs)).collect();
        // Samplers ask for twice what they need, to allow for the ties of 16-bit logits.
        let lengths: Vec<_> = samplings.iter().map(|sampling| sampling.candidates().unwrap_or(2) / 2).collect();
        // SAFETY: passed on from the caller.
        let sets = unsafe { self.shortlists(pool, head, logits.vocabulary, &lengths) };
        let tops = pool.map(lengths.len(), &|row| Shortlist::merge(sets.iter().map(|set| &set[row]), lengths[row]));
        // A step with a masked span is never shortlisted.
        let masks = StepMasks::default();
        if !samplings.iter().zip(&tops).all(|(sampling, top)| sampling.suffices(top)) {
            // SAFETY: passed on from the caller.
            return unsafe {
                self.multiply(pool, head);
                self.sample(pool, logits, &masks)
            };
        }
        self.for_each_span(pool, &|index, rows| {
            let rows = tops[rows].iter().map(|top| Logits::Top(top));
            self.samplers.sample(self.step, index, &masks, rows).map(Answer::Sampled)
        })
    }

    /// Runs the head, and gives a set of shortlists, one for each row, from each worker that took part.
    ///
    /// # Safety
    /// No op runs meanwhile.
    unsafe fn shortlists(&self, pool: &Pool, head: usize, vocabulary: usize, lengths: &[usize]) -> Vec<Vec<Shortlist>> {
        let Factors { x, weight, .. } = self.op(head).factors().expect("the head is a matmul");
        let matrix = self.weights.matrix(weight);
        let rows = lengths.len();
        // SAFETY: passed on from the caller.
        let inputs = unsafe { self.prepare(pool, head, rows) };
        let panels = matrix.panels(0);
        let width = matrix.panel_width();
        let slice = (SLICE / rows).max(1).next_multiple_of(GROUP).div_ceil(width);
        let run = |panels: Range<usize>, logits: &mut Vec<f32>, lists: &mut [Shortlist]| {
            let tokens = panels.start * width..vocabulary.min(panels.end * width);
            logits.resize(logits.len().max(rows * slice * width), 0.0);
            let product = Product { matrix: 0, part: 0, panels, epilogue: Epilogue::None };
            // SAFETY: each row's outputs, from the slice's first on, land in that row of `logits`.
            unsafe { matrix.multiply(&product, inputs, logits.as_mut_ptr().wrapping_sub(tokens.start), slice * width) };
            for (list, row) in lists.iter_mut().zip(logits.chunks(slice * width)) {
                dispatch!(self.crew.level, scan(list, tokens.start, &row[..tokens.len()]));
            }
        };

        let sets = Mutex::new(Vec::new());
        let idle_sets = || sets.lock().unwrap_or_else(PoisonError::into_inner);
        pool.split(panels.div_ceil(STRIDE), MIN_PRODUCTS / (STRIDE * width * self.values.width(x)), &|strides| {
            let set = idle_sets().pop();
            let mut set: Vec<_> = set.unwrap_or_else(|| lengths.iter().copied().map(Shortlist::new).collect());
            let end = panels.min(strides.end * STRIDE);
            for first in (strides.start * STRIDE..end).step_by(slice) {
                LOGITS.with_borrow_mut(|logits| run(first..end.min(first + slice), logits, &mut set));
            }
            idle_sets().push(set);
        });
        std::mem::take(&mut idle_sets())
    }

    /// Calls `sample` with each span's index and its rows of logits.
    fn for_each_span(
        &self,
        pool: &Pool,
        sample: &(dyn Fn(usize, Range<usize>) -> SpanOutput + Sync),
    ) -> Vec<SpanOutput> {
        let spans = &self.step.spans;
        let firsts: Vec<_> =
            spans.iter().scan(0, |end, span| Some(std::mem::replace(end, *end + span.outputs))).collect();
        pool.map(spans.len(), &|index| sample(index, firsts[index]..firsts[index] + spans[index].outputs))
    }
}

/// The largest logits of a row that one worker has seen.
struct Shortlist {
    length: usize,
    /// At least `length` listed logits reach this, so only those above it can change the list's values.
    bar: f32,
    listed: Vec<(TokenId, f32)>,
    /// The sum of all the logits. A comparison overlooks a NaN, and a sum does not.
    sum: f32,
}

impl Shortlist {
    fn new(length: usize) -> Self {
        Self { length, bar: f32::NEG_INFINITY, listed: Vec::with_capacity(2 * length + GROUP), sum: 0.0 }
    }

    /// Lists the logits that `chosen` has a bit for.
    fn add(&mut self, first_token: usize, logits: &[f32], mut chosen: u64) {
        while chosen != 0 {
            let at = chosen.trailing_zeros() as usize;
            self.listed.push(((first_token + at) as TokenId, logits[at]));
            chosen &= chosen - 1;
        }
        if self.listed.len() >= 2 * self.length {
            self.bar = self.listed.select_nth_unstable_by(self.length - 1, |a, b| b.1.total_cmp(&a.1)).1.1;
            self.listed.truncate(self.length);
        }
    }

    /// The row's largest logits, largest first; or none if it has a NaN or an infinity, which is for the sampler to
    /// judge. Which of the tokens that tie with the last are there depends on timing, but a sampler to which that
    /// matters finds that the list does not suffice.
    fn merge<'a>(lists: impl Iterator<Item = &'a Self> + Clone, length: usize) -> Vec<(TokenId, f32)> {
        let mut top: Vec<_> = lists.clone().flat_map(|list| &list.listed).copied().collect();
        top.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        top.truncate(if lists.map(|list| list.sum).all(f32::is_finite) { length } else { 0 });
        top
    }
}

#[inline(always)]
fn scan<V: Vector>(list: &mut Shortlist, first_token: usize, logits: &[f32]) {
    let (groups, rest) = logits.as_chunks::<GROUP>();
    let mut sum = V::zero();
    let mut bar = V::splat(list.bar);
    for (index, group) in groups.iter().enumerate() {
        let mut largest = V::load(group);
        let mut group_sum = V::load(group);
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
            bar = V::splat(list.bar);
        }
    }
    if !rest.is_empty() {
        let chosen = rest.iter().enumerate().map(|(at, &logit)| u64::from(logit > list.bar) << at).sum();
        list.add(first_token + groups.len() * GROUP, rest, chosen);
    }
    list.sum += sum.sum() + rest.iter().sum::<f32>();
}
