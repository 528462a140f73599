//! Masks, biases and penalties. Minus infinity stays minus infinity, and every other logit stays finite.

use super::{Edit, Params, Tokens, row};
use crate::TokenId;
use crate::simd::Level;

/// The tokens that are penalised, in ascending order, each with the number of times that it was generated.
#[derive(Clone, Debug)]
pub(super) struct Seen(Vec<(TokenId, u32)>);

impl Seen {
    /// The prompt is put in order through a bit for each token. Sorting it for each of many choices would hold up the step.
    pub(super) fn new(params: &Params, tokens: &Tokens, vocabulary: usize) -> Self {
        let mut seen = Vec::new();
        // Only this penalty counts the prompt.
        if params.repetition_penalty != 1.0 {
            let mut in_prompt = vec![0u64; vocabulary.div_ceil(64)];
            for &token in tokens.prompt().iter().filter(|&&token| (token as usize) < vocabulary) {
                in_prompt[token as usize / 64] |= 1 << (token % 64);
            }
            for (first, mut bits) in (0..).step_by(64).zip(in_prompt) {
                while bits != 0 {
                    seen.push((first + bits.trailing_zeros(), 0));
                    bits &= bits - 1;
                }
            }
        }
        seen.extend(tokens.generated().iter().map(|&token| (token, 1)));
        seen.sort();
        let total = |same: &[(TokenId, u32)]| (same[0].0, same.iter().map(|&(_, count)| count).sum());
        Self(seen.chunk_by(|a, b| a.0 == b.0).map(total).collect())
    }

    pub(super) fn add(&mut self, token: TokenId) {
        match self.0.binary_search_by_key(&token, |&(seen, _)| seen) {
            Ok(at) => self.0[at].1 += 1,
            Err(at) => self.0.insert(at, (token, 1)),
        }
    }

    /// The penalties, in ascending order of tokens.
    pub(super) fn edits(&self, params: &Params) -> impl Iterator<Item = Edit> {
        self.0.iter().map(|&(token, count)| {
            let penalty =
                if count > 0 { params.frequency_penalty * count as f32 + params.presence_penalty } else { 0.0 };
            Edit { token, bias: 0.0, repetition: params.repetition_penalty, penalty }
        })
    }

    pub(super) fn penalise(&self, params: &Params, row: &mut [f32]) {
        for Edit { token, repetition, penalty, .. } in self.edits(params) {
            let Some(logit) = row.get_mut(token as usize).filter(|logit| logit.is_finite()) else { continue };
            let scaled = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
            *logit = scaled.clamp(f32::MIN, f32::MAX) - penalty;
        }
    }
}

/// Masks all but the allowed tokens, and adds the biases.
pub(super) fn restrict_and_bias(params: &Params, row: &mut [f32]) {
    if let Some(allowed) = &params.allowed_tokens {
        let mut next = 0;
        let length = row.len();
        for token in allowed.iter().map(|&token| token as usize).take_while(|&token| token < length) {
            row[next.min(token)..token].fill(f32::NEG_INFINITY);
            next = token + 1;
        }
        row[next..].fill(f32::NEG_INFINITY);
    }
    for &(token, bias) in params.logit_bias.iter() {
        if let Some(logit) = row.get_mut(token as usize) {
            *logit += bias;
        }
    }
}

/// Masks the tokens that may not follow `output`, and gives the likeliest of the rest with its logit.
pub(super) fn ban(level: Level, params: &Params, output: &[TokenId], row: &mut [f32]) -> Option<(TokenId, f32)> {
    let mut mask = |token: TokenId| Some((token, std::mem::replace(row.get_mut(token as usize)?, f32::NEG_INFINITY)));
    for token in params.bad_endings(output) {
        mask(token);
    }
    let stops = params.early_stops(output).iter().filter_map(|&token| mask(token));
    let likeliest_stop = stops.filter(|(_, logit)| logit.is_finite()).min_by(row::likeliest_first);
    row::peak(level, row).or_else(|| {
        // A grammar that is complete allows nothing else, and it wins over `min_tokens`.
        likeliest_stop.inspect(|&(token, logit)| row[token as usize] = logit)
    })
}
