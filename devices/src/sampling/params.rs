//! The options of the sampling chain.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::TokenId;

/// Up to this top-k, the survivors are listed and sorted. Above it, the draw works on the whole row.
pub(super) const MAX_LISTED: usize = 512;

/// How a sequence chooses its tokens. The default is greedy. A clone is cheap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Params {
    /// Divides the logits. At 0 the largest is taken.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens, and any that tie with the last; 0 keeps all.
    pub top_k: usize,
    /// Keeps the likeliest tokens up to the one that brings their share to this.
    pub top_p: f32,
    /// Drops the tokens whose probability is below this share of the largest.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the output.
    pub repetition_penalty: f32,
    /// Taken from the logit of each token in the output.
    pub presence_penalty: f32,
    /// The same, once for each time that it is there.
    pub frequency_penalty: f32,
    /// With the position, it decides the draw.
    pub seed: u64,
    /// Added to these tokens' logits. Each token is there once, so the work is bounded by the vocabulary.
    pub logit_bias: Arc<[(TokenId, f32)]>,
    /// The only tokens that may be chosen, in ascending order.
    pub allowed_tokens: Option<Arc<[TokenId]>>,
    /// The last token of each is banned while the output ends with the others.
    pub bad_words: Arc<[Vec<TokenId>]>,
    /// `stop_tokens` are banned until the output has this many tokens, unless no other token is left.
    pub min_tokens: usize,
    /// The tokens that end the sequence.
    pub stop_tokens: Arc<[TokenId]>,
    /// Alternatives to report with each generated token's log-probability; none for no log-probabilities.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
            logit_bias: Arc::default(),
            allowed_tokens: None,
            bad_words: Arc::default(),
            min_tokens: 0,
            stop_tokens: Arc::default(),
            logprobs: None,
            prompt_logprobs: None,
        }
    }
}

impl Params {
    pub(super) fn is_greedy(&self) -> bool {
        self.temperature <= 0.0
    }

    pub(super) fn penalises(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Whether a token from far down the raw row may come out on top.
    pub(super) fn reweighs(&self) -> bool {
        self.penalises() || !self.logit_bias.is_empty() || self.allowed_tokens.is_some()
    }

    /// How many of the largest raw logits, with their ties, hold every token that can be chosen; none if too many.
    pub(super) fn decisive(&self) -> Option<usize> {
        let kept = if self.is_greedy() { 1 } else { self.top_k };
        let banned = self.bad_words.len() + if self.min_tokens > 0 { self.stop_tokens.len() } else { 0 };
        let scored = self.logprobs.is_some() || self.prompt_logprobs.is_some();
        let whole = scored || self.reweighs() || kept == 0;
        Some(kept.saturating_add(banned)).filter(|&count| !whole && count <= MAX_LISTED)
    }

    /// The tokens that would complete a bad word after `output`.
    pub(super) fn bad_endings(&self, output: &[TokenId]) -> impl Iterator<Item = TokenId> {
        let words = self.bad_words.iter().filter_map(|word| word.split_last());
        words.filter(move |(_, start)| output.ends_with(start)).map(|(&last, _)| last)
    }

    /// The tokens that would end the sequence too early after `output`.
    pub(super) fn early_stops(&self, output: &[TokenId]) -> &[TokenId] {
        if output.len() < self.min_tokens { &self.stop_tokens } else { &[] }
    }

    /// The tokens that may not follow `output`.
    pub(super) fn banned(&self, output: &[TokenId]) -> impl Iterator<Item = TokenId> {
        self.bad_endings(output).chain(self.early_stops(output).iter().copied())
    }
}
