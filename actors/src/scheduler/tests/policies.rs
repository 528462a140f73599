//! What runs when, and at what cost.

use super::*;

#[test]
fn a_long_prompt_takes_only_what_the_decodes_leave_of_each_step() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request([7, 7], 5), request(100..125, 1), request([8, 8], 1)]);
    assert_eq!(bench.finish(), ["0..2 0..8", "2..3 0..2 8..15", "3..4 15..24", "4..5 24..25", "5..6"]);
    assert_eq!(bench.stats.steps_by_tokens[..5], [1, 1, 0, 0, 3]);
}

#[test]
fn a_long_prompt_is_not_admitted_while_those_before_it_fill_the_step() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request(100..130, 1), request(100..131, 1)]);
    assert_eq!(bench.finish(), ["0..10", "10..20", "20..30", "28..31"], "by waiting it finds its beginning cached");
}

#[test]
fn a_scored_prompt_is_cut_to_the_rows_of_logits_that_are_left() {
    let mut bench = Bench::new(20, |config| config.max_extent.outputs = 4);
    bench.submit([request([7, 7, 7], 2), scored(0..8)]);
    assert_eq!(bench.finish(), ["0..3 0..3", "3..4 3..6", "6..8"]);
    assert_eq!(bench.heard(1), ["0 cached", "3 scores", "3 scores", "1 scores", "8 Length"]);
}

#[test]
fn a_prompt_for_which_nothing_is_left_gets_no_span() {
    let mut bench = Bench::new(20, |config| config.max_extent.outputs = 4);
    bench.submit([scored(0..4), scored(0..4)]);
    assert_eq!(bench.finish(), ["0..4", "0..4"]);
}

#[test]
fn the_next_step_is_launched_before_its_token_is_known_but_never_past_the_limit() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([request([7, 7], 3)]);
    assert_eq!(bench.launched, ["0..2", "2..3?"]);
    assert_eq!(bench.finish(), ["0..2", "2..3?", "3..4?"]);
}

#[test]
fn a_device_that_cannot_chain_steps_still_gets_its_blocks_ahead() {
    let reserves = [false, true].map(|asynchronous| {
        let mut bench = Bench::new(20, |config| (config.asynchronous, config.chains_steps) = (asynchronous, false));
        bench.submit([request([7; 4], 3)]);
        assert_eq!(bench.launched, ["0..4"]);
        bench.reserves
    });
    assert_eq!(reserves, [1, 2]);
}

#[test]
fn a_request_that_arrives_during_a_step_joins_the_very_next() {
    let mut bench = Bench::new(20, |config| (config.asynchronous, config.chains_steps) = (true, false));
    bench.submit([request([7], 2)]);
    bench.submit([request([8, 8], 1)]);
    assert_eq!(bench.finish(), ["0..1", "1..2 0..2"]);
}

#[test]
fn decoding_asks_for_blocks_only_when_one_is_full() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request([7], 12)]);
    assert_eq!((bench.finish().len(), bench.reserves), (12, 3));
}

#[test]
fn the_next_turn_of_a_conversation_computes_only_what_is_new() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request(0..6, 4)]);
    bench.finish();
    bench.submit([request(0..11, 1)]);
    assert_eq!(bench.finish(), ["8..11"]);
    bench.submit([request(0..8, 1)]);
    assert_eq!(bench.finish(), ["4..8"], "the last token is always computed, for its logits");
}

#[test]
fn without_prefix_caching_a_lone_sequence_leaves_nothing_behind() {
    let mut bench = Bench::new(20, |config| config.prefix_caching = false);
    bench.submit([request(0..9, 1)]);
    bench.finish();
    assert_eq!(bench.blocks.audit().free, 20);
}

#[test]
fn choices_compute_the_full_blocks_of_their_prompt_once_even_without_prefix_caching() {
    let steps = |prompt: u32| {
        let mut bench = Bench::new(20, |config| config.prefix_caching = false);
        bench.submit([Request { choices: 3, ..request(0..prompt, 2) }]);
        bench.finish()
    };
    assert_eq!(steps(13), ["0..10", "10..13", "13..14 12..13 12..13", "13..14 13..14"]);
    assert_eq!(steps(3), ["0..3 0..3 0..3", "3..4 3..4 3..4"], "with no block to share, nobody waits");
}

#[test]
fn the_least_urgent_sequence_is_preempted_and_resumes_from_what_is_still_cached() {
    let mut bench = Bench::new(4, |_| {});
    let mut urgent = request([8; 4], 6);
    urgent.terms.priority = -1;
    bench.submit([request([7; 5], 5), urgent]);
    assert_eq!(bench.finish(), ["0..4 0..5", "5..6 4..5", "6..7 5..6", "7..8 6..7", "7..8", "8..9", "4..9"]);
    assert_eq!(bench.stats.preemptions, 1);
}

