//! The fixtures through the public API, on the real back ends.

use std::path::Path;

use jumar::{DeviceKind, Engine, ExecutionMode, LoadOptions, Request, Settings};
use jumar_devices::quantize::Scheme;
use jumar_models::OpenOptions;
use jumar_tests::emulator;
use jumar_tests::fixtures::{self, Expected};
use tempfile::TempDir;

/// For the median, where log-probabilities spread by about 2. Rounding the inputs to int8 takes up to half of it.
pub const MAX_QUANTIZED_ERROR: f32 = 0.15;

pub fn cpu() -> Settings {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.cache.blocks = Some(32);
    settings.scheduling.max_sequences = 4;
    settings.scheduling.max_step_tokens = Some(96);
    settings
}

/// Scoring a prompt replays no decode step, so none is recorded.
pub fn npu() -> Settings {
    let mut settings = emulator::settings();
    settings.execution.mode = ExecutionMode::Eager;
    settings
}

pub fn split(mut settings: Settings, expert_parallel: bool) -> Settings {
    settings.parallel.tensor_parallel = 2;
    settings.parallel.expert_parallel = expert_parallel;
    settings
}

/// The log-probability of each token after the first.
pub fn scores(folder: &Path, settings: &Settings, quantization: Option<&str>, prompt: &[u32]) -> Vec<f32> {
    let mut load = LoadOptions::default();
    load.quantization = quantization.map(String::from);
    let engine = Engine::builder(folder.to_str().unwrap()).settings(settings.clone()).load_options(load).build();
    let mut request = Request::new(prompt.to_vec()).max_tokens(1);
    request.prompt_logprobs = Some(0);
    let scored = engine.unwrap().generate(request).unwrap().wait().unwrap().choices.remove(0).scored_prompt.unwrap();
    scored.iter().filter_map(|token| Some(token.logprobs.as_ref()?.logprob)).collect()
}

fn check_quantized(settings: &Settings, chosen: impl Fn(&str) -> bool) {
    check_group("quantized", settings, chosen);
}

fn check_group(group: &str, settings: &Settings, chosen: impl Fn(&str) -> bool) {
    for name in fixtures::group(group).into_iter().filter(|name| chosen(name)) {
        let expected = Expected::of(&name);
        let errors = expected.errors(&scores(fixtures::copy(&name).path(), settings, None, &expected.prompt));
        println!("{name}: {errors:?}");
        assert!(errors.median < MAX_QUANTIZED_ERROR, "{name}: {errors:?}");
    }
}

#[test]
fn every_form_gives_the_numbers_of_transformers_on_the_cpu() {
    for name in [fixtures::group("forms"), fixtures::group("hybrid")].concat() {
        let expected = Expected::of(&name);
        expected.assert_matches(&scores(fixtures::copy(&name).path(), &cpu(), None, &expected.prompt), &name);
    }
}

#[test]
fn every_format_gives_the_numbers_of_transformers_on_the_cpu() {
    check_quantized(&cpu(), |_| true);
}

#[test]
fn every_format_splits_over_two_ranks() {
    check_quantized(&split(cpu(), false), |_| true);
    check_quantized(&split(cpu(), true), |name| name.ends_with("moe"));
}

#[test]
fn quantised_hybrids_run_on_the_cpu_alone_and_over_two_ranks() {
    check_group("hybrid-quantized", &cpu(), |_| true);
    check_group("hybrid-quantized", &split(cpu(), false), |_| true);
    check_group("hybrid-quantized", &split(cpu(), true), |name| name.ends_with("moe"));
}

#[test]
fn a_hybrid_that_is_quantised_while_it_loads_stays_close_over_two_ranks() {
    for name in ["hybrid/qwen3.5", "hybrid/qwen3-next"] {
        let expected = Expected::of(name);
        let found = scores(fixtures::copy(name).path(), &split(cpu(), false), Some("w8a8"), &expected.prompt);
        let errors = expected.errors(&found);
        assert!(errors.median < MAX_QUANTIZED_ERROR, "{name}: {errors:?}");
    }
}

/// Whether an A2 runs all of a fixture on its weight-only matmuls.
fn is_weight_only(name: &str) -> bool {
    ["awq", "int4", "gptq-int8-dense", "w4a", "w8a16"].iter().any(|kind| name.contains(kind))
}

#[test]
fn the_other_formats_run_on_an_emulated_910b3() {
    emulator::isolated(&[("SOC", "Ascend910B3")], || check_quantized(&npu(), |name| !is_weight_only(name)));
}

#[test]
fn every_format_runs_on_an_emulated_310p3() {
    emulator::isolated(&[("SOC", "Ascend310P3")], || check_quantized(&npu(), |_| true));
}

#[test]
fn fp8_and_zero_points_run_on_an_emulated_950() {
    let chosen = |name: &str| ["fp8", "awq-moe", "w8a16-moe"].iter().any(|kind| name.contains(kind));
    emulator::isolated(&[("SOC", "Ascend950PR_9579")], || check_quantized(&npu(), chosen));
}

/// Nothing is rounded but the activations, so these are as close as transformers' own numbers are in bf16.
#[test]
fn weights_that_an_npu_keeps_give_their_dequantised_numbers() {
    emulator::isolated(&[("SOC", "Ascend910B3")], || {
        for name in fixtures::group("quantized").iter().filter(|name| is_weight_only(name)) {
            let expected = Expected::of(name);
            let found = scores(fixtures::copy(name).path(), &npu(), None, &expected.prompt);
            println!("{name}: {:?}", expected.errors(&found));
            expected.assert_matches(&found, name);
        }
        assert_eq!(emulator::Counters::open().calls("aclnnDynamicQuant"), 0);
    });
}

#[test]
fn static_scales_and_groups_split_over_two_emulated_npus() {
    for soc in ["Ascend910B3", "Ascend310P3"] {
        emulator::isolated(&[("SOC", soc), ("DEVICES", "2")], || {
            let chosen = |name: &str| ["static", "shifted", "awq"].iter().any(|kind| name.contains(kind));
            check_quantized(&split(npu(), false), chosen);
        });
    }
}

#[test]
fn serving_a_saved_model_gives_the_bits_of_quantising_while_loading() {
    for name in ["qwen3-moe", "forms/qwen2-f16-sharded", "hybrid/qwen3.5-moe-fused-odd"] {
        for (scheme, flag) in [(Scheme::W8A8, "w8a8"), (Scheme::W4A8, "w4a8")] {
            let source = fixtures::copy(name);
            let out = TempDir::new().unwrap();
            let expected = Expected::of(name);
            jumar_models::quantize(source.path().to_str().unwrap(), &OpenOptions::default(), out.path(), scheme)
                .unwrap();
            let prompt = &expected.prompt[..40];
            let live = scores(source.path(), &cpu(), Some(flag), prompt);
            assert!(live == scores(out.path(), &cpu(), None, prompt), "{name} as {flag}");
            assert!(live != scores(source.path(), &cpu(), None, prompt), "{flag} changed nothing");
        }
    }
}
