//! The running engine, in tokens: it starts the devices and the actors, and carries requests to them.
//!
//! The actix System lives on a thread of the engine's own, so callers may use any runtime or none. Each rank's streams
//! and Prefetcher share an arbiter, and each replica's scheduler and BlockManager share another.

pub(crate) mod backend;
mod balancer;
mod callers;
pub(crate) mod cluster;
mod doctor;
mod errands;
mod grid;
pub(crate) mod idle;
mod masks;
mod outlet;
mod porter;
mod rank;
pub(crate) mod replica;
pub(crate) mod sizing;
mod switchboard;
mod system;
#[cfg(test)]
mod tests;
mod trace;
pub(crate) mod transfer;

use std::iter::zip;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use jumar_actors::grammar::Grammar;
use jumar_actors::{Failure, Request, SequenceId, Stats, Submission, Update};
use jumar_devices::{Backend, Graph, WeightSource};

use self::balancer::Balancer;
pub use self::doctor::{Diagnosis, doctor};
pub(crate) use self::grid::{leave_idle_cluster, topology, topology_for};
use self::rank::Assignment;
use self::sizing::Capacity;
use self::switchboard::{Order, Switchboard};
use self::system::System;
use self::transfer::{ModelId, Transfers};
use crate::compile::Compiler;
use crate::{Error, Result, Settings};

/// Compiles a grammar again from its source, for a request that comes from another host.
pub(crate) type GrammarCompiler = Arc<dyn Fn(&str) -> Result<Arc<dyn Grammar>> + Send + Sync>;

/// What a host needs of its tokenizer to work with other hosts. The functions may wait for it to be parsed.
pub struct ClusterText {
    /// A short name for what the tokens mean, since a grammar is compiled on the host that runs it.
    pub(crate) fingerprint: Box<dyn Fn() -> Result<String>>,
    pub(crate) grammars: GrammarCompiler,
}

/// A running engine. Dropping it shuts it down.
pub struct Runtime {
    board: Arc<Switchboard>,
    system: System,
    capacity: Capacity,
    balancer: Mutex<Balancer>,
    transfers: Option<Transfers>,
}

impl Runtime {
    /// Opens the devices and loads the model, whose own limit on a sequence's tokens is `context`. Blocks.
    pub(crate) fn start(
        graph: &Graph,
        weights: Arc<dyn WeightSource>,
        context: usize,
        settings: &Settings,
        text: Option<ClusterText>,
    ) -> Result<Self> {
        let backend = backend::open_checked(graph, &*weights, settings)?;
        Self::start_on(backend, graph, weights, context, settings, text)
    }

    /// The same, on a back end that is open already.
    pub fn start_on(
        backend: Arc<dyn Backend>,
        graph: &Graph,
        weights: Arc<dyn WeightSource>,
        context: usize,
        settings: &Settings,
        text: Option<ClusterText>,
    ) -> Result<Self> {
        let topology = topology_for(graph, &settings.parallel)?;
        let capabilities = backend.capabilities();
        check(settings, context)?;
        let assign = |graph: &Graph| {
            let compiler = Compiler::new(graph, capabilities, &topology, settings)?;
            let programs = compiler.compile_all(&Vec::from_iter(topology.local_ranks()))?;
            let whole = Arc::new(compiler.whole()?);
            let ranks = topology.local_ranks().zip(programs).map(|(rank, program)| {
                let routes = compiler.routes();
                let mut own =
                    Assignment::new(rank, program, whole.clone(), routes, weights.clone(), context, capabilities)?;
                if settings.moves_pages() {
                    own.movable = Some((graph.stores.clone(), compiler.store_parts(rank)?));
                }
                Ok(own)
            });
            ranks.collect::<Result<Vec<_>>>()
        };
        let ranks = match graph.tower {
            None => assign(graph)?,
            Some(_) if !capabilities.sees_pictures => {
                tracing::warn!("The model serves text only, as this CANN lacks operators that its vision tower needs");
                assign(&graph.without_tower())?
            }
            Some(_) => zip(assign(graph)?, assign(&graph.without_tower())?).map(|(all, text)| all.or(text)).collect(),
        };
        idle::warn(settings, capabilities, &ranks[0].whole);
        sizing::check_tiers(settings, topology.local_replicas.len())?;
        let model_id = settings.transfer.as_ref().map(|_| ModelId::of(graph, &*weights)).transpose()?;

        let (board, mailboxes) = Switchboard::new(backend, topology, settings)?;
        if let Some(cluster) = &settings.parallel.cluster {
            let text = text.ok_or_else(|| Error::Startup("a cluster needs a tokenizer".to_owned()))?;
            let terms = cluster::terms(&board, graph, &*weights, &text, &ranks[0])?;
            cluster::join(&board, cluster, terms, text.grammars)?;
        }
        let (system, capacity) = System::start(board.clone(), ranks, mailboxes)?;
        let balancer = Mutex::new(Balancer::new(capacity.replicas, capacity.block_size, settings.cache.prefix_caching));
        let transfers = settings.transfer.as_ref().zip(model_id).zip(board.dock.as_ref());
        let transfers = transfers.map(|((settings, model_id), dock)| Transfers::new(settings, model_id, dock));
        Ok(Self { board, system, capacity, balancer, transfers })
    }