#[test]
fn a_draft_is_confirmed_up_to_its_first_mistake_and_cut_to_the_tokens_that_are_left() {
    let mut bench = Bench::new(20, |config| config.speculation = drafting(8));
    bench.submit([request([7, 7], 10)]);
    assert_eq!(bench.finish(), ["0..2", "2..6", "6..10", "8..11"]);
    assert_eq!((bench.stats.drafts, bench.stats.draft_tokens, bench.stats.accepted_tokens), (3, 8, 6));
    assert_eq!([bench.stats.draft_tokens_by_position, bench.stats.accepted_tokens_by_position], [[3, 3, 2], [3, 2, 1]]);
}

#[test]
fn drafts_share_what_is_left_of_a_step() {
    let mut bench = Bench::new(20, |config| (config.speculation, config.max_extent.rows) = (drafting(3), 6));
    bench.submit([request([7, 7], 5), request([8, 8, 8], 6)]);
    assert_eq!(bench.finish(), ["0..2 0..3", "2..6 3..5", "3..6 5..8"]);
}

#[test]
fn drafts_keep_within_both_the_rows_and_the_outputs_of_a_step() {
    for max_extent in [Extent { rows: 7, outputs: 10 }, Extent { rows: 10, outputs: 7 }] {
        let mut bench = Bench::new(20, |config| (config.speculation, config.max_extent) = (drafting(0), max_extent));
        bench.submit([request([7], 9), request([8], 9)]);
        assert_eq!(bench.launched, ["0..4 0..3"]);
    }
}

#[test]
fn nothing_is_sampled_after_a_stop_token_in_a_draft() {
    let mut bench = Bench::new(20, |config| config.speculation = drafting(0));
    let mut stopping = request([7, 7], 10);
    stopping.terms.stop_tokens = Arc::new([4]);
    bench.submit([stopping]);
    assert_eq!(bench.finish(), ["0..2", "2..4"]);
    assert!(matches!(bench.updates.last(), Some((_, Update::Token(Sampled { token: 4, .. }, Some(Finish::Stop))))));
}

#[test]
fn only_the_first_steps_are_timed() {
    let mut bench = Bench::new(20, |config| (config.asynchronous, config.timed_steps) = (true, 1));
    bench.submit([request([7], 2)]);
    assert_eq!(bench.flights.iter().map(|step| step.timed).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn a_step_holds_each_spans_tokens_and_blocks_with_single_rows_first() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request(10..15, 1), request([7], 1), request(20..30, 1)]);
    let layout = |step: &Step| {
        let span = |span: &Span| {
            let table: Vec<u32> = step.table(span).iter().map(|block| block.0).collect();
            format!("{:?} in {table:?} give {}", &step.tokens[span.rows.clone()], span.outputs)
        };
        step.spans.iter().map(span).collect::<Vec<_>>()
    };
    assert_eq!(
        layout(&bench.flights[0]),
        ["[7] in [2] give 1", "[10, 11, 12, 13, 14] in [0, 1] give 1", "[20, 21, 22, 23] in [3] give 0"]
    );
    bench.complete();
    assert_eq!(layout(&bench.flights[0]), ["[24, 25, 26, 27, 28, 29] in [3, 4, 5] give 1"]);
}

#[test]
fn no_more_sequences_run_than_there_are_seats() {
    let mut bench = Bench::new(20, |config| config.max_running = 2);
    bench.submit([request([7], 3), request([8], 1), request([9], 1), request([6], 1)]);
    assert_eq!(bench.finish(), ["0..1 0..1", "1..2 0..1", "2..3 0..1"]);
}

#[test]
fn the_least_urgent_sequence_sits_out_when_the_pool_is_empty() {
    let mut bench = Bench::new(3, |_| {});
    bench.submit([request([7; 5], 3), request([8; 4], 2)]);
    assert_eq!(bench.finish(), ["0..4 0..5", "5..6", "6..7", "4..5"]);
    assert_eq!(bench.stats.preemptions, 0);
}

#[test]
fn a_preemption_waits_for_the_steps_in_flight_and_costs_the_caller_nothing() {
    let mut bench = Bench::new(2, |config| config.asynchronous = true);
    bench.submit([request([7; 4], 2), request([8; 2], 3)]);
    assert_eq!((bench.flights.len(), bench.stats.preemptions), (1, 0));
    assert_eq!(bench.finish(), ["0..2 0..4", "4..5", "0..3", "3..4?"]);
    assert_eq!(bench.heard(1), ["0 cached", "2", "3", "4 Length"]);
    assert_eq!((bench.stats.preemptions, bench.stats.prompt_tokens, bench.stats.prefix_queries), (1, 6, 6));
}

#[test]
fn the_totals_count_a_prompt_once_and_every_token_of_every_choice() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([Request { choices: 2, ..request(0..13, 3) }]);
    assert_eq!(bench.finish(), ["0..10", "10..13", "13..14 12..13", "14..15 13..14", "14..15"]);
    let SchedulerStats { steps, step_tokens, prompt_tokens, generated_tokens, prefix_queries, prefix_hits, .. } =
        bench.stats;
    assert_eq!([steps, step_tokens, prompt_tokens, generated_tokens], [5, 18, 13, 6]);
    assert_eq!([prefix_queries, prefix_hits], [26, 12]);
}
