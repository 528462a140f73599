//! Embeddings on every family, in chunks and from the prefix cache.

use jumar::{ExecutionMode, Settings, Switch};
use jumar_tests::emulator::{self, Counters, SOCS};
use jumar_tests::fixtures::ExpectedVectors;

use super::{on, on_every_family, start};

on_every_family!(a_dense_model_embeds, a_sharded_moe_model_embeds);

fn assert_embeds(fixture: &str, settings: Settings) {
    let engine = start(fixture, settings).unwrap();
    let expected = ExpectedVectors::of(fixture);
    let rankings = Counters::open().calls("aclnnTopk");
    let [first, again] = [(); 2].map(|()| engine.embed(expected.texts.clone()).unwrap().wait().unwrap());
    expected.assert_matches(&first.vectors, 2.0);
    expected.assert_matches(&again.vectors, 2.0);
    assert!(again.usage.cached_tokens > 0);
    assert_eq!(Counters::open().calls("aclnnTopk"), rankings, "nothing is sampled");

    // A prompt of one token runs as a decode step, unless it has company.
    let alone = engine.embed([vec![5]]).unwrap().wait().unwrap().vectors.remove(0);
    let among = engine.embed([vec![5], vec![6, 7]]).unwrap().wait().unwrap().vectors.remove(0);
    assert!(alone.iter().zip(among).all(|(a, b)| (a - b).abs() < 0.05));
}

fn a_dense_model_embeds(_soc: &str) {
    assert_embeds("embedding/qwen3", emulator::settings());
}

fn a_sharded_moe_model_embeds(_soc: &str) {
    let mut settings = emulator::settings();
    settings.parallel.tensor_parallel = 2;
    settings.parallel.flashcomm = Switch::On;
    assert_embeds("embedding/qwen3-moe", settings);
}

#[test]
fn replicas_that_share_experts_embed_in_eager_steps() {
    on(SOCS[0], || {
        let mut settings = emulator::settings();
        settings.execution.mode = ExecutionMode::Eager;
        settings.parallel.data_parallel = 2;
        settings.parallel.expert_parallel = true;
        assert_embeds("embedding/qwen3-moe", settings);
    });
}
