//! What callers ask of the scheduler and hear back, all in tokens.

use std::ops::Range;
use std::sync::Arc;

use jumar_devices::sampling::{Params, Sampled};
use jumar_devices::{Adapter, Placed, TokenId};
use serde::{Deserialize, Serialize};

use crate::blocks::Realm;
use crate::grammar::Grammar;

/// Names a sequence for its whole life. No two have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SequenceId(pub u64);

impl SequenceId {
    /// The id that is `count` further on.
    pub fn after(self, count: usize) -> Self {
        Self(self.0 + count as u64)
    }

    /// A range of just this one.
    pub fn alone(self) -> Range<Self> {
        self..self.after(1)
    }

    /// Every id in a range.
    pub fn each(ids: Range<Self>) -> impl Iterator<Item = Self> {
        (ids.start.0..ids.end.0).map(Self)
    }
}

/// Names a [`Submission`], on every replica that has a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SubmissionId(pub u64);

/// The requests that one caller hands in together. Submissions take turns, however many sequences they have.
#[derive(Clone, Debug)]
pub struct Submission {
    /// Its name.
    pub id: SubmissionId,
    /// Each with the id of its first choice. The other choices have the next ids.
    pub requests: Vec<(SequenceId, Request)>,
}

/// One prompt, already checked: it is not empty, its ids are in the vocabulary, and with `max_tokens` it fits the
/// context. A clone shares all that is large.
#[derive(Clone, Debug)]
pub struct Request {
    /// The choices share it, and its blocks.
    pub prompt: Arc<[TokenId]>,
    /// The pictures in it, in order. None overlaps another, or has the prompt's last token.
    pub pictures: Arc<[Placed]>,
    /// How many sequences to generate.
    pub choices: usize,
    /// How the first choice samples. Each of the others has the next seed, and does not score the prompt.
    pub params: Params,
    /// What every choice is held to.
    pub grammar: Option<Arc<dyn Grammar>>,
    /// When a choice ends, and how it is scheduled.
    pub terms: Terms,
}

impl Request {
    /// One choice of `max_tokens`, with no picture, grammar, stop token, priority or salt.
    pub fn plain(prompt: impl IntoIterator<Item = TokenId>, params: Params, max_tokens: usize) -> Self {
        let terms = Terms {
            max_tokens,
            stop_tokens: Arc::default(),
            priority: 0,
            cache_salt: None,
            adapter: None,
            transfer: None,
        };
        Self {
            prompt: prompt.into_iter().collect(),
            pictures: Arc::default(),
            choices: 1,
            params,
            grammar: None,
            terms,
        }
    }
}

/// The SHA-256 digest of a cache salt. The text may be of any length, and the prefix index keeps what it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Salt(pub [u8; 32]);

/// What the scheduler needs to know of a request beside its prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The most tokens of one choice; at least 1, and exactly that for a model that pools.
    pub max_tokens: usize,
    /// A choice ends after any of these, which are in ascending order.
    pub stop_tokens: Arc<[TokenId]>,
    /// Lower runs first.
    pub priority: i64,
    /// Only requests with the same salt share cached blocks.
    pub cache_salt: Option<Salt>,
    /// What changes the model for it. It is large, so a link between hosts sends it apart.
    #[serde(skip)]
    pub adapter: Option<Arc<Adapter>>,
    /// Its prompt's cache goes to another engine, or comes from one.
    pub transfer: Option<crate::Transfer>,
}

impl Terms {
    /// Whose cached blocks the request may share.
    pub fn realm(&self) -> Realm {
        Realm { salt: self.cache_salt, adapter: self.adapter.as_ref().map(|adapter| adapter.digest) }
    }
}

/// News of one sequence. Exactly one is final: a token with a [`Finish`], a pooled row, or a [`Failure`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Update {
    /// It has left the queue for the first time.
    Started {
        /// Prompt tokens that were found in the cache.
        cached_tokens: usize,
        /// Where it runs.
        replica: usize,
    },
    /// The next of the prompt's tokens, scored; the first token has no score. Only a request's first choice
    /// gets them, before its own tokens and before any other choice starts.
    PromptScores(Vec<Sampled>),
    /// A generated token.
    Token(Sampled, Option<Finish>),
    /// The row of its last token, from a model that pools. Such a model generates nothing.
    Pooled(Vec<f32>),
    /// It ended early.
    Failed(Failure),
}

impl Update {
    /// Whether nothing follows.
    pub fn is_final(&self) -> bool {
        matches!(self, Update::Token(_, Some(_)) | Update::Pooled(_) | Update::Failed(_))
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
    /// Its grammar is too slow or too large, or cannot go on.
    #[error("{0}")]
    Grammar(String),
    /// Its own rules exclude every token.
    #[error("the request's format, allowed tokens and bad words together leave no token to choose")]
    NothingAllowed,
    /// Its logits could not be sampled.
    #[error("{0}")]
    Sampling(String),
    /// The engine has stopped.
    #[error("{0}")]
    Engine(String),
}
