//! What to embed, and what comes back.

use crate::{Cancellation, Prompt, Truncation, Usage};

/// How the prompts of an [`EmbedRequest`] or a [`ScoreRequest`](crate::ScoreRequest) are tokenised and run.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PoolingOptions {
    /// Adds the tokenizer's opening and closing tokens, if it has any. By default, to text and not to a chat.
    pub add_special_tokens: Option<bool>,
    /// Cuts a prompt that is too long, but not those opening and closing tokens. `usize::MAX` cuts it to the context.
    pub truncation: Option<Truncation>,
    /// The name of a [LoRA adapter](crate::Engine::load_adapter) to apply.
    pub adapter: Option<String>,
    /// Lower runs first.
    pub priority: i64,
    /// Only requests with the same salt share cached blocks.
    pub cache_salt: Option<String>,
    /// The replica to run on. By default the engine chooses one for each prompt.
    pub replica: Option<usize>,
    /// Lets another thread end the tokenising of this request.
    pub cancellation: Cancellation,
}

/// Texts to embed, for [`Engine::embed`](crate::Engine::embed). An array or a `Vec` of texts converts into one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct EmbedRequest {
    /// Each gives one vector.
    pub prompts: Vec<Prompt>,
    /// Keeps only the first numbers of each vector, before it is scaled. The model's config must allow that, by
    /// `is_matryoshka` or `matryoshka_dimensions`.
    pub dimensions: Option<usize>,
    /// Scales each vector to a length of one. By default, as the model's files say.
    pub normalise: Option<bool>,
    /// How the prompts are tokenised and run.
    pub options: PoolingOptions,
}

impl EmbedRequest {
    /// A vector for each of `prompts`.
    pub fn new(prompts: impl IntoIterator<Item = impl Into<Prompt>>) -> Self {
        let prompts = prompts.into_iter().map(Into::into).collect();
        Self { prompts, dimensions: None, normalise: None, options: PoolingOptions::default() }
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
