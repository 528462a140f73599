//! No setting is ignored in silence.

use jumar_tests::{emulator, fixtures};

use crate::support::{Server, jumar, refusal, serve};

/// The settings that `jumar plan`, which reviews them as a start does, names as having no effect.
fn idle(fixture: &str, flags: &str) -> Vec<String> {
    let output = jumar().arg("plan").arg(fixtures::path(fixture)).args(flags.split(' ')).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    let notes = log.lines().filter_map(|line| line.split_once("WARN ")?.1.split_once(" has no effect here: "));
    notes.map(|(setting, _)| setting.to_owned()).collect()
}

#[test]
fn a_setting_that_does_nothing_with_this_model_and_device_is_named() {
    for (fixture, flags, setting) in [
        ("qwen3", "--soc Ascend310P3 --prefetch on", "--prefetch on"),
        ("qwen3", "--soc Ascend910B3 --threads 2", "--threads"),
        ("qwen3", "--prefetch off --prefetch-bytes 1M", "--prefetch-bytes"),
        ("qwen3", "--flashcomm on", "--flashcomm on"),
        ("qwen3", "-tp 2 --flashcomm off --flashcomm-threshold 5", "--flashcomm-threshold"),
        ("forms/llama3-f32", "--multi-stream on", "--multi-stream on"),
        ("qwen3", "--dtype half", "--dtype"),
        ("qwen3", "--weight-layout nz", "--weight-layout"),
        ("qwen3", "--gpu-memory-utilization 0.5", "--gpu-memory-utilization"),
        ("qwen3", "--num-gpu-blocks-override 99 --kv-cache-memory-bytes 1M", "--kv-cache-memory-bytes"),
        ("qwen3", "--state-snapshots 8", "--state-snapshots"),
        ("hybrid/qwen3.5", "--state-snapshots 8 --mamba-ssm-cache-dtype float16", "--mamba-ssm-cache-dtype"),
        ("hybrid/qwen3.5", "--mamba-cache-mode align", "--mamba-cache-mode"),
        ("hybrid/qwen3.5", "--no-disable-hybrid-kv-cache-manager", "--no-disable-hybrid-kv-cache-manager"),
        ("qwen3", "--enforce-eager --batch-buckets 1,2", "--batch-buckets"),
        ("qwen3", "--max-num-seqs 99 --max-num-batched-tokens 64", "--max-num-seqs above 64"),
        ("qwen3", "-tp 2 -ep", "--enable-expert-parallel"),
        ("qwen3-moe", "-ep", "--enable-expert-parallel"),
    ] {
        assert_eq!(idle(fixture, flags), [setting], "{flags}");
    }
}

#[test]
fn settings_that_take_effect_are_not() {
    let flags = "--soc Ascend910B3 -tp 2 -ep --prefetch on --prefetch-bytes 1M --flashcomm on --multi-stream on \
                 --dtype half --weight-layout nz --gpu-memory-utilization 0.5 --batch-buckets 1,2";
    assert_eq!(idle("qwen3-moe", flags), [""; 0]);
}

#[test]
fn a_start_names_them_too() {
    assert!(Server::fixture("qwen3", "--flashcomm on").process.log().contains("--flashcomm on has no effect"));
}

#[test]
fn the_cpu_does_not_stand_in_for_an_npu_that_was_asked_for() {
    let auto = || serve(fixtures::path("qwen3"), "--device auto");
    let wrong_path = refusal(auto().args(["--cann-library", "no-such-folder"]));
    assert!(wrong_path.contains("no-such-folder") && wrong_path.contains("--device cpu"), "{wrong_path}");
    // No host has an NPU of this number.
    let no_device = refusal(auto().env("ASCEND_RT_VISIBLE_DEVICES", "4096"));
    assert!(no_device.contains("ASCEND_RT_VISIBLE_DEVICES") && no_device.contains("--device cpu"), "{no_device}");
    Server::start(serve(fixtures::path("qwen3"), "--device cpu").env("ASCEND_RT_VISIBLE_DEVICES", "4096"));
}

#[test]
fn an_npu_refuses_float32() {
    let mut command = serve(fixtures::path("qwen3"), "--device ascend --dtype float32 --cann-library");
    assert!(refusal(command.arg(emulator::library())).contains("an NPU computes in 16 bits: use --dtype"));
}
