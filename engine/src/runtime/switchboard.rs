//! What the engine's threads share: the way to every scheduler and caller, on this host or another, and whether the
//! engine still runs. The first reason to stop wins, and reaches everyone.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use jumar_actors::scheduler::{Intent, Message, Scheduler};
use jumar_actors::shell::{self, Address, Mailbox};
use jumar_actors::{Failure, SequenceId, Stats, Update};
use jumar_devices::{Backend, Notices, Rank, Rendezvous, Topology};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::callers::Callers;
use super::cluster::{Frame, Link};
use super::trace::{Trace, Track};
use crate::{Error, Result, Settings};

/// How long a rank waits for the others at each stage of the start. Hosts may load from very different disks.
const START_PATIENCE: Duration = Duration::from_secs(30 * 60);

/// How the engine ended: in order, or for a reason.
pub(super) type Outcome = Result<(), String>;

pub(super) struct Switchboard {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) topology: Topology,
    pub(super) settings: Settings,
    pub(super) callers: Callers,
    pub(super) trace: Option<Trace>,
    pub(super) epoch: Instant,
    /// To the leader, or from the leader to every other host.
    pub(super) links: OnceLock<Vec<Link>>,
    /// Steps that local ranks have been given and have not completed.
    pub(super) steps_in_flight: AtomicUsize,
    notices: Notices,
    /// Of the local replicas.
    schedulers: Vec<Address<Scheduler>>,
    /// Of all replicas.
    stats: Vec<Mutex<Stats>>,
    outcome: OnceLock<Outcome>,
    has_stopped: watch::Sender<bool>,
}

impl Switchboard {
    /// Also gives the mailboxes of the local replicas' schedulers.
    pub(super) fn new(
        backend: Arc<dyn Backend>,
        topology: Topology,
        settings: &Settings,
    ) -> Result<(Arc<Self>, Vec<Mailbox<Scheduler>>)> {
        let (schedulers, mailboxes) = topology.local_replicas.clone().map(|_| shell::address()).unzip();
        let epoch = Instant::now();
        let board = Self {
            backend,
            settings: settings.clone(),
            callers: Callers::new(topology.replicas, &settings.scheduling),
            trace: settings.execution.trace.as_deref().map(|path| Trace::create(path, epoch)).transpose()?,
            epoch,
            links: OnceLock::new(),
            steps_in_flight: AtomicUsize::new(0),
            notices: Notices::new(START_PATIENCE),
            schedulers,
            stats: (0..topology.replicas).map(|_| Mutex::default()).collect(),
            outcome: OnceLock::new(),
            has_stopped: watch::Sender::new(false),
            topology,
        };
        Ok((Arc::new(board), mailboxes))
    }

    /// Whether this host takes the requests.
    pub(super) fn leads(&self) -> bool {
        self.topology.local_replicas.start == 0
    }

    pub(super) fn links(&self) -> &[Link] {
        self.links.get().map_or(&[], Vec::as_slice)
    }

    /// The scheduler of a replica on this host.
    pub(super) fn scheduler(&self, replica: usize) -> Option<&Address<Scheduler>> {
        self.schedulers.get(replica.checked_sub(self.topology.local_replicas.start)?)
    }

    /// Sends a submission or a cancel to a scheduler, wherever it is.
    pub(super) fn tell(&self, replica: usize, message: Message) {
        if let Some(scheduler) = self.scheduler(replica) {
            scheduler.send(message);
        } else if let Some(link) = self.links().iter().find(|link| link.replicas.contains(&replica)) {
            link.forward(replica, message);
        }
    }

    /// Gives an intent to every other replica's scheduler.
    pub(super) fn announce(&self, intent: Intent) {
        let others = self.topology.local_replicas.clone().filter(|&replica| replica != intent.replica);
        others.for_each(|replica| self.tell(replica, Message::Intent(intent)));
        for link in self.links().iter().filter(|link| !link.replicas.contains(&intent.replica)) {
            // A follower's one link leads to every replica but its own, so it never sends back what came from there.
            if self.leads() || self.scheduler(intent.replica).is_some() {
                link.send(Frame::Intent(intent));
            }
        }
    }

