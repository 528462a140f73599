//! Every replica's latest figures, which the leader also holds for the other hosts.

use std::sync::PoisonError;

use jumar_actors::Stats;

use super::Switchboard;
use crate::runtime::cluster::Frame;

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

    pub(in crate::runtime) fn stats(&self) -> Vec<Stats> {
        self.stats[self.served.clone()]
            .iter()
            .map(|stats| stats.lock().unwrap_or_else(PoisonError::into_inner).clone())
            .collect()
    }
}
