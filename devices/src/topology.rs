//! How ranks are arranged.

use std::fmt;
use std::ops::Range;

/// A grid of ranks: `replicas` copies of the model, each split into `shards`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The tensor-parallel size.
    pub shards: usize,
    /// The data-parallel size, over all hosts.
    pub replicas: usize,
    /// Whole experts are dealt to all `shards * replicas` ranks, instead of each being split over a replica's shards.
    pub expert_parallel: bool,
    /// The replicas of this process.
    pub local_replicas: Range<usize>,
}

impl Topology {
    /// One rank.
    pub const SINGLE: Self = Self { shards: 1, replicas: 1, expert_parallel: false, local_replicas: 0..1 };

    /// Whether replicas exchange tokens, and so must step together.
    pub fn replicas_share_experts(&self) -> bool {
        self.expert_parallel && self.replicas > 1
    }

    /// The ranks of this process, in the order in which they take its devices.
    pub fn local_ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        let shards = self.shards;
        self.local_replicas.clone().flat_map(move |replica| (0..shards).map(move |shard| Rank { replica, shard }))
    }

    /// Where `rank` stands among [`Self::local_ranks`].
    pub fn local_index(&self, rank: Rank) -> usize {
        (rank.replica - self.local_replicas.start) * self.shards + rank.shard
    }

    /// The number of ranks in a group.
    pub fn size(&self, group: Group) -> usize {
        match group {
            Group::Shards => self.shards,
            Group::Replicas => self.replicas,
        }
    }
}

/// One device's place in the [`Topology`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank {
    /// Its copy of the model.
    pub replica: usize,
    /// Its slice of that copy.
    pub shard: usize,
}

impl Rank {
    /// Its number within a group.
    pub fn within(self, group: Group) -> usize {
        match group {
            Group::Shards => self.shard,
            Group::Replicas => self.replica,
        }
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of replica {}", self.shard, self.replica)
    }
}

/// The ranks that a collective joins: a row or a column of the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    /// The shards of one replica.
    Shards,
    /// The same shard of every replica. Used only when they share their experts.
    Replicas,
}
