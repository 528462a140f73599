//! Unquantised checkpoints.

use jumar_devices::quantize::Scheme;
use jumar_models::OpenOptions;
use jumar_tests::fixtures::{self, Expected};
use serde_json::json;

use super::tensors::edit_tensors;
use super::{open, overriding, reference_rows, reference_scores};

/// The reference and transformers both compute in f32, so they differ only in the order of their sums.
#[track_caller]
pub(super) fn assert_exact(model: &jumar_models::Model, name: &str) {
    let expected = Expected::of(name);
    let errors = expected.errors(&reference_scores(model, &expected.prompt));
    assert!(errors.p95 < 1e-4, "{name}: {errors:?}");
}

fn all() -> Vec<String> {
    [vec!["qwen3".into(), "qwen3-moe".into()], fixtures::group("forms")].concat()
}

#[test]
fn every_form_gives_the_numbers_of_transformers_on_the_reference() {
    for name in all() {
        assert_exact(&open(&fixtures::path(&name), &OpenOptions::default()).unwrap(), &name);
    }
}

#[test]
fn the_spelling_of_transformers_4_gives_the_same_graph() {
    for name in all() {
        let folder = fixtures::copy(&name);
        fixtures::edit_json(&folder.path().join("config.json"), |config| {
            let mut rope = config.remove("rope_parameters").unwrap().as_object().unwrap().clone();
            config.insert("rope_theta".into(), rope.remove("rope_theta").unwrap());
            let kind = rope.remove("rope_type").unwrap();
            rope.insert("type".into(), kind.clone());
            config.insert("rope_scaling".into(), if kind == "default" { json!(null) } else { rope.into() });
            for (new, old) in [("dtype", "torch_dtype"), ("num_local_experts", "num_experts")] {
                config.remove(new).and_then(|value| config.insert(old.into(), value));
            }
        });
        let graph = |folder| open(folder, &OpenOptions::default()).unwrap().graph();
        assert!(graph(folder.path()) == graph(&fixtures::path(&name)), "{name}");
    }
}

#[test]
fn yarn_from_an_override_keeps_the_theta_of_the_checkpoint() {
    let name = "forms/qwen3-yarn";
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512});
    let folder = fixtures::copy(name);
    fixtures::edit_json(&folder.path().join("config.json"), |config| {
        config["rope_parameters"] = json!({"rope_type": "default", "rope_theta": 500.0});
        config["max_position_embeddings"] = json!(640);
    });
    for key in ["rope_parameters", "rope_scaling"] {
        let model = open(folder.path(), &overriding(json!({key: yarn}))).unwrap();
        assert_exact(&model, name);
        assert_eq!(model.context(), 2048);
    }
}

#[test]
fn the_original_context_may_stand_beside_the_rope_object() {
    let beside = json!({"rope_scaling": {"type": "yarn", "factor": 4}, "original_max_position_embeddings": 512});
    assert_exact(&open(&fixtures::path("forms/qwen3-yarn"), &overriding(beside)).unwrap(), "forms/qwen3-yarn");
}

#[test]
fn rope_settings_have_the_precedence_that_transformers_gives_them() {
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "attn_factor": 0.5});
    let beside = json!({"rope_scaling": yarn, "original_max_position_embeddings": 512});
    assert_exact(&open(&fixtures::path("forms/qwen3-yarn"), &overriding(beside)).unwrap(), "forms/qwen3-yarn");
    let both = json!({"rope_scaling": {"rope_type": "default"}, "rope_parameters": yarn});
    assert_exact(&open(&fixtures::path("qwen3"), &overriding(both)).unwrap(), "qwen3");
}

#[test]
fn a_llama_with_a_sliding_window_is_served_within_it() {
    let context = |overrides| open(&fixtures::path("forms/llama3-f32"), &overriding(overrides)).unwrap().context();
    assert_eq!(context(json!({"sliding_window": 64})), 64);
    assert_eq!(context(json!({"sliding_window": 0})), 2048);
    assert_eq!(context(json!({"sliding_window": 64, "use_sliding_window": false})), 2048);
}

#[test]
fn a_context_that_needs_dual_chunk_attention_ends_at_the_trained_length() {
    let chunks = json!({"chunk_size": 262_144, "local_size": 8192, "original_max_position_embeddings": 262_144});
    let million = json!({"max_position_embeddings": 1_010_000, "dual_chunk_attention_config": chunks});
    assert_eq!(open(&fixtures::path("qwen3"), &overriding(million)).unwrap().context(), 262_144);
}

#[test]
fn a_head_that_differs_from_the_embedding_is_used_although_the_config_ties_them() {
    let folder = fixtures::copy("qwen3");
    let saved = tempfile::tempdir().unwrap();
    fixtures::edit_json(&folder.path().join("config.json"), |config| config["tie_word_embeddings"] = json!(true));
    let untied = open(folder.path(), &OpenOptions::default()).unwrap();
    assert_exact(&untied, "qwen3");

    jumar_models::quantize(folder.path().to_str().unwrap(), &OpenOptions::default(), saved.path(), Scheme::W8A8)
        .unwrap();
    assert!(open(saved.path(), &OpenOptions::default()).unwrap().graph() == untied.graph());

    let tied = open(folder.path(), &overriding(json!({"tie_word_embeddings": true}))).unwrap().graph();
    assert_eq!(tied.weights.len(), untied.graph().weights.len() - 1);
    edit_tensors(folder.path(), |it| drop(it.insert("lm_head.weight".into(), it["model.embed_tokens.weight"].clone())));
    assert!(open(folder.path(), &OpenOptions::default()).unwrap().graph() == tied, "a copy is not loaded twice");
}

#[test]
fn a_head_that_differs_in_one_number_is_noticed() {
    let folder = fixtures::copy("qwen3");
    edit_tensors(folder.path(), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        table.shape[0] *= 16;
        table.data = table.data.repeat(16);
        let mut head = table.clone();
        head.data[table.data.len() / 2] ^= 1;
        tensors.insert("lm_head.weight".into(), head);
    });
    fixtures::edit_json(&folder.path().join("config.json"), |config| {
        config["tie_word_embeddings"] = json!(true);
        config["vocab_size"] = json!(16 * 384);
    });
    assert_eq!(open(folder.path(), &OpenOptions::default()).unwrap().config()["tie_word_embeddings"], false);
}

#[test]
fn dummy_weights_spread_tokens_over_the_experts_of_a_deep_model() {
    for name in ["qwen3-moe", "hybrid/qwen3-next"] {
        assert_dummy_weights_spread_tokens(name);
    }
}

fn assert_dummy_weights_spread_tokens(name: &str) {
    let deep = json!({
        "num_hidden_layers": 24, "layer_types": null, "num_experts": 16, "tie_word_embeddings": true,
        "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    });
    let model = open(&fixtures::path(name), &OpenOptions { dummy_weights: true, ..overriding(deep) }).unwrap();
    let prompt: Vec<u32> = (0..128).collect();
    let counts = &reference_rows(&model, &prompt, "counts")[0];
    assert!(counts.iter().all(|count| (4.0..=32.0).contains(count)), "16 each would be even: {counts:?}");

    let logits = reference_rows(&model, &prompt, "logits");
    let repeats = logits.iter().enumerate().filter(|(token, row)| row.iter().all(|&logit| logit <= row[*token]));
    assert!(repeats.count() < 16, "a sequence that repeats one token would stay with the same experts");
}
