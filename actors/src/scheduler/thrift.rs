//! How many tokens are worth drafting, whatever makes them.
//!
//! A sequence drafts as deep as gives it the most tokens for the time, by how often its drafts have been right and by
//! the [price](super::price) of a drafted token. If that is no depth at all, only an occasional trial can show that
//! things have changed.

use std::time::Duration;

use super::price::Prices;

/// A trial has at most this many tokens, which show as much as a longer draft does.
const TRIAL_DEPTH: usize = 4;
/// Trials are spaced so that they take this share of the time, even if they all fail.
const TRIAL_SHARE: f64 = 0.005;
/// But at least so many steps lie between two, since a low price may be a mistake.
const LEAST_REST: f64 = 48.0;

/// How often a drafted token has been right lately, if those before it were.
#[derive(Clone, Copy, Debug)]
pub(super) struct Odds {
    right: f64,
    tried: f64,
}

impl Odds {
    /// What good heads reach. So drafts start out deep.
    const HOPE: f64 = 0.8;
    /// What is left of the evidence after each draft.
    const MEMORY: f64 = 0.9;

    /// A chance that a few drafts can overturn.
    fn guess(chance: f64) -> Self {
        Self { right: 4.0 * chance, tried: 4.0 }
    }

    fn chance(self) -> f64 {
        self.right / self.tried
    }

    fn record(&mut self, drafted: usize, accepted: usize) {
        self.right = self.right * Self::MEMORY + accepted as f64;
        self.tried = self.tried * Self::MEMORY + drafted.min(accepted + 1) as f64;
    }

    /// The depth that gives the most tokens for the time, if a step without a draft gives one in a unit of time.
    fn best_depth(self, price: f64, most: usize) -> usize {
        let mut tokens = 1.0;
        let mut time = 1.0;
        let mut chance = 1.0;
        let gains = |_: &usize| {
            chance *= self.chance();
            tokens += chance;
            time += price;
            chance / price > tokens / time
        };
        (0..most).take_while(gains).count()
    }
}

/// What is known of one sequence's drafts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    odds: Odds,
    /// The latest trial that it has taken part in, or came too late for.
    trial: u64,
}

impl Record {
    /// The device has made no draft where it was asked for one, which gains as little as a wrong one.
    pub(super) fn count_refusal(&mut self) {
        self.odds.record(1, 0);
    }
}

impl Default for Record {
    fn default() -> Self {
        Self { odds: Odds::guess(Odds::HOPE), trial: 0 }
    }
}

/// The terms on which the sequences of one step draft.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    price: f64,
    most: usize,
    trial: u64,
}

impl Offer {
    /// How many tokens a sequence should draft.
    pub(super) fn depth(&self, record: &Record) -> usize {
        let least = if record.trial < self.trial { self.most.min(TRIAL_DEPTH) } else { 0 };
        record.odds.best_depth(self.price, self.most).max(least)
    }

    /// The sequence does draft.
    pub(super) fn take_up(&self, record: &mut Record) {
        if record.odds.best_depth(self.price, self.most) == 0 {
            // Its failures are long past, and must not outweigh a trial that succeeds.
            record.odds = Odds::guess(record.odds.chance());
        }
        record.trial = self.trial;
    }
}

/// What a replica has learnt about its drafts.
#[derive(Default)]
pub(super) struct Thrift {
    prices: Prices,
    /// Of all sequences together. All take a trial in the same step, since a drafter's pass costs one as much as many.
    common: Record,
    steps_since_trial: f64,
}

impl Thrift {
    /// For a sequence that has not drafted yet: it is taken to be like the others, with some benefit of the doubt.
    pub(super) fn newcomer(&self) -> Record {
        Record { odds: Odds::guess((3.0 * self.common.odds.chance() + Odds::HOPE) / 4.0), ..self.common }
    }

    /// For the next step, in which so many `sequences` decode, with drafts of at `most` so many tokens.
    pub(super) fn offer(&self, sequences: usize, most: usize) -> Offer {
        let most = if self.prices.needs_plain_steps() { 0 } else { most };
        Offer { price: self.prices.of(sequences), most, trial: self.common.trial }
    }

