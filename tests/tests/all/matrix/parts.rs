//! Adapters and draft heads with random weights, for the fixtures that have none of their own.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use jumar_devices::{DType, Slab};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tempfile::TempDir;

const RANK: usize = 4;

/// An adapter for every projection of the model in `folder`, but for those of its experts and its tower.
pub fn adapter(model: &Path, seed: u64) -> TempDir {
    let bytes = fs::read(model.join("model.safetensors")).unwrap();
    let mut shapes = Vec::new();
    for (name, tensor) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        if let (Some(module), &[rows, columns]) = (name.strip_suffix(".weight"), tensor.shape())
            && module.contains("_proj")
            && !module.contains(".experts.")
        {
            shapes.push((format!("base_model.model.{module}.lora_A.weight"), vec![RANK, columns]));
            shapes.push((format!("base_model.model.{module}.lora_B.weight"), vec![rows, RANK]));
        }
    }
    shapes.sort();
    let config = json!({ "peft_type": "LORA", "r": RANK, "lora_alpha": 1, "target_modules": "all-linear" });
    save(["adapter_config.json", "adapter_model.safetensors"], &config, &shapes, seed)
}

/// An EAGLE-3 head for a model of that width, with the fixtures' vocabulary.
pub fn eagle3(hidden: usize) -> TempDir {
    let layer = [
        ("hidden_norm", vec![hidden]),
        ("input_layernorm", vec![hidden]),
        ("post_attention_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![512, 2 * hidden]),
        ("self_attn.k_proj", vec![128, 2 * hidden]),
        ("self_attn.v_proj", vec![128, 2 * hidden]),
        ("self_attn.o_proj", vec![hidden, 512]),
        ("mlp.gate_proj", vec![64, hidden]),
        ("mlp.up_proj", vec![64, hidden]),
        ("mlp.down_proj", vec![hidden, 64]),
    ];
    let around = [("fc", vec![hidden, 2 * hidden]), ("norm", vec![hidden]), ("lm_head", vec![384, hidden])];
    let layer = layer.map(|(name, shape)| (format!("midlayer.{name}.weight"), shape));
    let around = around.map(|(name, shape)| (format!("{name}.weight"), shape));
    let config = json!({
        "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1, "vocab_size": 384,
        "hidden_size": hidden, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 128, "eagle_config": { "eagle_aux_hidden_state_layer_ids": [0, 1] },
    });
    save(["config.json", "model.safetensors"], &config, &[&layer[..], &around].concat(), 0)
}

fn save(files: [&str; 2], config: &serde_json::Value, shapes: &[(String, Vec<usize>)], seed: u64) -> TempDir {
    let mut rng = Rng::with_seed(seed);
    let mut random = |shape: &[usize]| {
        let size = 2.0 / (shape[shape.len() - 1] as f32).sqrt();
        let numbers = Vec::from_iter((0..shape.iter().product()).map(|_: usize| size * (2.0 * rng.f32() - 1.0)));
        Slab::from_f32(&numbers, 1, DType::BF16).data
    };
    let data = Vec::from_iter(shapes.iter().map(|(_, shape)| random(shape)));
    let tensors = shapes.iter().zip(&data);
    let views = tensors.map(|((name, shape), data)| (name, TensorView::new(Dtype::BF16, shape.clone(), data).unwrap()));
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(files[0]), config.to_string()).unwrap();
    fs::write(folder.path().join(files[1]), safetensors::serialize(views, None).unwrap()).unwrap();
    folder
}
