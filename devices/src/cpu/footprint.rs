//! The sizes of weights and stores on the CPU.

use half::f16;

use super::recurrent::Slots;
use crate::{Encoding, Footprint, Store, Tensor};

#[derive(Debug)]
pub(super) struct CpuFootprint;

impl Footprint for CpuFootprint {
    /// A weight keeps the checkpoint's width. A scale or an offset has 16 bits, or 8 where a run has a unit for them.
    fn row_bytes(&self, part: &Tensor, encoding: Encoding) -> usize {
        let columns = part.columns.len();
        let scale_bytes = match encoding.runs(columns) {
            0 => 2 * encoding.groups(columns),
            runs => encoding.groups(columns) + 2 * runs,
        };
        (columns * encoding.bits()).div_ceil(8) + scale_bytes * if encoding.has_offsets() { 2 } else { 1 }
    }

    fn store_bytes(&self, store: Store) -> usize {
        match store {
            Store::Paged(heads) => 2 * heads.kv * heads.width * size_of::<f16>(),
            Store::PerSequence(state) => Slots::numbers(state) * size_of::<f32>(),
        }
    }
}
