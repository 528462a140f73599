//! How a server starts and how it ends.

use std::net::TcpStream;

use jumar_tests::fixtures;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{COMPLETIONS, Server, endless, refusal, serve, wait_for, with};

#[test]
fn sigterm_closes_the_port_lets_streams_finish_and_exits_0() {
    let mut server = Server::fixture("qwen3", "--shutdown-timeout 600");
    let _idle = server.raw("");
    let stream = server.post(COMPLETIONS, with(endless(), json!({"n": 1, "max_tokens": 500})));
    server.process.signal(Signal::TERM);
    wait_for("the port to close", || TcpStream::connect(&server.address).err());
    assert_eq!(stream.events().last().unwrap()["choices"][0]["finish_reason"], "length");
    assert!(server.process.wait().success());
}

#[test]
fn a_stream_that_outlasts_the_grace_period_is_told_so() {
    let mut server = Server::fixture("qwen3", "--shutdown-timeout 0.1");
    let stream = server.post(COMPLETIONS, endless());
    server.process.signal(Signal::TERM);
    assert_eq!(stream.events().last().unwrap()["error"]["code"], 503);
    assert!(server.process.wait().success());
}

#[test]
fn a_second_signal_exits_at_once() {
    let mut server = Server::fixture("qwen3", "--shutdown-timeout 600");
    let _stream = server.post(COMPLETIONS, endless());
    server.process.signal(Signal::TERM);
    server.process.logged("stopping");
    server.process.signal(Signal::INT);
    assert_eq!(server.process.wait().code(), Some(128 + Signal::INT.as_raw()));
}

#[test]
fn a_dead_engine_fails_its_requests_gives_503_and_exits_non_zero() {
    let mut server = Server::fixture("qwen3", "--step-timeout 0.000001 --max-num-batched-tokens 16K");
    let prompts = vec![vec![11; 2000]; 8];
    server.post(COMPLETIONS, json!({"prompt": prompts, "max_tokens": 40, "echo": true, "logprobs": 1})).error(503);
    server.get("/health").error(503);
    server.post(COMPLETIONS, json!({"prompt": "a"})).error(503);
    assert_eq!(server.process.wait().code(), Some(1));
}

#[test]
fn a_start_that_cannot_work_says_why() {
    let server = Server::fixture("qwen3", "");
    let port = server.address.rsplit(':').next().unwrap();
    assert!(
        refusal(&mut serve(fixtures::path("qwen3"), &format!("--port {port}"))).contains("another --host or --port")
    );

    let broken = fixtures::copy("qwen3");
    std::fs::write(broken.path().join("model.safetensors"), "short").unwrap();
    assert!(refusal(&mut serve(broken.path(), "")).contains("model.safetensors"));
    Server::start(&mut serve(broken.path(), "--load-format dummy")).generate(&[vec![11]], 2);
}
