//! Cuts the scheduler's blocks into smaller ones, where attention does not take their size.

use std::sync::Arc;

use crate::{BlockId, Step};

/// How each block of the pool is cut. Its parts lie end to end, and are the only blocks that the back end knows.
#[derive(Clone, Copy)]
pub struct Cut {
    pub parts: usize,
    /// The tokens of one part.
    pub block_size: usize,
}

impl Cut {
    /// Into the largest of `sizes` that divides `block_size` and is `accepted`. If there is none, nothing is cut.
    pub fn new(block_size: usize, sizes: &[usize], accepted: impl Fn(usize) -> bool) -> Self {
        let fitting = sizes.iter().copied().rfind(|&size| block_size.is_multiple_of(size) && accepted(size));
        let size = fitting.unwrap_or(block_size);
        Self { parts: block_size / size, block_size: size }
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
