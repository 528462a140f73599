//! GGUF files from llama.cpp's converter give the numbers that transformers computes from their dequantised weights.

mod bad_input;
mod tokenizers;

use std::path::PathBuf;

use jumar::{Engine, PlanOptions};
use jumar_devices::{Blocks, Encoding, Role, Slab, Tensor};
use jumar_models::{Model, OpenOptions};
use jumar_tests::emulator;
use jumar_tests::fixtures::{self, Expected};
use serde_json::{Value, json};

use super::quantized::tensors;
use super::served::{MAX_QUANTIZED_ERROR, cpu, npu, scores, split};
use super::{open, overriding, quantizing, reference_scores};

/// The file of a fixture, or its first part.
fn file(name: &str) -> PathBuf {
    let paths = fixtures::path(name).read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")).min().unwrap()
}

fn model(name: &str) -> Model {
    open(&file(name), &OpenOptions::default()).unwrap()
}

fn check_served(settings: &jumar::Settings, chosen: impl Fn(&str) -> bool) {
    for name in fixtures::group("gguf").into_iter().filter(|name| chosen(name)) {
        let expected = Expected::of(&name);
        let errors = expected.errors(&scores(&file(&name), settings, None, &expected.prompt));
        println!("{name}: {errors:?}");
        assert!(errors.median < MAX_QUANTIZED_ERROR, "{name}: {errors:?}");
    }
}

#[test]
fn every_family_gives_the_numbers_of_transformers_on_the_reference() {
    for name in fixtures::group("gguf") {
        let expected = Expected::of(&name);
        let errors = expected.errors(&reference_scores(&model(&name), &expected.prompt));
        assert!(errors.p95 < 1e-4, "{name}: {errors:?}");
    }
}

#[test]
fn every_family_runs_on_the_cpu_alone_and_over_two_ranks() {
    check_served(&cpu(), |_| true);
    check_served(&split(cpu(), false), |_| true);
    check_served(&split(cpu(), true), |name| name.contains("moe"));
}

#[test]
fn every_type_runs_on_emulated_npus() {
    emulator::isolated(&[("SOC", "Ascend310P3")], || check_served(&npu(), |name| name == "gguf/qwen3"));
    emulator::isolated(&[("SOC", "Ascend910B3"), ("DEVICES", "2")], || {
        check_served(&split(npu(), false), |name| name == "gguf/qwen3-moe-split");
    });
}

#[test]
fn every_type_keeps_its_exact_values_and_its_width() {
    let checksums: Value = jumar_models::read_json(&fixtures::path("gguf/qwen3/checksums.json")).unwrap();
    let model = model("gguf/qwen3");
    let source = model.weights().unwrap();
    let mut encodings = Vec::new();
    for tensor in tensors(&model) {
        let slab = source.read(&tensor).unwrap();
        let terms = (1u32..).zip(slab.to_f32()).map(|(place, number)| place.wrapping_mul((number + 0.0).to_bits()));
        assert_eq!(checksums[&*tensor.name], terms.fold(0, u32::wrapping_add), "{}", tensor.name);
        if tensor.role != Role::Vector && !encodings.contains(&slab.encoding) {
            encodings.push(slab.encoding);
        }
    }
    let mut widths: Vec<_> = encodings.iter().map(|encoding| encoding.bits()).collect();
    widths.sort_unstable();
    assert_eq!(widths, [2, 3, 4, 4, 4, 4, 4, 4, 5, 5, 5, 6, 8]);
}

/// A device may keep only the units, and what they are multiplied by.
fn assert_units_fit(slab: &Slab) {
    let Encoding::Blocks(Blocks { group, run: Some(run), .. }) = slab.encoding else { return };
    let groups = slab.encoding.groups(slab.columns);
    let runs = slab.encoding.runs(slab.columns);
    assert_eq!(slab.units.len(), slab.rows * runs);
    for (side, numbers) in [&slab.scales, &slab.offsets].into_iter().enumerate() {
        for (index, &number) in numbers.iter().enumerate() {
            let unit = slab.units[index / groups * runs + index % groups * group / run][side];
            assert_eq!(f32::from((number / unit) as i8) * unit, number);
        }
    }
}

