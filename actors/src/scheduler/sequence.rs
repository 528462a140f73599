//! One sequence, as the scheduler sees it.

use std::sync::Arc;

use jumar_devices::sampling::{Sampled, Sampler};
use jumar_devices::{BlockId, TokenId};

use super::draft::Backoff;
use crate::blocks::{Admission, Scope};
use crate::{Finish, SequenceId, Terms, Update};

/// Orders sequences: the smallest is admitted first and preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) priority: i64,
    pub(super) id: SequenceId,
}

/// While it runs, `written <= scheduled`, and `scheduled` passes `tokens.len()` only by rows whose token is pending or
/// drafted. Every position is given to a step once, unless its draft was wrong or the sequence was preempted.
pub(super) struct Sequence {
    pub(super) sampler: Sampler,
    pub(super) scope: Option<Scope>,
    /// The first choice of its request, unless it is that choice.
    pub(super) leader: Option<Key>,
    /// The prompt and what was generated. Choices share it until they generate.
    pub(super) tokens: Arc<Vec<TokenId>>,
    pub(super) table: Vec<BlockId>,
    /// Positions that are in the cache or in a step in flight.
    pub(super) scheduled: usize,
    /// Positions that are in the cache.
    pub(super) written: usize,
    /// The number of the latest step that it was part of.
    pub(super) last_step: u64,
    pub(super) started: bool,
    pub(super) backoff: Backoff,
    terms: Terms,
    /// Positions that the caller has heard of, or does not care about.
    reported: usize,
}

impl Sequence {
    pub(super) fn new(sampler: Sampler, prompt: Arc<Vec<TokenId>>, terms: Terms, scope: Option<Scope>) -> Self {
        Self {
            reported: if sampler.params().prompt_logprobs.is_some() { 1 } else { prompt.len() },
            sampler,
            scope,
            leader: None,
            tokens: prompt,
            table: Vec::new(),
            scheduled: 0,
            written: 0,
            last_step: 0,
            started: false,
            backoff: Backoff::default(),
            terms,
        }
    }

    pub(super) fn prompt_len(&self) -> usize {
        self.sampler.prompt().len()
    }

    /// The most positions that it can come to need. Its last token is never fed back.
    pub(super) fn horizon(&self) -> usize {
        self.prompt_len() + self.terms.max_tokens - 1
    }

    /// The first position whose logits are needed.
    pub(super) fn first_output(&self) -> usize {
        self.reported - 1
    }

    /// Known tokens that no step has taken yet.
    pub(super) fn backlog(&self) -> usize {
        self.tokens.len().saturating_sub(self.scheduled)
    }

    /// Whether it can take a row for the token that a step in flight is about to sample.
    pub(super) fn awaits_token(&self) -> bool {
        self.scheduled == self.tokens.len() && self.scheduled < self.horizon()
    }

    pub(super) fn stops_at(&self, token: TokenId) -> bool {
        self.terms.stop_tokens.contains(&token)
    }

    pub(super) fn admission(&self, sequence: SequenceId) -> Admission {
        Admission { sequence, tokens: self.tokens.clone(), reusable: self.first_output(), scope: self.scope.clone() }
    }

    /// Takes the results of a span's output rows, up to the one that ends the sequence. Returns whether one did.
    pub(super) fn accept(&mut self, mut results: Vec<Sampled>, mut notify: impl FnMut(Update)) -> bool {
        let scores = results.len().min(self.prompt_len().saturating_sub(self.reported));
        if scores > 0 {
            self.reported += scores;
            notify(Update::PromptScores(results.drain(..scores).collect()));
        }
        for sampled in results {
            Arc::make_mut(&mut self.tokens).push(sampled.token);
            self.reported += 1;
            let stop = self.stops_at(sampled.token).then_some(Finish::Stop);
            let finish = stop.or((self.tokens.len() > self.horizon()).then_some(Finish::Length));
            notify(Update::Token(sampled, finish));
            if finish.is_some() {
                return true;
            }
        }
        false
    }
}
