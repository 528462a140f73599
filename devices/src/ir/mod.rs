//! The vocabulary that models, the compiler and the back ends share. It is plain data, and knows no device.

mod adapter;
mod axis;
mod draft;
mod encoding;
mod graph;
mod ids;
mod op;
mod page;
mod pass;
mod picture;
mod picture_op;
mod plan;
mod rope;
mod showing;
mod sight;
mod slab;
mod spread;
mod step;
mod store;
mod subgraph;
mod tower;
mod value;
mod weight;

pub use self::adapter::{Adapter, AdapterRoom, Change};
pub use self::axis::{Axis, Split};
pub use self::draft::{Drafting, Guesses};
pub use self::encoding::{Blocks, Encoding, Grouping, InputScale, Levels};
pub use self::graph::{Graph, GraphResult, LogitRows, Node};
pub use self::ids::{
    BlockId, CarryId, EventId, PlanId, SamplerId, SegmentId, SlotId, StoreId, TokenId, ValueId, WeightId,
};
pub use self::op::{Access, Activation, Collective, Decay, Factors, Input, Norm, Op, Resource};
pub use self::page::{Number, PageFormat, PageShare, Place, StorePart, StoreTypes};
pub use self::pass::Pass;
pub use self::picture::{Digest, Picture, Placed};
pub use self::picture_op::{Curve, PictureOp};
pub use self::plan::{Plan, Program, Segment, Shape, Stream};
pub use self::rope::{Coordinate, Rope};
pub use self::sight::{Encode, Grid, Shown, Sight};
pub use self::slab::{Slab, fp8_to_f32};
pub use self::spread::Spread;
pub use self::step::{Answer, Save, Span, SpanOutput, SpanState, Step, StepOutput};
pub use self::store::{DeltaHeads, Heads, State, Store};
pub use self::subgraph::{Carried, Drafter, Purpose, Subgraph};
pub use self::tower::{PartCost, Tower};
pub use self::value::{Element, Extent, RowBase, Rows, Value};
pub use self::weight::{DType, Rescaling, Role, Tensor, Weight, WeightSource};
