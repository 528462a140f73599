//! Nobody waits for the whole of somebody else's work.

use super::*;

fn choices(choices: usize, max_tokens: usize) -> Request {
    Request { choices, ..request([7], max_tokens) }
}

fn with_priority(priority: i64, mut request: Request) -> Request {
    request.terms.priority = priority;
    request
}

impl Bench {
    /// The sequences in the order in which they first left the queue.
    fn starts(&self) -> Vec<u64> {
        let starts = self.updates.iter().filter(|(_, update)| matches!(update, Update::Started { .. }));
        starts.map(|(id, _)| id.0).collect()
    }

    /// Completes the oldest step, which takes a millisecond for each row.
    fn complete_in_time(&mut self) {
        self.now += Duration::from_millis(self.flights[0].tokens.len() as u64);
        self.complete();
    }
}

#[test]
fn a_short_prompt_passes_a_long_one_that_runs_and_one_that_waits() {
    let mut bench = Bench::new(40, |_| {});
    for prompt in [100..140, 200..240, 300..303] {
        bench.submit([request(prompt, 1)]);
    }
    assert_eq!(bench.finish()[..3], ["0..10", "0..3 10..17", "17..27"]);
    assert_eq!(bench.starts(), [0, 2, 1]);
}

#[test]
fn a_long_prompt_is_short_if_most_of_it_is_cached() {
    let mut bench = Bench::new(40, |_| {});
    bench.submit([request(0..40, 1)]);
    bench.finish();
    bench.submit([request(100..140, 1)]);
    bench.submit([request(0..43, 1)]);
    assert_eq!(bench.finish()[1], "40..43 10..17");
}

#[test]
fn short_prompts_leave_half_of_each_step_to_the_oldest() {
    let mut bench = Bench::new(40, |_| {});
    bench.submit([request(100..140, 1)]);
    bench.submit((0..9).map(|first| request(first..first + 5, 1)));
    assert_eq!(bench.finish()[..4], ["0..10", "0..5 10..15", "0..5 15..20", "0..5 20..25"]);
}

#[test]
fn the_threshold_cuts_a_prompt_only_in_company() {
    let mut bench = Bench::new(40, |config| config.max_chunk = 4);
    bench.submit([request(100..116, 1)]);
    bench.submit([request(200..208, 1)]);
    assert_eq!(bench.finish(), ["0..10", "10..14 0..4", "14..16 4..8"]);
}

#[test]
fn prefill_is_sized_by_time_only_while_a_stream_runs() {
    let mut bench = Bench::new(400, |config| {
        config.max_extent.rows = 100;
        config.pacing = Some(Pacing { time: Duration::from_millis(20), least_rows: 2 });
    });
    bench.submit([request(0..100, 4)]);
    bench.submit([request(200..800, 1)]);
    let rows = [(); 5].map(|()| {
        let rows = bench.flights[0].tokens.len();
        bench.complete_in_time();
        rows
    });
    assert!(matches!(rows, [100, 19..=23, 19..=23, 19..=23, 100]), "{rows:?}");
}

#[test]
fn a_lone_prompt_gets_two_seconds_of_each_step_once_the_pace_is_known() {
    let mut bench = Bench::new(3000, |config| {
        config.max_extent.rows = 4096;
        config.pacing = Some(Pacing::default());
    });
    bench.submit([request(0..10_000, 1)]);
    let rows = [(); 4].map(|()| {
        let rows = bench.flights[0].tokens.len();
        bench.now += Duration::from_micros(rows as u64 * 600);
        bench.complete();
        rows
    });
    assert!(rows[0] == 1024 && rows[1..].iter().all(|rows| (1100..=3400).contains(rows)), "{rows:?}");
}

#[test]
fn short_prompts_that_arrive_together_get_full_steps_until_a_reply_is_under_way() {
    let rows = [0, 150].map(|later| {
        let mut bench = Bench::new(400, |config| {
            config.max_extent.rows = 100;
            config.pacing = Some(Pacing { time: Duration::from_millis(20), least_rows: 2 });
        });
        bench.submit([request(0..100, 9)]);
        bench.now += Duration::from_millis(later);
        bench.submit([request(200..700, 1)]);
        [(); 4].map(|()| {
            let is_full = bench.flights[0].tokens.len() == 100;
            bench.complete_in_time();
            is_full
        })
    });
    assert_eq!(rows, [[true, true, true, false], [true, false, false, false]]);
}

