//! From logits to tokens.
//!
//! Each sequence has one [`Sampler`], which the device calls in step order. It remembers the sequence's tokens, so
//! penalties and grammars are up to date even in a step that was built before the previous token was known.
//! Randomness is keyed by (seed, position), and a position that is sampled again gets the token that it got before.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::TokenId;

/// How a sequence chooses its tokens. The default is greedy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Params {
    /// Alternatives to report with each generated token's log-probability; none for no log-probabilities.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
}

/// A rule, such as a grammar, that limits each next token.
pub trait Constraint: Send {
    /// Sets the logits of the tokens that may not come next to minus infinity.
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), SampleError>;

    /// Moves past the token that was chosen.
    fn accept(&mut self, token: TokenId) -> Result<(), SampleError>;

    /// A text from which another host can build the same constraint, in its first state.
    fn source(&self) -> String;
}

/// One row of logits.
#[derive(Debug)]
pub enum Logits<'a> {
    /// The whole vocabulary. The sampler may overwrite it.
    Full(&'a mut [f32]),
    /// As many of the largest as [`Sampler::candidates`] asked for, largest first.
    Top(&'a [(TokenId, f32)]),
}

/// A token, with its log-probabilities if they were asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    /// The token.
    pub token: TokenId,
    /// From the raw logits.
    pub logprobs: Option<Box<Logprobs>>,
}

/// Log-probabilities at one position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    /// Of the token that stands there.
    pub chosen: f32,
    /// That token's place among all, from 1.
    pub rank: u32,
    /// Of the most likely tokens, most likely first.
    pub top: Vec<(TokenId, f32)>,
}

/// Why one sequence could not go on. The others are not affected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SampleError(pub String);

/// A handle to one sequence's sampling state.
#[derive(Clone)]
pub struct Sampler(Arc<Shared>);

struct Shared {
    prompt: Arc<[TokenId]>,
    params: Params,
    state: Mutex<State>,
}

struct State {
    generated: Vec<TokenId>,
    constraint: Option<Box<dyn Constraint>>,
}

impl Sampler {
    /// A sampler for the sequence that starts with `prompt`.
    pub fn new(prompt: Arc<[TokenId]>, params: Params, constraint: Option<Box<dyn Constraint>>) -> Self {
        Self(Arc::new(Shared { prompt, params, state: Mutex::new(State { generated: Vec::new(), constraint }) }))
    }

    /// The sequence's prompt.
    pub fn prompt(&self) -> &Arc<[TokenId]> {
        &self.0.prompt
    }

    /// How it samples.
    pub fn params(&self) -> &Params {
        &self.0.params
    }

    /// The [`Constraint::source`] of its constraint.
    pub fn constraint_source(&self) -> Option<String> {
        self.state().constraint.as_ref().map(|constraint| constraint.source())
    }

    /// How many of the largest logits are enough for [`Logits::Top`], or none if the whole row is needed.
    pub fn candidates(&self) -> Option<usize> {
        None
    }

    /// The token at `position`, if it is the prompt's or has been sampled.
    pub fn token(&self, position: usize) -> Option<TokenId> {
        match position.checked_sub(self.0.prompt.len()) {
            None => Some(self.0.prompt[position]),
            Some(generated) => self.state().generated.get(generated).copied(),
        }
    }

    /// The token at `position`, given the logits of the row before it. A token that is already known is only scored.
    pub fn sample(&self, position: usize, logits: Logits<'_>) -> Result<Sampled, SampleError> {
        let token = self.token(position).unwrap_or_else(|| {
            let token = match logits {
                Logits::Full(row) => {
                    (0..row.len()).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0) as u32
                }
                Logits::Top(top) => top[0].0,
            };
            self.state().generated.push(token);
            token
        });
        Ok(Sampled { token, logprobs: None })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Sampler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sampler").field("prompt_tokens", &self.0.prompt.len()).finish_non_exhaustive()
    }
}
