//! Wires the actors to one another, to the devices and to the clients, and runs until nothing is left to happen.

mod external;
mod rank;
mod replica;

use jumar_actors::{Failure, Machine, Routes, SequenceId, Submission, SubmissionId, Time, prefetcher, scheduler};

use self::external::External;
use self::rank::RankActors;
use self::replica::Replica;
use crate::clients::Clients;
use crate::deployment::Deployment;
use crate::device::Device;
use crate::network::{Event, Link, Network};
use crate::scenario::{Fault, Habit, STEP_TIMEOUT, Scenario};
use crate::tally::Tally;

/// A whole run takes some 2,000 events on average. One in which no sequence ends for so many goes round in circles.
const MAX_EVENTS: u64 = 500_000;

pub struct World<'a> {
    deployment: &'a Deployment,
    scenario: &'a Scenario,
    routes: Routes,
    network: Network,
    clients: Clients<'a>,
    replicas: Vec<Replica>,
    ranks: Vec<RankActors>,
    devices: Vec<Device<'a>>,
    external: External,
    /// Steps launched by all replicas.
    steps: u64,
    events_since_an_end: u64,
    /// The scenario's fault, once it has struck.
    fault: Option<Fault>,
    tally: Tally,
}

impl<'a> World<'a> {
    pub fn new(deployment: &'a Deployment, scenario: &'a Scenario) -> Self {
        let mut routes = deployment.routes.clone();
        if let Some(&recording) = routes.recordings().get(scenario.failed_recording) {
            routes.forget(recording);
        }
        let topology = &deployment.topology;
        Self {
            deployment,
            scenario,
            network: Network::new(scenario.seed),
            clients: Clients::new(scenario, &deployment.layers),
            replicas: (0..topology.replicas).map(|index| Replica::new(index, deployment, scenario, &routes)).collect(),
            ranks: deployment.programs.iter().map(|program| RankActors::new(program, scenario.budget)).collect(),
            devices: topology.local_ranks().map(|rank| Device::new(deployment, scenario, rank)).collect(),
            external: External::new(&scenario.beyond, topology.replicas),
            routes,
            steps: 0,
            events_since_an_end: 0,
            fault: None,
            tally: Tally::default(),
        }
    }

    /// Starts the engine, serves the scenario's requests, and checks what is left. `watch` sees every event first.
    pub fn run(mut self, mut watch: impl FnMut(Time, &Event)) -> Tally {
        for rank in 0..self.ranks.len() {
            self.network.post(Event::Prefetcher(rank, prefetcher::Message::Load));
        }
        self.settle(&mut watch);
        assert!(self.ranks.iter().all(RankActors::is_loaded), "loading hangs");
        let recordings = self.routes.recordings().len();
        assert!(self.devices.iter().all(|device| device.recordings() == recordings), "recording hangs");

        self.network.post(Event::Arrival(0));
        self.settle(&mut watch);
        self.clients.close(&mut self.tally);
        self.external.close(&mut self.tally);
        if !self.clients.engine_stopped {
            for replica in &self.replicas {
                replica.ledger.check_idle();
            }
            assert!(self.devices.iter().all(Device::is_idle), "a device never finished its work");
        }
        for replica in &self.replicas {
            replica.count(&mut self.tally);
        }
        self.tally.add("seeds", true);
        self.tally.add("steps", self.steps);
        self.tally
    }

    fn settle(&mut self, watch: &mut impl FnMut(Time, &Event)) {
        let mut events = 0u64;
        while let Some(event) = self.network.pop() {
            events += 1;
            self.events_since_an_end += 1;
            assert!(self.events_since_an_end < MAX_EVENTS, "the engine is busy, and gets nowhere");
            watch(self.network.now, &event);
            match event {
                Event::Scheduler(replica, message) => self.tell_scheduler(replica, message),
                Event::Blocks(replica, message) => self.tell_blocks(replica, message),
                Event::Stream(rank, stream, message) => self.tell_stream(rank, stream, message),
                Event::Prefetcher(rank, message) => self.tell_prefetcher(rank, message),
                Event::Device(rank, stream) => self.run_device(rank, stream),
                Event::Resume(rank) => {
                    self.devices[rank].frozen = false;
                    self.wake_devices();
                }
                Event::Arrival(index) => self.arrive(index),
                Event::Cancel(id, failure) => {
                    let replica = self.clients.cancel(id, failure.clone());
                    self.call(replica, scheduler::Message::Cancel(id.alone(), failure));
                }
                Event::FallsBehind(replica, submission) => self.call(replica, scheduler::Message::Pause(submission)),
                Event::CatchesUp(replica, submission) => self.call(replica, scheduler::Message::Resume(submission)),
                Event::Copied(number) => self.end_trip(number),
                Event::Dial(replica, fetch) => self.dial(replica, fetch),
                Event::Expiry(replica) => self.expire(replica),
            }
        }
        self.tally.add("events", events);
    }

