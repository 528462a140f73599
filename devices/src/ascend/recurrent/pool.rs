//! The slots of one kind of recurrent state.

use crate::Result;
use crate::ascend::cann::{DataType, Stream, Tensor};
use crate::ascend::weights::{Constant, Uploader};

/// After the scheduler's slots come one that stays zero, for new sequences to start from, and one for padding.
pub const SPARE_SLOTS: usize = 2;

/// `[slots * layers, ...]`. A slot's layers lie together, so one copy moves them all.
pub struct Pool {
    pub states: Constant,
    layers: usize,
}

impl Pool {
    /// The scheduler's `slots` are left as they are found: none is read before it is written.
    pub fn new(uploader: &Uploader, slots: usize, layers: usize, dtype: DataType, state: &[usize]) -> Result<Self> {
        let dims = [&[(slots + SPARE_SLOTS) * layers][..], state].concat();
        let pool = Self { states: Constant::new(&uploader.context(), dtype, &dims, "the recurrent state")?, layers };
        let spare = pool.states.tensor.address + slots * pool.slot_bytes();
        uploader.queue.stream.zero(spare, SPARE_SLOTS * pool.slot_bytes())?;
        uploader.finish()?;
        Ok(pool)
    }

    /// The view in which row `slot * layers` is that slot of `layer`. So all layers share a step's lists.
    pub fn layer(&self, layer: usize) -> Tensor {
        let states = self.states.tensor;
        states.narrowed(0, layer..states.size(0))
    }

    /// Queues the copying of one slot to another.
    pub fn copy(&self, stream: &Stream, slots: [usize; 2]) -> Result<()> {
        let [from, to] = slots.map(|slot| self.states.tensor.address + slot * self.slot_bytes());
        stream.copy(from, to, self.slot_bytes())
    }

    fn slot_bytes(&self) -> usize {
        self.states.tensor.bytes() / self.states.tensor.size(0) * self.layers
    }
}
