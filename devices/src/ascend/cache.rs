//! The paged stores.
//!
//! The blocks after the pool belong to padding: every padding row writes a slot of its own there, and reads no other
//! block.

use super::cann::{Stream, Tensor};
use super::model::Model;
use super::weights::{Constant, Uploader};
use crate::{BlockId, Error, Result, Store, StoreId};

/// Keys and values by store, as `[blocks, block size, heads * head size]`. ATB stores each block as NZ.
///
/// The stores that have slots are [`Recurrent`](super::recurrent::Recurrent)'s.
pub struct Cache(Vec<Option<[Constant; 2]>>);

impl Cache {
    /// Blocks that padding needs, as a step may be all padding.
    pub fn padding_blocks(model: &Model) -> usize {
        model.program.max_extent.rows.div_ceil(model.cut.own_size)
    }

    /// Allocates a pool of `blocks`.
    pub fn new(model: &Model, uploader: &mut Uploader, blocks: usize) -> Result<Self> {
        let all_blocks = blocks + Self::padding_blocks(model);
        if all_blocks.saturating_mul(model.cut.block_size) > i32::MAX as usize {
            return Err(Error::Unsupported(format!(
                "an NPU cannot address {blocks} blocks: ask for a smaller KV cache"
            )));
        }
        let mut stores = Vec::new();
        for store in &model.program.stores {
            let Store::Paged(heads) = store else {
                stores.push(None);
                continue;
            };
            let dims = [all_blocks, model.cut.own_size, heads.kv * heads.width];
            // Kernels load whole blocks and mask afterwards, which would not stop a NaN that was left in memory.
            let zeroed = || uploader.zeros(model.float(), &dims, "the KV cache");
            stores.push(Some([zeroed()?, zeroed()?]));
        }
        Ok(Self(stores))
    }

    /// Queues the zeroing of a block in every store.
    pub fn zero(&self, block: BlockId, stream: &Stream) -> Result<()> {
        for half in self.0.iter().flatten().flatten() {
            let block = half.tensor.narrowed(0, block.index()..block.index() + 1);
            stream.zero(block.address, block.bytes())?;
        }
        Ok(())
    }

    /// The keys and the values of every store, in order.
    pub fn halves(&self) -> Vec<Constant> {
        self.0.iter().flatten().flatten().cloned().collect()
    }

    /// The keys and the values of a store.
    pub fn store(&self, store: StoreId) -> [Tensor; 2] {
        self.0[store.index()].as_ref().expect("attention has a paged store").each_ref().map(|half| half.tensor)
    }
}
