//! Rows of logits that the host needs whole.

use std::ops::Range;
use std::sync::Arc;

use crate::ascend::cann::{Context, Pinned, Stream, Tensor};
use crate::ascend::weights::widen;
use crate::{DType, Result};

/// Laid out as the step's logits, but only the rows that were fetched are filled in.
pub struct WholeRows {
    rows: Pinned,
    row_bytes: usize,
    vocabulary: usize,
    dtype: DType,
}

impl WholeRows {
    /// For logits of that `width`, of which the first `vocabulary` columns count.
    pub fn new(context: &Arc<Context>, width: usize, vocabulary: usize, dtype: DType) -> Result<Self> {
        Ok(Self { rows: Pinned::new(context, 0)?, row_bytes: width * dtype.bytes(), vocabulary, dtype })
    }

    /// Queues the copies of `rows`, which ascend.
    ///
    /// # Safety
    /// `self` must be left alone until the stream has passed them.
    pub unsafe fn fetch(&mut self, logits: Tensor, rows: impl Iterator<Item = usize>, stream: &Stream) -> Result<()> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for row in rows {
            // A copy starts at a multiple of 64 bytes.
            let bytes = row * self.row_bytes / 64 * 64..(row + 1) * self.row_bytes;
            match runs.last_mut() {
                Some(run) if run.end >= bytes.start => run.end = bytes.end,
                _ => runs.push(bytes),
            }
        }
        self.rows.reserve(runs.last().map_or(0, |run| run.end))?;
        for run in runs {
            // SAFETY: the caller's promise.
            unsafe { stream.download(logits.address + run.start, &mut self.rows.bytes_mut()[run]) }?;
        }
        Ok(())
    }

    /// A row whose copy has arrived.
    pub fn row(&self, row: usize) -> Vec<f32> {
        widen(&self.rows.bytes()[row * self.row_bytes..][..self.vocabulary * self.dtype.bytes()], self.dtype).collect()
    }
}
