//! One rank's part of a graph.
//!
//! The graph says how each weight is split. Values take their widths from the rank's weights, and wherever an op then
//! gives only a part of its result, a collective completes it. Weights, stores and values keep their ids, so these
//! mean the same on every rank.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;

use jumar_devices::{
    Access, Axis, Collective, Element, Graph, Group, Heads, Node, Op, PictureOp, Purpose, Rank, RowBase, Split, Store,
    StoreId, TokenId, Topology, Tower, ValueId, Weight, WeightId,
};

use super::dataflow::Dataflow;
use super::shares::Shares;
use super::sizes;

/// A graph as one rank sees it.
pub struct Shard {
    /// One for each of [`Graph::parts`].
    pub flows: Vec<Dataflow>,
    pub weights: Vec<Weight>,
    pub stores: Vec<Store>,
    pub tower: Option<Tower>,
}

/// Splits a graph for a topology that has passed [`sizes::check`](super::sizes::check).
pub fn shard(graph: &Graph, topology: &Topology, rank: Rank) -> Shard {
    let shares = Shares { topology, rank };
    // Each replica runs its subgraphs when it needs them, so it cannot lend their experts to the others.
    let alone = Topology { replicas: 1, local_replicas: 0..1, ..topology.clone() };
    let own_shares = Shares { topology: &alone, rank: Rank { replica: 0, ..rank } };
    let other_nodes = graph.subgraphs.iter().flat_map(|subgraph| &subgraph.nodes);
    let own: BTreeSet<WeightId> = other_nodes.filter_map(|node| Some(node.op.factors()?.weight)).collect();
    // A tower is small, so where the shards cannot share it, each runs all of it.
    let lone_shares = Shares { topology: &Topology::SINGLE, rank: Rank::default() };
    let tower_shares = if sizes::splits_tower(graph, topology.shards) { own_shares } else { lone_shares };
    let of_tower = graph.tower_weights();
    let cut = |(index, weight)| match WeightId::new(index) {
        id if of_tower.contains(&id) => tower_shares.weight(weight),
        id if own.contains(&id) => own_shares.weight(weight),
        _ => shares.weight(weight),
    };
    let weights: Vec<Weight> = graph.weights.iter().enumerate().map(cut).collect();

    let mut flows = Vec::new();
    for part in graph.parts() {
        let mut sharder = Sharder {
            graph,
            shares: match part.purpose {
                Purpose::Step => shares,
                Purpose::Draft | Purpose::Follow => own_shares,
                Purpose::Tower => tower_shares,
            },
            weights: &weights,
            flow: Dataflow::of(graph, &part),
            owed: Vec::new(),
            widened: BTreeSet::new(),
            gathered: BTreeMap::new(),
        };
        for node in std::mem::take(&mut sharder.flow.nodes) {
            sharder.rewrite(node);
        }
        flows.push(sharder.flow);
    }
    let tower = graph.tower.clone().map(|tower| Tower { heads: tower_shares.heads(tower.heads), ..tower });
    Shard { flows, weights, tower, stores: graph.stores.iter().map(|&store| shares.store(store)).collect() }
}

struct Sharder<'a> {
    graph: &'a Graph,
    shares: Shares<'a>,
    /// The rank's own.
    weights: &'a [Weight],
    flow: Dataflow,
    /// The collectives that must follow the op at hand, from the last to the first.
    owed: Vec<Op>,
    /// The values that have rows for the tokens of all replicas.
    widened: BTreeSet<ValueId>,
    /// For some others, the copy that has.
    gathered: BTreeMap<ValueId, ValueId>,
}

