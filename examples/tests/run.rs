//! Runs each example on a tiny model with random weights.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

fn run(program: &str, input: &str) -> String {
    run_with(program, &["qwen3"], input)
}

fn run_with(program: &str, arguments: &[&str], input: impl AsRef<[u8]>) -> String {
    let mut command = Command::new(program);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures")).args(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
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

#[test]
fn embed_and_rerank_give_each_text_a_number() {
    let runs =
        [(env!("CARGO_BIN_EXE_embed"), &["embedding/qwen3"][..]), (env!("CARGO_BIN_EXE_rerank"), &["qwen3", "n", "y"])];
    for (program, arguments) in runs {
        let output = run_with(program, arguments, "");
        let numbers = output.lines().map(|line| line.split(' ').next().unwrap().parse::<f32>().unwrap());
        assert_eq!(numbers.filter(|number| number.abs() <= 1.0).count(), 3);
    }
}

#[test]
fn adapters_gives_an_adapter_another_reply_than_its_model() {
    let output = run_with(env!("CARGO_BIN_EXE_adapters"), &["qwen3", "adapters/qwen3-all"], "");
    let replies: Vec<&str> = output.lines().map(|line| line.split_once(": ").unwrap().1).collect();
    assert!(replies.len() == 2 && replies[0] != replies[1]);
}

#[test]
fn picture_counts_its_tokens_in_the_prompt() {
    let model = Path::new(env!("CARGO_TARGET_TMPDIR")).join("seeing");
    std::fs::create_dir_all(&model).unwrap();
    for entry in
        ["vision/qwen3-vl", "pictures"].into_iter().flat_map(|name| fixture(name).read_dir().unwrap().flatten())
    {
        std::fs::copy(entry.path(), model.join(entry.file_name())).unwrap();
    }
    let prompt_tokens = |name: &str| -> usize {
        let output = run_with(
            env!("CARGO_BIN_EXE_picture"),
            &[model.to_str().unwrap()],
            std::fs::read(model.join(name)).unwrap(),
        );
        output.rsplit('[').next().unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    assert_eq!(prompt_tokens("wide.png") - prompt_tokens("rgb.png"), 12 - 2);
}
