//! Refusals and faults: each ends in one message with the cause, and never in a hang or a wrong answer.

use std::process::Command;
use std::time::Duration;

use jumar::{ActivationType, DeviceKind, Error, Format, Settings, WeightLayout};
use jumar_devices::ascend::{self, Options};
use jumar_tests::emulator::{self, Counters, SOCS, isolated};
use jumar_tests::fixtures::Expected;

use super::{greedy, on, score, start};

#[track_caller]
fn assert_refused(fixture: &str, change: impl FnOnce(&mut Settings), words: &[&str]) {
    let mut settings = emulator::settings();
    change(&mut settings);
    let Err(Error::Startup(message)) = start(fixture, settings) else { panic!("it started, despite {words:?}") };
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn what_a_family_cannot_do_is_refused_with_the_way_out() {
    on(SOCS[3], || {
        assert_refused("qwen3", |s| s.device.activation_type = ActivationType::BFloat16, &["no bfloat16", "float16"]);
        assert_refused("qwen3", |s| s.device.weight_layout = WeightLayout::Nd, &["NZ", "--weight-layout"]);
        assert_refused("qwen3", |s| s.cache.block_size = Some(32), &["--block-size", "64 or 128"]);
    });
    on(SOCS[0], || {
        assert_refused("forms/qwen3-yarn", |s| s.cache.max_model_len = None, &["head size is 32", "64 to 256"])
    });
}

#[test]
fn an_unfit_host_is_refused_with_the_way_out() {
    on("Ascend910A", || assert_refused("qwen3", |_| (), &["Ascend910A", "Ascend310P"]));
    isolated(&[("DEVICES", "0")], || assert_refused("qwen3", |_| (), &["no NPU", "npu-smi"]));
    isolated(&[("DEVICES", "3")], || {
        assert_refused("qwen3", |s| s.parallel.tensor_parallel = 4, &["3 are visible", "1, 2"])
    });
    isolated(&[("MEMORY_MIB", "2")], || assert_refused("qwen3", |_| (), &["memory", "--tensor-parallel-size"]));
}

#[test]
fn the_emulator_is_never_taken_for_an_npu() {
    on(SOCS[0], || {
        assert!(start("qwen3", emulator::settings()).unwrap().info().device.contains("emulator"));
        let mut settings = emulator::settings();
        settings.device.kind = DeviceKind::Auto;
        assert!(start("qwen3", settings).unwrap().info().device.contains("CPU"));
    });
}

#[test]
fn the_survey_reports_as_far_as_it_gets() {
    let report = || ascend::survey(&Options { library: Some(emulator::library()), ..Options::default() }).to_string();
    for (soc, last) in
        [(SOCS[2], "missing symbols  none"), (SOCS[3], "ATB shim"), ("Ascend910A", "not one that Jumar knows")]
    {
        on(soc, || {
            let report = report();
            assert!(report.contains("NPU 7") && report.lines().last().unwrap().contains(last), "{report}");
        });
    }
}

#[test]
fn a_bucket_whose_capture_fails_runs_uncaptured() {
    for (soc, fault, shards) in [
        (SOCS[0], ("FAIL_CAPTURE", "all"), 1),
        (SOCS[2], ("FAIL_CAPTURE", "all@1"), 2),
        (SOCS[3], ("FAIL_CAPTURE", "2"), 1),
        (SOCS[1], ("FAIL_CAPTURED", "all@1"), 2),
    ] {
        isolated(&[("SOC", soc), fault], || {
            let mut settings = emulator::settings();
            settings.parallel.tensor_parallel = shards;
            let engine = start("qwen3", settings).unwrap();
            let expected = Expected::of("qwen3");
            expected.assert_matches(&score(&engine, &expected.prompt), soc);
            assert_eq!(engine.generate(greedy(&[5, 6], 4)).unwrap().wait().unwrap().choices[0].tokens.len(), 4);
        });
    }
}

#[test]
fn the_block_of_a_failed_request_is_zeroed_for_the_next_and_no_other_is() {
    on(SOCS[0], || {
        let mut settings = emulator::settings();
        settings.cache.blocks = Some(1);
        settings.cache.max_model_len = Some(100);
        let engine = start("qwen3", settings).unwrap();
        let mut doomed = greedy(&[5, 6], 4).format(Format::Regex("[a-z]{9}".into()));
        doomed.sampling.allowed_tokens = Some(vec![0]);
        engine.generate(doomed).unwrap().wait().expect_err("its rules leave no token");

        let counters = Counters::open();
        let zeroed = [(); 2].map(|()| {
            let before = counters.calls("aclrtMemsetAsync");
            engine.generate(greedy(&[7, 8], 4)).unwrap().wait().unwrap();
            counters.calls("aclrtMemsetAsync") - before
        });
        assert_eq!(zeroed, [4, 0], "the keys and the values of two layers");
    });
}

/// A launch that comes after those of the start-up, and within the requests of [`run_until_it_stops`].
const LATE: &str = "6000";

fn run_until_it_stops(shards: usize, timeout: Duration) -> String {
    let mut settings = emulator::settings();
    settings.parallel.tensor_parallel = shards;
    settings.execution.step_timeout = Some(timeout);
    let engine = start("qwen3", settings).unwrap();
    let outcome = (0..4).try_for_each(|token| engine.generate(greedy(&[token], 400))?.wait().map(drop));
    let message = outcome.expect_err("the fault was injected").to_string();
    assert!(engine.health().is_err() && engine.generate(greedy(&[1], 1)).is_err());
    engine.shutdown();
    message
}

#[test]
fn a_device_fault_fails_the_requests_with_canns_own_text() {
    for (launch, shards) in [(LATE.to_owned(), 1), (format!("{LATE}@1"), 2)] {
        isolated(&[("FAIL_LAUNCH", &launch)], || {
            let message = run_until_it_stops(shards, Duration::from_secs(300));
            assert!(message.contains("error 5070") && message.contains("FAIL_LAUNCH"), "{message}");
        });
    }
}

#[test]
fn a_step_that_never_ends_stops_the_engine() {
    isolated(&[("HANG_LAUNCH", LATE)], || {
        let message = run_until_it_stops(1, Duration::from_secs(2));
        assert!(message.contains("step") && message.contains(" 2"), "{message}");
    });
}

#[test]
fn an_old_cann_is_refused_with_the_missing_symbols_and_auto_does_not_hide_it() {
    const OLD: &str = r#"extern "C" {
        int aclInit(const char *) { return 0; }
        int aclrtGetDeviceCount(unsigned *count) { *count = 1; return 0; }
        const char *aclrtGetSocName() { return "Ascend910B3"; }
    }"#;
    on(SOCS[0], || {
        let folder = tempfile::tempdir().unwrap();
        let [source, library] = ["old.cpp", "libascendcl.so"].map(|name| folder.path().join(name));
        std::fs::write(&source, OLD).unwrap();
        let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
        assert!(compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status().unwrap().success());
        let old =
            |s: &mut Settings| (s.device.kind, s.device.cann_library) = (DeviceKind::Auto, Some(folder.path().into()));
        assert_refused("qwen3", old, &["aclnnScatterPaKvCache", "aclmdlRICaptureBegin", "Install CANN 9.1"]);
    });
}
