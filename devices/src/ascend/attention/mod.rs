//! Storing keys and values, and attending to them, in the two ways that the families have.

mod fused;
mod paged;

pub use fused::Update;

use self::fused::Fused;
use self::paged::Paged;
use super::Shared;
use super::atb::Operation;
use super::batch::Batch;
use super::cache::Cache;
use super::cann::{Pinned, Queue, Stream, Tensor};
use super::inputs::Inputs;
use super::model::Model;
use super::weights::Uploader;
use crate::{Result, StoreId};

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
    /// The same shape.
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
    unsafe fn begin(&mut self, batch: &Batch, staging: &mut Pinned, stream: &Stream) -> Result<()>;

    /// Stores `k` and `v`, which are `[rows, heads, head size]`, in a store.
    fn write(&mut self, site: Site, k: Tensor, v: Tensor, store: StoreId) -> Result<()>;

    /// Attends. Only a decode step's call can be captured.
    fn attend(&mut self, site: Site, call: Attend) -> Result<()>;
}

/// The attention of the model's family.
pub fn new(shared: &Shared, model: &Model, inputs: &Inputs, uploader: &mut Uploader) -> Result<Box<dyn Attention>> {
    Ok(match shared.shim {
        Some(shim) => Box::new(Paged::new(shim, model, inputs, &uploader.context())?),
        None => Box::new(Fused::new(model, uploader)?),
    })
}
