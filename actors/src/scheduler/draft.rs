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
    pub proposer: Arc<dyn Proposer>,
    /// The most tokens in one.
    pub draft_tokens: usize,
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

/// Rests a sequence whose drafts keep failing, twice as long after each failure.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backoff {
    failures: u32,
    rest: u32,
}

impl Backoff {
    /// A rest of 63 steps makes the cost of trying again vanish, and still notices soon when copying begins.
    const MOST_DOUBLINGS: u32 = 6;

    /// Whether to draft in this step.
    pub(super) fn is_due(&mut self) -> bool {
        let due = self.rest == 0;
        self.rest = self.rest.saturating_sub(1);
        due
    }

    pub(super) fn record(&mut self, accepted: usize) {
        self.failures = if accepted > 0 { 0 } else { Self::MOST_DOUBLINGS.min(self.failures + 1) };
        self.rest = (1 << self.failures) - 1;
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

    #[test]
    fn each_failure_doubles_the_rest_and_a_success_ends_it() {
        let mut backoff = Backoff::default();
        let rests = [0, 0, 0, 0, 0, 0, 0, 1, 0].map(|accepted| {
            backoff.record(accepted);
            (0..).take_while(|_| !backoff.is_due()).count()
        });
        assert_eq!(rests, [1, 3, 7, 15, 31, 63, 63, 0, 1]);
    }
}
