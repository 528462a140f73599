//! The checkpoints with vision towers.

use jumar::{Engine, ExecutionMode, PlanOptions, Settings, Switch};
use jumar_devices::cpu::{self, Cpu};
use jumar_devices::quantize::Scheme;
use jumar_devices::reference::Reference;
use jumar_devices::{Encoding, Role, Topology};
use jumar_models::OpenOptions;
use jumar_tests::fixtures::{self, Expected};
use jumar_tests::seeing::{Cuts, score};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use super::tensors::edit_tensors;
use super::{open, overriding, quantizing, reference_scores};

const DENSE: &str = "vision/qwen3-vl";

fn shards(shards: usize) -> Topology {
    Topology { shards, ..Topology::SINGLE }
}

fn on_cpu(name: &str, threads: usize, topology: &Topology, settings: &Settings, cuts: Cuts) -> Vec<f32> {
    let cpu = Cpu::new(cpu::Options { threads: Some(threads), ..Default::default() }, topology).unwrap();
    score(name, &cpu, topology, settings, cuts)
}

fn text_only() -> OpenOptions {
    OpenOptions { language_model_only: true, ..OpenOptions::default() }
}

#[test]
fn every_family_gives_the_numbers_of_transformers_on_the_reference() {
    for name in fixtures::group("vision") {
        let reference = Reference::new(&Topology::SINGLE);
        let errors =
            Expected::of(&name).errors(&score(&name, &reference, &Topology::SINGLE, &Settings::default(), Cuts::NONE));
        assert!(errors.p95 < 1e-4, "{name}: {errors:?}");
    }
}

/// The tower of `qwen3.5` has one head, so each rank runs all of it.
#[test]
fn the_cpu_gives_them_over_ranks_with_and_without_flashcomm() {
    for name in fixtures::group("vision") {
        let several = if name.ends_with("odd") { 3 } else { 2 };
        for (ranks, flashcomm) in [(1, Switch::Off), (several, Switch::Off), (several, Switch::On)] {
            let mut settings = Settings::default();
            settings.parallel.flashcomm = flashcomm;
            let scores = on_cpu(&name, ranks, &shards(ranks), &settings, Cuts { rows: 40, ..Cuts::NONE });
            let errors = Expected::of(&name).errors(&scores);
            assert!(errors.p95 < 5e-3, "{name} on {ranks} ranks with FlashComm {flashcomm:?}: {errors:?}");
        }
    }
}

#[test]
fn ranks_that_slice_a_prompts_rows_show_their_own() {
    let topology = Topology { row_slices: 2, ..shards(2) };
    let mut settings = Settings::default();
    settings.parallel.prefill_context_parallel = 2;
    let errors = Expected::of(DENSE).errors(&on_cpu(DENSE, 2, &topology, &settings, Cuts { rows: 40, ..Cuts::NONE }));
    assert!(errors.p95 < 5e-3, "{errors:?}");
}

#[test]
fn no_bit_depends_on_the_cuts_the_place_the_mode_or_the_threads() {
    let name = "vision/qwen3-vl-moe-odd";
    let whole = on_cpu(name, 1, &Topology::SINGLE, &Settings::default(), Cuts::NONE);
    let mut eager = Settings::default();
    eager.execution.mode = ExecutionMode::Eager;
    for (threads, settings, cuts) in [
        (3, &Settings::default(), Cuts { rows: 1, effort: 50, place: 16 }),
        (2, &eager, Cuts { rows: 23, effort: 1, place: 112 }),
    ] {
        assert_eq!(on_cpu(name, threads, &Topology::SINGLE, settings, cuts), whole, "{cuts:?}");
    }
}

#[test]
fn text_has_the_same_numbers_with_the_tower_and_without() {
    let seeing = open(&fixtures::path(DENSE), &OpenOptions::default()).unwrap();
    let blind = open(&fixtures::path(DENSE), &text_only()).unwrap();
    assert!(blind.tower().unwrap_err().contains("--language-model-only"));
    assert_eq!(reference_scores(&seeing, &[1, 2, 3, 4]), reference_scores(&blind, &[1, 2, 3, 4]));
    let [stripped, built] = [seeing.graph().without_tower(), blind.graph()];
    assert_eq!((stripped.nodes, stripped.weights, stripped.rope), (built.nodes, built.weights, built.rope));
}

