//! A model as data: values, weights and ops, with no streams, offsets or devices.

use crate::{DType, Op, ValueId, Weight, WeightId};

/// One forward pass, from token ids to logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// What the ops read and write.
    pub values: Vec<Value>,
    /// What they take from the checkpoint.
    pub weights: Vec<Weight>,
    /// The ops, in an order in which they can run.
    pub nodes: Vec<Node>,
    /// A row of at least `geometry.vocab_size` columns for every output.
    pub logits: ValueId,
    /// What the ops share.
    pub geometry: Geometry,
}

impl Graph {
    /// A graph without ops, whose `logits` the builder sets last.
    pub fn new(geometry: Geometry) -> Self {
        Self { values: Vec::new(), weights: Vec::new(), nodes: Vec::new(), logits: ValueId(0), geometry }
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

    /// The value that `id` names.
    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    /// The weight that `id` names.
    pub fn weight(&self, id: WeightId) -> &Weight {
        &self.weights[id.index()]
    }
}

/// An op and its place in the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// The decoder layer that it belongs to; none for the embedding and the head.
    pub layer: Option<usize>,
}

/// The dimensions of attention and of the vocabulary. After sharding, the heads are one rank's.
#[derive(Clone, Debug, PartialEq)]
pub struct Geometry {
    /// Layers, each with a KV cache.
    pub layers: usize,
    /// Query heads. Head `h` attends to KV head `h / (query_heads / kv_heads)`.
    pub query_heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Columns of one head; even.
    pub head_dim: usize,
    /// Tokens that can be sampled.
    pub vocab_size: usize,
    /// The rotation of queries and keys.
    pub rope: Rope,
    /// The type in which the model was saved, which a device may take for its activations.
    pub dtype: DType,
}

impl Geometry {
    /// Bytes of 16-bit keys and values that one token takes in the cache.
    pub fn cache_bytes_per_token(&self) -> usize {
        self.layers * 2 * self.kv_heads * self.head_dim * 2
    }
}

/// Rotary position embedding, with any scaling (YaRN, llama3) already folded in.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position for each of the `head_dim / 2` pairs. Pair `i` is columns `i` and `i + head_dim / 2`.
    pub frequencies: Vec<f32>,
    /// The factor on cosine and sine.
    pub scale: f32,
}

impl Rope {
    /// The scaled `(cos, sin)` of each pair. The angle is rounded to f32 first, as it was in training.
    pub fn at(&self, position: usize) -> impl Iterator<Item = (f32, f32)> + '_ {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (cos * self.scale, sin * self.scale)
        })
    }
}

/// A dense row-major matrix that lives for part of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value {
    /// For people who read plans; not unique.
    pub name: &'static str,
    /// How many rows it has in a given step.
    pub rows: Rows,
    /// Columns.
    pub width: usize,
    /// What a column holds.
    pub element: Element,
}

impl Value {
    /// A matrix of activations.
    pub fn floats(name: &'static str, rows: Rows, width: usize) -> Self {
        Self { name, rows, width, element: Element::Float }
    }

    /// Its size in a step of that extent, on a device whose activations take `float_bytes`.
    pub fn bytes(&self, extent: Extent, float_bytes: usize) -> usize {
        let element = match self.element {
            Element::Float => float_bytes,
            Element::Index => size_of::<i32>(),
            Element::Count => size_of::<i64>(),
        };
        self.rows.count(extent) * self.width * element
    }
}

/// What a value holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// Activations, in the type that the device chooses.
    Float,
    /// `i32`.
    Index,
    /// `i64`.
    Count,
}

/// The sizes of a step that decide how many rows its values have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Token rows, padding included.
    pub rows: usize,
    /// Rows whose logits are wanted.
    pub outputs: usize,
}

/// A row count that follows from a step's [`Extent`]: `base / over * times`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// What is counted.
    pub base: RowBase,
    /// Above 1 for a rank's slice of the tokens. [`Plan::row_multiple`](crate::Plan::row_multiple) makes it divide.
    pub over: usize,
    /// Above 1 for rows copied to several experts, or gathered from several replicas.
    pub times: usize,
}

/// What a [`Rows`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowBase {
    /// [`Extent::rows`].
    Tokens,
    /// [`Extent::outputs`], which may be zero.
    Outputs,
    /// Always one.
    One,
}

impl Rows {
    /// A row per token.
    pub const TOKENS: Self = Self { base: RowBase::Tokens, over: 1, times: 1 };
    /// A row per output.
    pub const OUTPUTS: Self = Self { base: RowBase::Outputs, over: 1, times: 1 };
    /// A single row.
    pub const ONE: Self = Self { base: RowBase::One, over: 1, times: 1 };

    /// `factor` times as many.
    pub fn times(self, factor: usize) -> Self {
        Self { times: self.times * factor, ..self }
    }

    /// One of `parts` equal shares.
    pub fn over(self, parts: usize) -> Self {
        Self { over: self.over * parts, ..self }
    }

    /// The number of rows in a step of that extent.
    pub fn count(self, extent: Extent) -> usize {
        let base = match self.base {
            RowBase::Tokens => extent.rows,
            RowBase::Outputs => extent.outputs,
            RowBase::One => 1,
        };
        base.div_ceil(self.over) * self.times
    }
}
