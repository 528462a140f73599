//! What all threads of a rank share.

use std::sync::Arc;

use super::exchange::{Meeting, Seat};
use super::placement;
use super::post::Postbox;
use super::warm::Warmer;
use super::workers::Chores;
use crate::Group;
use crate::simd::Level;

pub(super) struct Crew {
    pub(super) level: Level,
    /// In each of its groups that has other ranks.
    seats: Vec<(Group, Seat)>,
    /// In any other group.
    alone: Seat,
    pub(super) postbox: Postbox,
    /// The CPUs of each worker.
    pub(super) places: Vec<Vec<usize>>,
    pub(super) warmer: Warmer,
}

impl Crew {
    pub(super) fn new(level: Level, places: Vec<Vec<usize>>, seats: Vec<(Group, Seat)>, postbox: Postbox) -> Arc<Self> {
        let alone = Seat { meeting: Meeting::new(1), index: 0 };
        Arc::new(Self { level, seats, alone, postbox, places, warmer: Warmer::new() })
    }

    /// Where the rank meets the others of a group on this host.
    pub(super) fn seat(&self, group: Group) -> &Seat {
        self.seats.iter().find(|(own, _)| *own == group).map_or(&self.alone, |(_, seat)| seat)
    }

    /// Where it meets the other shards of its stage.
    pub(super) fn shards(&self) -> &Seat {
        self.seat(Group::Shards)
    }

    /// Keeps the calling thread to the CPUs of the rank's workers.
    pub(super) fn join_node(&self) {
        placement::bind(&self.places.concat());
    }

    /// Tells the other ranks not to wait for this one any more.
    pub(super) fn leave(&self) {
        for (_, seat) in &self.seats {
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
