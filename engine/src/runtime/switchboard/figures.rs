//! Every replica's latest figures, which the leader also holds for the other hosts.

use std::sync::PoisonError;

use jumar_actors::Stats;

use super::Switchboard;
use crate::runtime::cluster::Frame;
use crate::runtime::transfer::Dock;

impl Switchboard {
    /// Changes a replica's figures, here and on the leader.
    pub(in crate::runtime) fn report(&self, replica: usize, change: impl FnOnce(&mut Stats)) {
        let mut stats = self.stats[replica].lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut stats);
        if !self.takes_requests() {
            for leader in self.links() {
                leader.send(Frame::Stats(replica, Box::new(stats.clone())));
            }
        }
    }

    /// Has the bundles whose time is over given up, and reports what has changed in the depots.
    pub(super) fn review_depots(&self) {
        for (replica, depot) in self.dock.iter().flat_map(Dock::review) {
            if self.stats[replica].lock().unwrap_or_else(PoisonError::into_inner).depot != depot {
                self.report(replica, |stats| stats.depot = depot);
            }
        }
    }

    pub(in crate::runtime) fn stats(&self) -> Vec<Stats> {
        self.stats[self.served.clone()]
            .iter()
            .map(|stats| stats.lock().unwrap_or_else(PoisonError::into_inner).clone())
            .collect()
    }
}
