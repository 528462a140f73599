//! The recurrent states, in `f32`.
//!
//! Their order is `[slot][store]`, so a slot is one stretch of memory, untouched until it is used.

use std::ops::Range;

use super::delta;
use crate::cpu::memory::Mapping;
use crate::simd::Level;
use crate::{Result, SlotId, State, Store, StoreId};

/// The states of every per-sequence store.
pub(in crate::cpu) struct Slots {
    memory: Mapping,
    slots: usize,
    /// The numbers in one slot.
    slot_len: usize,
    /// For each store: its state, and where that starts within a slot.
    stores: Vec<Option<(State, usize)>>,
}

impl Slots {
    pub(in crate::cpu) fn new(stores: &[Store], slots: usize) -> Result<Self> {
        let mut places = Vec::new();
        let mut slot_len = 0;
        for store in stores {
            places.push(store.state().map(|state| (state, slot_len)));
            slot_len += store.state().map_or(0, Self::numbers);
        }
        let memory = Mapping::huge(slots.saturating_mul(slot_len * size_of::<f32>()))?;
        Ok(Self { memory, slots, slot_len, stores: places })
    }

    /// The numbers that a state takes in a slot.
    pub(in crate::cpu) fn numbers(state: State) -> usize {
        match state {
            State::Convolution { .. } => state.numbers(),
            State::Delta(heads) => heads.value * delta::head_len(heads),
        }
    }

    pub(super) fn state(&self, store: StoreId) -> State {
        self.place(store).0
    }

    /// Some numbers of one state.
    pub(super) fn locate(&self, slot: SlotId, store: StoreId, numbers: Range<usize>) -> *mut [f32] {
        let (state, start) = self.place(store);
        assert!(slot.index() < self.slots, "slot {} is outside the pool of {}", slot.index(), self.slots);
        assert!(numbers.end <= Self::numbers(state), "outside the state");
        let first = slot.index() * self.slot_len + start + numbers.start;
        std::ptr::slice_from_raw_parts_mut(self.memory.as_ptr().cast::<f32>().wrapping_add(first), numbers.len())
    }

    /// Calls `visit` with each piece of a slot: where it is, where it stands in the page, and its bytes.
    #[inline(always)]
    pub(in crate::cpu) fn walk(&self, slot: SlotId, level: Level, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let mut at = 0;
        let mut piece = |numbers: *mut f32, count: usize| {
            visit(numbers.cast(), at, count * size_of::<f32>());
            at += count * size_of::<f32>();
        };
        for (store, &place) in self.stores.iter().enumerate() {
            let Some((state, _)) = place else { continue };
            let first = self.locate(slot, StoreId::new(store), 0..Self::numbers(state)).cast::<f32>();
            match state {
                State::Convolution { .. } => piece(first, state.numbers()),
                State::Delta(heads) => delta::offsets(heads, level).for_each(|at| piece(first.wrapping_add(at), 1)),
            }
        }
    }

    fn place(&self, store: StoreId) -> (State, usize) {
        self.stores[store.index()].expect("a recurrent op has a per-sequence store")
    }
}
