//! How a model can be shared among ranks. The layer that makes a weight says so, and the compiler only cuts.

/// A dimension of a model of which each rank takes a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Heads of `width` columns. Every shard takes equally many.
    Heads { count: usize, width: usize },
    /// The same, except that several shards hold each head where there are fewer heads than shards.
    KvHeads { count: usize, width: usize },
    /// The key heads of a delta net, with `width` columns for each. Every shard takes equally many.
    KeyHeads { count: usize, width: usize },
    /// The inner columns of an MLP. Shares may differ by one column.
    MlpColumns(usize),
    /// Experts with `width` inner columns. A rank takes some experts whole, or the same columns of every expert.
    Experts { count: usize, width: usize },
    /// Tokens. Every shard takes equally many, so the last share may pass the end.
    Vocabulary(usize),
}

impl Axis {
    /// The rows or columns that a tensor has along it.
    pub fn length(self) -> usize {
        match self {
            Axis::Heads { count, width } | Axis::KvHeads { count, width } | Axis::KeyHeads { count, width } => {
                count * width
            }
            Axis::MlpColumns(length) | Axis::Experts { width: length, .. } | Axis::Vocabulary(length) => length,
        }
    }
}

/// Which side of a tensor follows an [`Axis`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Neither: every rank holds all of it.
    Whole,
    /// Its rows, so a rank computes its own share of a matmul's outputs.
    Rows(Axis),
    /// Its columns, so a rank computes one term of every output, and the ranks add their terms up.
    Columns(Axis),
}

impl Split {
    /// The axis that is followed, if one is.
    pub fn axis(self) -> Option<Axis> {
        match self {
            Split::Whole => None,
            Split::Rows(axis) | Split::Columns(axis) => Some(axis),
        }
    }
}
