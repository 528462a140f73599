//! Past a limit the refusal is clear, and nobody else notices.

use std::io::Read;
use std::os::unix::process::CommandExt;

use jumar_tests::fixtures;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, Server, endless, read_all, serve, wait_for, with};

const HEALTH: &str = "GET /health HTTP/1.1\r\nConnection: close\r\n\r\n";
const POST: &str = "POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\n";

fn short() -> Value {
    json!({"prompt": "a", "max_tokens": 1})
}

#[test]
fn a_request_past_a_limit_is_refused() {
    let server = Server::fixture(
        "qwen3",
        "--max-body-bytes 1K --max-json-depth 3 --max-prompts 2 --max-choices 4 --max-stop-strings 2 \
         --max-stop-string-bytes 4 --max-grammar-bytes 32 --max-logprobs 1 --max-template-bytes 200 \
         --max-repeated-tokens 5",
    );
    let text = |bytes| "a".repeat(bytes);
    for (field, within, past, status) in [
        ("user", json!(text(900)), json!(text(4 << 20)), 413),
        ("user", json!([[1]]), json!([[[1]]]), 400),
        ("prompt", json!(["a", "a"]), json!(["a", "a", "a"]), 400),
        ("n", json!(4), json!(5), 400),
        ("stop", json!(["a", "b"]), json!(["a", "b", "c"]), 400),
        ("stop", json!(text(4)), json!(text(5)), 400),
        ("guided_regex", json!(text(4)), json!(text(33)), 400),
        ("stop_token_ids", json!(vec![1; 384]), json!(vec![1; 385]), 400),
        ("logprobs", json!(1), json!(2), 400),
    ] {
        server.post(COMPLETIONS, with(short(), json!({field: within}))).json();
        server.post(COMPLETIONS, with(short(), json!({field: past}))).error(status);
    }
    server.post(CHAT, json!({"messages": [{"role": "user", "content": text(300)}]})).error(400);
    let echoing = |n| server.post(COMPLETIONS, json!({"prompt": [1, 2], "max_tokens": 1, "echo": true, "n": n})).status;
    assert_eq!([3, 4].map(echoing), [200, 400]);
    let chunks = format!("{POST}Transfer-Encoding: chunked\r\n\r\n{}", format!("200\r\n{}\r\n", text(512)).repeat(3));
    assert!(read_all(server.raw(&chunks)).starts_with("HTTP/1.1 413"));
}

#[test]
fn rubbish_is_refused_and_a_slow_sender_is_cut_off() {
    let server = Server::fixture("qwen3", "--header-timeout 1 --body-timeout 0.2");
    let no_headers = server.raw(POST);
    let no_body = server.raw(&format!("{POST}Content-Length: 9\r\n\r\n{{"));
    assert!(read_all(server.raw("\u{1}\u{2} rubbish\r\n\r\n")).starts_with("HTTP/1.1 400"));
    assert!(
        read_all(server.raw(&format!("{POST}Cookie: {}\r\n\r\n", "a".repeat(200_000)))).starts_with("HTTP/1.1 431")
    );
    assert!(read_all(no_body).contains("--body-timeout"));
    assert_eq!(read_all(no_headers), "");
    for body in ["{", "[]", "{\"prompt\": \"\\ud800\"}", &"[".repeat(100_000)] {
        server.send("POST", COMPLETIONS, &[("connection", "close")], body).error(400);
    }
}

#[test]
fn bodies_that_are_too_much_together_give_429() {
    let server = Server::fixture("qwen3", "--max-body-bytes 1000 --max-total-body-bytes 1000");
    let status = || server.post(COMPLETIONS, short()).status;
    // A probe that is in flight gets the holder refused, so a refused holder is replaced.
    let holder = wait_for("the budget to fill", || {
        let holder = server.raw(&format!("{POST}Content-Length: 1000\r\n\r\n{}", " ".repeat(999)));
        (0..5).any(|_| status() == 429).then_some(holder)
    });
    drop(holder);
    wait_for("the budget to come back", || (status() == 200).then_some(()));
}

