//! A model as data: values, weights, stores and ops, with no streams, offsets or devices.

use crate::{
    AdapterRoom, Carried, CarryId, DType, Drafter, Op, Purpose, Rope, Store, StoreId, Subgraph, Tower, Value, ValueId,
    Weight, WeightId,
};

/// One forward pass, and any other passes that share its values, weights and stores.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// What the ops read and write.
    pub values: Vec<Value>,
    /// What they take from the checkpoint.
    pub weights: Vec<Weight>,
    /// What they keep from step to step.
    pub stores: Vec<Store>,
    /// The ops, in an order in which they can run.
    pub nodes: Vec<Node>,
    /// What is there before the first op.
    pub inputs: Vec<Carried>,
    /// What is read after the last op.
    pub results: Vec<GraphResult>,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// The type in which the model was saved, which a device may take for its activations.
    pub dtype: DType,
    /// Given if sequences may have adapters.
    pub adapters: Option<AdapterRoom>,
    /// Given if the model sees pictures.
    pub tower: Option<Tower>,
    /// The other passes, each for another purpose.
    pub subgraphs: Vec<Subgraph>,
    /// Carry ids are below this.
    pub carries: usize,
    /// Given if some of the subgraphs guess tokens.
    pub drafter: Option<Drafter>,
}

impl Graph {
    /// A graph without ops.
    pub fn new(rope: Rope, dtype: DType) -> Self {
        Self {
            values: Vec::new(),
            weights: Vec::new(),
            stores: Vec::new(),
            nodes: Vec::new(),
            inputs: Vec::new(),
            results: Vec::new(),
            rope,
            dtype,
            adapters: None,
            tower: None,
            subgraphs: Vec::new(),
            carries: 0,
            drafter: None,
        }
    }

    /// Its own pass, and then the subgraphs.
    pub fn parts(&self) -> Vec<Subgraph> {
        let own = Subgraph {
            purpose: Purpose::Step,
            nodes: self.nodes.clone(),
            inputs: self.inputs.clone(),
            results: self.results.clone(),
            rope: self.rope.clone(),
        };
        std::iter::once(own).chain(self.subgraphs.iter().cloned()).collect()
    }

    /// Declares a carry. The values that are bound to it decide its size.
    pub fn new_carry(&mut self) -> CarryId {
        self.carries += 1;
        CarryId::new(self.carries - 1)
    }

    /// Declares a value.
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId::new(self.values.len() - 1)
    }

    /// Declares a weight.
    pub fn add_weight(&mut self, weight: Weight) -> WeightId {
        self.weights.push(weight);
        WeightId::new(self.weights.len() - 1)
    }

    /// Declares a store.
    pub fn add_store(&mut self, store: Store) -> StoreId {
        self.stores.push(store);
        StoreId::new(self.stores.len() - 1)
    }

    /// The value that `id` names.
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    /// The weight that `id` names.
    pub fn weight(&self, id: WeightId) -> &Weight {
        &self.weights[id.index()]
    }

    /// How many layers its ops belong to.
    pub fn layers(&self) -> usize {
        Node::layers(&self.nodes)
    }
}

/// An op and its place in the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// The layer that it belongs to, for people who read plans; none for the embedding and the head.
    pub layer: Option<usize>,
    /// It is worth running on the alternate stream, beside the ops that follow it.
    pub forked: bool,
    /// It chooses or runs experts. Where replicas share their experts, it therefore sees the tokens of them all.
    pub routed: bool,
}

impl Node {
    /// An op that is neither forked nor routed.
    pub fn new(op: Op, layer: Option<usize>) -> Self {
        Self { op, layer, forked: false, routed: false }
    }

    /// How many layers `nodes` belong to.
    pub fn layers(nodes: &[Self]) -> usize {
        nodes.iter().filter_map(|node| node.layer).max().map_or(0, |last| last + 1)
    }
}

/// A value that is read after a pass. Unless it is carried, it has a row for each of the step's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphResult {
    /// Rows from which tokens are sampled.
    Logits(LogitRows),
    /// Rows that go to the caller as they are, each standing for its whole sequence.
    Pooled(ValueId),
    /// Rows that are left for a later pass, or for the host to fetch.
    Carried(Carried),
}

/// Where a graph leaves its logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogitRows {
    /// The rows.
    pub value: ValueId,
    /// How many of their first columns are tokens. Any others pad the vocabulary to a multiple of the shards.
    pub vocabulary: usize,
}

impl GraphResult {
    /// The value that is read.
    pub fn value(mut self) -> ValueId {
        *self.value_mut()
    }

    /// The same, for a pass to replace.
    pub fn value_mut(&mut self) -> &mut ValueId {
        match self {
            Self::Logits(LogitRows { value, .. }) | Self::Pooled(value) | Self::Carried(Carried { value, .. }) => value,
        }
    }

    /// Its rows, if they are logits.
    pub fn logits(self) -> Option<LogitRows> {
        match self {
            Self::Logits(logits) => Some(logits),
            Self::Pooled(_) | Self::Carried(_) => None,
        }
    }

    /// Its place, if it is left in a carry.
    pub fn carried(self) -> Option<Carried> {
        match self {
            Self::Carried(carried) => Some(carried),
            Self::Logits(_) | Self::Pooled(_) => None,
        }
    }
}
