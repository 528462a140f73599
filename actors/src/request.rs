//! What callers ask of the scheduler and hear back, all in tokens.

use std::sync::Arc;

use jumar_devices::TokenId;
use jumar_devices::sampling::{Sampled, Sampler};
use serde::{Deserialize, Serialize};

/// Names a sequence for its whole life. No two have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SequenceId(pub u64);

/// One prompt, already checked: it is not empty, its ids are in the vocabulary, and with `max_tokens` it fits the
/// context.
#[derive(Clone, Debug)]
pub struct Request {
    /// A sampler for each sequence to generate. They have the same prompt, and share its blocks.
    /// The prompt is scored for those whose sampler has `prompt_logprobs`.
    pub choices: Vec<Sampler>,
    /// When a choice ends, and how it is scheduled.
    pub terms: Terms,
}

/// What the scheduler needs to know of a request beside its prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The most tokens of one choice; at least 1.
    pub max_tokens: usize,
    /// A choice ends after any of these.
    pub stop_tokens: Arc<[TokenId]>,
    /// Lower runs first.
    pub priority: i64,
    /// Only requests with the same salt share cached blocks.
    pub cache_salt: Option<Arc<str>>,
}

/// News of one sequence. Exactly one is final: a token with a [`Finish`], or a [`Failure`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Update {
    /// It has left the queue for the first time.
    Started {
        /// Prompt tokens that were found in the cache.
        cached_tokens: usize,
        /// Where it runs.
        replica: usize,
    },
    /// The next of the prompt's tokens, scored; the first token has no score. All come before any generated token.
    PromptScores(Vec<Sampled>),
    /// A generated token.
    Token(Sampled, Option<Finish>),
    /// It ended early.
    Failed(Failure),
}

impl Update {
    /// Whether nothing follows.
    pub fn is_final(&self) -> bool {
        matches!(self, Update::Token(_, Some(_)) | Update::Failed(_))
    }
}

/// Why a token is its sequence's last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// It is one of [`Terms::stop_tokens`].
    Stop,
    /// It is number [`Terms::max_tokens`].
    Length,
}

/// Why a sequence ended early.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The caller asked for it.
    #[error("the request was cancelled")]
    Cancelled,
    /// The caller left too many updates unread.
    #[error("the client stopped reading, and its output passed the limit on buffered tokens")]
    Stalled,
    /// Its sampler failed.
    #[error("{0}")]
    Sampling(String),
    /// The engine has stopped.
    #[error("{0}")]
    Engine(String),
}
