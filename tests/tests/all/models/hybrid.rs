//! The checkpoints of the families with gated delta nets.

use jumar_devices::quantize::Scheme;
use jumar_devices::{Op, Store};
use jumar_models::OpenOptions;
use jumar_tests::fixtures::{self, Expected};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::forms::assert_exact;
use super::tensors::{Tensors, edit_numbers, edit_tensors};
use super::{open, overriding, reference_rows, reference_scores};

/// It has a vision tower, and so a nested config.
const NESTED: &str = "hybrid/qwen3.5-moe-fused-odd";

fn rename(tensors: &mut Tensors, from: &str, to: &str) {
    *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (name.replacen(from, to, 1), tensor)).collect();
}

#[test]
fn every_family_and_format_gives_the_numbers_of_transformers_on_the_reference() {
    for name in [fixtures::group("hybrid"), fixtures::group("hybrid-quantized")].concat() {
        assert_exact(&open(&fixtures::path(&name), &OpenOptions::default()).unwrap(), &name);
    }
}

#[test]
fn a_text_model_is_found_under_either_name_whatever_its_config_says() {
    for (name, from, to) in [
        (NESTED, "model.language_model.", "model."),
        ("hybrid/qwen3.5-text-yarn-odd", "model.", "model.language_model."),
    ] {
        let folder = fixtures::copy(name);
        edit_tensors(folder.path(), |tensors| rename(tensors, from, to));
        assert_exact(&open(folder.path(), &OpenOptions::default()).unwrap(), name);
    }
}

#[test]
fn a_model_without_its_head_gives_the_same_last_rows() {
    let folder = fixtures::copy(NESTED);
    edit_tensors(folder.path(), |tensors| {
        tensors.remove("lm_head.weight");
        rename(tensors, "model.", "");
    });
    let headless = open(folder.path(), &overriding(json!({"architectures": ["Qwen3_5MoeModel"]}))).unwrap();
    let whole = open(&fixtures::path(NESTED), &OpenOptions::default()).unwrap();
    assert!(headless.pooling().is_some());
    assert_eq!(reference_rows(&headless, &[1, 2, 3], "norm"), reference_rows(&whole, &[1, 2, 3], "norm"));
}

/// MLX adds the 1 to the gains that it stores, and no shape tells.
#[test]
fn a_conversion_for_mlx_is_refused() {
    let folder = fixtures::copy(NESTED);
    edit_tensors(folder.path(), |tensors| rename(tensors, "model.language_model.", "language_model.model."));
    let error = open(folder.path(), &OpenOptions::default()).unwrap().weights().err().unwrap().to_string();
    assert!(error.contains("has no tensor `model.embed_tokens.weight`"), "{error}");
}

/// A gate of zeros halves what attention gives.
#[test]
fn attention_without_a_gate_is_attention_whose_gate_is_constant() {
    const ATTENTION: &str = "model.language_model.layers.1.self_attn";
    /// One head's rows of `q_proj`, in bf16.
    const HEAD_BYTES: usize = 20 * 37 * 2;
    let [gated, ungated] = [(); 2].map(|()| fixtures::copy(NESTED));
    edit_tensors(gated.path(), |tensors| {
        let q = tensors.get_mut(&format!("{ATTENTION}.q_proj.weight")).unwrap();
        for gate in q.data.chunks_mut(HEAD_BYTES).skip(1).step_by(2) {
            gate.fill(0);
        }
    });
    edit_tensors(ungated.path(), |tensors| {
        let q = tensors.get_mut(&format!("{ATTENTION}.q_proj.weight")).unwrap();
        q.data = q.data.chunks(HEAD_BYTES).step_by(2).flatten().copied().collect();
        q.shape[0] /= 2;
        let o = tensors.get_mut(&format!("{ATTENTION}.o_proj.weight")).unwrap();
        edit_numbers(o, |numbers| numbers.iter_mut().for_each(|number| *number /= 2.0));
    });
    let scores = |folder: TempDir, has_gate: bool| {
        let model = open(folder.path(), &overriding(json!({"attn_output_gate": has_gate}))).unwrap();
        reference_scores(&model, &[5, 6, 7, 8])
    };
    assert_eq!(scores(gated, true), scores(ungated, false));
}

#[test]
fn overrides_reach_the_text_model_from_either_level() {
    let name = "hybrid/qwen3.5-text-yarn-odd";
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512});
    let stretched = open(&fixtures::path(name), &OpenOptions::default()).unwrap().graph().rope;
    let settings = json!({"rope_parameters": yarn, "rope_theta": 500, "num_hidden_layers": 2});
    for overrides in [json!({"text_config": settings}), settings] {
        let model = open(&fixtures::path(NESTED), &overriding(overrides)).unwrap();
        assert_eq!((model.graph().rope, model.graph().layers()), (stretched.clone(), 2));
        assert!(model.weights().is_ok());
    }
}

