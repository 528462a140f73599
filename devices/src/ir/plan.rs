//! A graph made ready to run: ops placed on streams, ordered by events, with their values placed in an arena.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    AdapterRoom, Capabilities, Carried, DType, Drafter, EventId, Extent, Graph, GraphResult, Input, LogitRows, Node,
    Op, PlanId, Purpose, Rope, SegmentId, Spread, Store, Tower, Value, ValueId, Weight,
};

/// All that one rank runs. Its plans share the weights, the stores and one arena.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// This rank's slice of every weight.
    pub weights: Vec<Weight>,
    /// This rank's slice of every store.
    pub stores: Vec<Store>,
    /// The bytes of each [carry](Carried), at the front of the arena.
    pub carries: Vec<Range<usize>>,
    /// Given if some of the plans guess tokens.
    pub drafter: Option<Drafter>,
    /// Which positions of the paged stores it holds.
    pub spread: Spread,
    /// The type in which the model was saved.
    pub dtype: DType,
    /// The ways to run a step, and then one plan for each [subgraph](crate::Subgraph).
    pub plans: Vec<Plan>,
    /// The largest step, which the arena is laid out for.
    pub max_extent: Extent,
    /// The most spans in a step.
    pub max_spans: usize,
    /// Given if sequences may have adapters.
    pub adapters: Option<AdapterRoom>,
    /// Given if the model sees pictures.
    pub tower: Option<Tower>,
}

impl Program {
    /// Plans that use the weights and the stores of `graph`, and no carries.
    pub fn new(graph: &Graph, plans: Vec<Plan>, max_extent: Extent, max_spans: usize) -> Self {
        Self {
            weights: graph.weights.clone(),
            stores: graph.stores.clone(),
            spread: Spread::NONE,
            carries: Vec::new(),
            drafter: None,
            dtype: graph.dtype,
            plans,
            max_extent,
            max_spans,
            adapters: None,
            tower: graph.tower.clone(),
        }
    }

    /// What the host must supply for a step, with each input listed once.
    pub fn inputs(&self) -> Vec<Input> {
        let mut inputs = Vec::new();
        let nodes = self.plans.iter().flat_map(|plan| &plan.nodes);
        for &input in nodes.flat_map(|node| node.op.inputs()) {
            if !inputs.contains(&input) {
                inputs.push(input);
            }
        }
        inputs
    }

    /// Whether it has per-sequence stores.
    pub fn has_state(&self) -> bool {
        self.stores.iter().any(|store| store.state().is_some())
    }

    /// The plan that `id` names.
    pub fn plan(&self, id: PlanId) -> &Plan {
        &self.plans[id.index()]
    }

    /// The first plan for that purpose. Only [`Purpose::Step`] has several.
    pub fn plan_for(&self, purpose: Purpose) -> Option<PlanId> {
        self.plans.iter().position(|plan| plan.purpose == purpose).map(PlanId::new)
    }

    /// How many of the arena's first bytes outlive a plan.
    pub fn carried_bytes(&self) -> usize {
        self.carries.last().map_or(0, |carry| carry.end)
    }

    /// The size of the arena that serves every plan.
    pub fn arena_bytes(&self) -> usize {
        self.plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0)
    }

    /// How many events serve every plan.
    pub fn events(&self) -> usize {
        self.plans.iter().map(|plan| plan.events).max().unwrap_or(0)
    }
}

/// One way to run a step, or the way to run a subgraph.
///
/// A side stream starts by waiting for the main stream, and the main stream ends after waiting for every side
/// stream, so a step's inputs and results need ordering on the main stream alone. Collectives keep to it too.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// For people who read plans and traces.
    pub name: String,
    /// Which graph it runs.
    pub purpose: Purpose,
    /// The rotation of its queries and keys.
    pub rope: Rope,
    /// What the ops read and write.
    pub values: Vec<Value>,
    /// Each value's first byte in the arena.
    pub offsets: Vec<usize>,
    /// The ops, segment after segment.
    pub nodes: Vec<Node>,
    /// In an order that could run on one stream: every record comes before its waits.
    pub segments: Vec<Segment>,
    /// Event ids are below this.
    pub events: usize,
    /// What is there before the first segment.
    pub inputs: Vec<Carried>,
    /// What is read after the last segment.
    pub results: Vec<GraphResult>,
    /// The end of the highest value.
    pub arena_bytes: usize,
    /// A step's rows are padded to a multiple of this.
    pub row_multiple: usize,
}

impl Plan {
    /// The graph as one segment of the main stream, in which every value keeps memory of its own.
    /// Its prefetches are left out.
    pub fn sequential(name: &str, graph: &Graph, max_extent: Extent, device: &Capabilities) -> Self {
        let mut arena_bytes = 0;
        let place = |value: &Value| {
            let bytes = value.bytes(max_extent, device.float_bytes) + device.guard_bytes;
            let offset = arena_bytes;
            arena_bytes += bytes.next_multiple_of(device.alignment);
            offset
        };
        let offsets = graph.values.iter().map(place).collect();
        let mut nodes = graph.nodes.clone();
        nodes.retain(|node| !matches!(node.op, Op::Prefetch { .. }));
        let segment = Segment { stream: Stream::Main, waits: Vec::new(), nodes: 0..nodes.len(), record: None };
        Self {
            name: name.to_owned(),
            purpose: Purpose::Step,
            rope: graph.rope.clone(),
            values: graph.values.clone(),
            offsets,
            nodes,
            segments: vec![segment],
            events: 0,
            inputs: graph.inputs.clone(),
            results: graph.results.clone(),
            arena_bytes,
            row_multiple: graph.values.iter().map(|value| value.rows.over).max().unwrap_or(1),
        }
    }

    /// Its logits, if it computes any.
    pub fn logits(&self) -> Option<LogitRows> {
        self.results.iter().find_map(|result| result.logits())
    }

    /// Its pooled rows, if it computes any.
    pub fn pooled(&self) -> Option<ValueId> {
        self.results.iter().find_map(|&result| match result {
            GraphResult::Pooled(value) => Some(value),
            GraphResult::Logits(_) | GraphResult::Carried(_) => None,
        })
    }

    /// The value that `id` names.
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    /// The segment that `id` names.
    pub fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id.index()]
    }

    /// The ops of a segment.
    pub fn nodes_of(&self, id: SegmentId) -> &[Node] {
        &self.nodes[self.segment(id).nodes.clone()]
    }
}

/// What one stream does between two events: wait, run some ops (perhaps none), record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it runs.
    pub stream: Stream,
    /// Events of other streams that come first.
    pub waits: Vec<EventId>,
    /// Its part of [`Plan::nodes`].
    pub nodes: Range<usize>,
    /// The event that marks its end.
    pub record: Option<EventId>,
}

/// One of a device's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stream {
    /// Runs most of the model, and all collectives.
    Main,
    /// Runs the [forked](Node::forked) ops.
    Alternate,
    /// Holds only [`Op::Prefetch`](crate::Op::Prefetch).
    Prefetch,
}

impl Stream {
    /// All of them, in the order of `stream as usize`.
    pub const ALL: [Stream; 3] = [Stream::Main, Stream::Alternate, Stream::Prefetch];
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Stream::Main => "main",
            Stream::Alternate => "alternate",
            Stream::Prefetch => "prefetch",
        })
    }
}

/// How a step is run: by which plan, and padded to how many rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// The plan.
    pub plan: PlanId,
    /// Token rows, padding included.
    pub rows: usize,
    /// Every span has exactly one row, on every rank that takes part.
    pub decode: bool,
}