#[test]
fn prefill_is_sized_by_time_for_the_streams_of_a_replica_in_lockstep() {
    let rows = [false, true].map(|streams| {
        let mut bench = Bench::new(20, |config| {
            config.lockstep_replicas = 2;
            config.pacing = Some(Pacing { time: Duration::from_millis(20), least_rows: 4 });
        });
        let intent =
            |round| Message::Intent(Intent { replica: 1, round, demand: Demand::NONE, streams, encodes: false });
        bench.tell(intent(1));
        bench.submit([request(0..30, 1)]);
        bench.complete();
        bench.tell(intent(2));
        bench.flights[0].tokens.len()
    });
    assert_eq!(rows, [10, 4]);
}

#[test]
fn a_replica_learns_its_pace_beside_one_whose_steps_are_larger() {
    let mut bench = Bench::new(3000, |config| {
        (config.lockstep_replicas, config.max_extent.rows) = (2, 4096);
        config.pacing = Some(Pacing::default());
    });
    bench.submit([request(0..10_000, 1)]);
    let rows = [1, 2].map(|round| {
        let demand = Demand { rows: 4096, decode: false };
        bench.tell(Message::Intent(Intent { replica: 1, round, demand, streams: false, encodes: false }));
        let rows = bench.flights[0].tokens.len();
        bench.now += Duration::from_millis(100);
        bench.complete();
        rows
    });
    assert_eq!(rows, [1024, 4096]);
}

#[test]
fn no_step_is_queued_behind_a_long_one() {
    let mut bench = Bench::new(20, |config| {
        config.asynchronous = true;
        config.pacing = Some(Pacing { time: Duration::from_millis(10), least_rows: 2 });
    });
    bench.submit([request(0..10, 3)]);
    assert_eq!(bench.launched, ["0..10"]);
    bench.complete_in_time();
    assert_eq!(bench.launched, ["0..10", "10..11", "11..12?"]);
}

#[test]
fn submissions_take_turns_however_many_choices_they_have() {
    let mut bench = Bench::new(20, |config| config.max_running = 1);
    bench.submit([choices(4, 1)]);
    bench.submit([request([8], 1), request([9], 1)]);
    bench.finish();
    assert_eq!(bench.starts(), [0, 1, 4, 2, 5, 3]);
}

#[test]
fn many_choices_give_up_seats_until_the_shares_are_even() {
    let mut bench = Bench::new(40, |_| {});
    bench.submit([choices(9, 20)]);
    bench.submit([choices(9, 20)]);
    for _ in 0..9 {
        bench.complete();
    }
    assert_eq!(bench.starts(), [0, 1, 2, 3, 9, 10]);
    assert_eq!(bench.stats.preemptions, 2);
}

#[test]
fn many_choices_give_up_blocks_too() {
    let mut bench = Bench::new(3, |_| {});
    bench.submit([choices(3, 4)]);
    bench.submit([request([8; 5], 1)]);
    assert_eq!(bench.finish()[..2], ["0..1 0..1 0..1", "1..2 0..5"]);
}

#[test]
fn each_policy_gives_priority_its_own_weight() {
    let run = |priorities| {
        let mut bench = Bench::new(20, |config| (config.max_running, config.priorities) = (1, priorities));
        for priority in [5, 5, -5] {
            bench.submit([with_priority(priority, request([7], 3))]);
        }
        bench.finish();
        Vec::from_iter(bench.updates.iter().filter(|(_, update)| update.is_final()).map(|(id, _)| id.0))
    };
    assert_eq!(run(Priorities::Ignored), [0, 1, 2]);
    assert_eq!(run(Priorities::Ordered), [0, 2, 1]);
    assert_eq!(run(Priorities::Preemptive), [2, 0, 1]);
}

#[test]
fn a_prompt_is_scored_once_and_before_any_other_choice_starts() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([Request { choices: 2, ..scored(0..3) }]);
    assert_eq!(bench.finish(), ["0..3", "0..3"]);
    assert_eq!(
        [bench.heard(0), bench.heard(1)],
        [&["0 cached", "2 scores", "3 Length"][..], &["0 cached", "3 Length"]]
    );
}

#[test]
fn a_paused_submission_gets_neither_rows_nor_seats_until_it_resumes() {
    let mut bench = Bench::new(20, |config| config.max_running = 2);
    bench.submit([request([7], 1), request([7], 2), request([7], 1)]);
    bench.tell(Message::Pause(SubmissionId(0)));
    bench.submit([request([8, 8], 1)]);
    bench.finish();
    assert_eq!([1, 2, 3].map(|id| bench.heard(id).len()), [2, 0, 2]);
    bench.tell(Message::Resume(SubmissionId(0)));
    assert_eq!(bench.finish(), ["1..2 0..1"]);
}
