//! What `w4a8` does beyond rounding: wider projections, balanced columns and calibration.

use std::collections::BTreeMap;
use std::iter::zip;
use std::path::Path;

use jumar_devices::{Encoding, Grouping, Role, Slab, Tensor};
use jumar_models::{Model, OpenOptions};
use jumar_tests::fixtures::{self, Expected};
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use super::quantized::tensors;
use super::tensors::{edit_numbers, edit_tensors, weights_file};
use super::{open, quantizing, reference_rows};

fn in_four_bits(folder: &Path) -> Model {
    open(folder, &quantizing("w4a8")).unwrap()
}

fn calibrated(name: &str, tokens: &[u32]) -> jumar_models::Result<TempDir> {
    let out = TempDir::new().unwrap();
    let source = fixtures::path(name);
    jumar_models::quantize_calibrated(source.to_str().unwrap(), &OpenOptions::default(), out.path(), tokens)?;
    Ok(out)
}

/// As a share of the length of `exact`.
fn distance(found: &[f32], exact: &[f32]) -> f32 {
    let squares: f32 = zip(found, exact).map(|(found, exact)| (found - exact).powi(2)).sum();
    (squares / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt()
}

/// What balancing must not change, by name: each matrix times the gain before it, and each down projection times the
/// up projection and its bias.
fn products(model: &Model) -> BTreeMap<String, Vec<f32>> {
    let source = model.weights().unwrap();
    let tensors = tensors(model);
    let find = |name: &str| tensors.iter().find(|tensor| &*tensor.name == name);
    let read = |tensor: &Tensor| source.read(tensor).unwrap().to_f32();
    let with_gain = |tensor: &Tensor| -> Vec<f32> {
        let layer = tensor.name.split('.').nth(2).unwrap();
        let norm = if tensor.name.contains(".mlp.") { "post_attention" } else { "input" };
        let gains = read(find(&format!("model.layers.{layer}.{norm}_layernorm.weight")).unwrap());
        zip(read(tensor), gains.iter().cycle()).map(|(weight, gain)| weight * gain).collect()
    };
    let mut products = BTreeMap::new();
    for tensor in tensors.iter().filter(|tensor| matches!(tensor.role, Role::Linear | Role::Expert | Role::Router)) {
        let name = tensor.name.to_string();
        if let Some(mlp) = name.strip_suffix("down_proj.weight") {
            let down = read(tensor);
            let inner = tensor.shape[1];
            let up = find(&format!("{mlp}up_proj.weight")).map(with_gain);
            let bias = find(&format!("{mlp}up_proj.bias")).map(read);
            for (index, right) in up.into_iter().chain(bias).enumerate() {
                let width = right.len() / inner;
                let dot =
                    |row: &[f32], column| zip(row, right.iter().skip(column).step_by(width)).map(|(a, b)| a * b).sum();
                let product =
                    down.chunks(inner).flat_map(|row| (0..width).map(move |column| -> f32 { dot(row, column) }));
                products.insert(format!("{name} {index}"), product.collect());
            }
        } else if !["up_proj", "o_proj", "out_proj"].iter().any(|word| name.contains(word)) {
            products.insert(name, with_gain(tensor));
        }
    }
    products
}

#[test]
fn keys_values_the_vocabulary_and_the_last_mlp_get_more_bits() {
    let model = in_four_bits(&fixtures::path("qwen3"));
    let source = model.weights().unwrap();
    for tensor in tensors(&model).iter().filter(|tensor| tensor.role != Role::Vector) {
        let is = |words: &[&str]| words.iter().any(|word| tensor.name.contains(word));
        let bits = match () {
            () if is(&["layers.1.mlp"]) => 8,
            () if is(&["k_proj", "v_proj", "embed_tokens", "lm_head"]) => 5,
            () => 4,
        };
        assert_eq!(source.encoding(tensor).unwrap().bits(), bits, "{}", tensor.name);
    }
}

/// With columns this uneven, a gain, a bias or a router that missed its factor would be far off.
#[test]
fn balancing_keeps_what_a_model_computes() {
    for name in ["forms/moe-mixed", "forms/llama-biases-linear-rope", "hybrid/qwen3-next-mixed-odd"] {
        let folder = fixtures::copy(name);
        edit_tensors(folder.path(), |tensors| {
            let projections = tensors.iter_mut().filter(|(name, it)| name.contains("_proj") && it.shape.len() > 1);
            for (_, tensor) in projections {
                assert_eq!(tensor.dtype, Dtype::BF16);
                let width = tensor.shape[tensor.shape.len() - 1];
                edit_numbers(tensor, |numbers| {
                    for number in numbers.chunks_mut(width).flat_map(|row| row.iter_mut().step_by(4)) {
                        *number /= 8.0;
                    }
                });
            }
        });
        let exact = open(folder.path(), &OpenOptions::default()).unwrap();
        let balanced = in_four_bits(folder.path());
        for ((tensor, found), exact) in zip(products(&balanced), products(&exact).values()) {
            assert!(distance(&found, exact) < 0.25, "{name}: {tensor} is off by {}", distance(&found, exact));
        }
        let gain = tensors(&exact).into_iter().find(|tensor| tensor.name.contains("input_layernorm")).unwrap();
        let [found, exact] = [balanced, exact].map(|model| model.weights().unwrap().read(&gain).unwrap().to_f32());
        assert!(distance(&found, &exact) > 0.3, "{name} was not balanced");
    }
}

/// Random weights give nearly even inputs, so calibration has little to find here. `bench/perplexity.py` measures it.
#[test]
fn dense_sparse_and_hybrid_models_can_be_calibrated() {
    for name in ["qwen3", "forms/moe-mixed", "hybrid/qwen3-next-mixed-odd"] {
        let folder = fixtures::path(name);
        let prompt = &Expected::of(name).prompt[..16];
        let saved = calibrated(name, &prompt.repeat(8)).unwrap();
        let [with, exact] = [saved.path(), &folder].map(|folder| open(folder, &OpenOptions::default()).unwrap());
        let [with, without, exact] =
            [with, in_four_bits(&folder), exact].map(|model| reference_rows(&model, prompt, "logits").concat());
        assert!(with != without && distance(&with, &exact) < 1.1 * distance(&without, &exact), "{name}");
    }
}

#[test]
fn an_expert_that_the_text_never_reaches_is_rounded_as_without_it() {
    let saved = calibrated("qwen3-moe", &[7; 128]).unwrap();
    let plain = in_four_bits(&fixtures::path("qwen3-moe"));
    let [with, without] =
        [&open(saved.path(), &OpenOptions::default()).unwrap(), &plain].map(|it| it.weights().unwrap());
    let mut downs = tensors(&plain);
    downs.retain(|tensor| tensor.name.contains("layers.0.mlp.experts") && tensor.name.contains("down_proj"));
    let reached = downs.iter().filter(|down| with.read(down).unwrap() != without.read(down).unwrap()).count();
    assert_eq!(reached, plain.config()["num_experts_per_tok"]);
}

#[test]
fn a_text_that_cannot_calibrate_is_refused() {
    assert!(calibrated("qwen3", &[7; 127]).unwrap_err().to_string().contains("at least 128"));
    assert!(calibrated("qwen3", &[9999; 128]).unwrap_err().to_string().contains("9999"));
}

#[test]
fn folders_of_release_0_1_keep_their_widths_numbers_and_scales() {
    for (name, bits) in [("released/w4a8", 4), ("released/w8a8", 8)] {
        let folder = fixtures::path(name);
        let model = open(&folder, &OpenOptions::default()).unwrap();
        let source = model.weights().unwrap();
        let bytes = std::fs::read(weights_file(&folder)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        for tensor in tensors(&model).iter().filter(|tensor| !matches!(tensor.role, Role::Vector | Role::Router)) {
            let stored = |suffix: &str| file.tensor(&format!("{}{suffix}", tensor.name)).map(|it| it.data().to_vec());
            let numbers = stored("").unwrap_or_else(|_| {
                let fields = |&byte: &u8| if bits == 4 { vec![byte & 15, byte >> 4] } else { vec![byte] };
                let packed = stored("_packed").unwrap();
                let rows = packed.chunks(packed.len() / tensor.shape[0]);
                let fields = rows.flat_map(|row| row.iter().flat_map(fields).take(tensor.shape[1]));
                fields.map(|field| field.wrapping_sub(1 << (bits - 1))).collect()
            });
            let scales = stored("_scale").unwrap();
            let scales = Slab::floats(model.graph().dtype, scales.len() / 2, 1, scales).to_f32();
            let slab = source.read(tensor).unwrap();
            assert!(slab.data == numbers && slab.scales == scales, "{name}: {}", tensor.name);
            let Encoding::Integer { bits: found, group, .. } = slab.encoding else { panic!("{}", slab.encoding) };
            assert!(found == bits && (bits == 4 || group == Grouping::Row), "{name}: {}", slab.encoding);
        }
    }
}
