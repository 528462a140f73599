//! From logits to tokens.
//!
//! A step says how each of its spans is sampled, as plain data: a [`Sampling`]. What must be remembered between steps
//! belongs to the device that samples, in its [`Samplers`]. So penalties and bad words are up to date even in a step
//! that was built before the previous token was known. A grammar reaches the device only as the bits of a [`Mask`].
//! Randomness is keyed by (seed, position), so a position that is sampled again gets the token that it got before.
//!
//! The chain: log-probabilities from the raw logits; mask, allowed tokens, bias, penalties and bans; then the argmax,
//! or temperature, min-p, top-k, top-p and the draw. Of tokens that tie, the lower id counts as the likelier.

mod adjust;
mod draw;
mod mask;
mod params;
mod recipe;
mod row;
mod sampler;
mod samplers;
#[cfg(test)]
mod tests;
mod tokens;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::mask::{Mask, MaskInbox, SpanMasks, StepMasks};
pub use self::params::Params;
pub use self::recipe::{Edit, Need, Recipe};
pub use self::sampler::Sampler;
pub use self::samplers::Samplers;
pub use self::tokens::Tokens;
use crate::simd::Level;
use crate::{SamplerId, TokenId};

/// No log-probability is reported below this, since JSON has no minus infinity.
const LOGPROB_FLOOR: f32 = -9999.0;

/// How one span is sampled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// Which of the device's samplers remembers the sequence. No two spans of a step have the same.
    pub sampler: SamplerId,
    /// How tokens are chosen. They change only where there is a `history`, so another host is sent them apart.
    #[serde(skip)]
    pub params: Arc<Params>,
    /// In the first span after a sequence's admission: its tokens so far, with which the sampler starts afresh.
    pub history: Option<Tokens>,
    /// A token is chosen only under a mask, which comes by [`Command::Masks`](crate::Command::Masks).
    pub masked: bool,
}

impl Sampling {
    /// For a span that starts sampler number `sampler` on `prompt`, without masks.
    pub fn start(sampler: usize, prompt: impl Into<Arc<[TokenId]>>, params: Params) -> Self {
        let history = Some(Tokens::new(prompt.into()));
        Self { sampler: SamplerId::new(sampler), params: Arc::new(params), history, masked: false }
    }

    /// How many of the largest logits are enough for [`Logits::Top`], or none if the whole row is needed.
    pub fn candidates(&self) -> Option<usize> {
        // Twice as many as count, and some, leave room for those that tie with the last.
        self.decisive().map(|count| 2 * count + 8)
    }

    /// Whether `top` is sure to give the token that the whole row gives. It is not when so many logits tie that some
    /// may be missing, and a device should then hand over the whole row.
    pub fn suffices(&self, top: &[(TokenId, f32)]) -> bool {
        self.decisive().and_then(|count| Some(top.get(count - 1)?.1 > top.last()?.1)).unwrap_or(false)
    }

    fn decisive(&self) -> Option<usize> {
        self.params.decisive().filter(|_| !self.masked)
    }
}

/// One row of logits.
#[derive(Debug)]
pub enum Logits<'a> {
    /// The whole vocabulary. The sampler may overwrite it.
    Full(&'a mut [f32]),
    /// As many of the largest as [`Sampling::candidates`] asked for, largest first.
    Top(&'a [(TokenId, f32)]),
    /// Only what came of them, on a device that followed the row's [`Recipe`].
    Drawn(Result<Sampled, SampleError>),
}

impl Logits<'_> {
    fn check_finite(&self) -> Result<(), SampleError> {
        let finite = match self {
            Logits::Full(row) => row::finite_peak(Level::current(), row).is_some(),
            Logits::Top(top) => !top.is_empty() && top.iter().all(|(_, logit)| logit.is_finite()),
            Logits::Drawn(outcome) => return outcome.as_ref().map(drop).map_err(SampleError::clone),
        };
        if finite { Ok(()) } else { Err(not_finite()) }
    }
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

impl Logprobs {
    /// Those of `token` and of so many `alternatives`, from a whole row of raw logits.
    ///
    /// # Errors
    /// If a logit is not finite, or if the token has none.
    pub fn of(raw: &[f32], token: TokenId, alternatives: usize) -> Result<Self, SampleError> {
        sampler::score(Level::current(), raw, token, alternatives)
    }

    /// For a token than which so many are `likelier`. The `alternatives` are taken from `top`, which has any order.
    pub fn new(chosen: f32, likelier: u32, mut top: Vec<(TokenId, f32)>, alternatives: usize) -> Self {
        top.sort_unstable_by(row::likeliest_first);
        let top = top.iter().take(alternatives).map(|&(token, logprob)| (token, logprob.max(LOGPROB_FLOOR)));
        Self { chosen: chosen.max(LOGPROB_FLOOR), rank: likelier.saturating_add(1), top: top.collect() }
    }
}

/// Why one sequence could not go on. The others are not affected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum SampleError {
    /// The request's own rules exclude every token.
    #[error("no token is allowed")]
    NothingAllowed,
    /// The model or the device is at fault.
    #[error("{0}")]
    Fault(String),
}

fn not_finite() -> SampleError {
    let cause = "the model's logits are NaN or infinite: its weights are damaged, or its activations overflow";
    SampleError::Fault(cause.into())
}

/// The token with the largest logit, the lowest of any that tie. None if the row holds a NaN or an infinite maximum.
pub fn argmax(logits: &[f32]) -> Option<TokenId> {
    row::peak(Level::current(), logits).map(|(token, _)| token)
}
