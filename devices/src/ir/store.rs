//! What a model remembers of a sequence from one step to the next.

use crate::Axis;

/// Memory that outlives a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// A key and a value for each token and KV head, in blocks. All paged stores share one block table.
    Paged(Heads),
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
        for &Store::Paged(heads) in stores {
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