    /// A step has been built on these terms.
    pub(super) fn count_step(&mut self, offer: Offer) {
        self.prices.count_step();
        self.steps_since_trial += 1.0;
        let cost = offer.price * offer.most.min(TRIAL_DEPTH) as f64;
        if offer.most > 0 && self.steps_since_trial >= LEAST_REST.max(cost / TRIAL_SHARE) {
            self.steps_since_trial = 0.0;
            self.common.trial += 1;
        }
    }

    /// A step without prefill has taken `time`, for so many `sequences` with `drafted` tokens in all.
    pub(super) fn time_step(&mut self, sequences: usize, drafted: f64, time: Duration) {
        self.prices.record(sequences, drafted, time);
    }

    /// A draft has been verified.
    pub(super) fn count_draft(&mut self, record: &mut Record, drafted: usize, accepted: usize) {
        record.odds.record(drafted, accepted);
        self.common.odds.record(drafted, accepted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A batch whose drafted tokens each cost `price` of a plain token's time, and whose steps vary by a few per cent.
    struct Run {
        thrift: Thrift,
        records: Vec<Record>,
        dice: u64,
    }

    impl Run {
        fn of(sequences: usize) -> Self {
            Self { thrift: Thrift::default(), records: vec![Record::default(); sequences], dice: 1 }
        }

        /// Its speed over so many steps, against that without drafts.
        fn speed(&mut self, steps: usize, price: f64, chance: f64) -> f64 {
            let sequences = self.records.len();
            let mut tokens = 0;
            let mut seconds = 0.0;
            for _ in 0..steps {
                let offer = self.thrift.offer(sequences, 3);
                self.thrift.count_step(offer);
                let mut drafted = 0;
                for record in &mut self.records {
                    let depth = offer.depth(record);
                    let accepted = (0..depth).take_while(|_| roll(&mut self.dice) < chance).count();
                    if depth > 0 {
                        offer.take_up(record);
                        self.thrift.count_draft(record, depth, accepted);
                    }
                    drafted += depth;
                    tokens += 1 + accepted;
                }
                let time = 1.0 + price * drafted as f64 / sequences as f64;
                let measured = time * (0.97 + 0.06 * roll(&mut self.dice));
                self.thrift.time_step(sequences, drafted as f64, Duration::from_secs_f64(measured));
                seconds += time;
            }
            tokens as f64 / sequences as f64 / seconds
        }
    }

    fn roll(state: &mut u64) -> f64 {
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (*state >> 11) as f64 / (1u64 << 53) as f64
    }

    #[test]
    fn drafts_come_close_to_the_best_fixed_depth_and_hardly_ever_cost_time() {
        for sequences in [1, 32] {
            for price in [0.03, 0.1, 0.4, 1.0, 1.5] {
                for chance in [0.0, 0.2, 0.5, 0.8, 0.95_f64] {
                    let fixed = |depth| (0..=depth).map(|n| chance.powi(n)).sum::<f64>() / (1.0 + price * depth as f64);
                    let best = (0..=3).map(fixed).fold(0.0, f64::max);
                    let mut run = Run::of(sequences);
                    run.speed(600, price, chance);
                    let speed = run.speed(3000, price, chance);
                    let case = format!("{sequences} sequences, price {price}, chance {chance}: {speed} of {best}");
                    assert!(speed > 0.98 && speed > 0.85 * best, "{case}");
                    assert!(chance > 0.0 || speed > 0.99, "{case}");
                }
            }
        }
    }

    #[test]
    fn drafts_come_back_when_they_are_right_again_or_cheap_again() {
        for (price, chance) in [(0.1, 0.0), (1.0, 0.9)] {
            let mut run = Run::of(8);
            run.speed(2000, price, chance);
            assert!(run.speed(1000, price, chance) < 1.01);
            run.speed(2000, 0.1, 0.9);
            assert!(run.speed(1000, 0.1, 0.9) > 2.5, "after a price of {price} and a chance of {chance}");
        }
    }

    #[test]
    fn a_newcomer_learns_from_the_others_and_still_gets_a_cheap_try() {
        let mut run = Run::of(1);
        let depth = |run: &Run| run.thrift.offer(1, 3).depth(&run.thrift.newcomer());
        assert_eq!(depth(&run), 3);
        run.speed(500, 0.1, 0.0);
        assert_eq!(depth(&run), 1);
    }
}
