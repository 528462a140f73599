//! The table of live sequences, between the callers' threads and the schedulers.
//!
//! A final update is sent by whoever removes the sequence's entry, so there is exactly one, even when a scheduler has
//! panicked or its host has vanished.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use dashmap::DashMap;
use flume::{Receiver, Sender};
use jumar_actors::{Failure, SequenceId, Update};

use crate::{Error, Result, SchedulingSettings};

type Reply = (usize, Update);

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
    replies: Sender<Reply>,
    choice: usize,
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

    /// Gives ids and a channel to a submission, unless the queue is full. Each choice must then be entered.
    pub(super) fn admit(&self, choices: usize) -> Result<(SequenceId, Sender<Reply>, Receiver<Reply>)> {
        let grown = |waiting: usize| (waiting < self.max_waiting).then_some(waiting + choices);
        if let Err(waiting) = self.waiting.fetch_update(Relaxed, Relaxed, grown) {
            return Err(Error::Overloaded(format!(
                "{waiting} requests are waiting already, and the limit is {}; try again shortly",
                self.max_waiting
            )));
        }
        let (sender, receiver) = flume::unbounded();
        Ok((SequenceId(self.next_id.fetch_add(choices as u64, Relaxed)), sender, receiver))
    }

    pub(super) fn enter(&self, id: SequenceId, choice: usize, replica: usize, replies: Sender<Reply>) {
        self.loads[replica].fetch_add(1, Relaxed);
        self.live.insert(id, Caller { replies, choice, replica, started: false });
    }

    pub(super) fn loads(&self) -> Vec<usize> {
        self.loads.iter().map(|load| load.load(Relaxed)).collect()
    }

    pub(super) fn replica_of(&self, id: SequenceId) -> Option<usize> {
        self.live.get(&id).map(|caller| caller.replica)
    }

    /// Passes an update on. Returns the sequence's replica if its caller has fallen too far behind.
    pub(super) fn deliver(&self, id: SequenceId, update: Update) -> Option<usize> {
        if update.is_final() {
            let (_, caller) = self.live.remove(&id)?;
            self.loads[caller.replica].fetch_sub(1, Relaxed);
            self.waiting.fetch_sub(usize::from(!caller.started), Relaxed);
            // A caller that has left needs no answer.
            _ = caller.replies.send((caller.choice, update));
            return None;
        }
        let mut caller = self.live.get_mut(&id)?;
        if !std::mem::replace(&mut caller.started, true) {
            self.waiting.fetch_sub(1, Relaxed);
        }
        _ = caller.replies.send((caller.choice, update));
        (caller.replies.len() > self.max_buffered).then_some(caller.replica)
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
    use jumar_devices::sampling::Sampled;

    use super::*;

    fn one_caller(max_waiting: usize, max_buffered_tokens: usize) -> (Callers, SequenceId, Receiver<Reply>) {
        let callers = Callers::new(2, &SchedulingSettings { max_waiting, max_buffered_tokens, ..Default::default() });
        let (id, sender, receiver) = callers.admit(1).unwrap();
        callers.enter(id, 0, 1, sender);
        (callers, id, receiver)
    }

    #[test]
    fn a_sequence_gets_one_final_update_however_many_are_sent() {
        let (callers, id, receiver) = one_caller(9, 9);
        callers.fail_all("dead");
        callers.deliver(id, Update::Failed(Failure::Cancelled));
        assert_eq!(Vec::from_iter(receiver), [(0, Update::Failed(Failure::Engine("dead".into())))]);
        assert_eq!(callers.loads(), [0, 0]);
    }

    #[test]
    fn a_full_queue_refuses_until_a_sequence_leaves_it() {
        let (callers, id, _receiver) = one_caller(1, 9);
        assert!(matches!(callers.admit(1), Err(Error::Overloaded(_))));
        callers.deliver(id, Update::Started { cached_tokens: 0, replica: 1 });
        assert!(callers.admit(1).is_ok());
    }

    #[test]
    fn a_caller_that_does_not_read_is_noticed() {
        let (callers, id, _receiver) = one_caller(9, 2);
        let token = Update::Token(Sampled { token: 7, logprobs: None }, None);
        assert_eq!([(); 3].map(|()| callers.deliver(id, token.clone())), [None, None, Some(1)]);
    }
}
