//! Finds the checkpoints in `tests/fixtures`, and the numbers that transformers computed from them.

use std::fs;
use std::iter::zip;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tempfile::TempDir;

const TOKENIZER: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"];

/// The folder of a fixture. Those in a group such as `forms` have no tokenizer there; [`copy`] gives them one.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// The names of the fixtures in a group: `forms`, `quantized`, `hybrid`, `hybrid-quantized` or `vision`.
pub fn group(group: &str) -> Vec<String> {
    let entries = fs::read_dir(path(group)).expect("the group exists");
    let mut names: Vec<_> = entries.flatten().map(|entry| format!("{group}/{}", entry.file_name().display())).collect();
    names.sort();
    names
}

/// A copy of a fixture, complete with the tokenizer, that a test may change.
pub fn copy(name: &str) -> TempDir {
    let folder = TempDir::new().expect("a temporary folder");
    for file in TOKENIZER {
        fs::copy(path("qwen3").join(file), folder.path().join(file)).expect("the copy succeeds");
    }
    copy_folder(&path(name), folder.path()).expect("the copy succeeds");
    folder
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()))?;
        } else {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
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
        let errors = self.errors(logprobs);
        let bf16 = self.bf16;
        assert!(
            errors.median <= 1.5 * bf16.median && errors.p95 <= 3.0 * bf16.p95,
            "{what}: {errors:?}, bf16 {bf16:?}"
        );
    }
}

/// What sentence-transformers makes of a fixture in `embedding`.
pub struct ExpectedVectors {
    /// What is embedded. The last two are long, and begin alike.
    pub texts: Vec<String>,
    /// The tokens of them all.
    pub tokens: usize,
    vectors: Vec<Vec<f32>>,
    /// How far sentence-transformers itself gets from those when it computes in bf16, as a share of their length.
    bf16_error: f32,
}

impl ExpectedVectors {
    /// Reads a fixture's `expected.json`.
    pub fn of(name: &str) -> Self {
        let json: Value = jumar_models::read_json(&path(name).join("expected.json")).expect("expected numbers");
        Self {
            texts: serde_json::from_value(json["texts"].clone()).expect("texts"),
            tokens: serde_json::from_value(json["tokens"].clone()).expect("a count"),
            vectors: serde_json::from_value(json["vectors"].clone()).expect("vectors"),
            bf16_error: serde_json::from_value(json["bf16_error"].clone()).expect("a number"),
        }
    }

    /// Demands that each of `vectors` is within `slack` times the error that sentence-transformers makes in bf16.
    #[track_caller]
    pub fn assert_matches(&self, vectors: &[Vec<f32>], slack: f32) {
        assert_eq!(vectors.len(), self.vectors.len());
        for (text, (found, wanted)) in zip(vectors, &self.vectors).enumerate() {
            assert_eq!(found.len(), wanted.len());
            let off: f32 = zip(found, wanted).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (off / wanted.iter().map(|x| x * x).sum::<f32>()).sqrt();
            assert!(error <= slack * self.bf16_error, "text {text} is off by {error}, and bf16 by {}", self.bf16_error);
        }
    }
}
