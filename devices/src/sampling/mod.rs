//! From logits to tokens.
//!
//! Each sequence has one [`Sampler`], which the device calls in step order. It remembers the sequence's tokens, so
//! penalties and grammars are up to date even in a step that was built before the previous token was known.
//! Randomness is keyed by (seed, position), and a position that is sampled again gets the token that it got before.
//!
//! The chain: log-probabilities from the raw logits; constraint, allowed tokens, bias, penalties and bans; then the
//! argmax, or temperature, min-p, top-k, top-p and the draw. Of tokens that tie, the lower id counts as the likelier.

mod adjust;
mod draw;
mod params;
mod row;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use params::Params;
use serde::{Deserialize, Serialize};

use self::adjust::Seen;
use self::draw::Dice;
use crate::TokenId;
use crate::cpu::simd::Level;

/// No log-probability is reported below this, since JSON has no minus infinity.
const LOGPROB_FLOOR: f32 = -9999.0;

/// Up to this top-k, the survivors are listed and sorted. Above it, the draw works on the whole row.
const MAX_LISTED: usize = 512;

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
    constrained: bool,
    state: Mutex<State>,
}

struct State {
    generated: Vec<TokenId>,
    constraint: Option<Box<dyn Constraint>>,
    /// Kept from the first sample on, if there are penalties.
    seen: Option<Seen>,
    failure: Option<SampleError>,
}

/// Buffers that a thread keeps between calls.
#[derive(Default)]
struct Scratch {
    candidates: Vec<(TokenId, f32)>,
    sums: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    /// The row that is adjusted while the raw one waits to be scored.
    static COPY: RefCell<Vec<f32>> = RefCell::default();
}

impl Sampler {
    /// A sampler for the sequence that starts with `prompt`.
    pub fn new(prompt: Arc<[TokenId]>, params: Params, constraint: Option<Box<dyn Constraint>>) -> Self {
        let constrained = constraint.is_some();
        let state = Mutex::new(State { generated: Vec::new(), constraint, seen: None, failure: None });
        Self(Arc::new(Shared { prompt, params, constrained, state }))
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
        // Twice as many as count, and some, leave room for those that tie with the last.
        self.decisive().map(|count| 2 * count + 8)
    }

    /// Whether `top` is sure to give the token that the whole row gives. It is not when so many logits tie that some
    /// may be missing, and a device should then hand over the whole row.
    pub fn suffices(&self, top: &[(TokenId, f32)]) -> bool {
        self.decisive().and_then(|count| Some(top.get(count - 1)?.1 > top.last()?.1)).unwrap_or(false)
    }

    /// How many of the largest raw logits, with their ties, hold every token that can be chosen.
    fn decisive(&self) -> Option<usize> {
        let params = self.params();
        let kept = if params.is_greedy() { 1 } else { params.top_k };
        let banned = params.bad_words.len() + if params.min_tokens > 0 { params.stop_tokens.len() } else { 0 };
        let scored = params.logprobs.is_some() || params.prompt_logprobs.is_some();
        let whole = scored || self.0.constrained || params.reweighs() || kept == 0;
        Some(kept.saturating_add(banned)).filter(|&count| !whole && count <= MAX_LISTED)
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
        let Shared { prompt, params, .. } = &*self.0;
        let level = Level::current();
        let alternatives = if position < prompt.len() { params.prompt_logprobs } else { params.logprobs };
        let known = self.token(position);
        match (logits, alternatives) {
            (logits, None) => {
                let token = known.map_or_else(|| self.extend(level, position, logits), Ok)?;
                Ok(Sampled { token, logprobs: None })
            }
            (Logits::Full(raw), Some(alternatives)) => {
                let token = match known {
                    Some(token) => token,
                    None => COPY.with_borrow_mut(|copy| {
                        copy.clear();
                        copy.extend_from_slice(raw);
                        self.extend(level, position, Logits::Full(copy))
                    })?,
                };
                Ok(Sampled { token, logprobs: Some(Box::new(score(level, raw, token, alternatives)?)) })
            }
            (Logits::Top(_), Some(_)) => Err(whole_row_needed()),
        }
    }

