//! The sizes of weights and stores on the CPU.

use std::iter::zip;

use super::attention::{Cache, Cell};
use super::recurrent::Slots;
use super::shelf::Shelf;
use crate::{CacheType, Encoding, Footprint, Store, Tensor, Tower, Weight};

#[derive(Debug)]
pub(super) struct CpuFootprint(Cell);

impl CpuFootprint {
    pub(super) fn with(cache: CacheType) -> &'static Self {
        if cache == CacheType::Int8 { &Self(Cell::I8) } else { &Self(Cell::F16) }
    }
}

impl Footprint for CpuFootprint {
    fn weight_bytes(&self, weight: &Weight, encodings: &[Encoding]) -> usize {
        zip(&weight.parts, encodings).map(|(part, &encoding)| part.rows.len() * row_bytes(part, encoding)).sum()
    }

    fn shelf_bytes(&self, tower: &Tower) -> usize {
        Shelf::token_bytes(tower)
    }

    fn store_bytes(&self, store: Store) -> usize {
        match store {
            Store::Paged(heads) => Cache::token_bytes(heads, self.0),
            Store::PerSequence(state) => Slots::numbers(state) * size_of::<f32>(),
        }
    }
}

/// A weight keeps the checkpoint's width. A scale or an offset has 16 bits, or 8 where a run has a unit for them.
fn row_bytes(part: &Tensor, encoding: Encoding) -> usize {
    let columns = part.columns.len();
    let scale_bytes = match encoding.runs(columns) {
        0 => 2 * encoding.groups(columns),
        runs => encoding.groups(columns) + 2 * runs,
    };
    (columns * encoding.bits()).div_ceil(8) + scale_bytes * if encoding.has_offsets() { 2 } else { 1 }
}
