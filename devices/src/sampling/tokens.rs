//! A sequence's tokens.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::TokenId;

/// A prompt, which all its choices share, and what one of them has generated. A clone is cheap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokens {
    prompt: Arc<[TokenId]>,
    generated: Arc<Vec<TokenId>>,
}

impl Tokens {
    /// A prompt that nothing follows yet.
    pub fn new(prompt: Arc<[TokenId]>) -> Self {
        Self { prompt, generated: Arc::default() }
    }

    /// The prompt.
    pub fn prompt(&self) -> &[TokenId] {
        &self.prompt
    }

    /// What follows it.
    pub fn generated(&self) -> &[TokenId] {
        &self.generated
    }

    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.prompt.len() + self.generated.len()
    }

    /// The token at `position`, if it is known.
    pub fn get(&self, position: usize) -> Option<TokenId> {
        self.prompt.get(position).or_else(|| self.generated.get(position - self.prompt.len())).copied()
    }

    /// The tokens at `positions`, which are copied only if they cross the prompt's end.
    pub fn slice(&self, positions: Range<usize>) -> Cow<'_, [TokenId]> {
        let Range { start, end } = positions;
        let edge = self.prompt.len();
        if end <= edge {
            Cow::Borrowed(&self.prompt[start..end])
        } else if start >= edge {
            Cow::Borrowed(&self.generated[start - edge..end - edge])
        } else {
            Cow::Owned([&self.prompt[start..], &self.generated[..end - edge]].concat())
        }
    }

    /// Appends a generated token.
    pub fn push(&mut self, token: TokenId) {
        Arc::make_mut(&mut self.generated).push(token);
    }
}
