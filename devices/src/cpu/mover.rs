//! Copies blocks and slots to and from pages, on the caller's thread and beside the steps.

use std::sync::Arc;

use super::attention::Cache;
use super::recurrent::Slots;
use crate::simd::Level;
use crate::{Mover, Place, Result, StoreTypes};

pub(super) struct CpuMover {
    pub(super) cache: Arc<Cache>,
    pub(super) slots: Arc<Slots>,
    pub(super) level: Level,
}

impl CpuMover {
    /// Calls `visit` with each piece of `place`: where it is, where it stands in the page, and its bytes.
    fn walk(&self, place: Place, visit: impl FnMut(*mut u8, usize, usize)) {
        match place {
            Place::Block { block, tokens } => self.cache.walk(block, tokens, visit),
            Place::Slot(slot) => self.slots.walk(slot, self.level, visit),
        }
    }
}

impl Mover for CpuMover {
    fn types(&self) -> StoreTypes {
        self.cache.types()
    }

    fn export(&mut self, place: Place, page: &mut [u8]) -> Result<()> {
        self.walk(place, |stored, at, bytes| {
            // SAFETY: the piece lies in the pool, and no step writes a place that is being exported.
            unsafe { stored.copy_to_nonoverlapping(page[at..][..bytes].as_mut_ptr(), bytes) }
        });
        Ok(())
    }

    fn import(&mut self, place: Place, page: &[u8]) -> Result<()> {
        self.walk(place, |stored, at, bytes| {
            // SAFETY: the piece lies in the pool, and no step uses a place that is being imported.
            unsafe { stored.copy_from_nonoverlapping(page[at..][..bytes].as_ptr(), bytes) }
        });
        Ok(())
    }
}