    /// Chooses the sequence's next token and remembers it. A failure is final.
    fn extend(&self, level: Level, position: usize, logits: Logits<'_>) -> Result<TokenId, SampleError> {
        let mut guard = self.state();
        let state = &mut *guard;
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let next = self.0.prompt.len() + state.generated.len();
        let dice = Dice::new(self.params().seed, position);
        let chosen = SCRATCH.with_borrow_mut(|scratch| match logits {
            _ if position != next => Err(SampleError(format!("position {position} was sampled before {next}"))),
            Logits::Full(row) => self.choose_from_row(level, state, row, dice, scratch),
            Logits::Top(top) => self.choose_from_top(state, top, dice, &mut scratch.candidates),
        });
        let accepted = chosen.and_then(|token| {
            state.constraint.as_mut().map_or(Ok(()), |constraint| constraint.accept(token))?;
            state.generated.push(token);
            if let Some(seen) = &mut state.seen {
                seen.add(token);
            }
            Ok(token)
        });
        accepted.inspect_err(|failure| state.failure = Some(failure.clone()))
    }

    fn choose_from_row(
        &self,
        level: Level,
        state: &mut State,
        row: &mut [f32],
        dice: Dice,
        scratch: &mut Scratch,
    ) -> Result<TokenId, SampleError> {
        let params = self.params();
        let mut peak = row::peak(level, row).ok_or_else(not_numbers)?;
        if self.0.constrained || params.reweighs() || params.banned(&state.generated).next().is_some() {
            if let Some(constraint) = &mut state.constraint {
                constraint.mask(row)?;
            }
            adjust::restrict_and_bias(params, row);
            if params.penalises() {
                state.seen.get_or_insert_with(|| Seen::new(&self.0.prompt)).penalise(params, row);
            }
            peak = adjust::ban(level, params, &state.generated, row).ok_or_else(nothing_allowed)?;
        }
        if params.is_greedy() {
            return Ok(peak.0);
        }
        let candidates = &mut scratch.candidates;
        let mut floor = f32::NEG_INFINITY;
        if (1..=row.len().max(MAX_LISTED)).contains(&params.top_k) {
            floor = row::largest(level, row, params.top_k, candidates);
            if params.top_k <= MAX_LISTED {
                return Ok(draw::from_list(params, candidates, dice));
            }
        }
        Ok(draw::from_row(level, params, row, floor..=peak.1, dice, &mut scratch.sums))
    }

    fn choose_from_top(
        &self,
        state: &State,
        top: &[(TokenId, f32)],
        dice: Dice,
        candidates: &mut Vec<(TokenId, f32)>,
    ) -> Result<TokenId, SampleError> {
        let params = self.params();
        self.decisive().ok_or_else(whole_row_needed)?;
        let sound = top.iter().all(|&(_, logit)| logit < f32::INFINITY);
        candidates.clear();
        candidates.extend(top.iter().filter(|&&(_, logit)| logit > f32::NEG_INFINITY));
        if !sound || candidates.is_empty() {
            return Err(not_numbers());
        }
        candidates.retain(|&(token, _)| params.banned(&state.generated).all(|banned| banned != token));
        if candidates.is_empty() {
            return Err(nothing_allowed());
        }
        row::keep_largest(candidates, if params.is_greedy() { 1 } else { params.top_k });
        Ok(draw::from_list(params, candidates, dice))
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

/// The token with the largest logit, the lowest of any that tie. None if the row holds a NaN or an infinite maximum.
pub fn argmax(logits: &[f32]) -> Option<TokenId> {
    row::peak(Level::current(), logits).map(|(token, _)| token)
}

fn score(level: Level, raw: &[f32], token: TokenId, alternatives: usize) -> Result<Logprobs, SampleError> {
    let (_, peak) = row::peak(level, raw).ok_or_else(not_numbers)?;
    let logit = *raw.get(token as usize).ok_or_else(|| SampleError(format!("token {token} has no logit")))?;
    let (total, above) = row::total_and_rank(level, raw, peak, logit);
    let logprob = |logit: f32| (logit - peak - total.ln()).max(LOGPROB_FLOOR);
    let top = SCRATCH.with_borrow_mut(|Scratch { candidates, .. }| {
        candidates.clear();
        if alternatives > 0 {
            row::largest(level, raw, alternatives, candidates);
        }
        candidates.sort_unstable_by(row::likeliest_first);
        candidates.iter().take(alternatives).map(|&(token, logit)| (token, logprob(logit))).collect()
    });
    Ok(Logprobs { chosen: logprob(logit), rank: above + 1, top })
}

fn not_numbers() -> SampleError {
    SampleError("the model's logits are NaN or infinite: its weights are damaged, or its activations overflow".into())
}

fn nothing_allowed() -> SampleError {
    SampleError("the request's format, allowed tokens and bad words together leave no token to choose".into())
}

fn whole_row_needed() -> SampleError {
    SampleError("the device gave only the largest logits to a sampler that needs the whole row".into())
}