#[test]
fn a_rectangle_that_cuts_blocks_holds_the_same_numbers_as_the_whole_tensor() {
    let mut random = fastrand::Rng::with_seed(9);
    for name in fixtures::group("gguf") {
        let model = model(&name);
        let source = model.weights().unwrap();
        for tensor in tensors(&model) {
            let [height, width] = tensor.shape;
            let whole = source.read(&tensor).unwrap().to_f32();
            for _ in 0..4 {
                let mut range = |length: usize, step: usize| {
                    let start = random.usize(0..length / step);
                    start * step..random.usize(start + 1..=length / step) * step
                };
                let step = if tensor.role == Role::Vector { 1 } else { 16 };
                let part = Tensor { rows: range(height, 1), columns: range(width, step), ..tensor.clone() };
                let wanted = part.rows.clone().flat_map(|row| &whole[row * width..][part.columns.clone()]);
                source.page_in(&part);
                let slab = source.read(&part).unwrap();
                assert!(slab.to_f32().iter().eq(wanted), "{name}: {part:?}");
                assert_eq!(slab.encoding, source.encoding(&part).unwrap());
                assert_units_fit(&slab);
            }
            assert!(source.read(&Tensor { rows: height..height, ..tensor }).unwrap().data.is_empty());
        }
    }
}

#[test]
fn a_share_that_is_too_fine_is_named() {
    let down = Tensor::whole("model.layers.0.mlp.down_proj.weight", Role::Linear, [256, 256]);
    let error = model("gguf/qwen3").weights().unwrap().encoding(&Tensor { columns: 8..16, ..down }).unwrap_err();
    assert!(["ffn_down", "--tensor-parallel-size"].iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn the_context_the_end_tokens_and_the_sampling_defaults_come_from_the_file() {
    let qwen3 = model("gguf/qwen3");
    assert_eq!((qwen3.context(), qwen3.end_tokens()), (2048, &[370, 368][..]));
    assert_eq!(qwen3.generation_config()["temperature"], 0.6);
    assert_eq!(qwen3.generation_config()["top_k"], 20);
    assert_eq!(model("gguf/llama-floats-linear").context(), 8192);
}

#[test]
fn overrides_and_quantising_apply_as_to_a_folder() {
    let shorter = open(&file("gguf/qwen3"), &overriding(json!({"num_hidden_layers": 1}))).unwrap();
    assert!(shorter.graph().layers() == 1 && shorter.weights().is_ok());

    let floats = open(&file("gguf/llama-floats-linear"), &quantizing("w8a8")).unwrap();
    let projection = tensors(&floats).into_iter().find(|tensor| tensor.role == Role::Linear).unwrap();
    assert_eq!(floats.weights().unwrap().encoding(&projection).unwrap().bits(), 8);

    assert!(open(&file("gguf/qwen3"), &quantizing("GGUF")).is_ok());
    assert!(open(&file("gguf/qwen3"), &quantizing("w4a8")).unwrap_err().to_string().contains("drop the flag"));
}

#[test]
fn a_model_is_named_by_any_of_its_parts_or_by_its_folder_and_a_tag() {
    let folder = fixtures::path("gguf/qwen3-moe-split");
    for path in [folder.join("model-00002-of-00002.gguf"), format!("{}:model", folder.display()).into()] {
        assert_eq!(open(&path, &OpenOptions::default()).unwrap().location().path(), file("gguf/qwen3-moe-split"));
    }
    let error = open(&folder, &OpenOptions::default()).unwrap_err().to_string();
    assert!(error.contains("MODEL:Q4_K_M") && error.contains("model-00001-of-00002.gguf"), "{error}");
}

#[test]
fn a_plan_counts_each_tensor_at_its_own_width() {
    let plan = Engine::builder(file("gguf/qwen3")).settings(cpu()).plan(&PlanOptions::default()).unwrap();
    let row = plan.lines().skip_while(|line| !line.contains("KV tokens")).nth(1).unwrap();
    let [_, _, size, "KiB", ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{row}") };
    let ratio = size.parse::<f64>().unwrap() * 1024.0 / file("gguf/qwen3").metadata().unwrap().len() as f64;
    assert!((0.9..1.2).contains(&ratio), "{row}");
}
