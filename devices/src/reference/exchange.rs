//! Where reference ranks hand one another their rows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Condvar, Mutex, PoisonError};

use super::ops::Matrix;
use crate::{Error, Group, Rank, Result, Topology};

pub(super) struct Exchange {
    topology: Topology,
    post: Mutex<Post>,
    delivered: Condvar,
}

#[derive(Default)]
struct Post {
    /// A queue for each (sender, receiver).
    queues: BTreeMap<(Rank, Rank), VecDeque<Matrix>>,
    aborted: bool,
}

impl Exchange {
    pub(super) fn new(topology: Topology) -> Self {
        Self { topology, post: Mutex::default(), delivered: Condvar::new() }
    }

    /// Gives `rows` to every rank of the group, and returns theirs in rank order.
    pub(super) fn share(&self, rank: Rank, group: Group, rows: &Matrix) -> Result<Vec<Matrix>> {
        let peers = (0..self.topology.size(group)).map(|number| match group {
            Group::Shards => Rank { shard: number, ..rank },
            Group::Replicas => Rank { replica: number, ..rank },
        });
        let mut post = self.post.lock().unwrap_or_else(PoisonError::into_inner);
        for peer in peers.clone() {
            post.queues.entry((rank, peer)).or_default().push_back(rows.clone());
        }
        self.delivered.notify_all();
        let mut all = Vec::new();
        for peer in peers {
            let empty = |post: &mut Post| !post.aborted && post.queues.entry((peer, rank)).or_default().is_empty();
            post = self.delivered.wait_while(post, empty).unwrap_or_else(PoisonError::into_inner);
            let rows = post.queues.entry((peer, rank)).or_default().pop_front();
            all.push(rows.ok_or_else(|| Error::Fault(format!("{peer} never joined a collective")))?);
        }
        Ok(all)
    }

    pub(super) fn abort(&self) {
        self.post.lock().unwrap_or_else(PoisonError::into_inner).aborted = true;
        self.delivered.notify_all();
    }
}
