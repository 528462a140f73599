//! Storing keys and values, and attending to them, in the ways that the families have.

mod composed;
mod fused;
mod operations;
mod paged;
mod spread;
mod version;

pub use composed::Composed;
pub use fused::Update;
pub use version::Version;

use self::fused::Fused;
use self::paged::Paged;
use self::spread::Stranded;
use super::Shared;
use super::atb::Operation;
use super::batch::Batch;
use super::blocks::Cut;
use super::cache::Cache;
use super::cann::{Pinned, Queue, Stream, Tensor};
use super::inputs::Inputs;
use super::model::Model;
use super::weights::Uploader;
use crate::{Error, Program, Result, Spread, Step, StoreId};

/// The log-sum-exp of a row that comes before a rank's first position, so that its result weighs nothing.
const UNSEEN: f32 = -1e30;

/// Where a call is queued.
pub struct Site<'a> {
    /// The stream.
    pub queue: &'a mut Queue,
    /// The paged stores.
    pub cache: &'a Cache,
    /// The step's inputs.
    pub inputs: &'a Inputs,
    /// The lengths; while capturing, those of a step that is all padding.
    pub batch: &'a Batch,
    /// Set while the stream is capturing.
    pub captured: Option<&'a mut Captured>,
}

/// What attention leaves with a recording.
#[derive(Default)]
pub struct Captured {
    /// The calls that need each step's lengths before a replay can pass them.
    pub updates: Vec<Update>,
    /// ATB's operations, which hold what their captured tasks point to.
    operations: Vec<Operation>,
}

/// One layer's attention.
#[derive(Clone, Copy)]
pub struct Attend {
    /// `[rows, heads, head size]`.
    pub q: Tensor,
    /// The same shape, or one column wider if the stores are spread.
    pub out: Tensor,
    /// What it attends to.
    pub store: StoreId,
}

/// A family's attention operators.
pub trait Attention {
    /// Gets ready for a step, and queues on `stream` what it needs beyond the common inputs.
    ///
    /// # Safety
    /// `staging` must be left alone until the stream has passed this point.
    unsafe fn begin(&mut self, step: &Step, batch: &Batch, staging: &mut Pinned, stream: &Stream) -> Result<()>;

    /// The scratch that it needs for the longest sequence, if that grows with the length.
    fn scratch_bytes(&self, _program: &Program) -> usize {
        0
    }

    /// Stores `k` and `v`, which are `[rows, heads, head size]`, in a store.
    fn write(&mut self, site: Site, k: Tensor, v: Tensor, store: StoreId) -> Result<()>;

    /// Attends. Only a decode step's call can be captured.
    fn attend(&mut self, site: Site, call: Attend) -> Result<()>;

    /// Gives the calls of a replay this step's lengths and lets it pass them, on a stream outside the graph. A family
    /// that reads the lengths on the device has no such calls.
    ///
    /// # Safety
    /// Their graph must be alive. For right results, the stream must also wait for the end of its previous replay.
    unsafe fn update(&self, _updates: &[Update], _stream: &Stream) -> Result<()> {
        Ok(())
    }
}

/// The attention of the model's family.
pub fn new(shared: &Shared, model: &Model, inputs: &Inputs, uploader: &mut Uploader) -> Result<Box<dyn Attention>> {
    let is_spread = model.program.spread != Spread::NONE;
    Ok(match (model.attention, shared.shim) {
        (Some(version), _) if is_spread => {
            Box::new(Stranded::new(Fused::new(shared, version, uploader)?, model, inputs, uploader)?)
        }
        (Some(version), _) => Box::new(Fused::new(shared, version, uploader)?),
        (None, Some(shim)) if is_spread => Box::new(Composed::new(shim, model, inputs, uploader)?),
        (None, Some(shim)) => Box::new(Paged::new(shim, model, inputs, &uploader.context())?),
        (None, None) => return Err(Error::Fault("the program attends, and has no KV cache".into())),
    })
}

/// Each row's slot in spread stores, without end. Padding and other ranks' rows go to the blocks from `padding` on.
fn own_slots(step: &Step, spread: Spread, cut: Cut, padding: usize) -> impl Iterator<Item = u32> {
    let slots = spread.slots(step, cut.block_size).chain(std::iter::repeat(None));
    slots.enumerate().map(move |(row, slot)| slot.unwrap_or(padding * cut.own_size + row) as u32)
}

/// Queues the copy of `numbers` to the start of `target`, by way of `staging`.
///
/// # Safety
/// As for [`Attention::begin`].
unsafe fn upload(numbers: &[u32], staging: &mut Pinned, stream: &Stream, target: Tensor) -> Result<()> {
    staging.reserve(size_of_val(numbers))?;
    let staged = &mut staging.bytes_mut()[..size_of_val(numbers)];
    for (place, number) in staged.as_chunks_mut().0.iter_mut().zip(numbers) {
        *place = number.to_le_bytes();
    }
    // SAFETY: the caller's promise.
    unsafe { stream.upload(staged, target.address) }
}
