//! Which documents to score against which queries, and what comes back.

use serde_json::{Map, Value};

use crate::{PoolingOptions, Usage};

/// Pairs of a query and a document, for [`Engine::score`](crate::Engine::score).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct ScoreRequest {
    /// One for all the documents, or one for each.
    pub queries: Vec<String>,
    /// Each gives one score.
    pub documents: Vec<String>,
    /// Cuts each query to this many tokens, before it is paired.
    pub max_query_tokens: Option<usize>,
    /// Likewise for each document.
    pub max_document_tokens: Option<usize>,
    /// Variables such as `instruction`, for the chat template with which a reranker writes a pair.
    pub template_arguments: Map<String, Value>,
    /// A reranker gives its logit, and not the sigmoid of it.
    pub raw: bool,
    /// How the texts are tokenised and run.
    pub options: PoolingOptions,
}

impl ScoreRequest {
    /// A score for each of `documents` against `query`.
    pub fn new(query: impl Into<String>, documents: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            queries: vec![query.into()],
            documents: documents.into_iter().map(Into::into).collect(),
            max_query_tokens: None,
            max_document_tokens: None,
            template_arguments: Map::new(),
            raw: false,
            options: PoolingOptions::default(),
        }
    }
}

/// The answer to a [`ScoreRequest`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// One for each document, in order. A reranker's is from 0 to 1. An embedding model's is the cosine of two vectors.
    pub scores: Vec<f32>,
    /// The tokens of the prompts, and how many of them were found in the cache.
    pub usage: Usage,
}

impl Scores {
    /// The number of each document, from the best to the worst. Equal ones keep their order.
    pub fn ranking(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.scores.len()).collect();
        order.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        order
    }
}
