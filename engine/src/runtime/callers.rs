//! The table of live sequences, between the callers' threads and the schedulers.
//!
//! A final update is sent by whoever removes the sequence's entry, so there is exactly one, even when a scheduler has
//! panicked or its host has vanished.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use dashmap::DashMap;
use flume::Receiver;
use jumar_actors::{Failure, SequenceId, Update};

use super::outlet::{Outlet, Reply, Straggler};
use crate::{Error, Result, SchedulingSettings};

pub(super) struct Callers {
    live: DashMap<SequenceId, Caller>,
    next_id: AtomicU64,
    /// Live sequences that have not left the queue yet.
    waiting: AtomicUsize,
    /// Live sequences by replica. Unlike the schedulers' figures, it counts a request the moment that it is placed.
    loads: Vec<AtomicUsize>,
    max_waiting: usize,
    max_buffered: usize,
}

struct Caller {
    outlet: Arc<Outlet>,
    replica: usize,
    started: bool,
}

impl Callers {
    pub(super) fn new(replicas: usize, settings: &SchedulingSettings) -> Self {
        Self {
            live: DashMap::new(),
            next_id: AtomicU64::new(0),
            waiting: AtomicUsize::new(0),
            loads: (0..replicas).map(|_| AtomicUsize::new(0)).collect(),
            max_waiting: settings.max_waiting,
            max_buffered: settings.max_buffered_tokens,
        }
    }

    /// Gives ids and a channel to a submission, if the queue has room for all its choices. Each must then be entered.
    pub(super) fn admit(&self, choices: usize) -> Result<(Arc<Outlet>, Receiver<Reply>)> {
        let limit = self.max_waiting;
        if choices > limit {
            let problem = format!("adds up to {choices} choices, and the queue holds {limit} (--max-num-queued-reqs)");
            return Err(Error::invalid("n", problem));
        }
        let grown = |waiting: usize| (choices <= limit - waiting).then(|| waiting + choices);
        if let Err(waiting) = self.waiting.fetch_update(Relaxed, Relaxed, grown) {
            return Err(Error::Overloaded(format!(
                "{waiting} sequences are waiting already, and {choices} more would pass the limit of {limit}; try again \
                 shortly"
            )));
        }
        let first = SequenceId(self.next_id.fetch_add(choices as u64, Relaxed));
        Ok(Outlet::open(first..first.after(choices), self.max_buffered))
    }

    pub(super) fn enter(&self, id: SequenceId, replica: usize, outlet: Arc<Outlet>) {
        self.loads[replica].fetch_add(1, Relaxed);
        self.live.insert(id, Caller { outlet, replica, started: false });
    }

    pub(super) fn loads(&self) -> Vec<usize> {
        self.loads.iter().map(|load| load.load(Relaxed)).collect()
    }

    pub(super) fn replica_of(&self, id: SequenceId) -> Option<usize> {
        self.live.get(&id).map(|caller| caller.replica)
    }

    /// Passes an update on, and says so if its caller has just fallen behind.
    pub(super) fn deliver(&self, id: SequenceId, update: Update) -> Option<Straggler> {
        if update.is_final() {
            let (_, caller) = self.live.remove(&id)?;
            self.loads[caller.replica].fetch_sub(1, Relaxed);
            self.waiting.fetch_sub(usize::from(!caller.started), Relaxed);
            return caller.outlet.send(id, update);
        }
        let mut caller = self.live.get_mut(&id)?;
        if !std::mem::replace(&mut caller.started, true) {
            self.waiting.fetch_sub(1, Relaxed);
        }
        caller.outlet.send(id, update)
    }

    pub(super) fn fail_all(&self, reason: &str) {
        let ids: Vec<SequenceId> = self.live.iter().map(|entry| *entry.key()).collect();
        for id in ids {
            self.deliver(id, Update::Failed(Failure::Engine(reason.to_owned())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_caller(max_waiting: usize) -> (Callers, SequenceId, Receiver<Reply>) {
        let callers = Callers::new(2, &SchedulingSettings { max_waiting, ..Default::default() });
        let (outlet, receiver) = callers.admit(1).unwrap();
        let id = outlet.ids.start;
        callers.enter(id, 1, outlet);
        (callers, id, receiver)
    }

    #[test]
    fn a_sequence_gets_one_final_update_however_many_are_sent() {
        let (callers, id, receiver) = one_caller(9);
        callers.fail_all("dead");
        callers.deliver(id, Update::Failed(Failure::Cancelled));
        assert_eq!(Vec::from_iter(receiver), [(0, Update::Failed(Failure::Engine("dead".into())))]);
        assert_eq!(callers.loads(), [0, 0]);
    }

    #[test]
    fn the_queue_never_passes_its_limit() {
        let (callers, id, _receiver) = one_caller(3);
        assert!(matches!(callers.admit(4), Err(Error::InvalidRequest { field: "n", .. })));
        assert!(matches!(callers.admit(3), Err(Error::Overloaded(_))));
        callers.deliver(id, Update::Started { cached_tokens: 0, replica: 1 });
        assert!(callers.admit(3).is_ok());
    }
}
