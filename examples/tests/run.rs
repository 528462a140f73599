//! Runs each example on a tiny model with random weights.

use std::io::Write;
use std::process::{Command, Stdio};

fn run(program: &str, input: &str) -> String {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/qwen3");
    let mut child = Command::new(program).arg(model).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn stream_ends_with_its_count() {
    assert!(run(env!("CARGO_BIN_EXE_stream"), "").ends_with(" tokens]\n"));
}

#[test]
fn batch_labels_every_review() {
    let output = run(env!("CARGO_BIN_EXE_batch"), "");
    assert_eq!(
        output.lines().filter(|line| line.starts_with("positive: ") || line.starts_with("negative: ")).count(),
        3
    );
}

#[test]
fn chat_answers_a_line() {
    assert!(run(env!("CARGO_BIN_EXE_chat"), "Hello\n").ends_with('\n'));
}