    pub(super) fn notify(&self, updates: Vec<(SequenceId, Update)>) {
        if let [leader] = self.links()
            && !self.leads()
        {
            return leader.send(Frame::Updates(updates));
        }
        for (id, update) in updates {
            if let Some(replica) = self.callers.deliver(id, update) {
                self.tell(replica, Message::Cancel(id, Failure::Stalled));
            }
        }
    }

    /// Changes a replica's figures, here and on the leader.
    pub(super) fn report(&self, replica: usize, change: impl FnOnce(&mut Stats)) {
        let mut stats = self.stats[replica].lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut stats);
        if !self.leads() {
            self.links().iter().for_each(|leader| leader.send(Frame::Stats(replica, Box::new(stats.clone()))));
        }
    }

    pub(super) fn stats(&self) -> Vec<Stats> {
        self.stats.iter().map(|stats| stats.lock().unwrap_or_else(PoisonError::into_inner).clone()).collect()
    }

    /// Puts up a notice that came over a link, or from this host, and passes it on to the hosts that lack it.
    pub(super) fn spread(&self, key: &str, notice: Vec<u8>, from: Option<&Link>) {
        let others = self.links().iter().filter(|&link| from.is_none_or(|from| !std::ptr::eq(link, from)));
        others.for_each(|link| link.send(Frame::Notice(key.to_owned(), notice.clone())));
        self.notices.publish(key, notice);
    }

    /// Waits until every rank of every host has said its piece on `topic`, and returns them all.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(&self, topic: &str, rank: Rank, piece: &T) -> Result<Vec<T>> {
        let key = |rank: Rank| format!("{topic} of {rank}");
        let garbled = |error| Error::Startup(format!("the ranks could not agree on {topic}: {error}"));
        self.publish(&key(rank), serde_json::to_vec(piece).map_err(garbled)?);
        let everyone = Topology { local_replicas: 0..self.topology.replicas, ..self.topology.clone() }.local_ranks();
        everyone.map(|rank| serde_json::from_slice(&self.fetch(&key(rank))?).map_err(garbled)).collect()
    }

    /// Stops the engine on every host, unless it has stopped already.
    pub(super) fn stop(&self, outcome: Outcome) {
        if self.outcome.set(outcome.clone()).is_err() {
            return;
        }
        let reason = reason(&outcome);
        self.notices.close(reason);
        self.schedulers.iter().for_each(|scheduler| scheduler.send(Message::Stop(reason.to_owned())));
        self.callers.fail_all(reason);
        self.links().iter().for_each(|link| link.send(Frame::Stop(outcome.clone())));
        self.has_stopped.send_replace(true);
    }

    /// Stops the engine because of what happened on a rank.
    pub(super) fn fail(&self, rank: Rank, error: impl std::fmt::Display) {
        let alone = self.topology.shards * self.topology.replicas == 1;
        self.stop(Err(if alone { error.to_string() } else { format!("{rank}: {error}") }));
    }

    pub(super) fn stop_reason(&self) -> Option<&str> {
        self.outcome.get().map(reason)
    }

    pub(super) async fn stopped(&self) -> Outcome {
        // The sender is `self`'s own, so the wait cannot fail.
        _ = self.has_stopped.subscribe().wait_for(|&has_stopped| has_stopped).await;
        self.outcome.get().cloned().unwrap_or(Ok(()))
    }

    /// What the shell of one actor reports to.
    pub(super) fn host(self: &Arc<Self>, rank: Rank, track: Track) -> impl shell::Host + use<> {
        Host { board: self.clone(), rank, track }
    }
}

fn reason(outcome: &Outcome) -> &str {
    outcome.as_ref().err().map_or("the engine was shut down", String::as_str)
}

impl Rendezvous for Switchboard {
    fn publish(&self, key: &str, notice: Vec<u8>) {
        self.spread(key, notice, None);
    }

    fn fetch(&self, key: &str) -> jumar_devices::Result<Vec<u8>> {
        self.notices.fetch(key)
    }
}

struct Host {
    board: Arc<Switchboard>,
    rank: Rank,
    track: Track,
}

impl shell::Host for Host {
    fn epoch(&self) -> Instant {
        self.board.epoch
    }

    fn handled(&self, span: Range<Instant>) {
        if let Some(trace) = &self.board.trace {
            trace.message(self.rank, self.track, span);
        }
    }

    fn panicked(&self, message: &str) {
        self.board.fail(self.rank, format!("the {} panicked: {message}. This is a bug in Jumar", self.track));
    }
}
