//! The rows of the pictures that a rank holds, and what their patches keep between the tower's parts.
//!
//! All of it is mapped at the start, and costs memory only where a picture has stood.

use std::ops::Range;

use super::attention::PatchKeys;
use super::memory::Mapping;
use crate::simd::Level;
use crate::{Result, Tower};

pub(super) struct Shelf {
    /// For each level, a row for each token.
    pub(super) levels: Vec<Table>,
    /// A row for each patch.
    pub(super) kept: Table,
    /// Each patch's cosines, then its sines.
    pub(super) angles: Table,
    pub(super) keys: PatchKeys,
    pub(super) colours: [[f32; 256]; 3],
}

impl Shelf {
    /// With `room` for so many tokens.
    pub(super) fn new(tower: &Tower, level: Level, room: usize) -> Result<Self> {
        let patches = room * tower.patches_per_token();
        Ok(Self {
            levels: (0..tower.levels).map(|_| Table::new(room, tower.level_width)).collect::<Result<_>>()?,
            kept: Table::new(patches, tower.width)?,
            angles: Table::new(patches, tower.heads.width)?,
            keys: PatchKeys::new(level, tower.heads, patches)?,
            colours: tower.colours(),
        })
    }

    /// What one token takes.
    pub(super) fn token_bytes(tower: &Tower) -> usize {
        let patch = (tower.width + tower.heads.width) * size_of::<f32>()
            + PatchKeys::patch_bytes(Level::current(), tower.heads);
        tower.levels * tower.level_width * size_of::<f32>() + tower.patches_per_token() * patch
    }
}

/// Rows of floats.
pub(super) struct Table {
    memory: Mapping,
    width: usize,
}

impl Table {
    pub(super) fn new(rows: usize, width: usize) -> Result<Self> {
        Ok(Self { memory: Mapping::huge(rows * width * size_of::<f32>())?, width })
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        self.rows(row..row + 1)
    }

    pub(super) fn rows(&self, rows: Range<usize>) -> &[f32] {
        // SAFETY: they lie within the mapping, and whoever writes has vouched that nobody reads.
        unsafe { &*self.locate(rows) }
    }

    /// # Safety
    /// Nothing else reads or writes these rows while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn rows_mut(&self, rows: Range<usize>) -> &mut [f32] {
        // SAFETY: they lie within the mapping, and the caller is alone.
        unsafe { &mut *self.locate(rows) }
    }

    /// Within the mapping.
    pub(super) fn locate(&self, rows: Range<usize>) -> *mut [f32] {
        assert!(rows.end * self.width * size_of::<f32>() <= self.memory.len(), "outside the shelf");
        let start = self.memory.as_ptr().cast::<f32>().wrapping_add(rows.start * self.width);
        std::ptr::slice_from_raw_parts_mut(start, rows.len() * self.width)
    }
}