#[test]
fn an_interval_stands_for_the_list_of_layers_and_a_quarter_of_each_head_turns() {
    let older = |interval: Value| {
        let folder = fixtures::copy("hybrid/qwen3-next");
        fixtures::edit_json(&folder.path().join("config.json"), |config| {
            config.retain(|key, _| !["layer_types", "rope_parameters", "partial_rotary_factor"].contains(&&**key));
            config["num_hidden_layers"] = json!(8);
            config.insert("full_attention_interval".into(), interval);
        });
        let graph = open(folder.path(), &OpenOptions::default()).unwrap().graph();
        let attending = graph.nodes.iter().filter(|node| matches!(node.op, Op::Attention { .. }));
        let states = graph.stores.iter().filter(|store| matches!(store, Store::PerSequence(_))).count();
        (attending.filter_map(|node| node.layer).collect::<Vec<_>>(), states, graph.rope.width())
    };
    assert_eq!(older(Value::Null), (vec![3, 7], 12, 64));
    assert_eq!(older(json!(2)), (vec![1, 3, 5, 7], 8, 64));
}

#[test]
fn a_config_that_cannot_be_computed_is_refused_by_its_key() {
    for (key, value) in [
        ("layer_types", json!(["linear_attention", "sliding_attention", "full_attention"])),
        ("layer_types", json!(["full_attention"])),
        ("num_hidden_layers", json!(1)),
        ("linear_num_value_heads", json!(8)),
        ("linear_conv_kernel_dim", json!(1)),
        ("linear_key_head_dim", json!(0)),
        ("partial_rotary_factor", json!(0.25)),
        ("partial_rotary_factor", json!(2)),
        ("output_gate_type", json!("gelu")),
        ("text_config", json!(7)),
    ] {
        let error = open(&fixtures::path(NESTED), &overriding(json!({key: value}))).unwrap_err().to_string();
        assert!(error.contains(&format!("`{key}`")), "{error}");
    }
}

#[test]
fn a_tensor_that_does_not_fit_is_named_as_the_file_names_it() {
    for (overrides, tensor) in [
        (json!({"linear_value_head_dim": 6}), "language_model.layers.0.linear_attn.in_proj_qkv.weight`"),
        (json!({"linear_conv_kernel_dim": 4}), "conv1d.weight`"),
        (json!({"attn_output_gate": false}), "q_proj.weight`"),
        (json!({"shared_expert_intermediate_size": 0}), "shared_expert.down_proj.weight` has no place"),
    ] {
        let error = open(&fixtures::path(NESTED), &overriding(overrides)).unwrap().weights().err().unwrap().to_string();
        assert!(error.contains(tensor), "{error}");
    }
}

#[test]
fn a_quantised_copy_keeps_the_names_the_vision_tower_and_the_draft_head() {
    let source = fixtures::copy(NESTED);
    let mut original = Tensors::new();
    edit_tensors(source.path(), |tensors| {
        tensors.insert("mtp.fc.weight".into(), tensors["lm_head.weight"].clone());
        original.clone_from(tensors);
    });
    std::fs::write(source.path().join("preprocessor_config.json"), "{}").unwrap();
    let out = TempDir::new().unwrap();
    let longer = overriding(json!({"max_position_embeddings": 4096}));
    jumar_models::quantize(source.path().to_str().unwrap(), &longer, out.path(), Scheme::W8A8).unwrap();

    edit_tensors(out.path(), |saved| {
        for (name, tensor) in original.iter().filter(|(name, _)| !name.contains(".experts.")) {
            assert_eq!(saved[name].shape, tensor.shape, "{name}");
            let is_copied = ["visual", "mtp", "norm", "conv1d", "in_proj_a"].iter().any(|part| name.contains(part));
            assert!(!is_copied || saved[name].data == tensor.data, "{name}");
        }
    });
    assert!(out.path().join("preprocessor_config.json").is_file());
    let config: Value = jumar_models::read_json(&out.path().join("config.json")).unwrap();
    assert_eq!(config["text_config"]["max_position_embeddings"], 4096);
    assert_eq!([&config["model_type"], &config["text_config"]["model_type"]], ["qwen3_5_moe", "qwen3_5_moe_text"]);
    let expected = Expected::of(NESTED);
    let saved = open(out.path(), &OpenOptions::default()).unwrap();
    assert!(expected.errors(&reference_scores(&saved, &expected.prompt)).median < 0.1);
}
