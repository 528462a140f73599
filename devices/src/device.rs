//! The seam between the engine and a back end.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::sampling::SpanMasks;
use crate::{
    Capabilities, EventId, Extent, PlanId, Program, Rank, Result, SegmentId, Shape, Step, StepOutput, Stream, ValueId,
    WeightId, WeightSource,
};
use crate::{Error, Place, StoreTypes};

/// A kind of hardware, set up for one [`Topology`](crate::Topology). It holds what its ranks share.
pub trait Backend: Send + Sync {
    /// A few words for the start-up log, such as `CPU, 2 threads, AVX2`.
    fn describe(&self) -> String;

    /// Whether a test tool stands in for the hardware, so that no time means anything.
    fn is_emulated(&self) -> bool {
        false
    }

    /// What the compiler and the scheduler need to know.
    fn capabilities(&self) -> &Capabilities;

    /// Takes a rank's device. Every local rank calls this at once, each on the thread that will drive the device.
    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>>;

    /// Takes what a rank of another host has given to a [`Courier`], for a rank of this one.
    fn deliver(&self, _parcel: Parcel) {}

    /// Makes ranks that wait for a peer give up, after that peer has failed.
    fn abort(&self) {}
}

/// A notice board through which ranks, on this host and on others, find one another.
pub trait Rendezvous: Send + Sync {
    /// Puts up a notice for all ranks.
    fn publish(&self, key: &str, notice: Vec<u8>);

    /// Waits for a notice, and fails if it does not come in time.
    fn fetch(&self, key: &str) -> Result<Vec<u8>>;

    /// The way to a rank of another host, for a device that has no links of its own.
    fn courier(&self, _to: Rank) -> Option<Courier> {
        None
    }
}

/// Takes parcels to another host's [`Backend::deliver`], in order. It never blocks.
pub type Courier = Box<dyn Fn(Parcel) + Send + Sync>;

/// Activations on their way from one rank to another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parcel {
    /// The sender.
    pub from: Rank,
    /// The receiver.
    pub to: Rank,
    /// Row after row. A link carries them as raw bytes.
    #[serde(skip)]
    pub numbers: Vec<f32>,
}

/// Receives the result of every step of one device, in order, on a thread of the device's choosing.
pub type Completion = Box<dyn Fn(Result<StepOutput>) + Send + Sync>;

/// One rank's memory and queues. The set-up calls come in the order in which they stand here, and may block.
pub trait Device {
    /// The memory that is left for this rank. May be asked at any time.
    fn memory(&self) -> Result<Memory>;

    /// Refuses a program that the device cannot run, or else allocates its arena and events.
    fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()>;

    /// Reads one weight of the program and stores it in the device's own layout.
    fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()>;

    /// Allocates the stores. Blocks and slots for padding come on top.
    fn allocate_cache(&mut self, size: CacheSize) -> Result<()>;

    /// Gives a way to move blocks and slots in and out, which works beside the steps.
    fn mover(&mut self) -> Result<Box<dyn Mover>> {
        Err(Error::Unsupported("this device cannot move its cache to the host".to_owned()))
    }

    /// Queues work and returns without waiting for it. At most two steps are in flight, or three in a self-check, or
    /// one for each stage.
    fn submit(&mut self, command: Command) -> Result<()>;

    /// The recording of this shape has failed on some rank. So none may replay what it recorded along with it.
    fn forget_recording(&mut self, _shape: Shape) {}

    /// The numbers in a value of floats after a step of that extent has completed. For self-checks and for
    /// calibration, which also reads counts from the CPU.
    fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>>;
}

/// Copies between one rank's stores and their [pages](crate::PageFormat). It is used from a thread of its own, and each
/// call blocks until its copy is done.
///
/// Nothing orders it with the steps. So no step in flight may write a place that is exported, or use one that is imported.
/// A step that has been answered is no longer in flight, even if the device still works on it.
pub trait Mover: Send {
    /// The types in its pages.
    fn types(&self) -> StoreTypes;

    /// Fills a page of the right size.
    fn export(&mut self, place: Place, page: &mut [u8]) -> Result<()>;

    /// Stores a page of the right size. What a block held after the page's tokens is lost.
    fn import(&mut self, place: Place, page: &[u8]) -> Result<()>;
}

/// How much the stores of a program hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    /// Blocks of the paged stores.
    pub blocks: usize,
    /// Slots of the per-sequence stores.
    pub slots: usize,
    /// The tokens of the longest sequence.
    pub max_length: usize,
    /// Rows of the [shelf](crate::Encode).
    pub pictures: usize,
}

/// What the stream actors ask of a device.
///
/// A step is `Begin`, then its plan, then `End`. The plan is either one `Replay`, or a walk: each segment's `Wait`s,
/// its `Run` (or `Prefetch`es) and its `Record`, with the streams interleaved in any order in which every record
/// precedes its waits. A recording is a walk between `BeginRecording` and `EndRecording`, and runs nothing.
#[derive(Clone, Debug)]
pub enum Command {
    /// Puts a step's inputs in place, on the main stream.
    Begin { step: Arc<Step>, shape: Shape },
    /// Queues the ops of a segment of the current plan on its stream.
    Run(SegmentId),
    /// Queues, as part of a segment of the prefetch stream, the warming of the first `bytes` of a weight.
    Prefetch { segment: SegmentId, weight: WeightId, bytes: usize },
    /// Makes `event` stand for all that has been queued on `stream` so far.
    Record { stream: Stream, event: EventId },
    /// Holds `stream` back until the latest record of `event` has been reached.
    Wait { stream: Stream, event: EventId },
    /// Queues again what was recorded for this shape.
    Replay(Shape),
    /// Hands masks to the rank that samples. It may come between any two commands, before its step or after it.
    Masks(SpanMasks),
    /// Samples after the main stream's work, and then calls the [`Completion`].
    End,
    /// Starts a recording.
    BeginRecording(Shape),
    /// Ends it. Whatever went wrong with it is reported here, as [`Error::Recording`](crate::Error::Recording).
    EndRecording,
}

/// A rank's share of its device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// Bytes that can still be used.
    pub free: usize,
    /// Bytes in all.
    pub total: usize,
}
