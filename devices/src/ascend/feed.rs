//! Brings a step's tokens to the embedding tables, without the host's help.
//!
//! In a chained step, a row's token may be one that the step before has only just drawn. Each row therefore names its
//! source: the token that the host uploaded, a sampled one, or a drafter's guess. Only the first shard has those, so
//! the others upload zeros, and a sum over the shards gives all of them the tokens.

use super::cann::operators::IndexSelect;
use super::cann::{Communicator, DataType, Queue, Tensor};
use super::inputs::{Inputs, Vector};
use super::math::Math;
use super::model::Model;
use super::weights::{Constant, Uploader};
use crate::Result;

/// For each of the [windows](super::needs::Needs::windows).
pub struct Feed(Vec<Window>);

struct Window {
    /// Each token's row of the table. The row after its last is zeros, and stands for the tokens of other ranks.
    row_of_token: Constant,
    /// Room for the rows that a step looks up.
    rows: Constant,
}

impl Feed {
    /// Uploads the windows.
    pub fn new(model: &Model, uploader: &mut Uploader) -> Result<Self> {
        let tokens = model.needs.tokens + 1;
        let mut windows = Vec::new();
        for window in &model.needs.windows {
            let row = |token: usize| if window.contains(&token) { token - window.start } else { window.len() };
            let bytes: Vec<u8> = (0..tokens).flat_map(|token| (row(token) as i32).to_le_bytes()).collect();
            let step_dims = [model.program.max_extent.rows];
            windows.push(Window {
                row_of_token: uploader.constant(DataType::I32, &[tokens], &bytes, "the rows of the tokens")?,
                rows: Constant::new(&uploader.context(), DataType::I32, &step_dims, "a step's tokens")?,
            });
        }
        Ok(Self(windows))
    }

    /// Queues the look-up for a step of that many rows.
    pub fn look_up(
        &self,
        model: &Model,
        inputs: &Inputs,
        shards: Option<&Communicator>,
        queue: &mut Queue,
        rows: usize,
    ) -> Result<()> {
        // Only the first stage has a table.
        if self.0.is_empty() {
            return Ok(());
        }
        let mut tokens = inputs.vector(Vector::Tokens, rows);
        if model.keeps_tokens() {
            tokens = Math::new(queue, model.family).select(inputs.sources(), inputs.vector(Vector::Sources, rows))?;
            if let Some(shards) = shards {
                let own = std::mem::replace(&mut tokens, queue.temporary(DataType::I32, &[rows])?);
                shards.all_reduce(own, tokens, &queue.stream)?;
            }
        }
        for (index, window) in self.0.iter().enumerate() {
            let out = self.rows(index, rows);
            queue.launch(IndexSelect { this: window.row_of_token.tensor, dim: 0, index: tokens, out })?;
        }
        Ok(())
    }

    /// The first `count` tokens of a step as rows of a window, once [`Self::look_up`] has run.
    pub fn rows(&self, window: usize, count: usize) -> Tensor {
        self.0[window].rows.tensor.narrowed(0, 0..count)
    }
}