#[test]
fn a_full_queue_gives_429() {
    let server = Server::fixture("qwen3", "--max-num-seqs 1 --max-num-queued-reqs 64");
    server.post(COMPLETIONS, with(short(), json!({"n": 65}))).error(400);
    let crowd = server.raw_post(COMPLETIONS, &endless());
    wait_for("the queue to fill", || (server.metric("num_requests_waiting") >= 32.0).then_some(()));
    let refused = server.post(COMPLETIONS, with(short(), json!({"n": 33})));
    assert_eq!(refused.headers["retry-after"], "1");
    refused.error(429);
    drop(crowd);
    server.wait_until_idle();
    server.post(COMPLETIONS, short()).json();
}

#[test]
fn a_connection_past_the_limit_gives_503() {
    let server = Server::fixture("qwen3", "--max-connections 2");
    let idle = [server.raw(""), server.raw("")];
    let refusal = read_all(server.raw(HEALTH));
    assert!(refusal.starts_with("HTTP/1.1 503") && refusal.contains("--max-connections"), "{refusal}");
    drop(idle);
    wait_for("a free place", || read_all(server.raw(HEALTH)).starts_with("HTTP/1.1 200").then_some(()));
}

/// A request whose output soon fills a socket.
fn flood() -> Value {
    with(endless(), json!({"logprobs": 20, "request_id": "a".repeat(256), "return_tokens_as_token_ids": true}))
}

#[test]
fn a_client_that_stops_reading_holds_up_nobody_and_is_told_so() {
    let server = Server::fixture("qwen3", "--max-buffered-tokens 256");
    let stalled = server.raw_post(COMPLETIONS, &flood());
    wait_for("the stream to start", || (server.metric("generation_tokens_total") > 0.0).then_some(()));
    server.post(COMPLETIONS, short()).json();
    wait_for("the blocks to come back", || (server.metric("kv_cache_usage_perc") == 0.0).then_some(()));
    let output = read_all(stalled);
    assert!(output.contains("stopped reading") && output.contains("data: [DONE]"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_client_that_never_reads_loses_its_connection() {
    let server = Server::fixture("qwen3", "--send-timeout 0.2");
    let _stalled = server.raw_post(COMPLETIONS, &flood());
    assert!(server.process.logged("output_tokens").contains("abort"));
    server.wait_until_idle();
}

fn with_descriptors(soft: u64, hard: u64) -> Server {
    let limit = Rlimit { current: Some(soft), maximum: Some(hard) };
    let mut command = serve(fixtures::path("qwen3"), "--disable-log-requests");
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    Server::start(unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) })
}

#[test]
fn two_thousand_open_streams_all_finish_under_the_usual_soft_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let hard = maximum.unwrap_or(u64::MAX).min(8192);
    setrlimit(Resource::Nofile, Rlimit { current: Some(hard), maximum }).unwrap();
    let server = with_descriptors(1024, hard);
    // These fill every step and run first, so the others stay open until they are dropped.
    let blocker = server.raw_post(COMPLETIONS, &with(endless(), json!({"n": 256, "priority": -1, "stream": false})));
    wait_for("the steps to fill", || (server.metric("num_requests_running") > 0.0).then_some(()));
    let body = with(short(), json!({"stream": true}));
    let mut streams: Vec<_> = (0..2000).map(|_| server.raw_post(COMPLETIONS, &body)).collect();
    for stream in &mut streams {
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    assert_eq!(server.get("/load").json()["server_load"], 2001);
    drop(blocker);
    for output in streams.into_iter().map(read_all) {
        assert!(output.contains("finish_reason") && output.contains("[DONE]"), "{output}");
    }
    server.wait_until_idle();
}

#[test]
fn running_out_of_descriptors_is_survived() {
    let server = with_descriptors(48, 48);
    let crowd: Vec<_> = (0..100).map(|_| server.raw("")).collect();
    server.process.logged("cannot accept a connection");
    drop(crowd);
    wait_for("the server to recover", || read_all(server.raw(HEALTH)).starts_with("HTTP/1.1 200").then_some(()));
    server.post(COMPLETIONS, short()).json();
}