#[test]
fn a_tower_that_cannot_be_read_leaves_text_served_and_is_named() {
    let without_tensors = fixtures::copy(DENSE);
    edit_tensors(without_tensors.path(), |tensors| tensors.retain(|name, _| !name.contains("visual")));
    let mut broken = vec![(without_tensors, "model.visual.patch_embed.proj.weight")];
    for (key, value) in [
        ("patch_size", json!(16)),
        ("out_hidden_size", json!(8)),
        ("num_heads", json!(5)),
        ("num_position_embeddings", json!(24)),
        ("hidden_act", json!("silu")),
        ("deepstack_visual_indexes", json!([2, 0])),
        ("deepstack_visual_indexes", json!([3])),
    ] {
        let folder = fixtures::copy(DENSE);
        fixtures::edit_json(&folder.path().join("config.json"), |config| config["vision_config"][key] = value);
        broken.push((folder, key));
    }
    for (folder, named) in broken {
        let model = open(folder.path(), &OpenOptions::default()).unwrap();
        let reason = model.tower().unwrap_err();
        assert!(reason.contains(named) && model.weights().is_ok(), "{reason}");
    }
    let reason = |name, options| open(&fixtures::path(name), &options).unwrap().tower().unwrap_err();
    assert!(reason(DENSE, overriding(json!({"mrope_interleaved": false}))).contains("mrope_interleaved"));
    assert!(reason("qwen3", OpenOptions::default()).contains("no vision tower"));
    assert!(reason("gguf/qwen3/model.gguf", OpenOptions::default()).contains("mmproj"));
}

#[test]
fn fused_experts_in_fp8_are_refused_by_name() {
    let folder = fixtures::copy("vision/qwen3-vl-moe-odd");
    fixtures::edit_json(&folder.path().join("config.json"), |config| {
        config.insert("quantization_config".into(), json!({"quant_method": "fp8", "weight_block_size": [128, 128]}));
    });
    edit_tensors(folder.path(), |tensors| {
        for (_, experts) in tensors.iter_mut().filter(|(name, _)| name.contains(".experts.")) {
            experts.dtype = Dtype::F8_E4M3;
            experts.data.truncate(experts.shape.iter().product());
        }
    });
    let refusal = open(folder.path(), &OpenOptions::default()).unwrap().weights().err().unwrap().to_string();
    assert!(refusal.contains("fused experts") && refusal.contains("F8_E4M3"), "{refusal}");
}

#[test]
fn a_tower_stays_floats_however_its_model_is_quantised() {
    let saved = TempDir::new().unwrap();
    let source = fixtures::path(DENSE);
    jumar_models::quantize(source.to_str().unwrap(), &OpenOptions::default(), saved.path(), Scheme::W4A8).unwrap();
    let dummy = OpenOptions { dummy_weights: true, ..quantizing("w8a8") };
    let mut models =
        vec![open(&source, &quantizing("w4a8")), open(&source, &dummy), open(saved.path(), &OpenOptions::default())];
    let folders = ["hybrid-quantized/modelslim-dense", "hybrid-quantized/gptq-moe"].map(fixtures::copy);
    for folder in &folders {
        std::fs::write(folder.path().join("preprocessor_config.json"), r#"{"patch_size": 2}"#).unwrap();
        models.push(open(folder.path(), &OpenOptions::default()));
    }
    for model in models.into_iter().map(Result::unwrap) {
        model.tower().unwrap();
        let weights = model.weights().unwrap();
        let graph = model.graph();
        let is_float = |role| {
            let mut parts = graph.weights.iter().flat_map(|weight| &weight.parts).filter(|part| part.role == role);
            parts.all(|part| matches!(weights.read(part).unwrap().encoding, Encoding::Float(_)))
        };
        assert!(is_float(Role::Vision) && !is_float(Role::Linear));
    }
}

#[test]
fn a_model_that_fits_only_without_its_tower_is_planned_without_it() {
    let folder = fixtures::copy(DENSE);
    let large = json!({"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16});
    fixtures::edit_json(&folder.path().join("config.json"), |config| {
        config["vision_config"].as_object_mut().unwrap().extend(large.as_object().unwrap().clone());
    });
    let plan = |gibibytes: usize| {
        let mut options = PlanOptions::default();
        options.soc = Some("Ascend910B3".into());
        options.memory = Some(gibibytes << 30);
        Engine::builder(folder.path()).plan(&options).unwrap()
    };
    let [tight, roomy] = [1, 4].map(plan);
    assert!(tight.contains("vision tower is left out") && tight.contains("It fits"), "{tight}");
    assert!(roomy.contains(": vision tower") && roomy.contains("Pictures: ") && roomy.contains("It fits"), "{roomy}");
}
