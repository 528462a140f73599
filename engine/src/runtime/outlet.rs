//! The channel to one submission's caller, and what happens when the caller falls behind.
//!
//! The engine can make tokens faster than a healthy caller reads them. So a full buffer only pauses the submission, and
//! the caller is cut off only if it then hardly reads at all.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use flume::{Receiver, Sender};
use jumar_actors::{Failure, SequenceId, SubmissionId, Update};
use jumar_devices::TokenId;
use jumar_devices::sampling::{Logprobs, Sampled};

use super::switchboard::Order;

/// A caller that has fallen behind has this long to read each quarter of its buffer. Its blocks are idle meanwhile.
const GRACE: Duration = Duration::from_secs(5);

/// An update, with its choice.
pub(super) type Reply = (usize, Update);

/// The live sequences of a submission share it, so the channel closes after the last final update.
pub(super) struct Outlet {
    pub(super) ids: Range<SequenceId>,
    replies: Sender<Reply>,
    /// The most that may be unread, in tokens without log-probabilities.
    limit: usize,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    /// Of the updates that were in the channel at the last look, oldest first.
    sizes: VecDeque<usize>,
    sent: usize,
    read: usize,
    /// A [`Straggler`] is watching it.
    is_behind: bool,
}

impl Outlet {
    pub(super) fn open(ids: Range<SequenceId>, limit: usize) -> (Arc<Self>, Receiver<Reply>) {
        let (replies, receiver) = flume::unbounded();
        (Arc::new(Self { ids, replies, limit, backlog: Mutex::default() }), receiver)
    }

    pub(super) fn submission(&self) -> SubmissionId {
        SubmissionId(self.ids.start.0)
    }

    /// Passes an update on, and says so if the caller has just fallen behind.
    pub(super) fn send(self: &Arc<Self>, id: SequenceId, update: Update) -> Option<Straggler> {
        let mut backlog = self.backlog();
        let size = size(&update);
        backlog.sizes.push_back(size);
        backlog.sent += size;
        // A caller that has left needs no answer.
        self.replies.send(((id.0 - self.ids.start.0) as usize, update)).ok()?;
        if backlog.is_behind || backlog.sent - backlog.read <= self.limit {
            return None;
        }
        backlog.is_behind = true;
        let outlet = Arc::downgrade(self);
        Some(Straggler { outlet, submission: self.submission(), read: backlog.read, waited: Duration::ZERO })
    }

    /// The backlog, less what has been read since the last look.
    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        let mut backlog = self.backlog.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = backlog.sizes.len().saturating_sub(self.replies.len());
        backlog.read += backlog.sizes.drain(..taken).sum::<usize>();
        backlog
    }
}

/// The memory that an update holds, in units of one that carries a bare token.
fn size(update: &Update) -> usize {
    let scores = |sampled: &Sampled| {
        let bytes = |logprobs: &Logprobs| size_of::<Logprobs>() + logprobs.top.capacity() * size_of::<(TokenId, f32)>();
        sampled.logprobs.as_deref().map_or(0, bytes)
    };
    let on_the_heap = match update {
        Update::Started { .. } | Update::Failed(_) => 0,
        Update::Token(sampled, _) => scores(sampled),
        Update::Pooled(row) => size_of_val(&row[..]),
        Update::PromptScores(all) => all.iter().map(|sampled| size_of::<Sampled>() + scores(sampled)).sum(),
    };
    1 + on_the_heap.div_ceil(size_of::<Reply>())
}

/// Watches a caller that has fallen behind.
pub(super) struct Straggler {
    outlet: Weak<Outlet>,
    submission: SubmissionId,
    /// What it had read when it last made progress.
    read: usize,
    /// The time since then.
    waited: Duration,
}

impl Straggler {
    pub(super) fn pause(&self) -> Order {
        Order::Pause(self.submission)
    }

    /// Looks again after `passed`. Once the matter is settled, gives what the schedulers must be told.
    pub(super) fn review(&mut self, passed: Duration) -> Option<Vec<Order>> {
        let resume = Order::Resume(self.submission);
        let Some(outlet) = self.outlet.upgrade() else { return Some(vec![resume]) };
        let mut backlog = outlet.backlog();
        let quarter = outlet.limit.div_ceil(4);
        if backlog.sent - backlog.read <= outlet.limit - quarter {
            backlog.is_behind = false;
            return Some(vec![resume]);
        }
        self.waited += passed;
        if backlog.read - self.read >= quarter.max(1) {
            self.read = backlog.read;
            self.waited = Duration::ZERO;
        }
        (self.waited > GRACE).then(|| vec![Order::Cancel(outlet.ids.clone(), Failure::Stalled), resume])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: SequenceId = SequenceId(7);

    fn token(alternatives: Option<usize>) -> Update {
        let logprobs =
            alternatives.map(|count| Box::new(Logprobs { chosen: 0.0, rank: 1, top: vec![(0, 0.0); count] }));
        Update::Token(Sampled { token: 7, logprobs }, None)
    }

    /// An outlet with a limit of 8, and 16 tokens in it.
    fn overfull() -> (Arc<Outlet>, Receiver<Reply>, Straggler) {
        let (outlet, receiver) = Outlet::open(ID.alone(), 8);
        let mut stragglers: Vec<_> = (0..16).filter_map(|_| outlet.send(ID, token(None))).collect();
        assert_eq!(stragglers.len(), 1);
        (outlet, receiver, stragglers.remove(0))
    }

    #[test]
    fn a_caller_that_keeps_reading_is_resumed_however_long_it_takes() {
        let (outlet, receiver, mut straggler) = overfull();
        let verdicts = [(); 5].map(|()| {
            receiver.iter().take(2).for_each(drop);
            straggler.review(GRACE)
        });
        assert_eq!(verdicts, [None, None, None, None, Some(vec![Order::Resume(outlet.submission())])]);
    }

    #[test]
    fn a_caller_that_hardly_reads_is_cut_off() {
        let (outlet, receiver, mut straggler) = overfull();
        assert_eq!(straggler.review(GRACE), None);
        receiver.recv().unwrap();
        let orders = vec![Order::Cancel(ID.alone(), Failure::Stalled), Order::Resume(outlet.submission())];
        assert_eq!(straggler.review(GRACE), Some(orders));
    }

    #[test]
    fn log_probabilities_and_scores_count_by_their_memory() {
        let Update::Token(scored, _) = token(Some(20)) else { unreachable!() };
        assert_eq!(size(&token(None)), 1);
        assert!(size(&token(Some(20))) * size_of::<Reply>() > 20 * 8);
        assert!(size(&Update::PromptScores(vec![scored; 100])) * size_of::<Reply>() > 100 * 20 * 8);
    }
}
