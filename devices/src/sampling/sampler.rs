//! The sampling chain of one sequence.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::RangeInclusive;

use super::adjust::{self, Seen};
use super::draw::{self, Dice};
use super::params::MAX_LISTED;
use super::{
    LOGPROB_FLOOR, Logits, Logprobs, Mask, Need, Params, Recipe, SampleError, Sampled, Tokens, not_finite, row,
};
use crate::TokenId;
use crate::simd::Level;

/// Within these bounds no penalty takes a logit past the range of an f32, against which a recipe does not guard.
const MILD_REPETITION: RangeInclusive<f32> = 1e-3..=1e3;

/// What is remembered of one sequence between its tokens.
#[derive(Debug)]
pub struct Sampler {
    tokens: Tokens,
    /// Kept from the first sample on, if there are penalties.
    seen: Option<Seen>,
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
    /// A sampler that goes on from `tokens`.
    pub fn new(tokens: Tokens) -> Self {
        Self { tokens, seen: None }
    }

    /// Those that it started with, and those that it has chosen.
    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    /// The token at `position`, given the logits of the row before it. A token that is already known is only scored.
    ///
    /// # Errors
    /// If a logit is not finite, or if `params` and `mask` together allow no token.
    pub fn sample(
        &mut self,
        params: &Params,
        position: usize,
        logits: Logits<'_>,
        mask: Option<&Mask>,
    ) -> Result<Sampled, SampleError> {
        if let Logits::Drawn(outcome) = logits {
            let sampled = outcome?;
            self.check_next(position)?;
            self.remember(sampled.token);
            return Ok(sampled);
        }
        let in_prompt = position < self.tokens.prompt().len();
        let alternatives = if in_prompt { params.prompt_logprobs } else { params.logprobs };
        let known = self.tokens.get(position);
        let Some(alternatives) = alternatives else {
            let token = match known {
                Some(token) => logits.check_finite().map(|()| token)?,
                None => self.extend(params, position, logits, mask)?,
            };
            return Ok(Sampled { token, logprobs: None });
        };
        let Logits::Full(raw) = logits else { return Err(whole_row_needed()) };
        let token = match known {
            Some(token) => token,
            None => COPY.with_borrow_mut(|copy| {
                copy.clear();
                copy.extend_from_slice(raw);
                self.extend(params, position, Logits::Full(copy), mask)
            })?,
        };
        Ok(Sampled { token, logprobs: Some(Box::new(score(Level::current(), raw, token, alternatives)?)) })
    }

    /// What it would need to choose the token after `drafts`, if those were its next.
    pub(super) fn need(&mut self, params: &Params, drafts: &[TokenId], mask: Option<&Mask>, vocabulary: usize) -> Need {
        if mask.is_some_and(|mask| mask.exception.is_some()) || !MILD_REPETITION.contains(&params.repetition_penalty) {
            return Need::Row;
        }
        let mut edits = Vec::new();
        if params.penalises() {
            let mut seen =
                Cow::Borrowed(&*self.seen.get_or_insert_with(|| Seen::new(params, &self.tokens, vocabulary)));
            for &token in drafts {
                seen.to_mut().add(token);
            }
            edits = seen.edits(params).collect();
        }
        let mut output = Cow::Borrowed(self.tokens.generated());
        if !drafts.is_empty() {
            output.to_mut().extend(drafts);
        }
        let chance = Dice::new(params.seed, self.tokens.end() + drafts.len()).chance();
        Need::Draw(Recipe::new(params, &output, mask, edits, chance, vocabulary))
    }

    fn check_next(&self, position: usize) -> Result<(), SampleError> {
        if position == self.tokens.end() {
            return Ok(());
        }
        Err(SampleError::Fault(format!("position {position} was sampled before {}", self.tokens.end())))
    }

    fn remember(&mut self, token: TokenId) {
        self.tokens.push(token);
        if let Some(seen) = &mut self.seen {
            seen.add(token);
        }
    }

    /// Chooses the sequence's next token and remembers it.
    fn extend(
        &mut self,
        params: &Params,
        position: usize,
        logits: Logits<'_>,
        mask: Option<&Mask>,
    ) -> Result<TokenId, SampleError> {
        self.check_next(position)?;
        let dice = Dice::new(params.seed, position);
        let token = SCRATCH.with_borrow_mut(|scratch| match logits {
            Logits::Full(row) => self.choose_from_row(params, row, mask, dice, scratch),
            Logits::Top(top) if mask.is_none() && params.decisive().is_some() => {
                self.choose_from_top(params, top, dice, &mut scratch.candidates)
            }
            Logits::Top(_) | Logits::Drawn(_) => Err(whole_row_needed()),
        })?;
        self.remember(token);
        Ok(token)
    }

    fn choose_from_row(
        &mut self,
        params: &Params,
        row: &mut [f32],
        mask: Option<&Mask>,
        dice: Dice,
        scratch: &mut Scratch,
    ) -> Result<TokenId, SampleError> {
        let level = Level::current();
        let output = self.tokens.generated();
        let mut peak = row::finite_peak(level, row).ok_or_else(not_finite)?;
        if mask.is_some() || params.reweighs() || params.banned(output).next().is_some() {
            if let Some(mask) = mask {
                mask.apply(row, peak.0);
            }
            adjust::restrict_and_bias(params, row);
            if params.penalises() {
                self.seen.get_or_insert_with(|| Seen::new(params, &self.tokens, row.len())).penalise(params, row);
            }
            peak = adjust::ban(level, params, output, row).ok_or(SampleError::NothingAllowed)?;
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
        params: &Params,
        top: &[(TokenId, f32)],
        dice: Dice,
        candidates: &mut Vec<(TokenId, f32)>,
    ) -> Result<TokenId, SampleError> {
        Logits::Top(top).check_finite()?;
        let mut banned: Vec<TokenId> = params.banned(self.tokens.generated()).collect();
        banned.sort_unstable();
        candidates.clear();
        candidates.extend(top.iter().filter(|(token, _)| banned.binary_search(token).is_err()));
        if candidates.is_empty() {
            return Err(SampleError::NothingAllowed);
        }
        row::keep_largest(candidates, if params.is_greedy() { 1 } else { params.top_k });
        Ok(draw::from_list(params, candidates, dice))
    }
}

pub(super) fn score(level: Level, raw: &[f32], token: TokenId, alternatives: usize) -> Result<Logprobs, SampleError> {
    let (_, peak) = row::finite_peak(level, raw).ok_or_else(not_finite)?;
    let logit = *raw.get(token as usize).ok_or_else(|| SampleError::Fault(format!("token {token} has no logit")))?;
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

fn whole_row_needed() -> SampleError {
    SampleError::Fault("the device gave only the largest logits to a sampler that needs the whole row".into())
}
