//! Folders as people really have them: untidy ones load, and wrong ones are refused with the cause.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use jumar_models::{Model, OpenOptions};
use jumar_tests::fixtures::{self, edit_json};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tensors::{Tensors, edit_tensors, weights_file};
use super::{open, overriding};

const SHARDED: &str = "forms/qwen2-f16-sharded";
const INDEX: &str = "model.safetensors.index.json";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 1872640\n";

/// Opens a folder and reads all its weights.
fn load(folder: &Path, options: &OpenOptions) -> Result<Model, String> {
    let model = open(folder, options).map_err(|error| error.to_string())?;
    let source = model.weights().map_err(|error| error.to_string())?;
    let mut tensors = model.graph().weights.into_iter().flat_map(|weight| weight.parts);
    tensors.try_for_each(|tensor| source.read(&tensor).map(drop)).map_err(|error| error.to_string())?;
    Ok(model)
}

fn changed(name: &str, change: impl FnOnce(&Path)) -> Result<Model, String> {
    let folder = fixtures::copy(name);
    change(folder.path());
    load(folder.path(), &OpenOptions::default())
}

#[track_caller]
fn refused(name: &str, words: &[&str], change: impl FnOnce(&Path)) {
    let error = changed(name, change).map(drop).expect_err(words[0]);
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not all in: {error}");
}

#[track_caller]
fn refused_tensors(name: &str, words: &[&str], edit: impl FnOnce(&mut Tensors)) {
    refused(name, words, |folder| edit_tensors(folder, edit));
}

/// Sets the value at a JSON pointer, whose last key may be new.
fn set(path: &Path, pointer: &str, value: Value) {
    edit_json(path, |object| {
        let mut json = Value::Object(object.clone());
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        json.pointer_mut(parent).unwrap()[key] = value;
        *object = json.as_object().unwrap().clone();
    });
}

