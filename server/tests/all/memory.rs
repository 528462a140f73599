//! A request takes memory in proportion to its body and its reply, and one budget counts it.
#![cfg(target_os = "linux")]

use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, Server, with};

const MEGABYTE: usize = 1 << 20;

/// The most memory that the server has had, in bytes.
fn peak(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

/// Demands the status, and no more memory than four times the body and the reply, beside what any request takes.
#[track_caller]
fn assert_lean(route: &str, body: &str, status: u16) {
    let server = Server::fixture("qwen3", "--kv-cache-memory-bytes 8M");
    server.post(COMPLETIONS, json!({"prompt": vec![1; 300], "max_tokens": 1, "prompt_logprobs": 1})).json();
    let before = peak(&server);
    let answer = server.send("POST", route, &[], body);
    assert_eq!(answer.status, status);
    let bytes = body.len() + answer.text().len();
    let grown = peak(&server) - before;
    assert!(grown < 30 * MEGABYTE + 4 * bytes, "{grown} bytes for {bytes}");
}

fn short(more: Value) -> String {
    with(json!({"prompt": "a", "max_tokens": 1}), more).to_string()
}

#[test]
fn prompts_share_the_other_fields() {
    let stop: Vec<String> = (0..256).map(|n| format!("{n:>1000}")).collect();
    let fields = json!({"prompt": vec!["a"; 256], "stop": stop, "cache_salt": "s".repeat(MEGABYTE)});
    assert_lean(COMPLETIONS, &short(fields), 200);
}

#[test]
fn a_body_becomes_no_tree() {
    let many = format!("[{}1]", "[1],".repeat(500_000));
    let body = |member: &str| format!(r#"{{"messages": [{{"role": "user"}}], "max_tokens": 1, "{member}": {many}}}"#);
    assert_lean(CHAT, &body("unknown"), 200);
    assert_lean(CHAT, &body("documents"), 400);
}

#[test]
fn a_reply_becomes_no_tree() {
    let fields = json!({"prompt": vec![11; 300], "n": 12, "echo": true, "logprobs": 20, "prompt_logprobs": 20});
    assert_lean(COMPLETIONS, &short(fields), 200);
}

#[test]
fn a_whole_reply_that_outgrows_its_share_is_refused_and_can_be_streamed() {
    let server = Server::fixture("qwen3", "--max-body-bytes 1K --max-json-values 16 --max-total-body-bytes 100K");
    let body = json!({"prompt": "a", "max_tokens": 300, "ignore_eos": true, "logprobs": 20});
    let error = server.post(COMPLETIONS, body.clone()).error(400);
    assert!(error["message"].as_str().unwrap().contains("--max-total-body-bytes"), "{error}");
    assert_eq!(server.post(COMPLETIONS, with(body, json!({"stream": true}))).events().count(), 300);
}
