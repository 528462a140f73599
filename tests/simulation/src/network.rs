//! Virtual time, and the messages that are on their way.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use jumar_actors::{Failure, SequenceId, SubmissionId, Time, blocks, prefetcher, scheduler, stream};
use jumar_devices::Stream;

use crate::deployment::pick;

/// Something that happens at one moment. Replicas and ranks go by their index.
#[derive(Debug)]
pub enum Event {
    Scheduler(usize, scheduler::Message),
    Blocks(usize, blocks::Message),
    Stream(usize, Stream, stream::Message),
    Prefetcher(usize, prefetcher::Message),
    /// A queue of a rank's device gets on with its work.
    Device(usize, Stream),
    /// A rank's pause is over.
    Resume(usize),
    /// The scenario's request with this index is due.
    Arrival(usize),
    /// A client gives up on a sequence.
    Cancel(SequenceId, Failure),
    /// The caller of a submission to this replica falls behind.
    FallsBehind(usize, SubmissionId),
    /// It catches up.
    CatchesUp(usize, SubmissionId),
    /// The copy with this number, between a replica's devices and its host, is done.
    Copied(u64),
    /// A replica's fetch reaches its peer.
    Dial(usize, blocks::Fetch),
    /// A bundle of this replica may have had its time.
    Expiry(usize),
}

/// A path on which messages keep their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Callers { replica: usize },
    ToBlocks { replica: usize },
    FromBlocks { replica: usize },
    Peers { from: usize, to: usize },
    Jobs { rank: usize },
    Completions { rank: usize },
    Walks { rank: usize },
}

pub struct Network {
    pub now: Time,
    pub rng: Rng,
    /// By time, and then in order of posting.
    events: BTreeMap<(Time, u64), Event>,
    posted: u64,
    /// When the latest message on each link arrives.
    links: BTreeMap<Link, Time>,
    /// The usual longest delays, in nanoseconds. Either may dwarf the other.
    message_delay: u64,
    work_delay: u64,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let [message_delay, work_delay] = [(); 2].map(|()| pick(&mut rng, [500, 10_000, 200_000]));
        Self {
            now: Time::ZERO,
            rng,
            events: BTreeMap::new(),
            posted: 0,
            links: BTreeMap::new(),
            message_delay,
            work_delay,
        }
    }

    /// Moves the clock to the next event.
    pub fn pop(&mut self) -> Option<Event> {
        let ((time, _), event) = self.events.pop_first()?;
        self.now = time;
        Some(event)
    }

    pub fn at(&mut self, time: Time, event: Event) {
        self.posted += 1;
        self.events.insert((time.max(self.now), self.posted), event);
    }

    /// Sends a message that arrives after those before it on `link`.
    pub fn send(&mut self, link: Link, event: Event) {
        let due = self.after(self.message_delay);
        let due = *self.links.entry(link).and_modify(|latest| *latest = due.max(*latest)).or_insert(due);
        self.at(due, event);
    }

    /// Sends a message that may overtake any other.
    pub fn post(&mut self, event: Event) {
        let due = self.after(self.message_delay);
        self.at(due, event);
    }

    /// Lets a device work for a while before `event`.
    pub fn work(&mut self, event: Event) {
        let due = self.after(self.work_delay);
        self.at(due, event);
    }

    fn after(&mut self, usual: u64) -> Time {
        let longest = if self.rng.u8(..32) == 0 { 30 * usual } else { usual };
        self.now + Duration::from_nanos(self.rng.u64(..longest))
    }
}
