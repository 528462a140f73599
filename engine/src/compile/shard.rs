//! One rank's part of a graph.
//!
//! The residual stream is whole on every shard. A projection that reads it is split by its outputs, so each shard
//! gets some heads or some of an MLP's columns. The projection that reads those is split by its inputs, and the
//! shards add up what they got. Weights and values keep their ids, so these mean the same on every rank.

use std::ops::Range;

use jumar_devices::{Collective, Geometry, Graph, Group, Op, Rank, Role, TokenId, Topology, ValueId, Weight, WeightId};

use super::dataflow::Dataflow;

/// A graph as one rank sees it.
pub struct Shard {
    pub flow: Dataflow,
    pub weights: Vec<Weight>,
    pub geometry: Geometry,
}

/// Splits a graph for a topology that has passed [`sizes::check`](super::sizes::check).
pub fn shard(graph: &Graph, topology: &Topology, rank: Rank) -> Shard {
    let mut sharder = Sharder {
        graph,
        topology,
        rank,
        flow: Dataflow::of(graph),
        weights: graph.weights.clone(),
        cached: cached_values(graph),
        split: vec![false; graph.values.len()],
        gathered: None,
        layer: None,
    };
    for node in std::mem::take(&mut sharder.flow.nodes) {
        sharder.layer = node.layer;
        sharder.rewrite(node.op);
    }
    let geometry = Geometry {
        query_heads: graph.geometry.query_heads / topology.shards,
        kv_heads: sharder.kv_heads().len(),
        ..graph.geometry.clone()
    };
    Shard { flow: sharder.flow, weights: sharder.weights, geometry }
}

struct Sharder<'a> {
    graph: &'a Graph,
    topology: &'a Topology,
    rank: Rank,
    flow: Dataflow,
    weights: Vec<Weight>,
    /// For each of the graph's values: it is keys or values.
    cached: Vec<bool>,
    /// For each of the graph's values: a shard holds only its own columns.
    split: Vec<bool>,
    /// The latest value that was gathered from all replicas, and the result.
    gathered: Option<(ValueId, ValueId)>,
    layer: Option<usize>,
}

