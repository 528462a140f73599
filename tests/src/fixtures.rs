//! Finds the checkpoints in `tests/fixtures`, and the numbers that transformers computed from them.

use std::fs;
use std::iter::zip;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tempfile::TempDir;

const TOKENIZER: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"];

/// The folder of a fixture. Only `qwen3` and `qwen3-moe` have a tokenizer there; [`copy`] gives any of them one.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// The names of the fixtures in a group, `forms` or `quantized`.
pub fn group(group: &str) -> Vec<String> {
    let entries = fs::read_dir(path(group)).expect("the group exists");
    let mut names: Vec<_> = entries.flatten().map(|entry| format!("{group}/{}", entry.file_name().display())).collect();
    names.sort();
    names
}

/// A copy of a fixture, complete with the tokenizer, that a test may change.
pub fn copy(name: &str) -> TempDir {
    let folder = TempDir::new().expect("a temporary folder");
    let own = fs::read_dir(path(name)).expect("the fixture exists").flatten().map(|entry| entry.path());
    for file in TOKENIZER.map(|file| path("qwen3").join(file)).into_iter().chain(own) {
        fs::copy(&file, folder.path().join(file.file_name().expect("a file"))).expect("the copy succeeds");
    }
    folder
}

/// Rewrites a JSON file, such as the `config.json` of a [`copy`].
pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Map<String, Value>)) {
    let mut json = jumar_models::read_json(path).expect("a JSON object");
    edit(&mut json);
    fs::write(path, Value::Object(json).to_string()).expect("the file is writable");
}

/// What transformers makes of a fixture; of a quantised one, with its weights dequantised.
pub struct Expected {
    /// Random token ids.
    pub prompt: Vec<u32>,
    /// The log-probability, in f32, of each token after the first.
    pub logprobs: Vec<f32>,
    /// How far transformers itself is from those when it computes in bf16.
    pub bf16: Errors,
}

/// How far some log-probabilities are from the expected ones. A near tie in a router makes the largest meaningless.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    /// The median distance.
    pub median: f32,
    /// The distance that 95% stay within.
    pub p95: f32,
}

impl Expected {
    /// Reads a fixture's `expected.json`.
    pub fn of(name: &str) -> Self {
        let json: Value = jumar_models::read_json(&path(name).join("expected.json")).expect("expected numbers");
        let number = |value: &Value| value.as_f64().expect("a number") as f32;
        let list = |key: &str| json[key].as_array().expect("a list").iter().map(number);
        Self {
            prompt: list("prompt").map(|token| token as u32).collect(),
            logprobs: list("logprobs").collect(),
            bf16: Errors { median: number(&json["bf16_median_error"]), p95: number(&json["bf16_p95_error"]) },
        }
    }

    /// Compares the log-probabilities of the prompt's tokens after the first.
    pub fn errors(&self, logprobs: &[f32]) -> Errors {
        assert_eq!(logprobs.len(), self.logprobs.len(), "one log-probability for each token after the first");
        assert!(logprobs.iter().all(|logprob| logprob.is_finite()), "log-probabilities are finite");
        let mut errors: Vec<f32> = zip(logprobs, &self.logprobs).map(|(a, b)| (a - b).abs()).collect();
        errors.sort_by(f32::total_cmp);
        Errors { median: errors[errors.len() / 2], p95: errors[errors.len() * 95 / 100] }
    }

    /// Demands that `logprobs` are about as close to transformers in f32 as transformers in bf16 is.
    #[track_caller]
    pub fn assert_matches(&self, logprobs: &[f32], what: &str) {
        let (errors, bf16) = (self.errors(logprobs), self.bf16);
        assert!(
            errors.median <= 1.5 * bf16.median && errors.p95 <= 3.0 * bf16.p95,
            "{what}: {errors:?}, bf16 {bf16:?}"
        );
    }
}
