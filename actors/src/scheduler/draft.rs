//! Speculative decoding: guessing a sequence's next tokens, so that one step can confirm several.
//!
//! A draft never changes what is generated. The sampler picks each token as it would have, and the rows after a wrong
//! guess are thrown away.

use std::sync::Arc;

use jumar_devices::TokenId;
use jumar_devices::sampling::Tokens;

/// A source of guesses.
pub trait Proposer: Send + Sync {
    /// At most `limit` tokens that are likely to follow `tokens`; none without a good guess.
    fn propose(&self, tokens: &Tokens, limit: usize) -> Vec<TokenId>;
}

/// How drafts are made.
#[derive(Clone)]
pub struct Speculation {
    /// What makes them.
    pub source: Source,
    /// The most tokens in one.
    pub draft_tokens: usize,
}

/// What makes drafts.
#[derive(Clone)]
pub enum Source {
    /// The host, from the tokens alone.
    Host(Arc<dyn Proposer>),
    /// The device, with a head that reads the model's hidden rows.
    Head,
    /// The device, with a smaller model.
    Model,
}

impl Source {
    pub(super) fn is_device(&self) -> bool {
        !matches!(self, Self::Host(_))
    }
}

/// Guesses that the last tokens are followed by what followed them before: the longest match, and of those the latest.
#[derive(Clone, Copy, Debug)]
pub struct PromptLookup {
    /// The fewest last tokens that must match; at least 1.
    pub min_match: usize,
    /// The most that are compared.
    pub max_match: usize,
}

impl Proposer for PromptLookup {
    fn propose(&self, tokens: &Tokens, limit: usize) -> Vec<TokenId> {
        let mut longest = self.min_match - 1;
        let mut after = None;
        for end in (1..tokens.end()).rev() {
            let matches = |&back: &usize| tokens.get(end - back) == tokens.get(tokens.end() - back);
            let length = (1..=end.min(self.max_match)).take_while(matches).count();
            if length > longest {
                longest = length;
                after = Some(end);
            }
            if length == self.max_match {
                break;
            }
        }
        // A match that runs into the end of the text is a repetition, which is taken to go on.
        let positions = after.into_iter().flat_map(|after| (after..tokens.end()).cycle().take(limit));
        positions.filter_map(|position| tokens.get(position)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_takes_the_longest_match_and_then_the_latest() {
        let propose =
            |tokens: &[TokenId]| PromptLookup { min_match: 2, max_match: 3 }.propose(&Tokens::new(tokens.into()), 3);
        assert_eq!(propose(&[1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3]), [7, 8, 9]);
        assert_eq!(propose(&[2, 3, 7, 2, 3, 5, 6, 0, 2, 3]), [5, 6, 0]);
        assert_eq!(propose(&[4, 5, 4, 5]), [4, 5, 4]);
        assert_eq!(propose(&[3, 7, 8, 3]), [0; 0]);
    }
}
