//! The reference device's stores, and what their pages are.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::ops::Matrix;
use crate::{BlockId, DType, Error, Mover, Place, Program, Result, SlotId, State, Store, StoreId, StoreTypes};

/// A handle to a device's stores, which its mover shares.
#[derive(Clone, Default)]
pub(super) struct Stores(Arc<Mutex<Contents>>);

#[derive(Default)]
pub(super) struct Contents {
    /// The keys and the values at each (store, slot).
    pub(super) cache: BTreeMap<(StoreId, usize), [Vec<f32>; 2]>,
    /// What has been saved to the per-sequence stores.
    pub(super) saved: BTreeMap<(StoreId, SlotId), Matrix>,
}

impl Stores {
    pub(super) fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct ReferenceMover {
    pub(super) stores: Stores,
    pub(super) program: Arc<Program>,
    pub(super) block_size: usize,
}

impl ReferenceMover {
    /// Where a block has the first `tokens` that this rank holds.
    fn slots(&self, block: BlockId, tokens: usize) -> impl Iterator<Item = usize> {
        (0..tokens).map(move |own| block.index() * self.block_size + self.program.spread.position(own))
    }

    /// The stores of one kind, by their ids.
    fn each<T>(&self, kind: fn(Store) -> Option<T>) -> impl Iterator<Item = (StoreId, T)> {
        self.program.stores.iter().enumerate().filter_map(move |(id, &store)| Some((StoreId::new(id), kind(store)?)))
    }
}

impl Mover for ReferenceMover {
    fn types(&self) -> StoreTypes {
        StoreTypes::plain(DType::F32)
    }

    fn export(&mut self, place: Place, page: &mut [u8]) -> Result<()> {
        let contents = self.stores.lock();
        let unwritten = || Error::Fault(format!("{place:?} was exported before it was written"));
        let mut numbers = Vec::new();
        match place {
            Place::Block { block, tokens } => {
                for slot in self.slots(block, tokens) {
                    for (store, heads) in self.each(Store::paged) {
                        // A draft model leaves gaps while it rests.
                        let gap = || vec![0.0; 2 * heads.kv * heads.width];
                        numbers.extend(contents.cache.get(&(store, slot)).map_or_else(gap, |sides| sides.concat()));
                    }
                }
            }
            Place::Slot(slot) => {
                for (store, _) in self.each(Store::state) {
                    numbers.extend(contents.saved.get(&(store, slot)).ok_or_else(unwritten)?.concat());
                }
            }
        }
        page.copy_from_slice(&Vec::from_iter(numbers.into_iter().flat_map(f32::to_le_bytes)));
        Ok(())
    }

    fn import(&mut self, place: Place, page: &[u8]) -> Result<()> {
        let mut contents = self.stores.lock();
        let mut numbers = page.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        let mut row = |width: usize| Vec::from_iter(numbers.by_ref().take(width));
        match place {
            Place::Block { block, tokens } => {
                for slot in self.slots(block, tokens) {
                    for (store, heads) in self.each(Store::paged) {
                        contents.cache.insert((store, slot), [heads.kv * heads.width; 2].map(&mut row));
                    }
                }
            }
            Place::Slot(slot) => {
                for (store, state) in self.each(Store::state) {
                    let width = match state {
                        State::Convolution { heads, .. } => heads.channels(),
                        State::Delta(heads) => heads.key_width,
                    };
                    contents.saved.insert((store, slot), (0..state.numbers() / width).map(|_| row(width)).collect());
                }
            }
        }
        Ok(())
    }
}
