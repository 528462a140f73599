//! Adapters on an NPU: a fixed number of slots, all of which every step multiplies by.
//!
//! The slots' factors are stacked, so an output of a matmul takes two more matmuls however many adapters there are.
//! Between the two, a mask keeps of each row only the part of its own slot. No shape or address depends on the step, so
//! a recording serves any mix of adapters, and the operators are ones that every family has.

mod stack;

use std::collections::BTreeMap;

pub use self::stack::Stack;
use self::stack::{Layout, layouts};
use super::cann::{ALIGNMENT, DataType, Event, Pinned, Stream, Tensor};
use super::model::Model;
use super::weights::{Constant, Uploader};
use crate::{Adapter, DType, Digest, Error, Program, Result, RowBase, Step, WeightId};

/// The values whose rows have adapters count one of these.
const BASES: [RowBase; 2] = [RowBase::Tokens, RowBase::Outputs];

/// The slots of one rank.
pub struct Adapters {
    /// It is dropped first, which waits for its copies.
    uploader: Uploader,
    dtype: DType,
    /// By the weight, and the number of the output.
    stacks: BTreeMap<(WeightId, usize), Stack>,
    slots: Vec<Slot>,
    /// Counts the steps.
    now: u64,
    /// For each of the [`BASES`], `[rows, slots, 1]`: whether the row's adapter is in the slot.
    masks: [Constant; 2],
    zero: Constant,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    holds: Option<Digest>,
    last_used: u64,
}

/// What the slots of a program take.
pub fn bytes(program: &Program) -> usize {
    layouts(program).values().map(Layout::bytes).sum()
}

impl Adapters {
    /// Empty slots, if the program has room for adapters.
    pub fn new(model: &Model, uploader: &Uploader) -> Result<Option<Self>> {
        let Some(room) = &model.program.adapters else { return Ok(None) };
        let stack = |(key, layout)| Ok((key, Stack::new(layout, model.dtype, uploader)?));
        let mask_dims = [model.program.max_extent.rows, room.slots, 1];
        let mask = || uploader.zeros(DataType::Bool, &mask_dims, "a step's adapters");
        Ok(Some(Self {
            uploader: Uploader::new(&uploader.context())?,
            dtype: model.dtype,
            stacks: layouts(&model.program).into_iter().map(stack).collect::<Result<_>>()?,
            slots: vec![Slot::default(); room.slots],
            now: 0,
            masks: [mask()?, mask()?],
            zero: uploader.zeros(model.float(), &[1], "a constant")?,
        }))
    }

    /// The factors for one output of a matmul, unless no adapter may change it.
    pub fn stack(&self, weight: WeightId, output: usize) -> Option<&Stack> {
        self.stacks.get(&(weight, output))
    }

    /// The mask of a value that has so many `rows`, and a zero to put where it is false.
    pub fn mask(&self, base: RowBase, rows: usize) -> [Tensor; 2] {
        [self.masks[usize::from(base == BASES[1])].tensor.narrowed(0, 0..rows), self.zero.tensor]
    }

    /// The size of the host's copy of the masks.
    pub fn host_bytes(&self) -> usize {
        BASES.len() * self.masks[0].tensor.bytes().next_multiple_of(ALIGNMENT)
    }

    /// Gives each adapter of a step a slot. One that has none takes the slot that has been idle longest. That blocks
    /// until the `latest_step` has ended and the adapter has been copied.
    pub fn seat(&mut self, step: &Step, latest_step: &Event) -> Result<()> {
        self.now += 1;
        let adapters = || step.spans.iter().filter_map(|span| span.adapter.as_deref());
        for adapter in adapters() {
            if let Some(slot) = self.slot_of(adapter) {
                self.slots[slot].last_used = self.now;
            }
        }
        for adapter in adapters() {
            if self.slot_of(adapter).is_some() {
                continue;
            }
            let idle = (0..self.slots.len()).filter(|&slot| self.slots[slot].last_used < self.now);
            let slot = idle.min_by_key(|&slot| self.slots[slot].last_used);
            let slot = slot.ok_or_else(|| Error::Fault("a step has more adapters than there are slots".into()))?;
            self.uploader.queue.stream.wait(latest_step)?;
            for stack in self.stacks.values() {
                stack.fill(slot, adapter, self.dtype, &mut self.uploader)?;
            }
            self.uploader.finish()?;
            self.slots[slot] = Slot { holds: Some(adapter.digest), last_used: self.now };
        }
        Ok(())
    }

    /// Queues the copy of the masks of a step that is [seated](Self::seat), and padded to so many `rows`.
    ///
    /// # Safety
    /// `host` must be left alone until the stream has passed the copy.
    pub unsafe fn upload(&self, step: &Step, rows: usize, host: &mut Pinned, stream: &Stream) -> Result<()> {
        let slots = self.slots.len();
        let halves = host.bytes_mut().chunks_mut(self.host_bytes() / BASES.len());
        for ((base, mask), host) in BASES.into_iter().zip(&self.masks).zip(halves) {
            let host = &mut host[..rows * slots];
            host.fill(0);
            for (adapter, rows) in step.adapted_rows(base) {
                let slot = self.slot_of(adapter).expect("the step is seated");
                for row in rows {
                    host[row * slots + slot] = 1;
                }
            }
            // SAFETY: the caller's promise.
            unsafe { stream.upload(host, mask.tensor.address) }?;
        }
        Ok(())
    }

    fn slot_of(&self, adapter: &Adapter) -> Option<usize> {
        self.slots.iter().position(|slot| slot.holds == Some(adapter.digest))
    }
}
