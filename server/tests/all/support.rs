//! Starts the binary and talks to it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use jumar_tests::fixtures::{self, Expected};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use ureq::http::{HeaderMap, Request};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The binary, deaf to the variables of whoever runs the tests.
pub fn jumar() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_jumar"));
    for (name, _) in std::env::vars_os() {
        if ["VLLM_", "JUMAR_", "OPENAI_", "ASCEND_RT_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command.env("HF_HUB_OFFLINE", "1").stdin(Stdio::null());
    command
}

/// `jumar serve` on a free port, under the name `m`. `flags` are split at spaces, and win over these.
pub fn serve(model: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = jumar();
    command.arg("serve").arg(model).args("--served-model-name m --port 0 --device cpu --threads 2".split(' '));
    command.args(flags.split_whitespace());
    command
}

/// The message of a command that must fail without a panic.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    let status = process.wait();
    let log = process.log();
    assert!(status.code().is_some_and(|code| code > 0) && !log.contains("panicked"), "{status}: {log}");
    log
}

/// Polls until `probe` gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// `base` with the members of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// The items of a JSON list.
#[track_caller]
pub fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

/// A running `jumar`. Dropping it kills it, and prints its log if the test is failing.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self { child: command.stdout(Stdio::null()).stderr(log.reopen().unwrap()).spawn().unwrap(), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }

    /// The first whole line of the log that holds `text`, once there is one.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        let find = |log: String| {
            log.split_inclusive('\n').find(|line| line.contains(text) && line.ends_with('\n')).map(str::to_owned)
        };
        wait_for(text, || find(self.log()))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process to exit", || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

/// An answer whose headers have come.
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    body: ureq::Body,
}

impl Answer {
    pub fn text(mut self) -> String {
        self.body.read_to_string().unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let status = self.status;
        let text = self.text();
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The member `error` of an answer that must have this status.
    #[track_caller]
    pub fn error(self, status: u16) -> Value {
        let given = self.status;
        let text = self.text();
        assert_eq!(given, status, "{text}");
        let error = serde_json::from_str::<Value>(&text).unwrap()["error"].take();
        assert_eq!(error["code"], status);
        error
    }

    /// The events of a stream as they come. Its framing is checked, and it must end with `[DONE]`.
    #[track_caller]
    pub fn events(self) -> impl Iterator<Item = Value> + use<> {
        assert!(self.status == 200, "{}", self.text());
        let mut lines = BufReader::new(self.body.into_reader()).lines().map(Result::unwrap);
        std::iter::from_fn(move || {
            let line = lines.next().expect("a stream ends with [DONE]");
            assert_eq!(lines.next().as_deref(), Some(""));
            let data = line.strip_prefix("data: ").unwrap();
            (data != "[DONE]").then(|| serde_json::from_str(data).unwrap())
        })
    }
}

/// A server that is ready.
pub struct Server {
    pub process: Process,
    /// The host and the port.
    pub address: String,
    agent: ureq::Agent,
}

impl Server {
    /// Serves one of `tests/fixtures`.
    pub fn fixture(name: &str, flags: &str) -> Self {
        Self::start(&mut serve(fixtures::path(name), flags))
    }

    /// Runs a command from [`serve`], and waits until it listens.
    pub fn start(command: &mut Command) -> Self {
        Self::ready(Process::spawn(command))
    }

    /// Waits until a process listens.
    pub fn ready(mut process: Process) -> Self {
        const BEFORE_ADDRESS: &str = " at http";
        wait_for("the server to listen", || {
            assert_eq!(process.child.try_wait().unwrap(), None, "the server has exited");
            process.log().contains(BEFORE_ADDRESS).then_some(())
        });
        let line = process.logged(BEFORE_ADDRESS);
        let address = line.rsplit("://").next().unwrap().split_whitespace().next().unwrap().to_owned();
        let config =
            ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        Self { process, address, agent: config.build().new_agent() }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let answer = match body {
            "" => self.agent.run(request.body(()).unwrap()),
            _ => self.agent.run(request.header("content-type", "application/json").body(body).unwrap()),
        };
        let (head, body) = answer.unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, &[], &body.to_string())
    }

