//! A reranker that was saved with a head of one row.

use jumar::{DeviceKind, Engine, LoadOptions, ScoreRequest, Settings, Task};
use jumar_tests::fixtures::{self, edit_json};
use serde_json::json;

use super::tensors::edit_tensors;

#[test]
fn a_saved_head_scores_as_the_token_that_it_was_copied_from() {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.cache.blocks = Some(8);
    let score = |engine: &Engine| engine.score(ScoreRequest::new("a", ["b", "c d"])).unwrap().wait().unwrap().scores;
    let mut load = LoadOptions::default();
    load.task = Task::Pool;
    load.config_overrides.insert("classifier_from_token".into(), json!(["y"]));
    let by_token =
        Engine::builder(fixtures::path("qwen3")).settings(settings.clone()).load_options(load).build().unwrap();

    let folder = fixtures::copy("qwen3");
    edit_json(&folder.path().join("config.json"), |it| it["architectures"] = json!(["Qwen3ForSequenceClassification"]));
    edit_tensors(folder.path(), |tensors| {
        let mut head = tensors.remove("lm_head.weight").unwrap();
        let row = by_token.tokenizer().id("y").unwrap() as usize;
        head.data = head.data.chunks(head.data.len() / head.shape[0]).nth(row).unwrap().to_vec();
        head.shape[0] = 1;
        tensors.insert("score.weight".into(), head);
    });
    assert_eq!(score(&Engine::builder(folder.path()).settings(settings).build().unwrap()), score(&by_token));
}
