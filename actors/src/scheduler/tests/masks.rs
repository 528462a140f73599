//! Sequences that follow a grammar, whose masks come in time, late, or never.

use jumar_devices::sampling::Mask;

use super::*;
use crate::grammar::{Constraint, Grammar, Interrupter};

/// Allows the tokens below 32, and fails once it has accepted this one.
#[derive(Clone, Copy, Debug)]
struct BreaksAt(TokenId);

impl Grammar for BreaksAt {
    fn start(self: Arc<Self>) -> Result<Box<dyn Constraint>, String> {
        Ok(self.fork())
    }

    fn source(&self) -> &str {
        ""
    }
}

impl Constraint for BreaksAt {
    fn mask(&mut self) -> Result<Mask, String> {
        Ok(Mask { bits: vec![u32::MAX], exception: None })
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        if token == self.0 { Err("broken".into()) } else { Ok(()) }
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(*self)
    }

    fn interrupter(&self) -> Interrupter {
        Box::new(|| {})
    }
}

fn guided(max_tokens: usize, breaks_at: TokenId) -> Request {
    Request { grammar: Some(Arc::new(BreaksAt(breaks_at))), ..request([7, 7], max_tokens) }
}

impl Bench {
    fn make_masks(&mut self) {
        while let Some(job) = self.jobs.pop_front() {
            self.tell(Message::Masked(job.sequence, job.run(drop)));
        }
    }

    /// Completes all work, with every mask in time.
    fn finish_with_masks(&mut self) -> Vec<String> {
        self.make_masks();
        while !self.flights.is_empty() {
            self.complete();
            self.make_masks();
        }
        self.finish()
    }
}

#[test]
fn steps_stay_chained_while_the_masks_come_in_time() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([guided(3, 99)]);
    assert_eq!(bench.finish_with_masks(), ["0..2", "2..3?", "3..4?"]);
    assert_eq!(bench.heard(0), ["0 cached", "2", "3", "4 Length"]);
}

#[test]
fn a_late_mask_delays_only_its_own_sequence_whose_row_is_then_computed_again() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([guided(2, 99), request([8], 4)]);
    assert_eq!(bench.finish(), ["0..1 0..2", "2..3? 1..2?", "2..3?", "3..4?"]);
    assert_eq!([bench.heard(0).len(), bench.heard(1).len()], [1, 5]);

    bench.now += Duration::from_secs(1);
    assert_eq!(bench.finish_with_masks(), ["1..2", "2..3"], "it takes no row without its mask in hand");
    assert_eq!(bench.heard(0), ["0 cached", "2", "3 Length"]);
}

#[test]
fn a_step_waits_long_for_masks_only_if_nobody_else_is_there() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([Request { grammar: guided(1, 99).grammar, ..request([7], 9) }]);
    assert_eq!(bench.flights[0].patience, LONE_PATIENCE);
    bench.submit([request([8], 9)]);
    bench.now = Duration::from_millis(8);
    bench.complete();
    assert_eq!(bench.flights[0].patience, Duration::from_millis(1));
}

#[test]
fn a_sequence_that_ends_lets_its_steps_and_its_job_go() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([guided(9, 99)]);
    bench.tell(Message::Cancel(SequenceId(0).alone(), Failure::Cancelled));
    assert_eq!(Vec::from_iter(bench.masks.iter().map(|sent| (sent.step, sent.masks.len()))), [(1, 0), (2, 0)]);
    assert!(matches!(bench.others.last(), Some(Effect::DropMasks(SequenceId(0)))));
}

#[test]
fn drafts_are_verified_under_masks_and_a_grammar_fails_only_on_tokens_that_were_chosen() {
    let mut bench = Bench::new(20, |config| config.speculation = drafting(0));
    bench.submit([guided(20, 8)]);
    assert_eq!(bench.finish_with_masks(), ["0..2", "2..6", "6..10", "8..12"]);
    assert_eq!(bench.heard(0)[6..], ["7", "8", r#"Grammar("broken")"#]);
}
