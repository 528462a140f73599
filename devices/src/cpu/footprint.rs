//! The sizes of weights and stores on the CPU.

use half::f16;

use crate::{Encoding, Footprint, Store, Tensor};

#[derive(Debug)]
pub(super) struct CpuFootprint;

impl Footprint for CpuFootprint {
    /// A weight keeps the checkpoint's width, with a 16-bit scale for each group.
    fn row_bytes(&self, part: &Tensor, encoding: Encoding) -> usize {
        let columns = part.columns.len();
        (columns * encoding.bits()).div_ceil(8) + 2 * encoding.groups(columns)
    }

    fn store_bytes(&self, store: Store) -> usize {
        match store {
            Store::Paged(heads) => 2 * heads.kv * heads.width * size_of::<f16>(),
            Store::PerSequence(state) => state.numbers() * size_of::<f32>(),
        }
    }
}
