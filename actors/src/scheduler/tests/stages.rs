//! A replica of several stages.

use super::*;

fn staged(stages: usize) -> Bench {
    Bench::new(100, |config| {
        config.stages = stages;
        config.max_running = 8;
        config.asynchronous = true;
    })
}

#[test]
fn replies_that_began_together_are_dealt_evenly_to_a_step_for_each_stage() {
    let mut bench = staged(3);
    bench.submit((0..6).map(|first| request([first, 1], 20)));
    for _ in 0..4 {
        bench.complete();
    }
    for _ in 0..30 {
        assert_eq!(Vec::from_iter(bench.flights.iter().map(|step| step.spans.len())), [2; 3]);
        bench.complete();
    }
    let lengths = Vec::from_iter((0..6).map(|sequence| bench.heard(sequence).len()));
    assert!(lengths.iter().all(|length| length.abs_diff(lengths[0]) <= 1), "{lengths:?}");
}

#[test]
fn the_chunks_of_a_prompt_follow_one_another_and_its_reply_waits_for_each_token() {
    let mut bench = staged(3);
    bench.submit([request(0..35, 3)]);
    assert_eq!(bench.launched, ["0..10", "10..20", "20..30"]);
    assert_eq!(bench.finish()[3..], ["30..35", "35..36", "36..37"]);
    assert_eq!(bench.heard(0), ["0 cached", "35", "36", "37 Length"]);
}

#[test]
fn an_overdue_step_names_the_stages_that_it_has_not_passed() {
    let mut bench = staged(3);
    bench.submit([request([7], 3)]);
    bench.tell(Message::Completed { rank: 0, spans: Vec::new() });
    let culprits = "rank 0 of stage 1 of replica 0, rank 0 of stage 2 of replica 0 did not";
    assert!(bench.ring().unwrap().starts_with(culprits));
}
