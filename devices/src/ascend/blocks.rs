//! Cuts the scheduler's blocks into smaller ones, where attention does not take their size.

use std::sync::Arc;

use crate::{BlockId, Spread, Step};

/// How each block of the pool is cut. Its parts lie end to end, and are the only blocks that the back end knows.
#[derive(Clone, Copy)]
pub struct Cut {
    /// How many parts make one of the scheduler's blocks.
    pub parts: usize,
    /// The positions that one part covers, on all the ranks that share them.
    pub block_size: usize,
    /// The tokens that this rank holds of one part.
    pub own_size: usize,
}

impl Cut {
    /// Gives the rank's share of a part the largest of `sizes` that divides its share of a block and is `accepted`. If
    /// there is none, nothing is cut.
    pub fn new(block_size: usize, spread: Spread, sizes: &[usize], accepted: impl Fn(usize) -> bool) -> Self {
        let share = block_size / spread.ranks;
        let fitting = sizes.iter().copied().rfind(|&size| share.is_multiple_of(size) && accepted(size));
        let own_size = fitting.unwrap_or(share);
        Self { parts: share / own_size, block_size: own_size * spread.ranks, own_size }
    }

    /// The same step, with tables of the parts that its spans reach.
    pub fn apply(self, step: Arc<Step>) -> Arc<Step> {
        if self.parts == 1 {
            return step;
        }
        let mut cut = Step { blocks: Vec::new(), ..Step::clone(&step) };
        for span in &mut cut.spans {
            let parts =
                step.table(span).iter().flat_map(|block| block.index() * self.parts..(block.index() + 1) * self.parts);
            let start = cut.blocks.len();
            cut.blocks.extend(parts.take(span.reach().div_ceil(self.block_size)).map(BlockId::new));
            span.blocks = start..cut.blocks.len();
        }
        Arc::new(cut)
    }
}
