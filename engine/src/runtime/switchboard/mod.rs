//! What the engine's threads share, and the way to every scheduler and caller, on this host or another.

mod figures;
mod ranks;
mod rendezvous;
mod stopping;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use jumar_actors::scheduler::{Intent, Message, Scheduler};
use jumar_actors::shell::{self, Address, Mailbox};
use jumar_actors::stream::StreamActor;
use jumar_actors::{Failure, SequenceId, Stats, Submission, SubmissionId, Time, Update};
use jumar_devices::{Backend, Notices, Rank, Topology};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::callers::Callers;
use super::cluster::{Frame, Link, holding};
use super::masks::MaskThreads;
use super::outlet::Straggler;
use super::trace::Trace;
use super::transfer::Dock;
use crate::{Cluster, Result, Settings};

/// How long a rank waits for the others at each stage of the start. Hosts may load from very different disks.
const START_PATIENCE: Duration = Duration::from_secs(30 * 60);

/// How the engine ended: in order, or for a reason.
pub(super) type Outcome = Result<(), String>;

/// What the leader tells a scheduler about sequences that it has submitted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Order {
    Cancel(Range<SequenceId>, Failure),
    Pause(SubmissionId),
    Resume(SubmissionId),
}

pub(super) struct Switchboard {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) topology: Topology,
    pub(super) settings: Settings,
    /// The replicas that one host's callers share. Callers count them from the first of these.
    pub(super) served: Range<usize>,
    pub(super) callers: Callers,
    pub(super) masks: MaskThreads,
    /// If the engine has transfers.
    pub(super) dock: Option<Dock>,
    pub(super) trace: Option<Trace>,
    pub(super) epoch: Instant,
    /// To the leader, or from the leader to every other host.
    pub(super) links: OnceLock<Vec<Link>>,
    /// Steps that local ranks have been given and have not completed.
    pub(super) steps_in_flight: AtomicUsize,
    /// The callers that have fallen behind, whose submissions are paused.
    stragglers: Mutex<Vec<Straggler>>,
    notices: Notices,
    /// Of the replicas whose first stage is here.
    schedulers: Vec<Address<Scheduler>>,
    /// Of the local ranks.
    main_streams: Vec<OnceLock<Address<StreamActor>>>,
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
        let scheduled = topology.local_replicas.clone().filter(|_| topology.local_stages.start == 0);
        let (schedulers, mailboxes) = scheduled.map(|_| shell::address()).unzip();
        let serves_own = settings.parallel.cluster.as_ref().is_some_and(|cluster| cluster.serves_own);
        let served = if serves_own { topology.local_replicas.clone() } else { 0..topology.replicas };
        let epoch = Instant::now();
        let board = Self {
            backend,
            settings: settings.clone(),
            callers: Callers::new(served.len(), &settings.scheduling),
            served,
            masks: MaskThreads::start(settings.scheduling.mask_timeout)?,
            dock: settings.transfer.as_ref().map(|own| Dock::open(own, topology.local_replicas.clone())).transpose()?,
            trace: settings.execution.trace.as_deref().map(|path| Trace::create(path, epoch)).transpose()?,
            epoch,
            links: OnceLock::new(),
            steps_in_flight: AtomicUsize::new(0),
            stragglers: Mutex::default(),
            notices: Notices::new(START_PATIENCE),
            schedulers,
            main_streams: topology.local_ranks().map(|_| OnceLock::new()).collect(),
            stats: (0..topology.replicas).map(|_| Mutex::default()).collect(),
            outcome: OnceLock::new(),
            has_stopped: watch::Sender::new(false),
            topology,
        };
        Ok((Arc::new(board), mailboxes))
    }

    /// Whether the other hosts have their links to this one.
    pub(super) fn leads(&self) -> bool {
        self.topology.is_local(Rank::default())
    }

    /// Whether this host has callers. If not, its schedulers work for the leader's.
    pub(super) fn takes_requests(&self) -> bool {
        self.settings.parallel.cluster.as_ref().is_none_or(Cluster::takes_requests)
    }

    pub(super) fn links(&self) -> &[Link] {
        self.links.get().map_or(&[], Vec::as_slice)
    }

    /// The scheduler of a replica on this host.
    pub(super) fn scheduler(&self, replica: usize) -> Option<&Address<Scheduler>> {
        self.schedulers.get(replica.checked_sub(self.topology.local_replicas.start)?)
    }

    /// Sends a message to the scheduler of a replica on this host.
    pub(super) fn tell(&self, replica: usize, message: Message) {
        self.scheduler(replica).expect("the replica is on this host").send(message);
    }

    /// Sends requests to a scheduler, wherever it is.
    pub(super) fn submit(&self, replica: usize, submission: Submission) {
        match self.link_to_scheduler(replica) {
            Some(link) => link.submit(replica, submission),
            None => self.tell(replica, Message::Submit(submission)),
        }
    }

    /// Sends an order to a scheduler, wherever it is.
    pub(super) fn order(&self, replica: usize, order: Order) {
        match (self.link_to_scheduler(replica), order) {
            (Some(link), order) => link.send(Frame::Order(replica, order)),
            (None, Order::Cancel(sequences, failure)) => self.tell(replica, Message::Cancel(sequences, failure)),
            (None, Order::Pause(submission)) => self.tell(replica, Message::Pause(submission)),
            (None, Order::Resume(submission)) => self.tell(replica, Message::Resume(submission)),
        }
    }

    /// Sends an order to every scheduler, since a submission may be spread over all.
    pub(super) fn order_all(&self, order: &Order) {
        for replica in self.served.clone() {
            self.order(replica, order.clone());
        }
    }

    /// None for a rank of this host. A follower's one link leads to all the others, as the leader relays.
    pub(super) fn link_to(&self, rank: Rank) -> Option<&Link> {
        let leads_there = |link: &&Link| !self.leads() || link.holding.contains(&holding::number(&self.topology, rank));
        self.links().iter().find(leads_there).filter(|_| !self.topology.is_local(rank))
    }

    fn link_to_scheduler(&self, replica: usize) -> Option<&Link> {
        self.link_to(Rank { replica, ..Rank::default() })
    }

    /// Gives an intent to every other replica's scheduler. It came over a link, or `from` this host.
    pub(super) fn announce(&self, intent: Intent, from: Option<&Link>) {
        let others = self.topology.local_replicas.clone().filter(|&replica| replica != intent.replica);
        for scheduler in others.filter_map(|replica| self.scheduler(replica)) {
            scheduler.send(Message::Intent(intent));
        }
        for link in self.links_but(from) {
            link.send(Frame::Intent(intent));
        }
    }

    /// The links over which something that came `from` one of them, or from this host, has yet to go.
    fn links_but(&self, from: Option<&Link>) -> impl Iterator<Item = &Link> {
        self.links().iter().filter(move |&link| from.is_none_or(|from| !std::ptr::eq(link, from)))
    }

    pub(super) fn notify(&self, updates: Vec<(SequenceId, Update)>) {
        if let [leader] = self.links()
            && !self.takes_requests()
        {
            leader.send(Frame::Updates(updates));
            return;
        }
        for (id, mut update) in updates {
            if let Update::Started { replica, .. } = &mut update {
                *replica -= self.served.start;
            }
            if let Some(straggler) = self.callers.deliver(id, update) {
                // Under the lock, so that no earlier pause of the same submission is ended after this one has begun.
                let mut stragglers = self.stragglers();
                self.order_all(&straggler.pause());
                stragglers.push(straggler);
            }
        }
    }

    /// Calls `ring` on this arbiter once `time` has come.
    pub(super) fn set_alarm(&self, time: Time, ring: impl FnOnce() + 'static) {
        let epoch = self.epoch;
        actix::spawn(async move {
            tokio::time::sleep(time.saturating_sub(epoch.elapsed())).await;
            ring();
        });
    }

    /// Sees to what only the clock can settle, now that `passed` has gone by since the last call.
    pub(super) fn tick(&self, passed: Duration) {
        self.masks.tick(passed);
        self.review_depots();
        self.stragglers().retain_mut(|straggler| {
            let Some(orders) = straggler.review(passed) else { return true };
            for order in &orders {
                self.order_all(order);
            }
            false
        });
    }

    fn stragglers(&self) -> MutexGuard<'_, Vec<Straggler>> {
        self.stragglers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
