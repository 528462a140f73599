//! The vocabulary in which a model is described ([`Op`], [`Graph`], [`Plan`]), the [`Device`] trait, and the back
//! ends that implement it. Nothing here knows of requests or of model names.

pub mod ascend;
mod capabilities;
pub mod conformance;
pub mod cpu;
mod device;
pub mod drafting;
mod error;
pub mod host;
mod ir;
mod notices;
pub mod quantize;
pub mod reference;
pub mod sampling;
pub mod simd;
mod topology;
mod transpose;

pub use capabilities::{CacheType, Capabilities, Footprint, Fusions, MemoryKind, Processor};
pub use device::{Backend, CacheSize, Command, Completion, Courier, Device, Memory, Mover, Parcel, Rendezvous};
pub use error::{Error, Result, panic_text};
pub use ir::{
    Access, Activation, Answer, Axis, BlockId, Blocks, Collective, Coordinate, Curve, DType, Decay, DeltaHeads, Digest,
    Element, Encode, Encoding, EventId, Extent, Factors, Graph, GraphResult, Grid, Grouping, Heads, Input, InputScale,
    Levels, LogitRows, Node, Norm, Op, PartCost, Pass, Picture, PictureOp, Placed, Plan, PlanId, Program, Resource,
    Role, Rope, RowBase, Rows, SamplerId, Save, Segment, SegmentId, Shape, Shown, Sight, Slab, SlotId, Span,
    SpanOutput, SpanState, Split, Spread, State, Step, StepOutput, Store, StoreId, Stream, Tensor, TokenId, Tower,
    Value, ValueId, Weight, WeightId, WeightSource, fp8_to_f32,
};
pub use ir::{Adapter, AdapterRoom, Change, Rescaling};
pub use ir::{Carried, CarryId, Drafter, Drafting, Guesses, Purpose, Subgraph};
pub use ir::{Number, PageFormat, PageShare, Place, StorePart, StoreTypes};
pub use notices::Notices;
pub use topology::{Group, Rank, Topology};
pub use transpose::transpose;