impl Sharder<'_> {
    fn rewrite(&mut self, op: Op) {
        match op {
            Op::Embed { table, out, .. } => {
                let tokens = self.vocabulary(table);
                self.keep_rows(table, |_, _| tokens.clone());
                let first_token = TokenId::try_from(tokens.start).expect("token ids fit their type");
                self.sum_over_shards(out, |this, out| this.emit(Op::Embed { table, first_token, out }));
            }
            Op::Matmul { x, weight, bias, outs } => match self.graph.weight(weight).role() {
                Role::Router => {
                    let x = self.tokens_of_all_replicas(x);
                    outs.iter().for_each(|&out| self.follow_rows(out));
                    self.emit(Op::Matmul { x, weight, bias, outs });
                }
                Role::Head | Role::TiedTable => self.head(x, weight, bias, outs[0]),
                _ if self.split[x.index()] => {
                    self.keep_columns(weight);
                    // The sum would count a bias once for every shard.
                    let bias = bias.filter(|_| self.rank.shard == 0);
                    self.sum_over_shards(outs[0], |this, out| {
                        this.emit(Op::Matmul { x, weight, bias, outs: vec![out] });
                    });
                }
                _ => self.split_outputs(x, weight, bias, outs),
            },
            Op::RmsNorm { x, out, .. } | Op::Attention { q: x, out, .. } | Op::SwiGlu { x, out } => {
                self.follow(x, out);
                self.emit(op);
            }
            Op::Route { experts, weights, .. } => {
                self.follow_rows(experts);
                self.follow_rows(weights);
                self.emit(op);
            }
            Op::Dispatch { x, experts, held, out, places, counts } => {
                let (x, held) = (self.tokens_of_all_replicas(x), self.experts(held.len()));
                self.follow_rows(out);
                self.follow_rows(places);
                self.flow.value_mut(counts).width = held.len();
                self.emit(Op::Dispatch { x, experts, held, out, places, counts });
            }
            Op::GroupedMatmul { x, weight, out, .. } => {
                self.split_experts(x, weight, out);
                self.emit(op);
            }
            Op::Combine { x, places, weights, out } => self.sum_over_shards(out, |this, out| {
                this.sum_over_replicas(out, |this, out| this.emit(Op::Combine { x, places, weights, out }));
            }),
            _ => self.emit(op),
        }
    }

    fn emit(&mut self, op: Op) {
        self.flow.push(op, self.layer);
    }

    /// Each shard computes its own heads, or its own columns of an MLP.
    fn split_outputs(&mut self, x: ValueId, weight: WeightId, bias: Option<WeightId>, outs: Vec<ValueId>) {
        let (heads, head_dim) = (self.kv_heads(), self.graph.geometry.head_dim);
        let parts = self.graph.weight(weight).parts.iter().enumerate();
        let kept: Vec<Range<usize>> = parts
            .map(|(index, part)| match outs.get(index).is_some_and(|out| self.cached[out.index()]) {
                true => heads.start * head_dim..heads.end * head_dim,
                false => share(part.rows.len(), self.topology.shards, self.rank.shard),
            })
            .collect();
        for weight in [weight].into_iter().chain(bias) {
            self.keep_rows(weight, |part, _| kept[part].clone());
        }
        for (out, parts) in outs.iter().zip(kept.chunks(kept.len() / outs.len())) {
            self.flow.value_mut(*out).width = parts.iter().map(Range::len).sum();
            self.split[out.index()] = true;
        }
        self.emit(Op::Matmul { x, weight, bias, outs });
    }

    /// Each shard scores its own tokens, and all get the whole row.
    fn head(&mut self, x: ValueId, weight: WeightId, bias: Option<WeightId>, out: ValueId) {
        if self.topology.shards == 1 {
            return self.emit(Op::Matmul { x, weight, bias, outs: vec![out] });
        }
        let tokens = self.vocabulary(weight);
        for weight in [weight].into_iter().chain(bias) {
            self.keep_rows(weight, |_, _| tokens.clone());
        }
        let own = self.flow.derive(out, |value| value.width = tokens.len());
        self.flow.value_mut(out).width = tokens.len() * self.topology.shards;
        self.emit(Op::Matmul { x, weight, bias, outs: vec![own] });
        self.emit(Op::Collective { kind: Collective::AllGatherColumns, group: Group::Shards, x: own, out });
    }

    /// A rank holds either some experts whole, or the same inner columns of each.
    fn split_experts(&mut self, x: ValueId, weight: WeightId, out: ValueId) {
        self.follow_rows(out);
        if self.topology.expert_parallel {
            let whole = self.graph.weight(weight);
            let held = self.experts(whole.matrices);
            let parts = held.clone().flat_map(|expert| whole.matrix(expert)).cloned().collect();
            self.weights[weight.index()] = Weight { name: whole.name, parts, matrices: held.len() };
        } else if self.split[x.index()] {
            self.keep_columns(weight);
        } else {
            let (shards, shard) = (self.topology.shards, self.rank.shard);
            self.keep_rows(weight, |_, rows| share(rows, shards, shard));
            self.flow.value_mut(out).width = self.weights[weight.index()].rows();
            self.split[out.index()] = true;
        }
    }

    /// Lets `produce` write this shard's term of `out`.
    fn sum_over_shards(&mut self, out: ValueId, produce: impl FnOnce(&mut Self, ValueId)) {
        if self.topology.shards == 1 {
            return produce(self, out);
        }
        let term = self.flow.derive(out, |value| value.name = "partial");
        produce(self, term);
        self.emit(Op::Collective { kind: Collective::AllReduce, group: Group::Shards, x: term, out });
    }

    /// Lets `produce` write what this replica's experts add to every replica's tokens, and hands each its own.
    fn sum_over_replicas(&mut self, out: ValueId, produce: impl FnOnce(&mut Self, ValueId)) {
        if !self.topology.replicas_share_experts() {
            return produce(self, out);
        }
        let term = self.flow.derive(out, |value| value.name = "partial");
        self.follow_rows(term);
        produce(self, term);
        self.emit(Op::Collective { kind: Collective::ReduceScatter, group: Group::Replicas, x: term, out });
    }

    /// Routing the gathered tokens again on every rank costs less than a second exchange for the choices.
    fn tokens_of_all_replicas(&mut self, x: ValueId) -> ValueId {
        match self.gathered {
            _ if !self.topology.replicas_share_experts() => x,
            Some((source, out)) if source == x => out,
            _ => {
                let out = self.flow.derive(x, |value| value.name = "all_tokens");
                self.follow_rows(out);
                self.emit(Op::Collective { kind: Collective::AllGather, group: Group::Replicas, x, out });
                self.gathered = Some((x, out));
                out
            }
        }
    }

    /// Gives a value within an MoE block rows for the tokens of all the replicas that share the experts.
    fn follow_rows(&mut self, value: ValueId) {
        if self.topology.replicas_share_experts() {
            let rows = &mut self.flow.value_mut(value).rows;
            *rows = rows.times(self.topology.replicas);
        }
    }

    /// Gives `out` the rows of `x`, and the same share of its columns.
    fn follow(&mut self, x: ValueId, out: ValueId) {
        let (rows, width) = (self.flow.value(x).rows, self.flow.value(x).width);
        let value = self.flow.value_mut(out);
        value.rows = rows;
        value.width = value.width * width / self.graph.value(x).width;
        self.split[out.index()] = self.split[x.index()];
    }

    /// Keeps of each part the rows that `kept` picks, given the part's index and its number of rows.
    fn keep_rows(&mut self, weight: WeightId, kept: impl Fn(usize, usize) -> Range<usize>) {
        let parts = self.weights[weight.index()].parts.iter_mut().zip(&self.graph.weight(weight).parts);
        for (index, (part, whole)) in parts.enumerate() {
            part.rows = within(&whole.rows, kept(index, whole.rows.len()));
        }
    }

    fn keep_columns(&mut self, weight: WeightId) {
        for (part, whole) in self.weights[weight.index()].parts.iter_mut().zip(&self.graph.weight(weight).parts) {
            part.columns = within(&whole.columns, share(whole.columns.len(), self.topology.shards, self.rank.shard));
        }
    }

    /// This shard's tokens. All have equally many, as the gather needs, so the last may pass the table's end.
    fn vocabulary(&self, table: WeightId) -> Range<usize> {
        let each = self.graph.weight(table).rows().div_ceil(self.topology.shards);
        each * self.rank.shard..each * (self.rank.shard + 1)
    }

    /// The KV heads that this shard's queries attend to. Where there are fewer than shards, several hold each.
    fn kv_heads(&self) -> Range<usize> {
        let own = share(self.graph.geometry.kv_heads, self.topology.shards, self.rank.shard);
        own.start..own.end.max(own.start + 1)
    }

    fn experts(&self, experts: usize) -> Range<usize> {
        let Topology { shards, replicas, expert_parallel, .. } = *self.topology;
        match expert_parallel {
            true => share(experts, shards * replicas, self.rank.replica * shards + self.rank.shard),
            false => 0..experts,
        }
    }
}

/// Number `index` of `parts` consecutive shares of `0..total`, whose sizes differ by at most one.
fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

fn within(whole: &Range<usize>, part: Range<usize>) -> Range<usize> {
    whole.start + part.start..whole.start + part.end
}

/// Marks the values that end in the KV cache, as they are or after a norm.
fn cached_values(graph: &Graph) -> Vec<bool> {
    let mut cached = vec![false; graph.values.len()];
    for node in graph.nodes.iter().rev() {
        match node.op {
            Op::KvWrite { k, v, .. } => [k, v].into_iter().for_each(|value| cached[value.index()] = true),
            Op::RmsNorm { x, out, .. } => cached[x.index()] |= cached[out.index()],
            _ => {}
        }
    }
    cached
}
