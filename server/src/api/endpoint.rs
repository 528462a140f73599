//! The routes that take a JSON body, and their paths.

use serde_json::Value;

use super::ApiError;
use super::dialect::Dialect;
use super::messages::{self, Messages};
use super::responses::{self, Responses};

/// A route that takes a JSON body.
#[derive(Clone, Copy, Debug)]
pub enum Endpoint {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// `/v1/messages`
    Messages,
    /// `/v1/messages/count_tokens`
    CountTokens,
    /// `/v1/responses`
    Responses,
    /// `/tokenize`
    Tokenize,
    /// `/detokenize`
    Detokenize,
    /// `/v1/embeddings`
    Embeddings,
    /// `/v1/score`
    Score,
    /// `/v1/rerank`
    Rerank,
    /// `/v1/load_lora_adapter`
    LoadAdapter,
    /// `/v1/unload_lora_adapter`
    UnloadAdapter,
}

impl Endpoint {
    /// Every path that takes a body. The server, a batch and the fuzzer all read this list.
    pub const PATHS: &[(&str, Self)] = &[
        ("/v1/chat/completions", Self::Chat),
        ("/v1/completions", Self::Completions),
        ("/v1/messages", Self::Messages),
        ("/v1/messages/count_tokens", Self::CountTokens),
        ("/v1/responses", Self::Responses),
        ("/tokenize", Self::Tokenize),
        ("/detokenize", Self::Detokenize),
        ("/v1/embeddings", Self::Embeddings),
        ("/v1/score", Self::Score),
        ("/score", Self::Score),
        ("/v1/rerank", Self::Rerank),
        ("/v2/rerank", Self::Rerank),
        ("/rerank", Self::Rerank),
        ("/v1/load_lora_adapter", Self::LoadAdapter),
        ("/v1/unload_lora_adapter", Self::UnloadAdapter),
    ];

    /// The one at `path`.
    pub fn at(path: &str) -> Option<Self> {
        Self::PATHS.iter().find(|(known, _)| *known == path.trim_end_matches('/')).map(|&(_, endpoint)| endpoint)
    }

    /// An error that names fields as its clients do.
    pub fn reworded(self, error: ApiError) -> ApiError {
        match self {
            Self::Messages | Self::CountTokens => error.renamed(messages::FIELDS),
            Self::Responses => error.renamed(responses::FIELDS),
            _ => error,
        }
    }

    /// The body that tells its clients of an error.
    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::Messages | Self::CountTokens => Messages::error_body(error),
            Self::Responses => Responses::error_body(error),
            _ => error.body(),
        }
    }
}
