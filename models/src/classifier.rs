//! How a reranker scores a text: the row of its last token times one vector.
//!
//! Qwen3-Reranker is a language model that answers "yes" or "no". The difference of those two logits is the row times
//! the difference of two rows of the head, so the head is never loaded, and no logit is computed.

use std::iter::zip;
use std::path::Path;

use jumar_devices::{Role, TokenId, Weight};

use crate::checkpoint::Floats;
use crate::error::{At, bail};
use crate::families::Family;
use crate::json::{Fields, read_optional};
use crate::pooling::TRANSFORMER;
use crate::{Error, Location, Model, Result, Task};

/// The head of a model that was saved for sequence classification.
const SAVED_HEAD: &str = "score.weight";

const TOKENS: &str = "classifier_from_token";

/// What a config says of a reranker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Classifier {
    /// The spellings of tokens, each with the sign of its logit in the score. Without any, the checkpoint has a head
    /// with one row.
    pub tokens: Vec<(String, i8)>,
    /// Whether sentence-transformers writes a pair with the checkpoint's chat template.
    pub templated: bool,
}

impl Classifier {
    /// Whether a model with this config scores, when it is opened for `task`.
    pub(crate) fn is_wanted(task: Task, family: &Family, json: Fields) -> Result<bool> {
        let by_class = family.is_classifier(json)?;
        Ok(match task {
            Task::Generate if by_class => bail!("`architectures` names a classifier, which scores and cannot generate"),
            Task::Generate | Task::Embed => false,
            Task::Auto => by_class,
            Task::Pool => by_class || json.get(TOKENS).is_some(),
            Task::Score => true,
        })
    }

    pub(crate) fn read(json: Fields, location: &Location) -> Result<Self> {
        let is_original = json.flag("is_original_qwen3_reranker")?.unwrap_or(false);
        let tokens = match (&json.texts(TOKENS)?[..], json.text("method")?) {
            (&[no, yes], None | Some("from_2_way_softmax")) => vec![(no.to_owned(), -1), (yes.to_owned(), 1)],
            (&[yes], None | Some("no_post_processing")) if !is_original => vec![(yes.to_owned(), 1)],
            ([], None) if !is_original && matches!(location, Location::Folder(_)) => Vec::new(),
            _ => bail!("a reranker gives one score, so `{TOKENS}` must name two tokens, as in [\"no\", \"yes\"]"),
        };
        let templated = match location {
            Location::Folder(folder) => is_templated(&folder.join(TRANSFORMER))?,
            Location::Gguf(_) => false,
        };
        Ok(Self { tokens, templated })
    }

    /// Reads the vector by which a row of `model` is multiplied. `id_of` finds a token by its spelling.
    pub fn head(&self, model: &Model, id_of: impl Fn(&str) -> Option<TokenId>) -> Result<Vec<f32>> {
        let width = model.hidden_size();
        if model.has_dummy_weights() {
            return Ok(vec![1.0 / width as f32; width]);
        }
        if self.tokens.is_empty() {
            let advice = format!("a reranker needs a head of one row, or `{TOKENS}` in --hf-overrides");
            let head = Floats::of_folder(model.location().path())?.read(SAVED_HEAD, [1, width]);
            return head.map_err(|error| Error::new(format_args!("{advice}: {error}")));
        }

        let model = model.with_head();
        let graph = model.graph();
        let is_head = |weight: &&Weight| matches!(weight.role(), Role::Head | Role::TiedTable);
        let rows = &graph.weights.iter().find(is_head).expect("a model that generates has a head").parts[0];
        let weights = model.weights()?;
        let mut head = vec![0.0; width];
        for (spelling, sign) in &self.tokens {
            let Some(token) = id_of(spelling).map(|id| id as usize).filter(|&id| id < model.vocab_size()) else {
                bail!("`{TOKENS}` has {spelling:?}, which is not one token of this model");
            };
            for (sum, number) in zip(&mut head, rows.read(&*weights, token..token + 1)?.to_f32()) {
                *sum += f32::from(*sign) * number;
            }
        }
        Ok(head)
    }
}

fn is_templated(path: &Path) -> Result<bool> {
    let settings = read_optional(path)?.unwrap_or_default();
    let check = |settings: Fields| {
        let takes_messages = settings.object("modality_config")?.is_some_and(|kinds| kinds.get("message").is_some());
        let templated = takes_messages && settings.text("transformer_task")? == Some("sequence-classification");
        let arguments = settings.get("processing_kwargs").and_then(|all| all.get("chat_template")?.as_object());
        match arguments.into_iter().flatten().find(|(key, _)| templated && *key != "restore_suffix") {
            Some((key, _)) => bail!("`processing_kwargs.chat_template` sets `{key}`, which Jumar does not apply"),
            None => Ok(templated),
        }
    };
    check(Fields(&settings)).at(path)
}
