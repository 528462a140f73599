//! Sequences that end early, drafts that are wrong, and ranks and replicas that are idle or do not answer.

use super::*;

#[test]
fn a_cancel_is_answered_at_once_and_frees_the_blocks_after_the_last_step_that_uses_them() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([request([7, 7], 9)]);
    for _ in 0..2 {
        bench.tell(Message::Cancel(SequenceId(0).alone(), Failure::Stalled));
    }
    let held = [(); 2].map(|()| {
        bench.complete();
        bench.blocks.audit().held
    });
    assert_eq!(held, [1, 0]);
    assert_eq!(bench.heard(0), ["0 cached", "Stalled"]);
}

#[test]
fn a_sequence_that_is_in_no_step_frees_its_blocks_at_once() {
    let mut bench = Bench::new(3, |_| {});
    bench.submit([request([7; 5], 3), request([8; 4], 2)]);
    bench.complete();
    bench.tell(Message::Cancel(SequenceId(1).alone(), Failure::Cancelled));
    assert_eq!(bench.blocks.audit().held, 2);
}

#[test]
fn a_block_that_ends_in_a_wrong_guess_is_not_published() {
    let mut bench = Bench::new(20, |config| config.speculation = drafting(3));
    bench.submit([request([7, 7], 9)]);
    for _ in 0..2 {
        bench.complete();
    }
    bench.tell(Message::Cancel(SequenceId(0).alone(), Failure::Cancelled));
    assert_eq!(bench.finish(), ["0..2", "2..6", "3..7"]);
    assert_eq!(bench.blocks.audit().free, 20);
}

#[test]
fn a_sampler_that_fails_ends_only_its_own_sequence() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request([7], 2), request([8], 2)]);
    bench.flights.pop_front();
    let spans =
        vec![Err(SampleError::Fault("stuck".into())), Ok(Answer::Sampled(vec![Sampled { token: 1, logprobs: None }]))];
    bench.tell(Message::Completed { rank: 0, spans });
    bench.finish();
    assert_eq!(bench.heard(0), ["0 cached", r#"Sampling("stuck")"#]);
    assert_eq!(bench.heard(1), ["0 cached", "1", "2 Length"]);
    assert_eq!(bench.blocks.audit().held, 0);
}

#[test]
fn a_step_whose_logits_are_not_finite_publishes_none_of_its_blocks_and_nor_does_the_next() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([request([7; 7], 9)]);
    bench.flights.pop_front();
    bench.tell(Message::Completed { rank: 0, spans: vec![Err(SampleError::Fault("NaN".into()))] });
    assert_eq!(bench.finish(), ["0..7", "7..8?"]);
    assert_eq!(bench.blocks.audit().free, 20);
}

#[test]
fn a_stop_fails_the_running_the_waiting_and_those_still_to_come_for_its_first_reason() {
    let mut bench = Bench::new(20, |config| config.max_running = 1);
    bench.submit([request([7], 2), request([8], 2)]);
    for reason in ["first", "second"] {
        bench.tell(Message::Stop(reason.into()));
    }
    bench.submit([request([9], 2)]);
    assert_eq!(bench.finish(), ["0..1"]);
    assert_eq!([0, 1, 2].map(|id| bench.heard(id).pop().unwrap()), [r#"Engine("first")"#; 3]);
    assert_eq!(bench.updates.iter().filter(|(_, update)| update.is_final()).count(), 3);
}

#[test]
fn an_overdue_step_halts_the_engine_on_time_and_names_the_rank() {
    let mut bench = Bench::new(20, |config| config.shards = 2);
    bench.submit([request([7], 3)]);
    bench.now = Duration::from_secs(4);
    bench.complete();
    bench.tell(Message::Completed { rank: 1, spans: Vec::new() });
    bench.complete();
    assert_eq!(bench.ring(), None);
    assert!(bench.ring().unwrap().starts_with("rank 1 of replica 0 did not complete a step within 10s"));
    assert_eq!(bench.now, Duration::from_secs(4) + TIMEOUT);
    assert!(matches!(bench.updates.last(), Some((_, Update::Failed(Failure::Engine(_))))));
}

#[test]
fn a_replica_that_does_not_join_a_step_is_named() {
    let mut bench = Bench::new(20, |config| config.lockstep_replicas = 3);
    bench.tell(Message::Intent(Intent {
        replica: 1,
        round: 1,
        demand: Demand { rows: 1, decode: true },
        streams: true,
        encodes: false,
    }));
    assert!(bench.ring().unwrap().starts_with("replica 2 did not join a step"));
}

#[test]
fn an_idle_replica_answers_with_an_empty_step_and_then_falls_silent() {
    let mut bench = Bench::new(20, |config| config.lockstep_replicas = 2);
    bench.tell(Message::Intent(Intent {
        replica: 1,
        round: 1,
        demand: Demand { rows: 1, decode: true },
        streams: true,
        encodes: false,
    }));
    assert_eq!(bench.finish(), [""]);
    assert_eq!(bench.ring(), None);
    assert!(matches!(bench.others[..], [Effect::Announce(Intent { round: 1, demand: Demand::NONE, .. })]));
}