    /// Queues requests together, on `replica` or else wherever each fits best. Never blocks.
    pub fn submit(&self, requests: Vec<Request>, replica: Option<usize>) -> Result<Ticket> {
        let board = &self.board;
        let replicas = self.capacity.replicas;
        if let Some(replica) = replica.filter(|&replica| replica >= replicas) {
            let message = format!("there is no replica {replica}; the data-parallel size is {replicas}");
            return Err(Error::InvalidRequest { field: "data_parallel_rank", message });
        }
        if !board.takes_requests() {
            return Err(Error::Stopped("this host takes its requests from the cluster's leader".to_owned()));
        }
        let (outlet, updates) = board.callers.admit(requests.iter().map(|request| request.choices).sum())?;
        let ticket = Ticket { updates, ids: outlet.ids.clone(), board: board.clone() };

        let mut batches = vec![Vec::new(); replicas];
        let mut first = outlet.ids.start;
        for request in requests {
            let replica = replica.unwrap_or_else(|| self.place(&request));
            let end = first.after(request.choices);
            for id in SequenceId::each(first..end) {
                board.callers.enter(id, replica, outlet.clone());
            }
            batches[replica].push((first, request));
            first = end;
        }
        // After entering, so that a stop either is seen here or finds the callers and fails them.
        if let Some(reason) = board.stop_reason() {
            board.callers.fail_all(reason);
            return Err(Error::Stopped(reason.to_owned()));
        }
        for (replica, requests) in batches.into_iter().enumerate().filter(|(_, batch)| !batch.is_empty()) {
            board.submit(board.served.start + replica, Submission { id: outlet.submission(), requests });
        }
        Ok(ticket)
    }

    /// The replica on which a request fits best.
    fn place(&self, request: &Request) -> usize {
        self.balancer.lock().unwrap_or_else(PoisonError::into_inner).choose(request, &self.board.callers.loads())
    }

    pub(crate) fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    /// By replica.
    pub fn stats(&self) -> Vec<Stats> {
        self.board.stats()
    }

    /// Why the engine serves no more, if it has stopped.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.board.stop_reason().map(|reason| Error::Stopped(reason.to_owned()))
    }

    /// Waits for the engine to stop: in order, or else with the failure that stopped it.
    pub(crate) fn stopped(&self) -> impl Future<Output = Result<()>> + Send + 'static {
        let board = self.board.clone();
        async move { board.stopped().await.map_err(Error::Stopped) }
    }

    /// Fails the requests that are left, gives the devices back and writes the trace. Blocks for a bounded time.
    pub(crate) fn shutdown(&self) {
        self.board.stop(Ok(()));
        self.system.join();
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.shutdown();
    }
}

/// The sequences of one submission. Dropping it cancels those that have not ended.
pub struct Ticket {
    /// Each comes with its choice, counted over all the requests.
    pub updates: flume::Receiver<(usize, Update)>,
    ids: Range<SequenceId>,
    board: Arc<Switchboard>,
}

impl Ticket {
    /// Ends one choice. Updates that are on their way still arrive, up to a final one.
    pub(crate) fn cancel(&self, choice: usize) {
        let id = self.ids.start.after(choice);
        if let Some(replica) = self.board.callers.replica_of(id) {
            self.board.order(self.board.served.start + replica, Order::Cancel(id.alone(), Failure::Cancelled));
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if SequenceId::each(self.ids.clone()).any(|id| self.board.callers.replica_of(id).is_some()) {
            self.board.order_all(&Order::Cancel(self.ids.clone(), Failure::Cancelled));
        }
    }
}

/// Refuses settings that cannot work for a model with this `context`, before anything is loaded.
pub(crate) fn check(settings: &Settings, context: usize) -> Result<()> {
    replica::check(settings)?;
    sizing::check(settings, context)
}
