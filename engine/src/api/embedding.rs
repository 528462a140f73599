//! What to embed, and what comes back.

use crate::{Cancellation, Prompt, Usage};

/// Texts to embed, for [`Engine::embed`](crate::Engine::embed). An array or a `Vec` of texts converts into one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct EmbedRequest {
    /// Each gives one vector.
    pub prompts: Vec<Prompt>,
    /// Adds the tokenizer's opening and closing tokens, if it has any. By default, to text and not to a chat.
    pub add_special_tokens: Option<bool>,
    /// Lower runs first.
    pub priority: i64,
    /// Only requests with the same salt share cached blocks.
    pub cache_salt: Option<String>,
    /// The replica to run on. By default the engine chooses one for each prompt.
    pub replica: Option<usize>,
    /// Lets another thread end the tokenising of this request.
    pub cancellation: Cancellation,
}

impl EmbedRequest {
    /// A vector for each of `prompts`.
    pub fn new(prompts: impl IntoIterator<Item = impl Into<Prompt>>) -> Self {
        Self {
            prompts: prompts.into_iter().map(Into::into).collect(),
            add_special_tokens: None,
            priority: 0,
            cache_salt: None,
            replica: None,
            cancellation: Cancellation::default(),
        }
    }
}

impl<P: Into<Prompt>> From<Vec<P>> for EmbedRequest {
    fn from(prompts: Vec<P>) -> Self {
        Self::new(prompts)
    }
}

impl<P: Into<Prompt>, const N: usize> From<[P; N]> for EmbedRequest {
    fn from(prompts: [P; N]) -> Self {
        Self::new(prompts)
    }
}

/// The answer to an [`EmbedRequest`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Embeddings {
    /// One for each prompt, in order.
    pub vectors: Vec<Vec<f32>>,
    /// The prompts' tokens, and how many of them were found in the cache.
    pub usage: Usage,
}
