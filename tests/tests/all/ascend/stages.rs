//! Pipeline stages.

use jumar::{ExecutionMode, Settings, Switch};
use jumar_tests::emulator::{self, SOCS};

use super::serving::{assert_a_grammar_holds_under_drafts, assert_numbers_under_load};
use super::{on, on_every_family};

on_every_family!(stages_keep_the_numbers_under_load);

fn staged(stages: usize) -> Settings {
    let mut settings = emulator::settings();
    settings.parallel.pipeline_parallel = stages;
    settings
}

fn stages_keep_the_numbers_under_load(soc: &str) {
    let mut settings = staged(2);
    // A3 is A2 to the back end, so it takes the walked path.
    if soc == SOCS[1] {
        settings.execution.mode = ExecutionMode::Eager;
        settings.parallel.tensor_parallel = 2;
        settings.parallel.expert_parallel = true;
        settings.parallel.flashcomm = Switch::On;
    }
    assert_numbers_under_load(if soc == SOCS[1] { "qwen3-moe" } else { "qwen3" }, settings);
}

#[test]
fn a_hybrid_runs_on_stages_that_have_only_attention_or_only_state() {
    let mut settings = staged(3);
    settings.execution.batch_buckets = Some(vec![2, 8]);
    on(SOCS[0], || assert_numbers_under_load("hybrid/qwen3.5", settings));
}

#[test]
fn masks_and_drafts_reach_the_last_stage() {
    on(SOCS[3], || assert_a_grammar_holds_under_drafts(staged(2)));
}