#[test]
fn a_setting_that_we_do_not_compute_or_that_misfits_the_weights_is_named() {
    for (name, overrides, word) in [
        ("qwen3", json!({"architectures": ["GPT2LMHeadModel"]}), "GPT2LMHeadModel"),
        ("qwen3", json!({"architectures": null, "model_type": "mamba"}), "mamba"),
        ("qwen3", json!({"hidden_act": "gelu"}), "gelu"),
        ("qwen3", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        ("qwen3", json!({"rope_scaling": {"factor": 2}}), "rope_type"),
        ("qwen3", json!({"rope_scaling": {"rope_type": "linear", "factor": 0}}), "factor"),
        ("qwen3", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("qwen3", json!({"layer_types": ["linear_attention"]}), "linear_attention"),
        ("qwen3-moe", json!({"use_sliding_window": true, "sliding_window": 64}), "sliding_window"),
        ("qwen3", json!({"is_causal": false}), "is_causal"),
        ("qwen3-moe", json!({"attention_chunk_size": 64}), "attention_chunk_size"),
        ("qwen3", json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config"),
        ("qwen3", json!({"rope_parameters": {"rope_type": "default", "rope_dim": 64}}), "rope_dim"),
        ("forms/llama3-f32", json!({"logit_scale": 0.5}), "logit_scale"),
        ("qwen3", json!({"hidden_size": null}), "hidden_size"),
        ("qwen3", json!({"hidden_size": "128"}), "hidden_size"),
        ("qwen3", json!({"num_hidden_layers": 1e9}), "num_hidden_layers"),
        ("qwen3", json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ("qwen3", json!({"head_dim": 127}), "head_dim"),
        ("qwen3-moe", json!({"num_experts_per_tok": 9}), "num_experts_per_tok"),
        ("qwen3", json!({"intermediate_size": 512}), "gate_proj.weight` has the shape [256, 128]"),
        ("qwen3", json!({"num_hidden_layers": 3}), "no tensor `model.layers.2."),
        ("qwen3", json!({"attention_bias": true}), "no tensor `model.layers.0.self_attn.q_proj.bias"),
        ("qwen3", json!({"architectures": ["LlamaForCausalLM"]}), "k_norm"),
        (SHARDED, json!({"architectures": ["LlamaForCausalLM"]}), "k_proj.bias"),
        (SHARDED, json!({"tie_word_embeddings": false}), "lm_head.weight"),
        ("forms/moe-fused-odd", json!({"moe_intermediate_size": 20}), "gate_up_proj"),
        ("quantized/fp8-dense", json!({"quantization_config": null}), "F8_E4M3"),
        ("qwen3", json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
        ("qwen3", json!({"quantization_config": {"load_in_8bit": true}}), "bitsandbytes"),
    ] {
        let error = load(&fixtures::path(name), &overriding(overrides)).map(drop).expect_err(word);
        assert!(error.contains(word), "{word} is not in: {error}");
    }
}

#[test]
fn settings_without_effect_are_accepted() {
    for overrides in [
        json!({"sliding_window": 16, "max_window_layers": 0, "layer_types": null}),
        json!({"use_sliding_window": true, "sliding_window": 16}),
        json!({"use_sliding_window": true, "sliding_window": 2048, "max_window_layers": 0, "layer_types": null}),
        json!({"head_dim": null, "hidden_size": 128.0, "architectures": null, "quantization_config": {}}),
        json!({"architectures": ["FSDPQwen3ForCausalLM"]}),
        json!({"tie_word_embeddings": true}),
        json!({"num_hidden_layers": 1}),
        json!({"is_causal": true, "per_layer_config": {}, "logit_scale": 1, "layer_types": ["attention", "attention"]}),
    ] {
        load(&fixtures::path("qwen3"), &overriding(overrides)).unwrap();
    }
}

#[test]
fn a_scheme_that_we_do_not_compute_is_named() {
    const GROUP: &str = "/config_groups/group_0";
    for (name, pointer, value, word) in [
        ("compressed-w8a8-moe", format!("{GROUP}/input_activations/num_bits"), json!(4), "W8A4"),
        ("compressed-w8a8-moe", format!("{GROUP}/weights/num_bits"), json!(4), "beyond the 4 bits"),
        ("compressed-w8a8-moe", format!("{GROUP}/weights/type"), json!("float"), "config_groups"),
        ("compressed-fp8-moe", format!("{GROUP}/weights/num_bits"), json!(4), "FP4"),
        ("compressed-w4a16-moe", format!("{GROUP}/weights/actorder"), json!("group"), "activation order"),
        ("compressed-w4a16-moe", format!("{GROUP}/weights/group_size"), json!(32), "weight_scale"),
        ("compressed-w4a16-moe", format!("{GROUP}/weights/actorder"), json!("GROUP"), "activation order"),
        ("compressed-w4a16-moe", format!("{GROUP}/weights/type"), json!("codebook"), "codebook"),
        ("compressed-w4a16-moe", format!("{GROUP}/weights/num_bits"), json!(3), "3 bits"),
        ("compressed-fp8-moe", format!("{GROUP}/weights/scale_dtype"), json!("torch.uint8"), "scale_dtype"),
        ("compressed-w4a16-moe", "/config_groups".into(), json!({"NVFP4": ["Linear"]}), "NVFP4"),
        ("compressed-w4a16-moe", "/moe_sparsity_config".into(), json!({"method": "prune"}), "pruned experts"),
        ("compressed-w4a16-moe", "/format".into(), json!("marlin-24"), "marlin-24"),
        ("compressed-w8a8-moe", "/sparsity_config".into(), json!({"format": "sparse-24-bitmask"}), "sparse"),
        ("compressed-w8a8-moe", "/kv_cache_scheme".into(), json!({"num_bits": 8}), "KV cache"),
        ("compressed-w8a8-moe", "/transform_config".into(), json!({"config_groups": {}}), "rotations"),
        ("fp8-moe", "/fmt".into(), json!("e5m2"), "e5m2"),
        ("fp8-moe", "/weight_block_size".into(), json!([128, 0]), "weight_block_size"),
        ("awq-moe", "/version".into(), json!("gemv"), "gemv"),
        ("gptq-int4-moe", "/bits".into(), json!(3), "3 bits"),
        ("gptq-int4-moe", "/desc_act".into(), json!(true), "desc_act"),
    ] {
        let pointer = format!("/quantization_config{pointer}");
        refused(&format!("quantized/{name}"), &[word], |folder| set(&folder.join("config.json"), &pointer, value));
    }
    for (key, value) in [("/model.layers.0.mlp.up_proj.weight", "W4A4_FLATQUANT_DYNAMIC"), ("/kv_cache_type", "C8")] {
        let change = |folder: &Path| set(&folder.join("quant_model_description.json"), key, json!(value));
        refused("quantized/modelslim-static-dense", &[value], change);
    }
}

#[test]
fn a_missing_or_wrong_tensor_is_named() {
    for (name, tensor) in [
        ("qwen3-moe", "model.layers.1.mlp.experts.5.up_proj.weight"),
        ("quantized/modelslim-static-dense", "model.layers.0.mlp.up_proj.deq_scale"),
        ("quantized/modelslim-dynamic-moe", "model.layers.0.mlp.experts.2.up_proj.weight_scale"),
        ("quantized/compressed-w8a8-dense", "model.layers.0.mlp.up_proj.weight_scale"),
        ("quantized/compressed-w4a16-dense", "model.layers.0.mlp.up_proj.weight_zero_point"),
        ("quantized/fp8-dense", "model.layers.0.mlp.up_proj.weight_scale_inv"),
        ("quantized/awq-dense", "model.layers.0.mlp.up_proj.qzeros"),
        ("quantized/gptq-int8-dense", "model.layers.0.mlp.up_proj.scales"),
    ] {
        refused_tensors(name, &[tensor, "no tensor"], |tensors| drop(tensors.remove(tensor)));
        refused_tensors(name, &[tensor, "shape"], |tensors| {
            let tensor = tensors.get_mut(tensor).unwrap();
            tensor.shape[0] *= 3;
            tensor.data = tensor.data.repeat(3);
        });
    }
    let first = |tensors: &mut Tensors, end: &str, change: fn(&mut Vec<u8>)| {
        change(&mut tensors.iter_mut().find(|(name, _)| name.ends_with(end)).unwrap().1.data);
    };
    refused_tensors("quantized/gptq-int4-dense", &["activation order"], |it| {
        first(it, "g_idx", |data| data.rotate_left(4))
    });
    refused_tensors("quantized/awq-dense", &["not finite"], |it| first(it, "scales", |data| data.fill(0xff)));
    let asymmetric = |it: &mut Tensors| first(it, "weight_offset", |data| data.fill(0x40));
    refused_tensors("quantized/modelslim-dynamic-dense", &["weight_offset"], asymmetric);
    let uncancelled = |it: &mut Tensors| first(it, "up_proj.bias", |data| data.fill(0));
    refused_tensors("quantized/modelslim-shifted-qwen2", &["post_attention_layernorm.bias"], uncancelled);
    let undescribed = |folder: &Path| fs::remove_file(folder.join("quant_model_description.json")).unwrap();
    refused("quantized/modelslim-dynamic-dense", &["I8", "quantised"], undescribed);
    refused("qwen3", &["num_hidden_layers"], |folder| set(&folder.join("config.json"), "/num_hidden_layers", json!(1)));
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let rewrite = |change: fn(Vec<u8>) -> Vec<u8>| {
        move |folder: &Path| fs::write(weights_file(folder), change(fs::read(weights_file(folder)).unwrap())).unwrap()
    };
    let file = "model.safetensors";
    refused("qwen3", &[file, "truncated"], rewrite(|bytes| bytes[..100_000].to_vec()));
    refused("qwen3", &[file, "truncated"], rewrite(|bytes| bytes[..100].to_vec()));
    refused("qwen3", &[file, "truncated"], rewrite(|_| Vec::new()));
    refused("qwen3", &[file, "git lfs pull"], rewrite(|_| LFS_POINTER.into()));
    refused("qwen3", &[file, "not a safetensors file"], rewrite(|_| "<html>Please log in</html>".into()));
    refused("qwen3", &[file, "header"], rewrite(|bytes| [&bytes[..20], &[0; 9], &bytes[29..]].concat()));
    for (other, word) in [("model.gguf", "GGUF"), ("pytorch_model.bin", "pickles"), ("x", "--load-format dummy")] {
        refused("qwen3", &[word], |folder| fs::rename(folder.join(file), folder.join(other)).unwrap());
    }
    for config in ["config.json", "generation_config.json"] {
        refused("qwen3", &[config, "git lfs pull"], |folder| fs::write(folder.join(config), LFS_POINTER).unwrap());
        refused("qwen3", &[config, "line 2"], |folder| fs::write(folder.join(config), "{\n\"a\" 1}").unwrap());
    }
    refused("qwen3", &["config.json", "missing"], |folder| fs::remove_file(folder.join("config.json")).unwrap());

    let shard = "model-00002-of-00002.safetensors";
    for lost in [&[shard][..], &[shard, INDEX]] {
        refused(SHARDED, &[shard, "missing"], |folder| {
            for file in lost {
                fs::remove_file(folder.join(file)).unwrap();
            }
        });
    }
    refused(SHARDED, &["is also in"], |folder| {
        fs::remove_file(folder.join(INDEX)).unwrap();
        fs::copy(folder.join(shard), folder.join("backup.safetensors")).unwrap();
    });
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder_but_links_work() {
    let outside = fixtures::path("qwen3").join("model.safetensors");
    for file in [outside.to_str().unwrap(), "../model.safetensors", "a/../../model.safetensors", ""] {
        let change = |folder: &Path| set(&folder.join(INDEX), "/weight_map/model.norm.weight", json!(file));
        refused(SHARDED, &["not a file in its folder"], change);
    }
    let links = TempDir::new().unwrap();
    for entry in fixtures::path(SHARDED).read_dir().unwrap().flatten() {
        symlink(entry.path(), links.path().join(entry.file_name())).unwrap();
    }
    load(links.path(), &OpenOptions::default()).unwrap();
}

#[test]
fn json_loads_with_a_byte_order_mark_and_crlf() {
    let clean = load(fixtures::copy(SHARDED).path(), &OpenOptions::default()).unwrap();
    assert_eq!(clean.end_tokens(), [370, 368]);
    let encodings: [fn(&str) -> Vec<u8>; 2] =
        [|text| text.into(), |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect()];
    for encode in encodings {
        let saved = changed(SHARDED, |folder| {
            for path in ["config.json", "generation_config.json", INDEX].map(|file| folder.join(file)) {
                let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
                fs::write(path, encode(&text)).unwrap();
            }
        });
        assert!(saved.is_ok_and(|saved| saved.graph() == clean.graph() && saved.end_tokens() == clean.end_tokens()));
    }
}

#[test]
fn the_nan_and_infinity_that_python_writes_matter_only_where_they_are_read() {
    let adding = |members: &'static str| {
        move |folder: &Path| {
            let text = fs::read_to_string(folder.join("config.json")).unwrap();
            let text = format!("{}, {members}}}", text.trim_end().strip_suffix('}').unwrap());
            fs::write(folder.join("config.json"), text).unwrap();
        }
    };
    let model = changed("qwen3", adding(r#""note": "a \" NaN", "limits": [NaN, -Infinity, Infinity]"#)).unwrap();
    assert_eq!(model.config()["note"], "a \" NaN");
    refused("qwen3", &["rms_norm_eps", "NaN"], adding(r#""rms_norm_eps": NaN"#));
}

#[test]
fn leftovers_in_a_folder_are_passed_over() {
    changed("forms/qwen3-yarn", |folder| {
        edit_tensors(folder, |tensors| {
            let table = tensors.remove("model.embed_tokens.weight").unwrap();
            tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), table.clone());
            tensors.insert("lm_head.weight".into(), table);
        });
        fs::copy(fixtures::path(SHARDED).join(INDEX), folder.join(INDEX)).unwrap();
        fs::write(folder.join("adapter_model.safetensors"), "other").unwrap();
        fs::remove_file(folder.join("generation_config.json")).unwrap();
    })
    .unwrap();
}

#[test]
fn a_tensor_without_a_place_is_refused_wherever_it_stands() {
    let adding = |name: &'static str| {
        move |tensors: &mut Tensors| {
            tensors.insert(name.into(), tensors["model.norm.weight"].clone());
        }
    };
    for name in ["model.embed_norm.weight", "model.language_model.layers.0.scale", "lm_head.bias", "projector.weight"] {
        refused_tensors("qwen3", &[name, "has no place"], adding(name));
    }
    refused_tensors("embedding/qwen3", &["`layers.2.scale`", "beyond the 2 layers"], |tensors| {
        tensors.insert("layers.2.scale".into(), tensors["norm.weight"].clone());
    });
    for name in ["score.weight", "v_head.summary.bias", "model.rotary_emb.inv_freq"] {
        changed("qwen3", |folder| edit_tensors(folder, adding(name))).unwrap();
    }
}

/// Any value anywhere in a config or a header either loads or is refused.
#[test]
fn damage_at_random_never_panics() {
    let odd = json!([null, true, -1, 0, 1, 3, 0.5, 1e300, 4096, "", "é\n", [], [0], [1, 1], {}, {"rope_type": "yarn"}]);
    let mut random = fastrand::Rng::with_seed(9);
    for name in ["forms/moe-mixed", "forms/qwen3-yarn", "quantized/compressed-w4a16-dense", "quantized/gptq-int4-dense"]
    {
        let folder = fixtures::copy(name);
        let config = folder.path().join("config.json");
        let weights = weights_file(folder.path());
        let settings: Value = jumar_models::read_json(&config).unwrap();
        let bytes = fs::read(&weights).unwrap();
        let header = usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
        for round in 0..120 {
            let mut settings = settings.clone();
            let mut bytes = bytes.clone();
            if round % 3 == 0 {
                bytes[random.usize(..header)] = random.digit(10) as u8;
            } else {
                let mut place = &mut settings;
                while let Some(keys) = place.as_object().map(|object| object.keys().cloned().collect::<Vec<_>>()) {
                    let nested = keys.iter().find(|key| place[key].is_object()).filter(|_| random.bool());
                    let Some(key) = nested.or(random.choice(&keys)) else { break };
                    place = &mut place[key];
                }
                *place = random.choice(odd.as_array().unwrap()).unwrap().clone();
            }
            fs::write(&config, settings.to_string()).and(fs::write(&weights, bytes)).unwrap();
            let error = open(folder.path(), &OpenOptions::default()).and_then(|model| model.weights()).err();
            assert!(error.is_none_or(|error| !error.to_string().contains('\n')), "a message is one line");
        }
    }
}
