//! The subcommands other than `serve`.

use std::process::Command;

use crate::parrot;
use crate::support::{Server, jumar, refusal};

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
}

#[test]
fn bench_sends_the_workload_and_compares_runs() {
    let (server, folder) = (Server::fixture("qwen3", ""), tempfile::tempdir().unwrap());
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
    assert!(refusal(&mut bench("--concurrency 2 --random-output-len 5000")).contains("maximum context length"));
}

#[test]
fn completions_know_the_flags() {
    assert!(printed(jumar().args(["completions", "bash"])).contains("--tensor-parallel-size"));
}
