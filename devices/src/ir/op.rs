//! The op set. It is small and coarse: an op is here because devices have a kernel for it.
//!
//! Shapes come from the values and the stores, and all else from the step's [`Input`]s. An op's outputs never overlap
//! its inputs, unless it says "in place".
//!
//! Wherever ops are run, sharded or asked what they touch, the `match` has no wildcard arm. So the compiler lists
//! every place that must learn of a new op.

#![deny(clippy::wildcard_enum_match_arm)]

use std::ops::Range;

use crate::{Group, PictureOp, StoreId, TokenId, ValueId, WeightId};

/// A root-mean-square norm over every run of columns as long as `gain`: a whole row, or each head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// Multiplies the normalised columns.
    pub gain: WeightId,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// What an [`Op::Gate`] makes of its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x · sigmoid(x)`.
    Silu,
}

/// How fast each value head of a delta net forgets: at a token, it keeps `exp(-exp(log_rate) · softplus(a + bias))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decay {
    /// A number for each value head.
    pub log_rate: WeightId,
    /// Likewise.
    pub bias: WeightId,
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
    /// The columns of `a`, and then those of `b`.
    Join { a: ValueId, b: ValueId, out: ValueId },
    /// `x · weightᵀ + bias`, dealt to `outs` in order. Each takes as many whole parts of the weight as fill it.
    Matmul { x: ValueId, weight: WeightId, bias: Option<WeightId>, outs: Vec<ValueId> },
    /// Adds to the `outs` of an [`Op::Matmul`], in place, what each row's [adapter](crate::Span::adapter) makes of `x`.
    /// It reads none of the weight's numbers: its parts say which [changes](crate::Change) apply, and where.
    Adapt { x: ValueId, weight: WeightId, outs: Vec<ValueId> },
    /// Rotates the [first columns](crate::Rope::width) of every head of `q` and `k` by its token's position, in place.
    Rope { q: ValueId, k: ValueId, head_width: usize },
    /// Stores each token's keys and values in its slot of a paged store.
    KvWrite { k: ValueId, v: ValueId, store: StoreId },
    /// Causal attention of each token over its sequence in a paged store, itself included, scaled by `width^-½`.
    ///
    /// If the stores are [spread](crate::Spread), it covers the rank's own positions. `out` is then
    /// [wide](crate::Element::Wide), and each head is followed by the log-sum-exp of its scores.
    Attention { q: ValueId, store: StoreId, out: ValueId },
    /// `out[t, c] = silu(Σⱼ taps[c, j] · x[t - (n - 1) + j, c])` for `n` taps, so the last is on the token itself.
    /// The rows before a span's come from a store of [`State::Convolution`](crate::State::Convolution).
    Convolve { x: ValueId, taps: WeightId, store: StoreId, out: ValueId },
    /// The gated delta rule, over a store of [`State::Delta`](crate::State::Delta). `qkv` has the heads'
    /// [channels](crate::DeltaHeads::channels), and `a` and `b` a column for each value head.
    ///
    /// Queries and keys are divided by their [lengths](crate::DeltaHeads::EPSILON), and queries also by `key_width^½`.
    /// Then, for each token and value head: `S *= decay(a)`, `S += sigmoid(b) · (v - S k) kᵀ` and `out = S q`.
    DeltaRule { qkv: ValueId, a: ValueId, b: ValueId, decay: Decay, store: StoreId, out: ValueId },
    /// `out = x * activation(gate)`. `gate` is as wide as `x`, or has one column for the whole row.
    Gate { x: ValueId, gate: ValueId, activation: Activation, out: ValueId },
    /// `out = silu(left half of x) * right half of x`.
    SwiGlu { x: ValueId, out: ValueId },
    /// The rows of `x` whose results are wanted, in order.
    Select { x: ValueId, out: ValueId },
    /// Softmax over each row, then its `experts.width` largest (the lower index among equals), largest first.
    /// With `renormalise`, the chosen `weights` sum to one.
    Route { logits: ValueId, renormalise: bool, experts: ValueId, weights: ValueId },
    /// Copies each row of `x` to `out` once for every expert that it chose among `held`, sorted by expert.
    /// `places` has the shape of `experts` and gives each choice's row of `out`, or is negative if it is not held here.
    /// `counts` is one row with the number of rows of each held expert.
    Dispatch { x: ValueId, experts: ValueId, held: Range<usize>, out: ValueId, places: ValueId, counts: ValueId },
    /// `x · weightᵀ`, each run of `counts` rows with its own expert. The rows after the last run are unspecified.
    GroupedMatmul { x: ValueId, counts: ValueId, weight: WeightId, out: ValueId },
    /// `out[t] = Σⱼ weights[t, j] · x[places[t, j]]`, in order of `j`, leaving out negative places.
    Combine { x: ValueId, places: ValueId, weights: ValueId, out: ValueId },
    /// An exchange among the ranks of `group`, all of which run it with the same shapes.
    Collective { kind: Collective, group: Group, x: ValueId, out: ValueId },
    /// Hands `x` to the same shard of the next stage. It may have to wait for that rank's [`Op::Receive`].
    Send { x: ValueId },
    /// Takes what the same shard of the stage before sends.
    Receive { out: ValueId },
    /// A hint that `weight` is needed soon. The Prefetcher decides how much of it to warm, so this op reaches a
    /// device only as [`Command::Prefetch`](crate::Command::Prefetch).
    Prefetch { weight: WeightId },
    /// An op of a vision tower, or the one that shows its rows.
    Picture(PictureOp),

    /// [`Op::Add`] into `sum`, then [`Op::RmsNorm`] of it.
    AddRmsNorm { a: ValueId, b: ValueId, norm: Norm, sum: ValueId, out: ValueId },
    /// [`Op::RmsNorm`] of `q` and of `k` if there are `norms`, [`Op::Rope`] and [`Op::KvWrite`], all in place.
    /// Afterwards `k` is unspecified.
    NormRopeKvWrite { q: ValueId, k: ValueId, v: ValueId, norms: Option<[Norm; 2]>, store: StoreId },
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
    /// This rank's share of the heads of an [attention](Op::Attention) over [spread](crate::Spread) stores: the sum of
    /// every rank's result, weighed by the softmax of their log-sum-exps.
    MergeAttention { head_width: usize },
}

