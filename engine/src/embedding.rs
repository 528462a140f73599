//! Embeddings under way: the scheduler's pooled rows, gathered as the caller waits.

use jumar_actors::Update;
use jumar_models::Pooling;

use crate::runtime::Ticket;
use crate::{Embeddings, Engine, Error, Result, Usage};

/// Embeddings under way. Dropping it cancels them.
#[must_use = "dropping it cancels the embeddings"]
pub struct PendingEmbeddings {
    pub(crate) engine: Engine,
    pub(crate) ticket: Ticket,
    pub(crate) pooling: Pooling,
    pub(crate) prompts: usize,
    pub(crate) prompt_tokens: usize,
}

impl PendingEmbeddings {
    /// Waits for all the vectors.
    ///
    /// # Errors
    /// If one prompt fails or the engine stops. The other prompts are then cancelled.
    pub async fn response(self) -> Result<Embeddings> {
        let mut vectors = vec![Vec::new(); self.prompts];
        let mut usage = Usage { prompt_tokens: self.prompt_tokens, ..Usage::default() };
        let mut unfinished = self.prompts;
        while unfinished > 0 {
            let (prompt, update) = self.ticket.updates.recv_async().await.map_err(|_| self.engine.why_silent())?;
            match update {
                Update::Started { cached_tokens, .. } => usage.cached_tokens += cached_tokens,
                Update::Pooled(mut row) => {
                    if self.pooling.normalise {
                        normalise(&mut row);
                    }
                    vectors[prompt] = row;
                    unfinished -= 1;
                }
                Update::Failed(failure) => return Err(Error::of_sequence(failure)),
                Update::PromptScores(_) | Update::Token(..) => unreachable!("a model that pools has no logits"),
            }
        }
        Ok(Embeddings { vectors, usage })
    }

    /// [`Self::response`], by blocking.
    pub fn wait(self) -> Result<Embeddings> {
        pollster::block_on(self.response())
    }
}

/// Scales a row to a length of one. A row of zeros stays as it is.
fn normalise(row: &mut [f32]) {
    let length = row.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt();
    if length > 0.0 {
        for number in row {
            *number = (f64::from(*number) / length) as f32;
        }
    }
}

impl std::fmt::Debug for PendingEmbeddings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingEmbeddings").field("prompts", &self.prompts).finish_non_exhaustive()
    }
}
