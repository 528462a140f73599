//! Brings a step's pooled rows to the host.

use std::sync::Arc;

use super::cann::{Context, Pinned, Stream, Tensor};
use super::weights::widen;
use crate::{DType, Result, SpanOutput, Step};

/// The host's copy, for one step.
pub struct Pooled {
    rows: Pinned,
    row_bytes: usize,
    dtype: DType,
}

impl Pooled {
    /// Allocates for `largest`, which is the pooled rows of the largest step.
    pub fn new(context: &Arc<Context>, largest: Tensor, dtype: DType) -> Result<Self> {
        Ok(Self { rows: Pinned::new(context, largest.bytes())?, row_bytes: largest.size(1) * dtype.bytes(), dtype })
    }

    /// Queues the copy of a step's `rows`.
    ///
    /// # Safety
    /// `self` must be left alone until the stream has passed the copy.
    pub unsafe fn fetch(&mut self, stream: &Stream, rows: Tensor) -> Result<()> {
        if rows.elements() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { stream.download(rows.address, &mut self.rows.bytes_mut()[..rows.bytes()]) }
    }

    /// Each span's rows, once the copy has arrived.
    pub fn answers(&self, step: &Step) -> Vec<SpanOutput> {
        step.deal_pooled(self.rows.bytes().chunks(self.row_bytes).map(|row| widen(row, self.dtype).collect()))
    }
}
