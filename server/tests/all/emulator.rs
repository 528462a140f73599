//! Launch lines of vllm-ascend, on emulated NPUs.

use std::process::Command;

use jumar_tests::{emulator, fixtures};
use serde_json::json;

use crate::support::{CHAT, Server, jumar};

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
        "tp 8 x dp 1, expert parallelism off, execution full, context 2048, block size 128",
    ] {
        assert!(log.contains(line), "{line}");
    }
}
