//! The choice of one token as plain numbers, for a device that draws by itself.

use super::{Mask, Params};
use crate::TokenId;

/// What a sampler needs from one row of logits.
#[derive(Debug)]
pub enum Need {
    /// The row itself, to score a token that is already known.
    Score,
    /// The row itself, to choose a token in a way that no recipe describes.
    Row,
    /// The token that this recipe gives, or else the row itself.
    Draw(Recipe),
}

/// All that stands between a row of logits and its token, in the order in which it applies.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// The tokens that may be chosen, as the bits of a [`Mask`] that covers the vocabulary. None allows all.
    pub allowed: Option<Vec<u32>>,
    /// No token has two.
    pub edits: Vec<Edit>,
    /// Above 0.
    pub temperature: f32,
    /// As in [`Params`].
    pub top_k: usize,
    /// As in [`Params`].
    pub min_p: f32,
    /// As in [`Params`].
    pub top_p: f32,
    /// With the tokens that are left in order, likeliest first, the one is drawn whose weight covers this share of
    /// their sum. It is at least 0 and below 1.
    pub chance: f64,
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edit {
    /// It is within the vocabulary.
    pub token: TokenId,
    /// Is added first.
    pub bias: f32,
    /// Then divides the logit if that is positive, and multiplies it otherwise.
    pub repetition: f32,
    /// Is subtracted last.
    pub penalty: f32,
}

impl Edit {
    /// One that changes nothing.
    pub fn none(token: TokenId) -> Self {
        Self { token, bias: 0.0, repetition: 1.0, penalty: 0.0 }
    }
}

impl Recipe {
    /// Takes the largest logit.
    pub const GREEDY: Self =
        Self { allowed: None, edits: Vec::new(), temperature: 1.0, top_k: 1, min_p: 0.0, top_p: 1.0, chance: 0.0 };

    /// For the token after `output`. `edits` are those of the penalties, in ascending order of tokens.
    pub(super) fn new(
        params: &Params,
        output: &[TokenId],
        mask: Option<&Mask>,
        mut edits: Vec<Edit>,
        chance: f64,
        vocabulary: usize,
    ) -> Self {
        let penalised = edits.len();
        for &(token, bias) in params.logit_bias.iter() {
            match edits[..penalised].binary_search_by_key(&token, |edit| edit.token) {
                Ok(at) => edits[at].bias = bias,
                Err(_) => edits.push(Edit { bias, ..Edit::none(token) }),
            }
        }
        edits.retain(|edit| (edit.token as usize) < vocabulary);

        let is_restricted = mask.is_some() || params.allowed_tokens.is_some() || params.banned(output).next().is_some();
        let mut allowed = is_restricted.then(|| allowed(params, output, mask, vocabulary));
        let mut is_greedy = params.is_greedy();
        if let Some(allowed) = allowed.as_mut().filter(|_| !params.early_stops(output).is_empty()) {
            let mut others = allowed.clone();
            clear(&mut others, params.early_stops(output).iter().copied());
            if others.iter().any(|&word| word != 0) {
                *allowed = others;
            } else {
                // A grammar that is complete allows nothing else. It wins over `min_tokens`, by its likeliest stop.
                is_greedy = true;
            }
        }
        if is_greedy {
            return Self { allowed, edits, ..Self::GREEDY };
        }
        let Params { temperature, top_k, min_p, top_p, .. } = *params;
        Self { allowed, edits, temperature, top_k, min_p, top_p, chance }
    }
}

/// The tokens that the mask, the list of allowed tokens and the bad words all leave.
fn allowed(params: &Params, output: &[TokenId], mask: Option<&Mask>, vocabulary: usize) -> Vec<u32> {
    let words = vocabulary.div_ceil(32);
    let mut bits = vec![if params.allowed_tokens.is_some() { 0 } else { u32::MAX }; words];
    for &token in params.allowed_tokens.iter().flat_map(|tokens| tokens.iter()) {
        if let Some(word) = bits.get_mut(token as usize / 32) {
            *word |= 1 << (token % 32);
        }
    }
    if let Some(mask) = mask {
        for (word, masked) in bits.iter_mut().zip(mask.bits.iter().chain(std::iter::repeat(&0))) {
            *word &= masked;
        }
    }
    clear(&mut bits, params.bad_endings(output).chain(vocabulary as TokenId..32 * words as TokenId));
    bits
}

fn clear(bits: &mut [u32], tokens: impl Iterator<Item = TokenId>) {
    for token in tokens {
        if let Some(word) = bits.get_mut(token as usize / 32) {
            *word &= !(1 << (token % 32));
        }
    }
}
