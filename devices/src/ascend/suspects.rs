//! Keeps an infinity or a NaN that one request left in the cache away from the next.
//!
//! Attention kernels may load a whole block and give its unused positions a weight of zero, and zero times NaN is NaN.
//! Zeroing every block before its reuse would cost each step some time. But a sequence's finite results vouch for all
//! that it has stored, so only the blocks for which nothing has vouched are zeroed: those of a request that failed, or
//! that left before its prompt was through.

use std::collections::HashSet;
use std::iter::zip;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Answer, BlockId, Span, SpanOutput, Step};

/// The blocks of one replica that may hold numbers which are not finite.
pub enum Suspects {
    /// Those for which no result has vouched. All ranks of the stage that gives the results consult them.
    Listed(Mutex<HashSet<BlockId>>),
    /// An earlier stage sees no results, so it trusts no block.
    All,
}

impl Suspects {
    /// Learns from a step's results. That must precede its completion, after which its blocks can change hands.
    pub fn note(&self, step: &Step, outputs: &[SpanOutput], block_size: usize) {
        let Some(mut suspects) = self.list() else { return };
        for (span, output) in zip(&step.spans, outputs) {
            let table = step.table(span);
            let vouches = match output {
                Ok(Answer::Sampled(sampled) | Answer::Guessed { sampled, .. }) => !sampled.is_empty(),
                Ok(Answer::Pooled(row)) => !row.is_empty(),
                Err(_) => false,
            };
            if !vouches {
                suspects.extend(&table[span.position / block_size..]);
            } else if !suspects.is_empty() {
                // A block that only guesses may reach has not been zeroed yet.
                for block in &table[..span.end().div_ceil(block_size)] {
                    suspects.remove(block);
                }
            }
        }
    }

    /// Notes blocks that were filled from outside, for which nothing has vouched here.
    pub fn add(&self, blocks: impl Iterator<Item = BlockId>) {
        if let Some(mut suspects) = self.list() {
            suspects.extend(blocks);
        }
    }

    /// Those that a sequence of `step` begins to fill, and leaves partly unused.
    pub fn taken_over(&self, step: &Step, block_size: usize) -> Vec<BlockId> {
        let list = self.list();
        let begun = |span: &Span| {
            let last = span.end() / block_size;
            (span.position..span.end()).contains(&(last * block_size)).then(|| step.table(span)[last])
        };
        step.spans
            .iter()
            .filter_map(begun)
            .filter(|block| list.as_ref().is_none_or(|list| list.contains(block)))
            .collect()
    }

    fn list(&self) -> Option<MutexGuard<'_, HashSet<BlockId>>> {
        match self {
            Self::Listed(list) => Some(list.lock().unwrap_or_else(PoisonError::into_inner)),
            Self::All => None,
        }
    }
}
