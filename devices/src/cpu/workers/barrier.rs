//! Where the ranks of a group meet.

use super::OwnCacheLine;
use super::bell::Bell;
use super::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A reusable barrier that can be given up.
pub(in crate::cpu) struct Barrier {
    parties: usize,
    /// Arrivals ever. Round `n` is over when it reaches `(n + 1) * parties`.
    arrivals: OwnCacheLine<AtomicUsize>,
    abandoned: AtomicBool,
    bell: Bell,
}

impl Barrier {
    pub(in crate::cpu) fn new(parties: usize) -> Self {
        Self { parties, arrivals: OwnCacheLine::default(), abandoned: AtomicBool::new(false), bell: Bell::default() }
    }

    /// Waits for all parties, whose earlier writes are then visible. False if the barrier was abandoned first.
    #[must_use]
    pub(in crate::cpu) fn wait(&self) -> bool {
        if self.abandoned.load(Ordering::Acquire) {
            return false;
        }
        let arrivals = self.arrivals.0.fetch_add(1, Ordering::AcqRel) + 1;
        let goal = arrivals.next_multiple_of(self.parties);
        if arrivals == goal {
            self.bell.ring();
        }
        let complete = || self.arrivals.0.load(Ordering::Acquire) >= goal;
        self.bell.wait(|| complete() || self.abandoned.load(Ordering::Acquire), || false);
        complete()
    }

    /// Fails every wait, now and later, that is not complete.
    pub(in crate::cpu) fn abandon(&self) {
        self.abandoned.store(true, Ordering::Release);
        self.bell.ring();
    }
}