/// Something that ops can race on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    /// A value.
    Value(ValueId),
    /// A store.
    Store(StoreId),
}

/// Something that the host supplies anew for every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// Each row's token.
    Tokens,
    /// The position by which each row is rotated.
    Positions,
    /// Where each row, and the rest of its sequence, stand in the paged stores.
    BlockTables,
    /// Each span's rows, and the [slots](crate::SpanState) that it reads and writes in the per-sequence stores.
    States,
    /// The rows whose results are wanted.
    OutputRows,
    /// Each row's adapter.
    Adapters,
    /// The pictures that are encoded, and the rows that show them.
    Pictures,
}

/// What a matmul of any kind multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factors {
    /// The rows.
    pub x: ValueId,
    /// The matrix, or the experts.
    pub weight: WeightId,
    /// For experts: how many of the rows are each one's.
    pub counts: Option<ValueId>,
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
            Op::Join { .. } => "join",
            Op::Matmul { .. } => "matmul",
            Op::Adapt { .. } => "adapt",
            Op::Rope { .. } => "rope",
            Op::KvWrite { .. } => "kv_write",
            Op::Attention { .. } => "attention",
            Op::Convolve { .. } => "convolve",
            Op::DeltaRule { .. } => "delta_rule",
            Op::Gate { .. } => "gate",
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
            Op::Collective { kind: Collective::MergeAttention { .. }, .. } => "merge_attention",
            Op::Send { .. } => "send",
            Op::Receive { .. } => "receive",
            Op::Prefetch { .. } => "prefetch",
            Op::Picture(op) => op.name(),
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
            Op::Embed { out, .. } | Op::Receive { out } => vec![(out, Write)],
            Op::Send { x } => vec![(x, Read)],
            Op::RmsNorm { x, out, .. }
            | Op::Attention { q: x, out, .. }
            | Op::Convolve { x, out, .. }
            | Op::SwiGlu { x, out }
            | Op::Select { x, out }
            | Op::Collective { x, out, .. }
            | Op::MatmulSwiGlu { x, out, .. } => vec![(x, Read), (out, Write)],
            Op::Add { a, b, out }
            | Op::Join { a, b, out }
            | Op::Gate { x: a, gate: b, out, .. }
            | Op::GroupedMatmul { x: a, counts: b, out, .. }
            | Op::GroupedMatmulSwiGlu { x: a, counts: b, out, .. } => vec![(a, Read), (b, Read), (out, Write)],
            Op::Matmul { x, outs, .. } => [(x, Read)].into_iter().chain(outs.iter_mut().map(|o| (o, Write))).collect(),
            Op::Adapt { x, outs, .. } => [(x, Read)].into_iter().chain(outs.iter_mut().map(|o| (o, Update))).collect(),
            Op::Rope { q, k, .. } => vec![(q, Update), (k, Update)],
            Op::DeltaRule { qkv, a, b, out, .. } => vec![(qkv, Read), (a, Read), (b, Read), (out, Write)],
            Op::KvWrite { k, v, .. } => vec![(k, Read), (v, Read)],
            Op::Route { logits, experts, weights, .. } => vec![(logits, Read), (experts, Write), (weights, Write)],
            Op::Dispatch { x, experts, out, places, counts, .. } => {
                vec![(x, Read), (experts, Read), (out, Write), (places, Write), (counts, Write)]
            }
            Op::Combine { x, places, weights, out } => vec![(x, Read), (places, Read), (weights, Read), (out, Write)],
            Op::Prefetch { .. } => Vec::new(),
            Op::Picture(op) => op.operands_mut(),
            Op::AddRmsNorm { a, b, sum, out, .. } => vec![(a, Read), (b, Read), (sum, Write), (out, Write)],
            Op::NormRopeKvWrite { q, k, v, .. } => vec![(v, Read), (q, Update), (k, Update)],
        }
    }

    /// Every weight that it names, likewise.
    pub fn weights_mut(&mut self) -> Vec<&mut WeightId> {
        match self {
            Op::Embed { table: weight, .. }
            | Op::Convolve { taps: weight, .. }
            | Op::GroupedMatmul { weight, .. }
            | Op::Adapt { weight, .. }
            | Op::Prefetch { weight }
            | Op::MatmulSwiGlu { weight, .. }
            | Op::GroupedMatmulSwiGlu { weight, .. } => vec![weight],
            Op::RmsNorm { norm, .. } | Op::AddRmsNorm { norm, .. } => vec![&mut norm.gain],
            Op::Matmul { weight, bias, .. } => [weight].into_iter().chain(bias).collect(),
            Op::DeltaRule { decay, .. } => vec![&mut decay.log_rate, &mut decay.bias],
            Op::NormRopeKvWrite { norms, .. } => norms.iter_mut().flatten().map(|norm| &mut norm.gain).collect(),
            Op::Picture(op) => op.weights_mut(),
            Op::Add { .. }
            | Op::Join { .. }
            | Op::Rope { .. }
            | Op::KvWrite { .. }
            | Op::Attention { .. }
            | Op::Gate { .. }
            | Op::SwiGlu { .. }
            | Op::Select { .. }
            | Op::Route { .. }
            | Op::Dispatch { .. }
            | Op::Combine { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. } => Vec::new(),
        }
    }

    /// The store that it names, if any, likewise.
    pub fn store_mut(&mut self) -> Option<(&mut StoreId, Access)> {
        match self {
            Op::Attention { store, .. } => Some((store, Access::Read)),
            Op::KvWrite { store, .. }
            | Op::Convolve { store, .. }
            | Op::DeltaRule { store, .. }
            | Op::NormRopeKvWrite { store, .. } => Some((store, Access::Update)),
            Op::Embed { .. }
            | Op::RmsNorm { .. }
            | Op::Add { .. }
            | Op::Join { .. }
            | Op::Matmul { .. }
            | Op::Adapt { .. }
            | Op::Rope { .. }
            | Op::Gate { .. }
            | Op::SwiGlu { .. }
            | Op::Select { .. }
            | Op::Route { .. }
            | Op::Dispatch { .. }
            | Op::GroupedMatmul { .. }
            | Op::Combine { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Prefetch { .. }
            | Op::Picture(_)
            | Op::AddRmsNorm { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmulSwiGlu { .. } => None,
        }
    }

    /// The ranks with which it exchanges rows, if it does. Such ops keep to the main stream.
    pub fn group(&self) -> Option<Group> {
        if let Op::Collective { group, .. } = *self {
            Some(group)
        } else if let Op::Send { .. } = self {
            Some(Group::Downstream)
        } else {
            matches!(self, Op::Receive { .. }).then_some(Group::Upstream)
        }
    }

    /// Everything that the op touches but its weights and its [`Self::inputs`], which no op changes.
    pub fn accesses(&self) -> Vec<(Resource, Access)> {
        let mut op = self.clone();
        let store = op.store_mut().map(|(store, access)| (Resource::Store(*store), access));
        let values = op.operands_mut().into_iter().map(|(value, access)| (Resource::Value(*value), access));
        values.chain(store).collect()
    }

    /// What it reads of the step. An op that reads nothing of it gives a row the same result wherever the row stands.
    pub fn inputs(&self) -> &'static [Input] {
        match self {
            Op::Embed { .. } => &[Input::Tokens],
            Op::Adapt { .. } => &[Input::Adapters],
            Op::Rope { .. } => &[Input::Positions],
            Op::Picture(_) => &[Input::Pictures],
            Op::Select { .. } => &[Input::OutputRows],
            Op::KvWrite { .. } | Op::Attention { .. } => &[Input::BlockTables],
            Op::Convolve { .. } | Op::DeltaRule { .. } => &[Input::States],
            Op::NormRopeKvWrite { .. } => &[Input::Positions, Input::BlockTables],
            Op::RmsNorm { .. }
            | Op::Add { .. }
            | Op::Join { .. }
            | Op::Matmul { .. }
            | Op::Gate { .. }
            | Op::SwiGlu { .. }
            | Op::Route { .. }
            | Op::Dispatch { .. }
            | Op::GroupedMatmul { .. }
            | Op::Combine { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Prefetch { .. }
            | Op::AddRmsNorm { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmulSwiGlu { .. } => &[],
        }
    }

    /// Whether the lengths of a step's spans decide which kernels compute it. A device with fixed shapes cannot record
    /// such an op in a step with prefill, so it cuts the recording there.
    pub fn cuts_recordings(&self) -> bool {
        matches!(self, Op::Attention { .. } | Op::DeltaRule { .. })
    }

    /// What it multiplies, if it is a matmul of any kind.
    pub fn factors(&self) -> Option<Factors> {
        match *self {
            Op::Matmul { x, weight, .. } | Op::MatmulSwiGlu { x, weight, .. } => {
                Some(Factors { x, weight, counts: None })
            }
            Op::GroupedMatmul { x, weight, counts, .. } | Op::GroupedMatmulSwiGlu { x, weight, counts, .. } => {
                Some(Factors { x, weight, counts: Some(counts) })
            }
            Op::Embed { .. }
            | Op::RmsNorm { .. }
            | Op::Add { .. }
            | Op::Join { .. }
            | Op::Adapt { .. }
            | Op::Rope { .. }
            | Op::KvWrite { .. }
            | Op::Attention { .. }
            | Op::Convolve { .. }
            | Op::DeltaRule { .. }
            | Op::Gate { .. }
            | Op::SwiGlu { .. }
            | Op::Select { .. }
            | Op::Route { .. }
            | Op::Dispatch { .. }
            | Op::Combine { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Prefetch { .. }
            | Op::Picture(_)
            | Op::AddRmsNorm { .. }
            | Op::NormRopeKvWrite { .. } => None,
        }
    }
}
