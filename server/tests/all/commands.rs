//! The subcommands other than `serve`.

use std::process::Command;

use jumar_tests::{emulator, fixtures};

use crate::parrot;
use crate::support::{Server, jumar, refusal, serve};

#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn chat_answers_each_line_without_thoughts_or_escape_codes() {
    let model = parrot::reciting(&["<think>", "Hm.", "</think>", "Hello\u{1b}[2J."]);
    let lines = model.path().join("lines.txt");
    std::fs::write(&lines, "hi\r\n\r\n/clear\nagain\n/exit\nunread\n").unwrap();
    let mut chat = jumar();
    chat.arg("chat").arg(model.path()).args(["--device", "cpu", "--temperature", "0"]);
    assert_eq!(printed(chat.stdin(std::fs::File::open(lines).unwrap())), "Hello[2J.\n".repeat(2));
    assert!(printed(chat.args(["--quick", "hi", "--reasoning-parser", "none"])).starts_with("<think>Hm."));
}

#[test]
fn bench_sends_the_workload_and_compares_runs() {
    let server = Server::fixture("qwen3", "");
    let folder = tempfile::tempdir().unwrap();
    let bench = |flags: &str| {
        let mut command = jumar();
        command.current_dir(&folder).args(["bench", "--base-url", &server.address]).args(flags.split(' '));
        command
    };
    let workload =
        "--concurrency 1,3 --num-prompts 3 --random-input-len 20 --random-output-len 5 --random-range-ratio 0";
    let table = printed(&mut bench(&format!("{workload} -o run.csv")));
    assert_eq!(table, std::fs::read_to_string(folder.path().join("run.csv")).unwrap());
    assert_eq!(
        table.lines().map(|line| line.split(',').next().unwrap()).collect::<Vec<_>>(),
        ["concurrency", "1", "3"]
    );
    server.wait_until_idle();
    assert_eq!(server.metric("generation_tokens_total"), f64::from(4 + 6 * 5), "a warm-up, and six requests");

    assert!(printed(&mut bench("--compare run.csv run.csv")).contains("1.00x"));
    assert!(refusal(&mut bench(&format!("{workload} -o run.csv"))).contains("exists"));
    assert!(
        refusal(&mut bench("--concurrency 1 --random-input-len 1950 --random-range-ratio 0"))
            .contains("maximum context length")
    );
}

#[test]
fn plan_takes_a_launch_line() {
    let flags = "--soc Ascend910B3 -tp 2 --multi-stream on --port 1 --served-model-name m --trust-remote-code";
    let plan = printed(jumar().arg("plan").arg(fixtures::path("qwen3-moe")).args(flags.split(' ')));
    assert!(plan.contains("Ascend910B3") && plan.contains("alternate"), "{plan}");
}

#[test]
fn the_doctor_passes_the_cpu() {
    let report = printed(jumar().args(["doctor", "--device", "cpu"]));
    for line in ["kv_write, attention", "all_reduce", "Qwen3-MoE", "All checks passed"] {
        assert!(report.contains(line), "{report}");
    }
}

#[test]
fn the_doctor_reports_on_an_emulated_npu_with_every_choice_and_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("report.txt");
    let mut doctor = jumar();
    doctor.args(["doctor", "--device", "ascend", "--cann-library"]).arg(emulator::library()).arg("--report").arg(&file);
    doctor
        .envs(["HF_TOKEN", "VLLM_API_KEY", "JUMAR_CLUSTER_KEY", "ASCEND_TOKEN", "HCCL_KEY"].map(|name| (name, "hush")));
    let report = printed(doctor.env("HCCL_BUFFSIZE", "64"));
    assert_eq!(std::fs::read_to_string(file).unwrap(), report);
    assert!(!report.contains("hush") && !report.contains("Left out"), "{report}");
    let checks = ["kv_write, attention", "all_reduce", "chained steps", "Qwen3-MoE", "All checks passed"];
    let flags =
        ["--execution-mode", "--multi-stream", "--prefetch", "--no-async", "--weight-layout", "--device-sampling"];
    let others = ["--hccl-aiv on, on 2 ranks", "say nothing about an NPU", "Flags that win", "HCCL_BUFFSIZE=64"];
    for words in checks.iter().chain(&flags).chain(&others) {
        assert!(report.contains(words), "no {words:?} in {report}");
    }
}

#[test]
fn the_doctor_refuses_a_report_that_it_cannot_write_before_it_checks_anything() {
    let output = jumar().args(["doctor", "--device", "cpu", "--report", "no-such-folder/report"]).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write --report"));
}

#[test]
fn the_doctor_fails_where_cann_is_missing() {
    let output = jumar().args(["doctor", "--device", "ascend", "--cann-library", "no-such-folder"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("no-such-folder"));
}

#[test]
fn a_quantised_copy_serves_the_bits_of_quantising_at_load() {
    let folder = tempfile::tempdir().unwrap();
    let mut quantize = jumar();
    printed(quantize.arg("quantize").arg(fixtures::path("qwen3")).arg(folder.path()).args(["-q", "w4a8"]));
    let reply = |server: Server| server.generate(&[vec![11, 12, 13]], 8);
    assert_eq!(reply(Server::start(&mut serve(folder.path(), ""))), reply(Server::fixture("qwen3", "-q w4a8")));
    refusal(&mut quantize);
}

#[test]
fn a_calibration_text_is_taken_only_for_four_bits() {
    let folder = tempfile::tempdir().unwrap();
    let [text, out] = ["text", "out"].map(|name| folder.path().join(name));
    std::fs::write(&text, "The quick brown fox. ".repeat(30)).unwrap();
    let mut quantize = jumar();
    quantize.arg("quantize").arg(fixtures::path("qwen3")).arg(&out).arg("--calibration").arg(text);
    assert!(refusal(&mut quantize).contains("--quantization w4a8"));
    printed(quantize.args(["-q", "w4a8"]));
    assert!(out.join("config.json").is_file());
}

#[test]
fn completions_know_the_flags() {
    assert!(printed(jumar().args(["completions", "bash"])).contains("--tensor-parallel-size"));
}
