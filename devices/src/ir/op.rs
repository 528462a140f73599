//! The op set. It is small and coarse: an op is here because devices have a kernel for it.
//!
//! Shapes come from the values and the [`Geometry`](crate::Geometry); positions, slots and block tables from the
//! [`Step`](crate::Step). An op's outputs never overlap its inputs, unless it says "in place".

use std::ops::Range;

use crate::{Group, TokenId, ValueId, WeightId};

/// A root-mean-square norm over every run of columns as long as `gain`: a whole row, or each head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// Multiplies the normalised columns.
    pub gain: WeightId,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// One unit of a device's work.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Row `token - first_token` of `table` for each token of the step, or zeros where another rank holds that row.
    Embed { table: WeightId, first_token: TokenId, out: ValueId },
    /// `out = norm(x)`.
    RmsNorm { x: ValueId, norm: Norm, out: ValueId },
    /// `out = a + b`.
    Add { a: ValueId, b: ValueId, out: ValueId },
    /// `x · weightᵀ + bias`, either whole into one of `outs` or with one for each part of the weight.
    Matmul { x: ValueId, weight: WeightId, bias: Option<WeightId>, outs: Vec<ValueId> },
    /// Rotates every head of `q` and `k` by its token's position, in place.
    Rope { q: ValueId, k: ValueId },
    /// Stores each token's keys and values in its slot of the layer's cache.
    KvWrite { k: ValueId, v: ValueId, layer: usize },
    /// Causal attention of each token over its sequence's cache, itself included, scaled by `head_dim^-½`.
    Attention { q: ValueId, layer: usize, out: ValueId },
    /// `out = silu(left half of x) * right half of x`.
    SwiGlu { x: ValueId, out: ValueId },
    /// The rows of `x` whose logits are wanted, in order.
    Select { x: ValueId, out: ValueId },
    /// Softmax over each row, then its `experts.width` largest (the lower index among equals), largest first.
    /// With `renormalise`, the chosen `weights` sum to one.
    Route { logits: ValueId, renormalise: bool, experts: ValueId, weights: ValueId },
    /// Copies each row of `x` to `out` once for every expert that it chose among `held`, sorted by expert.
    /// `places` has the shape of `experts` and gives each choice's row of `out`, or -1 if it is not held here.
    /// `counts` is one row with the number of rows of each held expert.
    Dispatch { x: ValueId, experts: ValueId, held: Range<usize>, out: ValueId, places: ValueId, counts: ValueId },
    /// `x · weightᵀ`, each run of `counts` rows with its own expert. The rows after the last run are unspecified.
    GroupedMatmul { x: ValueId, counts: ValueId, weight: WeightId, out: ValueId },
    /// `out[t] = Σⱼ weights[t, j] · x[places[t, j]]`, in order of `j`, leaving out places of -1.
    Combine { x: ValueId, places: ValueId, weights: ValueId, out: ValueId },
    /// An exchange among the ranks of `group`, all of which run it with the same shapes.
    Collective { kind: Collective, group: Group, x: ValueId, out: ValueId },
    /// A hint that `weight` is needed soon. The Prefetcher decides how much of it to warm, so this op reaches a
    /// device only as [`Command::Prefetch`](crate::Command::Prefetch).
    Prefetch { weight: WeightId },

    /// [`Op::Add`] into `sum`, then [`Op::RmsNorm`] of it.
    AddRmsNorm { a: ValueId, b: ValueId, norm: Norm, sum: ValueId, out: ValueId },
    /// [`Op::RmsNorm`] of `q` and of `k` if there are `norms`, [`Op::Rope`] and [`Op::KvWrite`], all in place.
    /// Afterwards `k` is unspecified.
    NormRopeKvWrite { q: ValueId, k: ValueId, v: ValueId, norms: Option<[Norm; 2]>, layer: usize },
    /// [`Op::Matmul`] with a weight of two parts, then [`Op::SwiGlu`].
    MatmulSwiGlu { x: ValueId, weight: WeightId, out: ValueId },
    /// [`Op::GroupedMatmul`] with experts of two parts, then [`Op::SwiGlu`].
    GroupedMatmulSwiGlu { x: ValueId, counts: ValueId, weight: WeightId, out: ValueId },
}