impl Sharder<'_> {
    fn rewrite(&mut self, mut node: Node) {
        self.narrow(&mut node.op);
        if node.routed && self.shares.topology.replicas_share_experts() {
            self.take_all_tokens(&mut node);
        }
        let layer = node.layer;
        self.flow.nodes.push(node);
        while let Some(collective) = self.owed.pop() {
            self.flow.push(collective, layer);
        }
    }

    /// Makes an op compute this rank's share.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn narrow(&mut self, op: &mut Op) {
        let weights = self.weights;
        match op {
            Op::Embed { table, first_token, out } => {
                let table = &weights[table.index()];
                *first_token = TokenId::try_from(table.parts[0].rows.start).expect("token ids fit their type");
                if table.split() != Split::Whole {
                    self.sum_over(Group::Shards, out);
                }
            }
            Op::Matmul { weight, bias, outs, .. } => self.narrow_matmul(*weight, bias, outs),
            Op::GroupedMatmul { weight, out, .. } => self.flow.value_mut(*out).width = weights[weight.index()].rows(),
            Op::Attention { q, store, out } if self.shares.topology.spread > 1 => self.spread(q, *store, out),
            Op::RmsNorm { x, out, .. }
            | Op::Add { a: x, out, .. }
            | Op::Attention { q: x, out, .. }
            | Op::Convolve { x, out, .. }
            | Op::DeltaRule { qkv: x, out, .. }
            | Op::Gate { x, out, .. }
            | Op::SwiGlu { x, out }
            | Op::Picture(PictureOp::Gelu { x, out, .. } | PictureOp::Attend { q: x, out })
            | Op::Select { x, out } => self.follow(*x, *out),
            Op::Dispatch { held, counts, .. } => {
                *held = self.shares.experts(held.len());
                self.flow.value_mut(*counts).width = held.len();
            }
            // Whether a rank holds some experts or some columns of each, it has one term of the sum.
            Op::Combine { out, .. } => {
                let topology = self.shares.topology;
                self.sum_over(if topology.expert_parallel { Group::Shards } else { topology.column_group() }, out);
                if self.shares.topology.replicas_share_experts() {
                    self.complete(out, Collective::ReduceScatter, Group::Replicas);
                    self.flow.value_mut(*out).name = "partial";
                }
            }
            Op::Join { a, b, out } => {
                self.flow.value_mut(*out).width = self.flow.value(*a).width + self.flow.value(*b).width
            }
            Op::Rope { .. } | Op::KvWrite { .. } | Op::Route { .. } | Op::Prefetch { .. } | Op::Picture(_) => {}
            Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Adapt { .. }
            | Op::AddRmsNorm { .. }
            | Op::NormRopeKvWrite { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmulSwiGlu { .. } => unreachable!("only the compiler makes {}", op.name()),
        }
    }

    fn narrow_matmul(&mut self, id: WeightId, bias: &mut Option<WeightId>, outs: &mut [ValueId]) {
        let weight = &self.weights[id.index()];
        let shards = self.shares.topology.shards;
        match (weight.split(), outs) {
            (Split::Whole, _) => {}
            (Split::Columns(axis), outs) => {
                let group = self.shares.group(axis);
                // The sum would count a bias once for every shard.
                bias.take_if(|_| self.shares.rank.within(group) > 0);
                for out in outs {
                    self.sum_over(group, out);
                }
            }
            // Whatever reads logits needs the whole row.
            (Split::Rows(Axis::Vocabulary(_)), [out]) if shards > 1 => {
                self.flow.value_mut(*out).width = weight.rows() * shards;
                self.complete(out, Collective::AllGatherColumns, Group::Shards);
                self.flow.value_mut(*out).width = weight.rows();
            }
            (Split::Rows(_), outs) => {
                let widths = outs.iter().map(|&out| self.graph.value(out).width);
                for (&out, parts) in zip(&*outs, self.graph.weight(id).deal(widths)) {
                    self.flow.value_mut(out).width = weight.parts[parts].iter().map(|part| part.rows.len()).sum();
                }
            }
        }
    }

    /// Gives `out` the same share of its columns that `x` has.
    fn follow(&mut self, x: ValueId, out: ValueId) {
        let width = self.graph.value(out).width * self.flow.value(x).width / self.graph.value(x).width;
        self.flow.value_mut(out).width = width;
    }

    /// Makes an attention cover the rank's own positions, for the heads of all ranks that share them.
    fn spread(&mut self, q: &mut ValueId, store: StoreId, out: &mut ValueId) {
        let group = self.shares.topology.position_group();
        let Heads { query, width, .. } =
            self.shares.store(self.graph.stores[store.index()]).paged().expect("attention has a paged store");
        self.follow(*q, *out);
        let all = self.flow.derive(*q, |value| value.width = query * width);
        let layer = self.flow.nodes.last().and_then(|node| node.layer);
        self.flow.push(Op::Collective { kind: Collective::AllGatherColumns, group, x: *q, out: all }, layer);
        *q = all;
        self.complete(out, Collective::MergeAttention { head_width: width }, group);
        let partial = self.flow.value_mut(*out);
        partial.name = "partial";
        partial.width = query * (width + 1);
        partial.element = Element::Wide;
    }

    fn sum_over(&mut self, group: Group, out: &mut ValueId) {
        if self.shares.topology.size(group) > 1 {
            self.complete(out, Collective::AllReduce, group);
            self.flow.value_mut(*out).name = "partial";
        }
    }

    /// Points the op's `out` at a new value, of which a collective then makes the old one.
    fn complete(&mut self, out: &mut ValueId, kind: Collective, group: Group) {
        let part = self.flow.derive(*out, |_| {});
        self.owed.push(Op::Collective { kind, group, x: part, out: *out });
        *out = part;
    }

    /// Makes a routed op work on the tokens of all replicas. Routing them again on every rank costs less than a second
    /// exchange for the choices.
    fn take_all_tokens(&mut self, node: &mut Node) {
        for (value, access) in node.op.operands_mut() {
            if access == Access::Write {
                self.widen(*value);
            } else if !self.widened.contains(value) {
                *value = self.gather(*value, node.layer);
            }
        }
    }

    fn gather(&mut self, x: ValueId, layer: Option<usize>) -> ValueId {
        if let Some(&out) = self.gathered.get(&x) {
            return out;
        }
        let out = self.flow.derive(x, |value| value.name = "all_tokens");
        self.widen(out);
        self.flow.push(Op::Collective { kind: Collective::AllGather, group: Group::Replicas, x, out }, layer);
        self.gathered.insert(x, out);
        out
    }

    fn widen(&mut self, value: ValueId) {
        self.widened.insert(value);
        let rows = &mut self.flow.value_mut(value).rows;
        if rows.base != RowBase::One {
            *rows = rows.times(self.shares.topology.replicas);
        }
    }
}
