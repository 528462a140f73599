//! Pipeline stages.

use jumar::{ExecutionMode, Format, PromptLookup, Request, Settings, Switch};
use jumar_tests::emulator::{self, SOCS};

use super::serving::assert_numbers_under_load;
use super::{greedy, on, on_every_family, start};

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
    on(SOCS[3], || {
        let mut settings = staged(2);
        settings.scheduling.prompt_lookup = Some(PromptLookup::default());
        let engine = start("qwen3", settings).unwrap();
        let free = engine.generate(greedy(&[5, 9], 12)).unwrap();
        let held = Request::new("1").temperature(0.0).max_tokens(40).format(Format::Regex("(12){8}".into()));
        assert_eq!(engine.generate(held).unwrap().wait().unwrap().choices[0].text, "12".repeat(8));
        assert_eq!(free.wait().unwrap().usage.completion_tokens, 12);
        assert!(engine.stats()[0].accepted_tokens > 0);
    });
}