/// What the ranks of a group exchange. Sums and joins are in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// The sum of every rank's `x`.
    AllReduce,
    /// This rank's share of the rows of that sum.
    ReduceScatter,
    /// Every rank's rows, one below the other.
    AllGather,
    /// Every rank's columns, side by side.
    AllGatherColumns,
}

/// Something that ops can race on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    /// A value.
    Value(ValueId),
    /// The KV cache of a layer.
    Cache(usize),
}

/// How an op uses a [`Resource`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads.
    Read,
    /// It overwrites, without reading.
    Write,
    /// It reads and changes in place.
    Update,
}

impl Op {
    /// The op's name in plans, traces and errors.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed { .. } => "embed",
            Op::RmsNorm { .. } => "rms_norm",
            Op::Add { .. } => "add",
            Op::Matmul { .. } => "matmul",
            Op::Rope { .. } => "rope",
            Op::KvWrite { .. } => "kv_write",
            Op::Attention { .. } => "attention",
            Op::SwiGlu { .. } => "swiglu",
            Op::Select { .. } => "select",
            Op::Route { .. } => "route",
            Op::Dispatch { .. } => "dispatch",
            Op::GroupedMatmul { .. } => "grouped_matmul",
            Op::Combine { .. } => "combine",
            Op::Collective { kind: Collective::AllReduce, .. } => "all_reduce",
            Op::Collective { kind: Collective::ReduceScatter, .. } => "reduce_scatter",
            Op::Collective { kind: Collective::AllGather, .. } => "all_gather",
            Op::Collective { kind: Collective::AllGatherColumns, .. } => "all_gather_columns",
            Op::Prefetch { .. } => "prefetch",
            Op::AddRmsNorm { .. } => "add_rms_norm",
            Op::NormRopeKvWrite { .. } => "norm_rope_kv_write",
            Op::MatmulSwiGlu { .. } => "matmul_swiglu",
            Op::GroupedMatmulSwiGlu { .. } => "grouped_matmul_swiglu",
        }
    }

    /// Every value that the op names, inputs first, for a pass to inspect or replace.
    pub fn operands_mut(&mut self) -> Vec<(&mut ValueId, Access)> {
        use Access::{Read, Update, Write};
        match self {
            Op::Embed { out, .. } => vec![(out, Write)],
            Op::RmsNorm { x, out, .. }
            | Op::Attention { q: x, out, .. }
            | Op::SwiGlu { x, out }
            | Op::Select { x, out }
            | Op::Collective { x, out, .. }
            | Op::MatmulSwiGlu { x, out, .. } => vec![(x, Read), (out, Write)],
            Op::Add { a, b, out }
            | Op::GroupedMatmul { x: a, counts: b, out, .. }
            | Op::GroupedMatmulSwiGlu { x: a, counts: b, out, .. } => vec![(a, Read), (b, Read), (out, Write)],
            Op::Matmul { x, outs, .. } => [(x, Read)].into_iter().chain(outs.iter_mut().map(|o| (o, Write))).collect(),
            Op::Rope { q, k } => vec![(q, Update), (k, Update)],
            Op::KvWrite { k, v, .. } => vec![(k, Read), (v, Read)],
            Op::Route { logits, experts, weights, .. } => vec![(logits, Read), (experts, Write), (weights, Write)],
            Op::Dispatch { x, experts, out, places, counts, .. } => {
                vec![(x, Read), (experts, Read), (out, Write), (places, Write), (counts, Write)]
            }
            Op::Combine { x, places, weights, out } => vec![(x, Read), (places, Read), (weights, Read), (out, Write)],
            Op::Prefetch { .. } => Vec::new(),
            Op::AddRmsNorm { a, b, sum, out, .. } => vec![(a, Read), (b, Read), (sum, Write), (out, Write)],
            Op::NormRopeKvWrite { q, k, v, .. } => vec![(v, Read), (q, Update), (k, Update)],
        }
    }

    /// Everything that the op touches but its weights, which never change.
    pub fn accesses(&self) -> Vec<(Resource, Access)> {
        let cache = match *self {
            Op::Attention { layer, .. } => Some((Resource::Cache(layer), Access::Read)),
            Op::KvWrite { layer, .. } | Op::NormRopeKvWrite { layer, .. } => {
                Some((Resource::Cache(layer), Access::Update))
            }
            _ => None,
        };
        let mut op = self.clone();
        op.operands_mut().into_iter().map(|(value, access)| (Resource::Value(*value), access)).chain(cache).collect()
    }
}
