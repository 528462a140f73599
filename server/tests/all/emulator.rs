//! Launch lines of vllm-ascend, on emulated NPUs.

use std::process::Command;

use jumar_tests::{emulator, fixtures};
use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, Server, jumar};

/// `jumar serve` on a free port and the emulator, with the flags that follow.
fn on_emulator() -> Command {
    let mut command = jumar();
    command.args(["serve", "--port", "0", "--device", "ascend", "--cann-library"]).arg(emulator::library());
    command
}

#[test]
fn the_launch_line_of_the_published_table_serves_and_logs_what_it_became() {
    // Only the length is cut, to the fixture's.
    let flags = "--tensor-parallel-size 8 --gpu-memory-utilization 0.9 --max-num-batched-tokens 32768 \
                 --max-num-seqs=200 --block-size 128 --max-model-len 2048 --trust-remote-code --disable-log-requests \
                 --served-model-name qwen --no-enable-prefix-caching --async-scheduling";
    let additional = r#"{"xlite_graph_config": {"enabled": true, "full_mode": true}, "enable_cpu_binding": true}"#;
    let compilation =
        r#"{"cudagraph_capture_sizes":[1, 16, 32, 48, 64, 100, 150, 200], "cudagraph_mode": "FULL_DECODE_ONLY"}"#;
    let mut command = on_emulator();
    command.arg("--model").arg(fixtures::path("qwen3-moe")).args(flags.split(' '));
    let server = Server::start(command.args(["--additional-config", additional, "--compilation-config", compilation]));

    let body =
        json!({"model": "qwen", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "ignore_eos": true});
    assert_eq!(server.post(CHAT, body).json()["usage"]["completion_tokens"], 3);
    let log = server.process.log();
    for line in [
        "xlite_graph_config became --execution-mode full",
        "enable_cpu_binding became --cpu-binding on",
        "cudagraph_capture_sizes became --batch-buckets 1,16,32,48,64,100,150,200",
        "--trust-remote-code has no effect here",
        "tp 8 x pp 1 x dp 1, expert parallelism off, execution full, context 2048, block size 128",
    ] {
        assert!(log.contains(line), "{line}");
    }
}

#[test]
fn a_device_fault_ends_a_stream_with_canns_text_then_gives_503_and_exits_non_zero() {
    let flags = "--max-num-seqs 2 --max-num-batched-tokens 32 --num-gpu-blocks-override 16";
    let mut command = on_emulator();
    command.arg(fixtures::path("qwen3")).args(flags.split(' '));
    // This launch comes after those of the start, and within the request.
    let mut server = Server::start(command.env("CANN_EMULATOR_FAIL_LAUNCH", "6000"));

    let body = json!({"prompt": "a", "max_tokens": 2000, "ignore_eos": true, "stream": true});
    let mut events: Vec<_> = server.post(COMPLETIONS, body).events().collect();
    let error = events.pop().unwrap()["error"].take();
    assert_eq!(error["code"], 503);
    assert!(error["message"].as_str().unwrap().contains("FAIL_LAUNCH"), "{error}");
    assert!(!events.is_empty() && events.iter().all(|event| event["choices"][0]["finish_reason"].is_null()));

    server.get("/health").error(503);
    server.post(COMPLETIONS, json!({"prompt": "a"})).error(503);
    assert_eq!(server.process.wait().code(), Some(1));
    assert!(server.process.log().contains("FAIL_LAUNCH"));
}
