//! What all threads of a rank share.

use std::sync::Arc;

use super::exchange::Seat;
use super::placement;
use super::post::Postbox;
use super::warm::Warmer;
use super::workers::Chores;
use crate::simd::Level;

pub(super) struct Crew {
    pub(super) level: Level,
    pub(super) shards: Seat,
    pub(super) replicas: Seat,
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
        postbox: Postbox,
    ) -> Arc<Self> {
        Arc::new(Self { level, shards, replicas, postbox, places, warmer: Warmer::new() })
    }

    /// Keeps the calling thread to the CPUs of the rank's workers.
    pub(super) fn join_node(&self) {
        placement::bind(&self.places.concat());
    }

    /// Tells the other ranks not to wait for this one any more.
    pub(super) fn leave(&self) {
        self.shards.meeting.abandon();
        self.replicas.meeting.abandon();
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
