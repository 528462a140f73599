//! What all threads of a rank share.

use std::sync::Arc;

use super::exchange::Seat;
use super::placement;
use super::post::Postbox;
use super::warm::Warmer;
use super::workers::Chores;
use crate::Group;
use crate::simd::Level;

pub(super) struct Crew {
    pub(super) level: Level,
    pub(super) shards: Seat,
    pub(super) replicas: Seat,
    /// In the groups that have only some of the shards.
    parts: Vec<(Group, Seat)>,
    pub(super) postbox: Postbox,
    /// The CPUs of each worker.
    pub(super) places: Vec<Vec<usize>>,
    pub(super) warmer: Warmer,
}

impl Crew {
    pub(super) fn new(
        level: Level,
        places: Vec<Vec<usize>>,
        shards: Seat,
        replicas: Seat,
        parts: Vec<(Group, Seat)>,
        postbox: Postbox,
    ) -> Arc<Self> {
        Arc::new(Self { level, shards, replicas, parts, postbox, places, warmer: Warmer::new() })
    }

    /// Where the rank meets the others of a group on this host.
    pub(super) fn seat(&self, group: Group) -> &Seat {
        match self.parts.iter().find(|(part, _)| *part == group) {
            Some((_, seat)) => seat,
            None if group == Group::Shards => &self.shards,
            None => &self.replicas,
        }
    }

    /// Keeps the calling thread to the CPUs of the rank's workers.
    pub(super) fn join_node(&self) {
        placement::bind(&self.places.concat());
    }

    /// Tells the other ranks not to wait for this one any more.
    pub(super) fn leave(&self) {
        self.shards.meeting.abandon();
        self.replicas.meeting.abandon();
        for (_, seat) in &self.parts {
            seat.meeting.abandon();
        }
        self.postbox.leave();
    }
}

impl Chores for Crew {
    fn settle(&self, worker: usize) {
        placement::bind(&self.places[worker]);
    }

    fn idle(&self) -> bool {
        self.warmer.warm()
    }
}
