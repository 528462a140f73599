//! The draft heads among the fixtures, each with the model that it belongs to.

use std::fs;
use std::path::{Path, PathBuf};

use jumar::{DraftSource, Drafts, TokenId};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixtures;

/// A head of the group `drafts`, and a copy of its model.
pub struct Headed {
    /// The model, with a tokenizer, and with the head if that is for multi-token prediction.
    pub model: TempDir,
    /// The head's own fixture.
    pub head: PathBuf,
    /// Some sequences, each with the three tokens that transformers' layers guess after it.
    pub cases: Vec<(Vec<TokenId>, Vec<TokenId>)>,
    /// Prompts to which the head has been taught the model's likeliest reply of 32 tokens.
    pub lessons: Vec<Vec<TokenId>>,
}

impl Headed {
    /// Reads a fixture such as `drafts/mtp-dense`.
    pub fn of(name: &str) -> Self {
        let head = fixtures::path(name);
        let json: Value = jumar_models::read_json(&head.join("expected.json")).expect("expected guesses");
        let model = fixtures::copy(json["model"].as_str().expect("a fixture"));
        let mtp = head.join("mtp.safetensors");
        if mtp.exists() {
            add_head(model.path(), &mtp);
        }
        let tokens = |list: &Value| serde_json::from_value(list.clone()).expect("tokens");
        let cases = json["cases"].as_array().expect("cases").iter();
        Self {
            model,
            head,
            cases: cases.map(|case| (tokens(&case["tokens"]), tokens(&case["guesses"]))).collect(),
            lessons: serde_json::from_value(json["lessons"].clone()).expect("prompts"),
        }
    }

    /// The setting that makes an engine draft with the head.
    pub fn drafts(&self) -> Drafts {
        let is_eagle3 = self.head.join("config.json").exists();
        Drafts::new(if is_eagle3 { DraftSource::Eagle3(self.head.clone()) } else { DraftSource::Mtp })
    }
}

/// Makes the file `head` a part of the checkpoint in the folder `model`.
pub fn add_head(model: &Path, head: &Path) {
    // Under its usual name, a file counts as the whole checkpoint.
    fs::rename(model.join("model.safetensors"), model.join("body.safetensors")).expect("the model has one file");
    fs::copy(head, model.join("mtp.safetensors")).expect("the copy succeeds");
}
