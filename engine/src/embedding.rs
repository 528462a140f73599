//! Embeddings and scores under way: the scheduler's pooled rows, gathered and finished as the caller waits.

use std::iter::zip;
use std::sync::Arc;

use jumar_actors::Update;

use crate::runtime::Ticket;
use crate::{Embeddings, Engine, Error, Result, Scores, Usage};

/// Prompts that have been submitted to be pooled.
pub(crate) struct Rows {
    pub engine: Engine,
    pub ticket: Ticket,
    /// The tokens of each.
    pub lengths: Vec<usize>,
}

impl Rows {
    /// Waits for the rows, and keeps what `finish` makes of each.
    async fn gather<T: Clone + Default>(self, finish: impl Fn(Vec<f32>) -> T) -> Result<(Vec<T>, Usage)> {
        let mut results = vec![T::default(); self.lengths.len()];
        let mut usage = Usage { prompt_tokens: self.lengths.iter().sum(), ..Usage::default() };
        let mut unfinished = results.len();
        while unfinished > 0 {
            let (prompt, update) = self.ticket.updates.recv_async().await.map_err(|_| self.engine.why_silent())?;
            match update {
                Update::Started { cached_tokens, .. } => usage.cached_tokens += cached_tokens,
                Update::Pooled(row) => {
                    results[prompt] = finish(row);
                    unfinished -= 1;
                }
                Update::Failed(failure) => return Err(Error::of_sequence(failure)),
                Update::PromptScores(_) | Update::Token(..) => unreachable!("a model that pools has no logits"),
            }
        }
        Ok((results, usage))
    }
}

/// Embeddings under way. Dropping it cancels them.
#[must_use = "dropping it cancels the embeddings"]
pub struct PendingEmbeddings {
    pub(crate) rows: Rows,
    pub(crate) dimensions: usize,
    pub(crate) normalise: bool,
}

impl PendingEmbeddings {
    /// How many tokens each prompt has.
    pub fn prompt_lengths(&self) -> &[usize] {
        &self.rows.lengths
    }

    /// Waits for all the vectors.
    ///
    /// # Errors
    /// If one prompt fails or the engine stops. The other prompts are then cancelled.
    pub async fn response(self) -> Result<Embeddings> {
        let Self { rows, dimensions, normalise } = self;
        let finish = |mut row: Vec<f32>| {
            row.truncate(dimensions);
            if normalise { normalised(row) } else { row }
        };
        let (vectors, usage) = rows.gather(finish).await?;
        Ok(Embeddings { vectors, usage })
    }

    /// [`Self::response`], by blocking.
    pub fn wait(self) -> Result<Embeddings> {
        pollster::block_on(self.response())
    }
}

/// How rows become scores.
pub(crate) enum Scoring {
    /// Each row is a pair's, and its product with `head` is the logit.
    Reranker { head: Arc<[f32]>, raw: bool },
    /// The first rows are those of so many `queries`, and the others the documents'.
    Cosine { queries: usize },
}

/// Scores under way. Dropping it cancels them.
#[must_use = "dropping it cancels the scores"]
pub struct PendingScores {
    pub(crate) rows: Rows,
    pub(crate) scoring: Scoring,
}

impl PendingScores {
    /// How many tokens each prompt has. A reranker has a prompt for each pair, and an embedding model for each text.
    pub fn prompt_lengths(&self) -> &[usize] {
        &self.rows.lengths
    }

    /// Waits for all the scores.
    ///
    /// # Errors
    /// If one prompt fails or the engine stops. The other prompts are then cancelled.
    pub async fn response(self) -> Result<Scores> {
        match self.scoring {
            Scoring::Reranker { head, raw } => {
                let activate = |logit: f64| if raw { logit } else { 1.0 / (1.0 + (-logit).exp()) };
                let (scores, usage) = self.rows.gather(|row| activate(dot(&row, &head)) as f32).await?;
                Ok(Scores { scores, usage })
            }
            Scoring::Cosine { queries } => {
                let (vectors, usage) = self.rows.gather(normalised).await?;
                let (queries, documents) = vectors.split_at(queries);
                let scores =
                    zip(queries.iter().cycle(), documents).map(|(query, document)| dot(query, document) as f32);
                Ok(Scores { scores: scores.collect(), usage })
            }
        }
    }

    /// [`Self::response`], by blocking.
    pub fn wait(self) -> Result<Scores> {
        pollster::block_on(self.response())
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    zip(a, b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// A row scaled to a length of one. A row of zeros stays as it is.
fn normalised(mut row: Vec<f32>) -> Vec<f32> {
    let length = dot(&row, &row).sqrt();
    if length > 0.0 {
        for number in &mut row {
            *number = (f64::from(*number) / length) as f32;
        }
    }
    row
}

impl std::fmt::Debug for PendingEmbeddings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingEmbeddings").field("prompts", &self.rows.lengths.len()).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for PendingScores {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingScores").field("prompts", &self.rows.lengths.len()).finish_non_exhaustive()
    }
}
