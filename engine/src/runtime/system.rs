//! The engine's own thread: it starts the arbiters, waits for the end, and takes them down in order.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use actix::Arbiter;
use indicatif::{ProgressBar, ProgressStyle};
use jumar_actors::scheduler::Scheduler;
use jumar_actors::shell::Mailbox;
use jumar_devices::panic_text;

use super::porter::Porters;
use super::rank::{Assignment, Ready};
use super::replica;
use super::sizing::{self, Capacity};
use super::switchboard::Switchboard;
use crate::{Error, Result};

/// How long the steps in flight may take to end before the devices are given back.
const DRAIN: Duration = Duration::from_secs(2);
/// How long a shutdown waits in all. A device that has hung never lets its thread go, and is left to the process's end.
const PATIENCE: Duration = Duration::from_secs(6);

/// How often overdue masks and callers that have fallen behind are looked at.
const TICK: Duration = Duration::from_millis(50);

pub(super) struct System {
    /// Disconnects when the thread ends.
    alive: flume::Receiver<Result<Capacity>>,
    deadline: std::sync::OnceLock<Instant>,
}

impl System {
    /// Returns once every rank of every host is ready.
    pub(super) fn start(
        board: Arc<Switchboard>,
        ranks: Vec<Assignment>,
        schedulers: Vec<Mailbox<Scheduler>>,
    ) -> Result<(Self, Capacity)> {
        let (report, alive) = flume::bounded(1);
        let thread = std::thread::Builder::new().name("jumar-engine".to_owned());
        let run = move || actix::System::new().block_on(run(&board, ranks, schedulers, &report));
        thread.spawn(run).map_err(|error| Error::Startup(format!("cannot start the engine's thread: {error}")))?;
        let system = Self { alive, deadline: Default::default() };
        let lost = || Err(Error::Startup("the engine's thread ended while starting".to_owned()));
        let capacity = system.alive.recv().unwrap_or_else(|_| lost()).inspect_err(|_| system.join())?;
        Ok((system, capacity))
    }

    /// Waits for the thread, after the engine has been stopped.
    pub(super) fn join(&self) {
        _ = self.alive.recv_deadline(*self.deadline.get_or_init(|| Instant::now() + PATIENCE));
    }
}

async fn run(
    board: &Arc<Switchboard>,
    ranks: Vec<Assignment>,
    schedulers: Vec<Mailbox<Scheduler>>,
    report: &flume::Sender<Result<Capacity>>,
) {
    let weight_bytes = ranks.iter().map(Assignment::weight_bytes).sum::<usize>() as u64;
    let style = ProgressStyle::with_template("Loading weights {wide_bar} {bytes}/{total_bytes} ({eta})");
    let progress = ProgressBar::new(weight_bytes).with_style(style.expect("the template is valid"));
    let (rank_arbiters, starts): (Vec<_>, Vec<_>) = ranks.into_iter().map(|rank| spawn(board, rank, &progress)).unzip();
    let started = tokio::select! {
        biased;
        outcome = board.stopped() => Err(outcome.err().unwrap_or_else(|| "the cluster was shut down".to_owned())),
        ready = all_ready(starts) => Ok(ready),
    };
    progress.finish_and_clear();

    let mut replica_arbiters = Vec::new();
    _ = report.send(started.map_err(Error::Startup).map(|ready| {
        let first_ranks = ready.iter().filter(|ready| (ready.rank.stage, ready.rank.shard) == (0, 0));
        for (first_rank, mailbox) in first_ranks.zip(schedulers) {
            let own = ready.iter().filter(|ready| ready.rank.replica == first_rank.rank.replica);
            let porters = Porters(own.filter_map(|ready| ready.porter.clone()).collect());
            replica_arbiters.push(replica::start(board, first_rank, porters, mailbox));
        }
        log_capacity(board, &ready);
        ready[0].capacity.clone()
    }));

    let in_order = loop {
        match tokio::time::timeout(TICK, board.stopped()).await {
            Ok(outcome) => break outcome.is_ok(),
            Err(_elapsed) => board.tick(TICK),
        }
    };
    stop(replica_arbiters);
    let deadline = Instant::now() + DRAIN;
    while in_order && board.steps_in_flight.load(Acquire) > 0 && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    if let Some(trace) = &board.trace {
        trace.write();
    }
    for link in board.links() {
        link.flush(DRAIN);
    }
    board.backend.abort();
    stop(rank_arbiters);
}

fn log_capacity(board: &Switchboard, ready: &[Ready]) {
    let Switchboard { settings, topology, .. } = board;
    let footprint = board.backend.capabilities().footprint;
    let Ready { capacity, whole, .. } = &ready[0];
    capacity.log(whole, settings, footprint);
    for stage in topology.local_stages.clone() {
        let ranks = Vec::from_iter(ready.iter().filter(|ready| ready.rank.stage == stage));
        let weights = ranks.iter().map(|rank| rank.weight_bytes).sum::<usize>() / ranks.len();
        let whose = match (topology.stages, topology.shards * topology.replicas) {
            (1, 1) => String::new(),
            (1, _) => " per rank".to_owned(),
            _ => format!(" per rank of stage {stage}"),
        };
        capacity.log_memory(&whose, weights, &ranks[0].program, settings, footprint);
    }
    if let Some(tier) = capacity.tier {
        tracing::info!("Second tier: {}", sizing::describe_tier(tier, capacity.block_size, capacity.blocks));
    }
    if let Some(address) = board.dock.as_ref().and_then(|dock| dock.address) {
        tracing::info!("Decoders fetch their prompts from {address}");
    }
}

/// Starts a rank on an arbiter of its own. If it fails, it stops the engine and never reports.
fn spawn(board: &Arc<Switchboard>, rank: Assignment, progress: &ProgressBar) -> (Arbiter, flume::Receiver<Ready>) {
    let arbiter = Arbiter::new();
    let (sender, receiver) = flume::bounded(1);
    let board = board.clone();
    let progress = progress.clone();
    arbiter.spawn_fn(move || {
        let id = rank.rank;
        let start = actix::spawn(rank.start(board.clone(), progress));
        actix::spawn(async move {
            match start.await.map_err(tokio::task::JoinError::try_into_panic) {
                Ok(Ok(ready)) => _ = sender.send(ready),
                Ok(Err(error)) => board.fail(id, error),
                Err(Ok(panic)) => board.fail(id, format!("the start panicked: {}", panic_text(&*panic))),
                Err(Err(_cancelled)) => {}
            }
        });
    });
    (arbiter, receiver)
}

async fn all_ready(starts: Vec<flume::Receiver<Ready>>) -> Vec<Ready> {
    let mut ready = Vec::new();
    for start in starts {
        let Ok(rank) = start.into_recv_async().await else { return std::future::pending().await };
        ready.push(rank);
    }
    ready
}

fn stop(arbiters: Vec<Arbiter>) {
    for arbiter in &arbiters {
        _ = arbiter.stop();
    }
    for arbiter in arbiters {
        _ = arbiter.join();
    }
}
