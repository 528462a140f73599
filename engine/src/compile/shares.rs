//! One rank's share of each axis, and so of each weight and store.

use std::ops::Range;

use jumar_devices::{Axis, DeltaHeads, Group, Heads, Rank, Split, State, Store, Tensor, Topology, Weight};

/// Cuts for a topology that has passed [`sizes::check`](super::sizes::check).
#[derive(Clone, Copy)]
pub struct Shares<'a> {
    pub topology: &'a Topology,
    pub rank: Rank,
}

impl Shares<'_> {
    pub fn weight(self, whole: &Weight) -> Weight {
        let held = match whole.split().axis() {
            Some(Axis::Experts { count, .. }) => self.experts(count),
            _ => 0..whole.matrices,
        };
        let parts = held.clone().flat_map(|matrix| whole.matrix(matrix)).map(|part| self.tensor(part));
        Weight { name: whole.name, parts: parts.collect(), matrices: held.len() }
    }

    pub fn store(self, whole: Store) -> Store {
        match whole {
            // Ranks that share a KV head's positions each attend with the queries of them all.
            Store::Paged(heads) => {
                let own = self.heads(heads);
                Store::Paged(Heads { query: own.query * self.topology.spread, ..own })
            }
            Store::PerSequence(State::Convolution { heads, taps }) => {
                Store::PerSequence(State::Convolution { heads: self.delta_heads(heads), taps })
            }
            Store::PerSequence(State::Delta(heads)) => Store::PerSequence(State::Delta(self.delta_heads(heads))),
        }
    }

    /// The first of a store's KV heads or key heads that the rank holds.
    pub fn first_head(self, whole: Store) -> usize {
        match whole {
            Store::Paged(heads) => self.along(heads.kv_axis()).start / heads.width,
            Store::PerSequence(State::Convolution { heads, .. } | State::Delta(heads)) => {
                self.along(heads.key_axis()).start / heads.key_width
            }
        }
    }

    pub fn heads(self, whole: Heads) -> Heads {
        let count = |axis| self.along(axis).len() / whole.width;
        Heads { query: count(whole.query_axis()), kv: count(whole.kv_axis()), ..whole }
    }

    /// A rank takes whole key heads, each with its value heads.
    fn delta_heads(self, whole: DeltaHeads) -> DeltaHeads {
        let key = self.along(whole.key_axis()).len() / whole.key_width;
        DeltaHeads { key, value: key * whole.group(), ..whole }
    }

    /// The experts that the rank holds, whole or in part.
    pub fn experts(self, count: usize) -> Range<usize> {
        let Topology { shards, replicas, expert_parallel, .. } = *self.topology;
        if !expert_parallel {
            return 0..count;
        }
        share(count, shards * replicas, self.rank.replica * shards + self.rank.shard)
    }

    fn tensor(self, whole: &Tensor) -> Tensor {
        let mut own = whole.clone();
        match whole.split {
            Split::Whole => {}
            Split::Rows(axis) => own.rows = self.along(axis),
            Split::Columns(axis) => own.columns = self.along(axis),
        }
        own
    }

    /// The ranks that have an axis between them.
    pub fn group(self, axis: Axis) -> Group {
        match axis {
            Axis::Experts { .. } if self.topology.expert_parallel => Group::Shards,
            Axis::Experts { .. } | Axis::MlpColumns(_) => self.topology.column_group(),
            Axis::Heads { .. } | Axis::KvHeads { .. } | Axis::KeyHeads { .. } | Axis::Vocabulary(_) => Group::Shards,
        }
    }

    /// The rank's rows or columns along an axis.
    fn along(self, axis: Axis) -> Range<usize> {
        let group = self.group(axis);
        let shards = self.topology.size(group);
        let shard = self.rank.within(group);
        match axis {
            Axis::Heads { count, width } | Axis::KvHeads { count, width } | Axis::KeyHeads { count, width } => {
                // A shard whose share is empty takes the head that its queries attend to.
                let heads = share(count, shards, shard);
                heads.start * width..heads.end.max(heads.start + 1) * width
            }
            Axis::Experts { width, .. } if self.topology.expert_parallel => 0..width,
            Axis::Experts { width, .. } | Axis::MlpColumns(width) => share(width, shards, shard),
            Axis::Vocabulary(tokens) => {
                let each = tokens.div_ceil(shards);
                each * shard..each * (shard + 1)
            }
        }
    }
}

/// Number `index` of `parts` consecutive shares of `0..total`, whose sizes differ by at most one.
fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}
