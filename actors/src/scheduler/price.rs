//! The price of a drafted token: the time that making and verifying it takes, as a share of a plain token's time.
//!
//! It is near 0 while a step waits for memory, and near 1 or above once the batch is bound by arithmetic. Steps also
//! slow down as contexts grow, so steps with drafts are compared only with plain steps that ran just before them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// The price until one has been measured: a step's time is taken to be that of reading the weights.
const ASSUMED: f64 = 0.05;
/// A measurement outside these bounds was disturbed, or says no more than the bound does.
const BOUNDS: (f64, f64) = (0.02, 2.0);
/// A price is the median of so many measurements.
const KEPT: usize = 3;
/// So many steps with drafts are compared with one plain step.
const COMPARED_STEPS: usize = 6;
/// A measurement needs so many drafted tokens for each sequence, or it would drown in the steps' own variation.
const LEAST_DEPTH: f64 = 2.0;
/// While drafts go on without a break, they stop for so many steps, to have plain ones to compare with.
const BREAK_STEPS: usize = 4;
/// The first break at a batch size comes after so many drafts. That is soon for a large batch, which has most to lose.
const DRAFTS_BEFORE_A_BREAK: usize = 256;
/// Later breaks are so many steps apart, at which they cost under half a per cent.
const STEPS_BETWEEN_BREAKS: usize = 512;

#[derive(Default)]
pub(super) struct Prices {
    /// The latest measurements, by the power of two below the number of sequences.
    measured: BTreeMap<u32, VecDeque<f64>>,
    /// The latest plain steps: their sequences and their seconds.
    plain: (usize, f64),
    /// What the steps with drafts have taken beyond plain steps, counted in those, and their tokens for each sequence.
    extra: f64,
    depth: f64,
    /// Since the latest plain step, or the latest break if that had none.
    drafting_steps: usize,
    drafts: usize,
    /// The steps that are left of a break.
    resting: usize,
}

impl Prices {
    /// In a batch of so many sequences. A size that was never measured is at least as dear as a smaller one.
    pub(super) fn of(&self, sequences: usize) -> f64 {
        let Some((_, latest)) = self.measured.range(..=class(sequences)).next_back() else { return ASSUMED };
        let mut latest = Vec::from(latest.clone());
        latest.sort_by(f64::total_cmp);
        latest[(latest.len() - 1) / 2]
    }

    pub(super) fn needs_plain_steps(&self) -> bool {
        self.resting > 0
    }

    /// A step has been built.
    pub(super) fn count_step(&mut self) {
        self.resting = self.resting.saturating_sub(1);
    }

    /// Learns from a step without prefill, in which so many `sequences` had `drafted` tokens in all.
    pub(super) fn record(&mut self, sequences: usize, drafted: f64, time: Duration) {
        if drafted == 0.0 {
            return self.record_plain(sequences, time.as_secs_f64());
        }
        self.drafting_steps += 1;
        self.drafts += sequences;
        let (plain_sequences, plain_seconds) = self.plain;
        if plain_seconds > 0.0 && sequences.abs_diff(plain_sequences) <= sequences / 8 {
            self.extra += time.as_secs_f64() / plain_seconds - 1.0;
            self.depth += drafted / sequences as f64;
        }
        if self.drafting_steps < COMPARED_STEPS {
            return;
        }
        self.conclude();
        self.plain.1 = 0.0;
        let is_unknown = !self.measured.contains_key(&class(sequences));
        if self.drafting_steps >= STEPS_BETWEEN_BREAKS || is_unknown && self.drafts >= DRAFTS_BEFORE_A_BREAK {
            self.resting = BREAK_STEPS;
            self.drafting_steps = 0;
            self.drafts = 0;
        }
    }

    fn record_plain(&mut self, sequences: usize, seconds: f64) {
        self.conclude();
        let (earlier_sequences, earlier) = self.plain;
        if class(sequences) != class(earlier_sequences) {
            self.extra = 0.0;
            self.depth = 0.0;
        }
        let goes_on = earlier > 0.0 && sequences == earlier_sequences;
        self.plain = (sequences, if goes_on { earlier.midpoint(seconds) } else { seconds });
        self.drafting_steps = 0;
        self.drafts = 0;
    }

    /// Makes a measurement of the steps that have been compared, if they are enough.
    fn conclude(&mut self) {
        if self.depth < LEAST_DEPTH {
            return;
        }
        let price = std::mem::take(&mut self.extra) / std::mem::take(&mut self.depth);
        let latest = self.measured.entry(class(self.plain.0)).or_default();
        latest.push_front(price.clamp(BOUNDS.0, BOUNDS.1));
        latest.truncate(KEPT);
    }
}

fn class(sequences: usize) -> u32 {
    sequences.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A plain step of 100 ms, one with 3 tokens for each sequence that takes `millis`, and a plain one again.
    fn measure(prices: &mut Prices, sequences: usize, millis: u64) {
        for (drafted, millis) in [(0, 100), (3 * sequences, millis), (0, 100)] {
            prices.record(sequences, drafted as f64, Duration::from_millis(millis));
        }
    }

    #[test]
    fn each_batch_size_has_its_price_and_one_disturbed_step_changes_none() {
        let mut prices = Prices::default();
        measure(&mut prices, 32, 370);
        for millis in [130, 130, 900] {
            measure(&mut prices, 2, millis);
        }
        let per_cent = [1, 2, 31, 32, 200].map(|sequences| (100.0 * prices.of(sequences)).round());
        assert_eq!(per_cent, [5.0, 10.0, 10.0, 90.0, 90.0]);
    }

    #[test]
    fn a_large_batch_is_measured_within_a_few_steps_and_one_sequence_much_later() {
        let steps_until_a_break = |sequences: usize| {
            let mut prices = Prices::default();
            (1..).find(|_| {
                prices.record(sequences, sequences as f64, Duration::from_millis(100));
                prices.needs_plain_steps()
            })
        };
        assert_eq!([1, 32, 256].map(steps_until_a_break), [Some(256), Some(8), Some(6)]);
    }
}
