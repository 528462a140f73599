//! How ranks are arranged.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Spread;

/// A grid of ranks: `replicas` copies of the model, each cut into `stages` of layers, and each stage into `shards`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The tensor-parallel size, times `row_slices`.
    pub shards: usize,
    /// The prefill-context-parallel size. Each so many-th part of the shards has all of every MLP between them, and
    /// runs it on its own slice of a prompt's rows.
    pub row_slices: usize,
    /// How many neighbouring shards, which would all hold the same KV head, [share](Spread) its positions instead.
    pub spread: usize,
    /// The pipeline-parallel size.
    pub stages: usize,
    /// The data-parallel size, over all hosts.
    pub replicas: usize,
    /// A layer's experts are dealt whole to the `shards * replicas` ranks of its stage, instead of each being split
    /// over one replica's shards.
    pub expert_parallel: bool,
    /// The replicas of this process.
    pub local_replicas: Range<usize>,
    /// The stages that it has of each of them. These are all, unless it has only one replica.
    pub local_stages: Range<usize>,
}

impl Topology {
    /// One rank.
    pub const SINGLE: Self = Self {
        shards: 1,
        row_slices: 1,
        spread: 1,
        stages: 1,
        replicas: 1,
        expert_parallel: false,
        local_replicas: 0..1,
        local_stages: 0..1,
    };

    /// The same grid, all in one process.
    pub fn on_one_host(&self) -> Self {
        Self { local_replicas: 0..self.replicas, local_stages: 0..self.stages, ..self.clone() }
    }

    /// Whether other processes have some of its ranks.
    pub fn spans_hosts(&self) -> bool {
        *self != self.on_one_host()
    }

    /// Whether replicas exchange tokens, and so must step together.
    pub fn replicas_share_experts(&self) -> bool {
        self.expert_parallel && self.replicas > 1
    }

    /// How many ranks run each step of a replica.
    pub fn ranks_per_replica(&self) -> usize {
        self.stages * self.shards
    }

    /// Where `rank` stands among those of its replica, counted stage after stage.
    pub fn place(&self, rank: Rank) -> usize {
        rank.stage * self.shards + rank.shard
    }

    /// The ranks of all processes.
    pub fn all_ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        self.on_one_host().local_ranks()
    }

    /// The ranks of this process, in the order in which they take its devices.
    pub fn local_ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        let Self { shards, local_replicas, local_stages, .. } = self.clone();
        let of_stage = move |replica, stage| (0..shards).map(move |shard| Rank { replica, stage, shard });
        local_replicas.flat_map(move |replica| local_stages.clone().flat_map(move |stage| of_stage(replica, stage)))
    }

    /// Whether `rank` is one of them.
    pub fn is_local(&self, rank: Rank) -> bool {
        self.local_replicas.contains(&rank.replica) && self.local_stages.contains(&rank.stage)
    }

    /// Where `rank` stands among [`Self::local_ranks`].
    pub fn local_index(&self, rank: Rank) -> usize {
        let stages_before = (rank.replica - self.local_replicas.start) * self.local_stages.len();
        (stages_before + rank.stage - self.local_stages.start) * self.shards + rank.shard
    }

    /// The groups in which `rank` exchanges anything. Ranks that join theirs in this order cannot block one another.
    pub fn groups(&self, rank: Rank) -> impl Iterator<Item = Group> + use<> {
        let groups = [
            (Group::Shards, self.shards > 1),
            (Group::Replicas, self.replicas_share_experts()),
            (Group::Upstream, rank.stage > 0),
            (Group::Downstream, rank.stage + 1 < self.stages),
        ];
        let parts = BTreeSet::from([self.column_group(), self.row_group(), self.position_group()]);
        let parts = parts.into_iter().filter(|group| matches!(group, Group::Among { count: 2.., .. }));
        groups.into_iter().filter_map(|(group, is_used)| is_used.then_some(group)).chain(parts)
    }

    /// The shards that have an MLP's columns between them.
    pub fn column_group(&self) -> Group {
        self.among(self.shards / self.row_slices, 1)
    }

    /// The shards that have the same columns of an MLP, and take different rows.
    pub fn row_group(&self) -> Group {
        self.among(self.row_slices, self.shards / self.row_slices)
    }

    /// The shards that have a KV head's positions between them.
    pub fn position_group(&self) -> Group {
        self.among(self.spread, 1)
    }

    /// The positions that `rank` holds.
    pub fn spread_of(&self, rank: Rank) -> Spread {
        Spread { ranks: self.spread, place: rank.shard % self.spread }
    }

    fn among(&self, count: usize, stride: usize) -> Group {
        if count == self.shards { Group::Shards } else { Group::Among { count, stride } }
    }

    /// The number of ranks in a group.
    pub fn size(&self, group: Group) -> usize {
        match group {
            Group::Shards => self.shards,
            Group::Among { count, .. } => count,
            Group::Replicas => self.replicas,
            Group::Upstream | Group::Downstream => 2,
        }
    }

    /// The ranks of one of `rank`'s groups, in order.
    pub fn members(&self, rank: Rank, group: Group) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.size(group)).map(move |number| match group {
            Group::Shards => Rank { shard: number, ..rank },
            Group::Among { stride, .. } => {
                Rank { shard: rank.shard + number * stride - rank.within(group) * stride, ..rank }
            }
            Group::Replicas => Rank { replica: number, ..rank },
            Group::Upstream => Rank { stage: rank.stage - 1 + number, ..rank },
            Group::Downstream => Rank { stage: rank.stage + number, ..rank },
        })
    }
}

/// One device's place in the [`Topology`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank {
    /// Its copy of the model.
    pub replica: usize,
    /// Its run of that copy's layers.
    pub stage: usize,
    /// Its slice of those layers.
    pub shard: usize,
}

impl Rank {
    /// Its number within a group.
    pub fn within(self, group: Group) -> usize {
        match group {
            Group::Shards => self.shard,
            Group::Among { count, stride } => self.shard / stride % count,
            Group::Replicas => self.replica,
            Group::Upstream => 1,
            Group::Downstream => 0,
        }
    }

    /// The rank from which it [receives](crate::Op::Receive).
    pub fn upstream(self) -> Self {
        Self { stage: self.stage - 1, ..self }
    }

    /// The rank to which it [sends](crate::Op::Send).
    pub fn downstream(self) -> Self {
        Self { stage: self.stage + 1, ..self }
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { replica, stage, shard } = self;
        match stage {
            0 => write!(f, "rank {shard} of replica {replica}"),
            _ => write!(f, "rank {shard} of stage {stage} of replica {replica}"),
        }
    }
}

/// The ranks that exchange something: a line of the grid, or two neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    /// The shards of one stage of one replica.
    Shards,
    /// Only `count` of those, which lie `stride` apart.
    Among { count: usize, stride: usize },
    /// The same shard and stage of every replica. Used only when they share their experts.
    Replicas,
    /// The same shard of the stage before, and the rank itself.
    Upstream,
    /// The rank itself, and the same shard of the next stage.
    Downstream,
}
