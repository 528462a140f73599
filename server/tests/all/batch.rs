//! `jumar run-batch`.

use std::fs;
use std::process::Command;

use jumar_tests::fixtures;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::parrot;
use crate::support::{CHAT, COMPLETIONS, Process, Server, jumar, refusal, wait_for, with};

/// A folder with `in.jsonl`, and soon `out.jsonl`.
struct Batch(TempDir);

impl Batch {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let batch = Self(tempfile::tempdir().unwrap());
        batch.write("in.jsonl", input);
        batch
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = jumar();
        command.current_dir(&self.0).args(["run-batch", "--model"]).arg(fixtures::path("qwen3"));
        let usual = "-i in.jsonl -o out.jsonl --served-model-name m --device cpu --threads 2";
        command.args(usual.split(' ')).args(flags.split_whitespace());
        command
    }

    fn output(&self) -> String {
        fs::read_to_string(self.0.path().join("out.jsonl")).unwrap_or_default()
    }

    #[track_caller]
    fn run(&self, flags: &str) -> Vec<Value> {
        assert!(Process::spawn(&mut self.command(flags)).wait().success());
        self.results()
    }

    fn results(&self) -> Vec<Value> {
        self.output().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn line(id: &str, url: &str, body: Value) -> String {
    format!("{}\n", json!({"custom_id": id, "method": "POST", "url": url, "body": body}))
}

fn completion(id: &str, more: Value) -> String {
    line(id, COMPLETIONS, with(json!({"prompt": "北 a", "max_tokens": 2, "temperature": 0, "ignore_eos": true}), more))
}

fn outcomes(results: &[Value]) -> Value {
    results.iter().map(|result| json!([result["custom_id"], result["response"]["status_code"]])).collect()
}

#[test]
fn each_line_gets_the_servers_reply_in_the_order_of_the_file() {
    let server = Server::fixture("qwen3", "");
    let asked =
        [(CHAT, 40, "choices"), (COMPLETIONS, 1, "choices"), ("/v1/messages", 9, "content"), (CHAT, 2, "choices")];
    let body = |tokens| json!({"model": "m", "prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": tokens, "seed": 3});
    let input = String::from_iter(asked.map(|(url, tokens, _)| line(&format!("{tokens}"), url, body(tokens))));
    // So short a queue turns requests away, which must then wait.
    for flags in ["", "--max-num-queued-reqs 1 --max-num-seqs 1"] {
        let results = Batch::new(&input).run(flags);
        assert_eq!(outcomes(&results), json!([["40", 200], ["1", 200], ["9", 200], ["2", 200]]));
        for (result, (url, tokens, member)) in results.iter().zip(asked) {
            assert_eq!(result["response"]["body"][member], server.post(url, body(tokens)).json()[member]);
            assert_eq!(result["error"], Value::Null);
        }
    }
}

#[test]
fn texts_are_embedded_scored_and_reranked_as_by_the_server() {
    let model = fixtures::path("embedding/qwen3");
    let server = Server::fixture("embedding/qwen3", "");
    let body = json!({"input": ["a", "b"], "query": "a", "queries": "a", "documents": ["b", "c"]});
    let asked = [("/v1/embeddings", "data"), ("/score", "data"), ("/v2/rerank", "results")];
    let batch = Batch::new(String::from_iter(asked.map(|(url, _)| line(url, url, body.clone()))));
    assert!(Process::spawn(batch.command("--model").arg(model)).wait().success());
    let results = batch.results();
    for (place, (url, member)) in asked.into_iter().enumerate() {
        assert_eq!(results[place]["response"]["body"][member], server.post(url, body.clone()).json()[member]);
    }
}

#[test]
fn a_call_that_the_model_spreads_over_lines_leaves_its_result_on_one() {
    let call = "\n{\"name\": \"f\", \"arguments\": {\n  \"a\": \"b\\nc\"\n}}\n</tool_call>";
    let model = parrot::reciting(&["<tool_call>", call]);
    let messages = json!([{"role": "user", "content": "a"}]);
    let tools = json!([{"name": "f", "input_schema": {"type": "object"}}]);
    let body = json!({"messages": messages, "tools": tools, "max_tokens": 9, "temperature": 0});
    let batch = Batch::new(line("a", "/v1/messages", body));
    assert!(Process::spawn(batch.command("--model").arg(model.path())).wait().success());
    assert_eq!(batch.results()[0]["response"]["body"]["content"][0]["input"], json!({"a": "b\nc"}));
}

#[test]
fn a_bad_line_fails_alone_and_is_named() {
    let message = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stop_sequences": [""]});
    let bad: [(Vec<u8>, Value, &str); 10] = [
        (line("stop", "/v1/messages", message).into(), json!(["stop", 400]), "`stop_sequences`"),
        (b"{\"custom_id\": \"cut\", \"url\n".into(), json!(["cut", 400]), "not valid JSON"),
        (b"{\"custom_id\": \"gbk\", \"url\": \"\xb1\xb1\"}\n".into(), json!(["gbk", 400]), "UTF-8"),
        (b"# note\n".into(), json!([null, 400]), "not a JSON object"),
        (b"{\"url\": \"/v1/completions\", \"body\": {}}\n".into(), json!([null, 400]), "custom_id"),
        (completion("good", json!({})).into(), json!(["good", 400]), "line 1 has the same"),
        (line("url", "/v1/load_lora_adapter", json!({})).into(), json!(["url", 400]), CHAT),
        (completion("stream", json!({"stream": true})).into(), json!(["stream", 400]), "stream"),
        (completion("model", json!({"model": "other"})).into(), json!(["model", 404]), "other"),
        (completion("large", json!({"prompt": "a".repeat(20_000)})).into(), json!(["large", 413]), "--max-body-bytes"),
    ];
    let middle: Vec<u8> = bad.iter().flat_map(|(line, ..)| line.clone()).collect();
    let input = [completion("good", json!({})).into(), middle, completion("last", json!({})).into()].concat();
    let results = Batch::new(input).run("--max-body-bytes 1000");
    let outcomes = outcomes(&results);
    assert_eq!([&outcomes[0], &outcomes[bad.len() + 1]], [&json!(["good", 200]), &json!(["last", 200])]);
    for (place, (_, outcome, words)) in (1..).zip(bad) {
        let message = results[place]["error"]["error"]["message"].as_str().unwrap();
        assert_eq!(outcomes[place], outcome);
        assert!(message.starts_with(&format!("line {}: ", place + 1)) && message.contains(words), "{message}");
    }
}

#[test]
fn a_file_is_read_as_any_system_saves_it() {
    let [first, second] = ["北", "b"].map(|id| completion(id, json!({})));
    let windows = format!("\u{feff}{first}\n  \n\u{feff}{}", second.trim_end()).replace('\n', "\r\n");
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for input in [windows.into_bytes(), wide, format!("{first}{second}").replace('\n', "\r").into_bytes()] {
        assert_eq!(outcomes(&Batch::new(input).run("")), json!([["北", 200], ["b", 200]]));
    }
    assert_eq!(Batch::new("").run(""), [Value::Null; 0]);
    assert!(refusal(&mut Batch::new(format!("[\n{first}]")).command("")).contains("jq"));
}

#[test]
fn a_run_that_is_ended_keeps_what_it_finished_and_is_resumed() {
    for signal in [Signal::INT, Signal::KILL] {
        let slow = json!({"max_tokens": 2000, "n": 64, "temperature": 1});
        let lines = |first, last| [completion("a", first), completion("b", json!({})), completion("c", last)].concat();
        let batch = Batch::new(lines(slow, json!({"n": 0})));
        let mut process = Process::spawn(&mut batch.command(""));
        wait_for("two results", || (batch.output().matches('\n').count() == 2).then_some(()));
        assert!(refusal(&mut batch.command("--resume")).contains("another run"));
        process.signal(signal);
        assert!(!process.wait().success());

        let kept = batch.output();
        assert!(refusal(&mut batch.command("")).contains("--resume"));
        batch.write("out.jsonl", format!("{kept}{}", &kept[..40]));
        batch.write("in.jsonl", lines(json!({}), json!({})));
        let results = batch.run("--resume");
        assert_eq!(outcomes(&results), json!([["a", 200], ["b", 200], ["c", 200]]));
        let is_kept = |result: &Value| kept.contains(result["id"].as_str().unwrap());
        assert_eq!(Vec::from_iter(results.iter().map(is_kept)), [false, true, false]);
        assert!(!batch.run("--overwrite").iter().any(is_kept));
    }
}

#[test]
fn no_file_is_lost_to_a_mistake_in_the_flags() {
    let input = completion("a", json!({}));
    let batch = Batch::new(&input);
    batch.write("out.jsonl", "notes");
    for (flags, words) in [
        ("-o ./in.jsonl --overwrite", "the input file"),
        ("--resume", "line 1 is not a result"),
        ("--overwrite --max-model-len 1G", "error"),
        ("--overwrite -i none.jsonl", "none.jsonl"),
        ("--overwrite --port 1", "--port"),
    ] {
        assert!(refusal(&mut batch.command(flags)).contains(words), "{flags}");
    }
    assert_eq!([batch.output(), fs::read_to_string(batch.0.path().join("in.jsonl")).unwrap()], ["notes", &input]);
}