    /// Opens a connection and writes these bytes.
    pub fn raw(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// Posts on a connection of its own, and reads nothing.
    pub fn raw_post(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        let headers = format!("Connection: close\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        self.raw(&format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{body}"))
    }

    /// The sum of the samples of a metric whose labels hold `label`. A name without a prefix has `vllm:`.
    #[track_caller]
    pub fn metric_where(&self, name: &str, label: &str) -> f64 {
        let text = self.get("/metrics").text();
        let prefix = if name.contains(':') { "" } else { "vllm:" };
        let samples =
            text.lines().filter(|line| line.starts_with(&format!("{prefix}{name}{{")) && line.contains(label));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no metric {name} with {label:?}"))
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        self.metric_where(name, "")
    }

    #[track_caller]
    pub fn wait_until_idle(&self) {
        let gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"];
        let idle =
            || self.get("/load").json()["server_load"] == 0 && gauges.iter().all(|name| self.metric(name) == 0.0);
        wait_for("the gauges to reach zero", || idle().then_some(()));
    }

    /// Each prompt's greedy tokens and their log-probabilities. One request holds all, so that they are sure to meet.
    pub fn generate(&self, prompts: &[Vec<u32>], tokens: usize) -> Vec<(Vec<u32>, Vec<f32>)> {
        let body = json!({
            "prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": true, "logprobs": 0, "return_token_ids": true,
        });
        let choices: Vec<Value> = list(&self.post(COMPLETIONS, body).json()["choices"]);
        choices.iter().map(|choice| (list(&choice["token_ids"]), list(&choice["logprobs"]["token_logprobs"]))).collect()
    }

    /// The log-probability of each of a prompt's tokens but the first.
    pub fn score(&self, prompt: &[u32]) -> Vec<f32> {
        let reply =
            self.post(COMPLETIONS, json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 1})).json();
        list::<Option<f32>>(&reply["choices"][0]["logprobs"]["token_logprobs"])[..prompt.len()]
            .iter()
            .flatten()
            .copied()
            .collect()
    }

    /// Demands transformers' numbers for a fixture's prompt, and that sequences which are decoded side by side get
    /// the numbers that each gets when it is read back as a prompt.
    #[track_caller]
    pub fn assert_matches_transformers(&self, fixture: &str) {
        const TOKENS: usize = 24;
        let expected = Expected::of(fixture);
        expected.assert_matches(&self.score(&expected.prompt), fixture);
        let prompts = prompts(fixture, 3);
        for (prompt, (tokens, logprobs)) in prompts.iter().zip(self.generate(&prompts, TOKENS)) {
            let read_back = self.score(&[prompt.as_slice(), &tokens].concat());
            let mut errors: Vec<f32> =
                read_back[prompt.len() - 1..].iter().zip(logprobs).map(|(a, b)| (a - b).abs()).collect();
            errors.sort_by(f32::total_cmp);
            assert!(errors[TOKENS / 2] <= 3.0 * expected.bf16.median, "after {} tokens: {errors:?}", prompt.len());
        }
    }
}

/// Prompts of different lengths, cut from a fixture's own.
pub fn prompts(fixture: &str, count: usize) -> Vec<Vec<u32>> {
    let tokens = Expected::of(fixture).prompt;
    (0..count).map(|n| tokens.iter().copied().cycle().skip(7 * n).take(3 + 11 * n).collect()).collect()
}

/// All that a connection brings until the server closes it.
pub fn read_all(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

/// A request that keeps a fixture busy for as long as a test needs.
pub fn endless() -> Value {
    json!({"prompt": "a", "max_tokens": 2000, "n": 64, "ignore_eos": true, "stream": true})
}
