//! Writes that fail. A limit on the size of files stands in for a disk that fills up, and `/dev/full` for a full one.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use jumar_tests::fixtures;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::support::{Server, jumar, serve};

fn with_room(command: &mut Command, bytes: usize) -> &mut Command {
    let limit = Rlimit { current: Some(bytes as u64), maximum: Some(bytes as u64) };
    // SAFETY: one system call is safe between fork and exec.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Fsize, limit)?)) }
}

fn full() -> Stdio {
    File::options().write(true).open("/dev/full").unwrap().into()
}

/// What a command that must exit with 1 has printed, and its last words.
#[track_caller]
fn failure(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [printed, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(1), "{log}");
    (printed, log.lines().last().unwrap_or_default().to_owned())
}

fn chat() -> Command {
    let mut command = jumar();
    command.arg("chat").arg(fixtures::path("qwen3")).args(["--device", "cpu", "--max-tokens", "4", "--quick", "hi"]);
    command
}

#[test]
fn a_server_outlives_its_log() {
    const ROOM: usize = 4096;
    let mut server = Server::start(with_room(&mut serve(fixtures::path("qwen3"), ""), ROOM));
    let replies: Vec<_> = (0..50).map(|_| server.generate(&[vec![11]], 1)).collect();
    assert!(replies.iter().all(|reply| *reply == replies[0]));
    assert_eq!(server.process.log().len(), ROOM);
    server.process.signal(Signal::TERM);
    assert!(server.process.wait().success());
}

#[test]
fn a_full_standard_error_changes_no_exit_code() {
    assert!(chat().stderr(full()).output().unwrap().status.success());
    failure(serve("./no-such-folder", "").stderr(full()));
}

#[test]
fn a_full_standard_output_is_named() {
    for command in [&mut chat(), jumar().arg("plan").arg(fixtures::path("qwen3")).args(["--device", "cpu"])] {
        let (_, message) = failure(command.stdout(full()));
        assert!(message.contains("standard output: No space left"), "{message}");
    }
}

#[test]
fn a_trace_that_does_not_fit_is_reported_and_left_empty() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let output = with_room(chat().arg("--trace").arg(trace.path()), 100).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("Cannot write the trace to"), "{log}");
    assert_eq!(fs::read_to_string(trace).unwrap(), "");
}

#[test]
fn a_bench_row_that_does_not_fit_is_printed_and_not_saved_in_part() {
    let server = Server::fixture("qwen3", "");
    let folder = tempfile::tempdir().unwrap();
    let flags = "--concurrency 1 --num-prompts 1 --random-input-len 9 --random-output-len 2 -o run.csv --label";
    let mut bench = jumar();
    bench.current_dir(&folder).args(["bench", "--base-url", &server.address]).args(flags.split(' '));
    let (printed, message) = failure(with_room(bench.arg("long".repeat(100)), 300));
    assert!(message.contains("--output run.csv"), "{message}");
    let [header, _row] = printed.split_inclusive('\n').collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert_eq!(fs::read_to_string(folder.path().join("run.csv")).unwrap(), header);
}

#[test]
fn a_quantised_copy_that_does_not_fit_is_removed() {
    let folder = tempfile::tempdir().unwrap();
    let quantize = |name: &str| {
        let mut command = jumar();
        command.arg("quantize").arg(fixtures::path("qwen3")).arg(folder.path().join(name)).args(["-q", "w8a8"]);
        command
    };
    assert!(quantize("whole").output().unwrap().status.success());
    for file in fs::read_dir(folder.path().join("whole")).unwrap() {
        let room = file.unwrap().metadata().unwrap().len() as usize - 1;
        let (_, message) = failure(with_room(&mut quantize("cut"), room));
        assert!(message.contains("cannot be written") && !folder.path().join("cut").exists(), "{message}");
    }
}
