//! Keeps replicas that share their experts on the same step, in the same shape.
//!
//! A replica with a step to run tells the others its [`Intent`] for the next round. Each of them answers with its own,
//! an empty step's if it has no work, and all launch when they have heard all. With no work there are no messages.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Demand;

/// What one replica will run in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intent {
    /// Who speaks.
    pub replica: usize,
    /// The number of the step, which is the same on all replicas.
    pub round: u64,
    /// What its step needs.
    pub demand: Demand,
    /// Whether it has streams, which the prefill of any replica would hold up.
    pub streams: bool,
    /// Whether its step has work for the tower, which the other replicas wait for.
    pub encodes: bool,
}

pub(super) struct Lockstep {
    /// How many step together, this one included.
    replicas: usize,
    /// By round and replica. A peer is at most one round ahead.
    heard: BTreeMap<u64, BTreeMap<usize, Demand>>,
    /// What each replica said last.
    latest: BTreeMap<usize, Intent>,
}

impl Lockstep {
    pub(super) fn new(replicas: usize) -> Self {
        Self { replicas, heard: BTreeMap::new(), latest: BTreeMap::new() }
    }

    pub(super) fn hear(&mut self, intent: Intent) {
        self.heard.entry(intent.round).or_default().insert(intent.replica, intent.demand);
        self.latest.insert(intent.replica, intent);
    }

    /// Whether any replica but `own` has streams.
    pub(super) fn peers_stream(&self, own: usize) -> bool {
        self.latest.values().any(|intent| intent.replica != own && intent.streams)
    }

    /// Whether any replica but `own` encodes a picture.
    pub(super) fn peers_encode(&self, own: usize) -> bool {
        self.latest.values().any(|intent| intent.replica != own && intent.encodes)
    }

    /// Whether a peer waits for an answer.
    pub(super) fn is_open(&self, round: u64) -> bool {
        self.heard.contains_key(&round)
    }

    /// Ends the round if all have spoken, with a demand that serves them all.
    pub(super) fn close(&mut self, round: u64) -> Option<Demand> {
        if self.heard.get(&round)?.len() < self.replicas {
            return None;
        }
        self.heard.remove(&round)?.into_values().reduce(Demand::max)
    }

    /// The replicas that have not spoken in a round.
    pub(super) fn silent(&self, round: u64) -> Vec<usize> {
        let has_spoken = |replica: &usize| self.heard.get(&round).is_some_and(|heard| heard.contains_key(replica));
        (0..self.replicas).filter(|replica| !has_spoken(replica)).collect()
    }
}
