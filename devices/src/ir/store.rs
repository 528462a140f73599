//! What a model remembers of a sequence from one step to the next.

use crate::Axis;

/// Memory that outlives a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// A key and a value for each token and KV head, in blocks. All paged stores share one block table.
    Paged(Heads),
    /// A summary of all of a sequence's tokens so far. It has a fixed size, and cannot be rewound. A
    /// [slot](crate::SlotId) holds one in each such store, and a span [says](crate::SpanState) which slots it uses.
    PerSequence(State),
}

impl Store {
    /// Its heads, if it is paged.
    pub fn paged(self) -> Option<Heads> {
        match self {
            Store::Paged(heads) => Some(heads),
            Store::PerSequence(_) => None,
        }
    }

    /// What a slot of it holds, if it has slots.
    pub fn state(self) -> Option<State> {
        match self {
            Store::Paged(_) => None,
            Store::PerSequence(state) => Some(state),
        }
    }
}

/// What a layer of a gated delta net remembers. Before a sequence's first token it is all zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The latest `taps - 1` inputs of a causal convolution over the heads' [channels](DeltaHeads::channels).
    Convolution { heads: DeltaHeads, taps: usize },
    /// A matrix of `value_width` by `key_width` for each value head.
    Delta(DeltaHeads),
}

impl State {
    /// How many numbers it has.
    pub fn numbers(self) -> usize {
        match self {
            State::Convolution { heads, taps } => (taps - 1) * heads.channels(),
            State::Delta(heads) => heads.value * heads.value_width * heads.key_width,
        }
    }
}

/// The heads of a gated delta net.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// Query and key heads.
    pub key: usize,
    /// Value heads. Head `h` uses key head `h / self.group()`.
    pub value: usize,
    /// Columns of one query or key head.
    pub key_width: usize,
    /// Columns of one value head.
    pub value_width: usize,
}

impl DeltaHeads {
    /// Added to the sum of a query's or a key's squares, before its root is taken for the length.
    pub const EPSILON: f32 = 1e-6;

    /// Value heads for each key head.
    pub fn group(self) -> usize {
        self.value / self.key
    }

    /// The columns of all queries, all keys and all values, side by side in that order.
    pub fn channels(self) -> usize {
        2 * self.key * self.key_width + self.value * self.value_width
    }

    /// The axis of the queries' and the keys' columns.
    pub fn key_axis(self) -> Axis {
        Axis::KeyHeads { count: self.key, width: self.key_width }
    }

    /// The axis of something that has `width` columns for each value head.
    pub fn value_axis(self, width: usize) -> Axis {
        Axis::KeyHeads { count: self.key, width: self.group() * width }
    }
}

/// The heads of an attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads. Head `h` attends to KV head `h / self.group()`.
    pub query: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Columns of one head; even.
    pub width: usize,
}

impl Heads {
    /// The heads of the paged stores, with each shape listed once.
    pub fn distinct(stores: &[Store]) -> Vec<Self> {
        let mut distinct = Vec::new();
        for heads in stores.iter().filter_map(|store| store.paged()) {
            if !distinct.contains(&heads) {
                distinct.push(heads);
            }
        }
        distinct
    }

    /// Query heads for each KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The axis of the queries' columns.
    pub fn query_axis(self) -> Axis {
        Axis::Heads { count: self.query, width: self.width }
    }

    /// The axis of the keys' and the values' columns.
    pub fn kv_axis(self) -> Axis {
        Axis::KvHeads { count: self.kv, width: self.width }
    }
}
