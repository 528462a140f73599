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
        let peers = self.topology.members(rank, group);
        for peer in peers.clone() {
            self.send(rank, peer, rows.clone());
        }
        peers.map(|peer| self.receive(peer, rank)).collect()
    }

    pub(super) fn send(&self, from: Rank, to: Rank, rows: Matrix) {
        self.post.lock().unwrap_or_else(PoisonError::into_inner).queues.entry((from, to)).or_default().push_back(rows);
        self.delivered.notify_all();
    }

    pub(super) fn receive(&self, from: Rank, to: Rank) -> Result<Matrix> {
        let post = self.post.lock().unwrap_or_else(PoisonError::into_inner);
        let empty = |post: &mut Post| !post.aborted && post.queues.entry((from, to)).or_default().is_empty();
        let mut post = self.delivered.wait_while(post, empty).unwrap_or_else(PoisonError::into_inner);
        let rows = post.queues.entry((from, to)).or_default().pop_front();
        rows.ok_or_else(|| Error::Fault(format!("{from} never sent its rows")))
    }

    pub(super) fn abort(&self) {
        self.post.lock().unwrap_or_else(PoisonError::into_inner).aborted = true;
        self.delivered.notify_all();
    }
}
