//! What does not fit is refused by name, and what has no weights can still be planned and run.

use std::path::Path;

use jumar::{DraftSource, Drafts, LoadOptions, PlanOptions, PromptLookup, Request};
use jumar_tests::fixtures;
use serde_json::{Value, json};

use super::builder;

#[track_caller]
fn assert_refused(model: &str, source: DraftSource, words: &[&str]) {
    let model = fixtures::copy(model);
    let error = builder(model.path(), Some(Drafts::new(source)), |_| {}).build().unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

/// The EAGLE-3 head of `qwen3`, with some keys of its config replaced.
#[track_caller]
fn assert_head_refused(changes: Value, words: &[&str]) {
    let head = fixtures::copy("drafts/eagle3");
    fixtures::edit_json(&head.path().join("config.json"), |config| config.extend(changes.as_object().unwrap().clone()));
    assert_refused("qwen3", DraftSource::Detect(head.path().into()), words);
}

#[test]
fn a_checkpoint_without_an_mtp_head_is_refused() {
    assert_refused("hybrid/qwen3-next-mixed-odd", DraftSource::Mtp, &["has no MTP head", "\"mtp\""]);
    let gguf = fixtures::path("gguf/qwen3-next/model.gguf");
    let error = builder(&gguf, Some(Drafts::new(DraftSource::Mtp)), |_| {}).build().unwrap_err();
    assert!(error.to_string().contains("has no MTP head"), "{error}");
}

#[test]
fn a_head_that_does_not_fit_is_refused_with_the_sizes() {
    assert_refused("forms/moe-mixed", DraftSource::Eagle3(fixtures::path("drafts/eagle3")), &["128", "is 32"]);
    assert_head_refused(json!({ "vocab_size": 400 }), &["400", "384"]);
    assert_head_refused(json!({ "draft_vocab_size": 385 }), &["385", "only 384"]);
    assert_head_refused(json!({ "eagle_aux_hidden_state_layer_ids": [1, 3] }), &["[1, 3]", "only 2 layers"]);
    assert_head_refused(json!({ "eagle_aux_hidden_state_layer_ids": [0, 1, 2] }), &["fc.weight", "[128, 384]"]);
    assert_head_refused(json!({ "fc_norm": true }), &["fc_norm.0.weight"]);
    assert_head_refused(json!({ "eagle_config": { "use_aux_hidden_state": false } }), &["fc.weight", "no place"]);
}

#[test]
fn other_kinds_of_drafter_are_refused_by_name() {
    assert_head_refused(json!({ "architectures": ["DFlashDraftModel"] }), &["DFlash", "not supported"]);
    assert_head_refused(json!({ "speculators_model_type": "dspark" }), &["DSpark", "not supported"]);
    assert_head_refused(json!({ "architectures": ["EagleLlamaForCausalLM"] }), &["Eagle drafter"]);
    assert_refused("qwen3", DraftSource::Model(fixtures::path("drafts/eagle3")), &["is an EAGLE-3 head"]);
    let model = fixtures::path("forms/moe-mixed");
    assert_refused("forms/moe-mixed", DraftSource::Eagle3(model), &["is no EAGLE-3 head"]);
}

#[test]
fn a_draft_model_needs_the_same_tokens_and_no_recurrent_state() {
    assert_refused("qwen3", DraftSource::Model(fixtures::path("forms/qwen3-odd")), &["389", "384"]);
    assert_refused("qwen3", DraftSource::Model(fixtures::path("hybrid/qwen3.5")), &["is a hybrid"]);
}

#[test]
fn a_draft_of_any_kind_has_a_limit_on_its_tokens() {
    let model = fixtures::path("qwen3");
    let mut drafts = Drafts::new(DraftSource::Model(model.clone()));
    drafts.draft_tokens = usize::MAX;
    let mut lookup = PromptLookup::default();
    lookup.draft_tokens = 129;
    let looking_up = builder(&model, None, |settings| settings.scheduling.prompt_lookup = Some(lookup));
    for builder in [builder(&model, Some(drafts), |_| {}), looking_up] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains("num_speculative_tokens") && error.contains("at most 128"), "{error}");
    }
}

#[test]
fn two_sources_of_drafts_are_refused() {
    let drafts = Some(Drafts::new(DraftSource::Mtp));
    let both =
        builder(&fixtures::path("qwen3"), drafts, |s| s.scheduling.prompt_lookup = Some(PromptLookup::default()));
    assert!(both.build().unwrap_err().to_string().contains("cannot be combined"));
}

#[test]
fn configs_are_enough_to_plan_a_drafter_and_to_run_it_with_dummy_weights() {
    let config_of = |name: &str| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::copy(fixtures::path(name).join("config.json"), folder.path().join("config.json")).unwrap();
        folder
    };
    let check = |model: &Path, source: DraftSource| {
        let mut load = LoadOptions::default();
        load.dummy_weights = true;
        let builder = builder(model, Some(Drafts::new(source)), |_| {}).load_options(load);
        let plan = builder.plan(&PlanOptions::default()).unwrap();
        assert!([": draft\n", ": follow\n", "It fits"].iter().all(|words| plan.contains(words)), "{plan}");
        let engine = builder.build().unwrap();
        let mut request = Request::new(vec![5, 6]).max_tokens(8);
        request.stopping.ignore_eos = true;
        engine.generate(request).unwrap().wait().unwrap();
        assert!(engine.stats()[0].drafts > 0);
    };
    let [hybrid, moe, head] =
        ["hybrid/qwen3-next-mixed-odd", "forms/moe-mixed", "drafts/eagle3-speculators"].map(config_of);
    check(hybrid.path(), DraftSource::Mtp);
    check(moe.path(), DraftSource::Eagle3(head.path().into()));
    check(hybrid.path(), DraftSource::Model(moe.path().into()));
}