    /// Submits the request at `index`, with those that come with it.
    fn arrive(&mut self, index: usize) {
        let arrivals = &self.scenario.arrivals[index..];
        let now = self.network.now;
        let replica = arrivals[0].replica;
        let together = arrivals[1..].iter().take_while(|next| next.pause.is_zero() && next.replica == replica).count();
        let mut requests = Vec::new();
        for arrival in &arrivals[..=together] {
            let (first, request) = self.clients.arrive(arrival);
            for (id, habit) in (first.0..).map(SequenceId).zip(&arrival.habits) {
                if let Habit::Leaves(patience) = *habit {
                    self.network.at(now + patience, Event::Cancel(id, Failure::Cancelled));
                }
            }
            requests.push((first, request));
        }
        let id = SubmissionId(requests[0].0.0);
        self.call(replica, scheduler::Message::Submit(Submission { id, requests }));
        if let Some(behind) = &arrivals[0].behind {
            self.network.at(now + behind.start, Event::FallsBehind(replica, id));
            self.network.at(now + behind.end, Event::CatchesUp(replica, id));
        }
        if let Some(next) = arrivals.get(together + 1) {
            self.network.at(now + next.pause, Event::Arrival(index + together + 1));
        }
    }

    fn call(&mut self, replica: usize, message: scheduler::Message) {
        self.network.send(Link::Callers { replica }, Event::Scheduler(replica, message));
    }

    /// Counts a step, and lets the scenario's fault strike if its time has come.
    fn count_step(&mut self) {
        self.steps += 1;
        let Some((_, fault)) = self.scenario.fault.filter(|(steps, _)| *steps == self.steps) else { return };
        self.fault = Some(fault);
        match fault {
            Fault::DeviceError { rank } => {
                self.devices[rank].frozen = true;
                self.stop_engine("a device failed");
            }
            Fault::DeadRank { rank } => self.devices[rank].frozen = true,
            Fault::PausedRank { rank } => {
                self.devices[rank].frozen = true;
                self.network.at(self.network.now + STEP_TIMEOUT.mul_f64(0.9), Event::Resume(rank));
            }
            Fault::UnheardRank { .. } | Fault::SilentReplica { .. } => {}
        }
        self.tally.add("device errors", matches!(fault, Fault::DeviceError { .. }));
        self.tally.add("paused ranks", matches!(fault, Fault::PausedRank { .. }));
    }

    /// A scheduler has found a step overdue, which it may only if something has died.
    fn halt(&mut self, reason: &str) {
        let dead_rank =
            matches!(self.fault, Some(Fault::DeadRank { .. } | Fault::UnheardRank { .. } | Fault::DeviceError { .. }));
        let silent_replica = matches!(self.fault, Some(Fault::SilentReplica { .. }));
        assert!(dead_rank || silent_replica, "a sound engine halted: {reason}");
        if !self.clients.engine_stopped {
            self.tally.add("timeouts on a dead rank", dead_rank);
            self.tally.add("timeouts on a dead stage", dead_rank && self.deployment.topology.stages > 1);
            self.tally.add("timeouts on a silent replica", silent_replica);
        }
        self.stop_engine(reason);
    }

    fn stop_engine(&mut self, reason: &str) {
        self.clients.engine_stopped = true;
        for replica in 0..self.replicas.len() {
            self.network.post(Event::Scheduler(replica, scheduler::Message::Stop(reason.to_owned())));
        }
    }
}

/// What an actor does about one message.
pub fn effects_of<M: Machine>(machine: &mut M, message: M::Message, now: Time) -> Vec<M::Effect> {
    let mut effects = Vec::new();
    machine.handle(message, now, &mut effects);
    effects
}
