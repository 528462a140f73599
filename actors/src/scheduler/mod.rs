//! The actor that decides what runs in each step of a replica.
//!
//! Every step goes the same way: reserve blocks, get the grant, build the batch, launch it, take its results. The next
//! step's blocks are reserved while this one runs. On a device that chains steps it is also built and launched by
//! then, with a pending row for each token that is still being sampled.
//!
//! When the pool runs out, the steps in flight end first and only then is a sequence preempted. So a result is late
//! only if its sequence has ended, and since ids are never reused, it is simply not found.

mod batch;
mod draft;
mod lockstep;
mod queues;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jumar_devices::{Extent, SpanOutput, Step};

use self::batch::Share;
pub use self::draft::{PromptLookup, Proposer, Speculation};
pub use self::lockstep::Intent;
use self::lockstep::Lockstep;
use self::queues::Queues;
use crate::blocks::{self, Grant};
use crate::{Demand, Failure, Launch, Machine, Request, Routes, SequenceId, Stats, Time, Update};

/// The fixed terms on which a scheduler works. The pool must hold the longest sequence that can be submitted.
#[derive(Clone)]
pub struct Config {
    /// Which replica this is.
    pub replica: usize,
    /// Its ranks, all of which run every step.
    pub shards: usize,
    /// How many replicas step together; 1 unless they share their experts.
    pub lockstep_replicas: usize,
    /// How steps are launched.
    pub routes: Routes,
    /// The most rows and outputs in a step.
    pub max_extent: Extent,
    /// The most sequences that hold blocks; no more than either figure of `max_extent`.
    pub max_running: usize,
    /// Tokens in a block.
    pub block_size: usize,
    /// Whether requests share blocks with one another.
    pub prefix_caching: bool,
    /// Whether the next step is prepared while one runs.
    pub asynchronous: bool,
    /// The device's [`chains_steps`](jumar_devices::Capabilities::chains_steps).
    pub chains_steps: bool,
    /// Speculative decoding.
    pub speculation: Option<Speculation>,
    /// The engine stops if a step takes longer.
    pub step_timeout: Duration,
    /// How many of the first steps are timed for a trace.
    pub timed_steps: u64,
}

/// What the scheduler can be told.
#[derive(Debug)]
pub enum Message {
    /// Requests that arrive together, each with the id of its first choice. The other choices have the next ids.
    Submit(Vec<(SequenceId, Request)>),
    /// End a sequence, unless it has ended.
    Cancel(SequenceId, Failure),
    /// From the BlockManager.
    Granted(Grant),
    /// A shard has finished its oldest step. Shard 0 has an output for every span.
    Completed { shard: usize, spans: Vec<SpanOutput> },
    /// From the scheduler of another replica.
    Intent(Intent),
    /// The time of an [`Effect::Alarm`] has come.
    Alarm,
    /// The engine has stopped for this reason. Every sequence fails, and so does every later one.
    Stop(String),
}

/// What the scheduler asks for.
#[derive(Debug)]
pub enum Effect {
    /// Tell the BlockManager.
    Blocks(blocks::Message),
    /// Give a step to the main stream of every shard.
    Launch(Arc<Step>, Launch),
    /// Tell the schedulers of all other replicas.
    Announce(Intent),
    /// Send [`Message::Alarm`] at this time.
    Alarm(Time),
    /// The figures have changed. The numbers of blocks are the BlockManager's to fill in.
    Report(Box<Stats>),
    /// Tell the callers.
    Notify(Vec<(SequenceId, Update)>),
    /// Stop the whole engine, for this reason.
    Halt(String),
}

/// How far the next step has come.
enum Phase {
    /// Its blocks have not been asked for.
    Unplanned,
    /// Requests and cancels still arrive meanwhile.
    AwaitingGrant,
    /// It has its blocks, and is built as soon as it can be launched.
    Granted,
    /// A sequence lacks blocks that another should give up, which has to wait for the steps in flight.
    Draining,
    /// It is built, and waits for the other replicas' intents.
    Proposed(Step, Vec<Share>),
    /// There will be none, and every sequence fails in this way.
    Stopped(Failure),
}

/// A step that has been launched, and whose results are not all in.
struct Flight {
    shares: Vec<Share>,
    outputs: Vec<SpanOutput>,
}

/// The state of one replica's scheduler.
pub struct Scheduler {
    config: Config,
    queues: Queues,
    phase: Phase,
    /// Whether anything has happened since the last `Reserve` that could change its answer.
    changed: bool,
    flights: VecDeque<Flight>,
    /// By shard: how many of `flights` it has finished.
    finished: Vec<usize>,
    lockstep: Lockstep,
    /// When the oldest step in flight, or else the proposed one, began to be waited for.
    waiting_since: Time,
    alarm_set: bool,
    reported: Stats,
}

impl Scheduler {
    /// A scheduler with no requests.
    pub fn new(config: Config) -> Self {
        assert!(config.max_running <= config.max_extent.rows.min(config.max_extent.outputs));
        Self {
            queues: Queues::default(),
            phase: Phase::Unplanned,
            changed: false,
            flights: VecDeque::new(),
            finished: vec![0; config.shards],
            lockstep: Lockstep::new(config.lockstep_replicas),
            waiting_since: Time::ZERO,
            alarm_set: false,
            reported: Stats::default(),
            config,
        }
    }

    /// The number of the next step, from 1.
    fn round(&self) -> u64 {
        self.queues.totals.steps + 1
    }

    /// Whether it depends on a rank or a peer, which might never answer.
    fn is_waiting(&self) -> bool {
        !self.flights.is_empty() || matches!(self.phase, Phase::Proposed(..))
    }

    /// Takes the next step as far as it can go now.
    fn advance(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let Config { asynchronous, chains_steps, ref speculation, .. } = self.config;
        let prepared_ahead = usize::from(asynchronous);
        // A draft continues the latest token, so the host must have it.
        let launched_ahead = usize::from(asynchronous && chains_steps && speculation.is_none());
        loop {
            let ahead = self.flights.len();
            self.phase = match std::mem::replace(&mut self.phase, Phase::Unplanned) {
                Phase::Unplanned if ahead <= prepared_ahead && self.changed => self.reserve(),
                // With nothing of its own to run, a replica still owes its peers an empty step.
                Phase::Unplanned if self.lockstep.is_open(self.round()) && !self.changed => Phase::Granted,
                Phase::Draining if ahead == 0 => self.reserve(),
                Phase::Granted if ahead <= launched_ahead => self.propose(now, effects),
                // The step cannot be built yet, so a newcomer may still join it.
                Phase::Granted if self.changed => self.reserve(),
                Phase::Proposed(step, shares) => match self.lockstep.close(self.round()) {
                    Some(demand) => self.launch(step, shares, demand, effects),
                    None => return self.phase = Phase::Proposed(step, shares),
                },
                stuck => return self.phase = stuck,
            };
        }
    }

    fn reserve(&mut self) -> Phase {
        self.changed = false;
        let reserve = self.queues.reserve(&self.config);
        // Most decode steps need no new block, and then no round trip either.
        if reserve.grow.is_empty() && reserve.admit.is_empty() {
            return Phase::Granted;
        }
        self.queues.to_blocks.push(blocks::Message::Reserve(reserve));
        Phase::AwaitingGrant
    }

    fn take_grant(&mut self, grant: Grant) -> Phase {
        let starved = grant.starved;
        self.queues.take_grant(grant, self.config.replica);
        match starved {
            // With no victim, the starved sequence is the least deserving, and sits out until blocks come free.
            Some(starved) if self.queues.has_victim_for(starved) => {
                if !self.flights.is_empty() {
                    return Phase::Draining;
                }
                self.queues.preempt();
                self.reserve()
            }
            _ => Phase::Granted,
        }
    }

    fn propose(&mut self, now: Time, effects: &mut Vec<Effect>) -> Phase {
        let round = self.round();
        let (step, shares) = batch::build(&mut self.queues.running, &self.config, round);
        if shares.is_empty() && !self.lockstep.is_open(round) {
            return Phase::Unplanned;
        }
        if self.flights.is_empty() {
            self.waiting_since = now;
        }
        let intent = Intent { replica: self.config.replica, round, demand: Demand::of(&step) };
        self.lockstep.hear(intent);
        if self.config.lockstep_replicas > 1 {
            effects.push(Effect::Announce(intent));
        }
        Phase::Proposed(step, shares)
    }

    fn launch(&mut self, step: Step, shares: Vec<Share>, demand: Demand, effects: &mut Vec<Effect>) -> Phase {
        self.queues.totals.count_step(step.tokens.len());
        effects.push(Effect::Launch(Arc::new(step), self.config.routes.launch(demand)));
        self.flights.push_back(Flight { shares, outputs: Vec::new() });
        self.changed = true;
        Phase::Unplanned
    }

    fn complete(&mut self, shard: usize, spans: Vec<SpanOutput>, now: Time) {
        if shard == 0 {
            self.flights[self.finished[shard]].outputs = spans;
        }
        self.finished[shard] += 1;
        if self.finished.iter().all(|&steps| steps > 0) {
            self.finished.iter_mut().for_each(|steps| *steps -= 1);
            let Flight { shares, outputs } = self.flights.pop_front().expect("a step that completes was launched");
            self.queues.retire(shares, outputs, self.config.block_size);
            (self.waiting_since, self.changed) = (now, true);
        }
    }

    /// Why the engine must stop, if a step is overdue.
    fn overdue(&self, now: Time) -> Option<String> {
        let Config { replica, step_timeout, .. } = self.config;
        if !self.is_waiting() || now < self.waiting_since + step_timeout {
            return None;
        }
        let list = |numbers: Vec<usize>| numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let culprit = if self.flights.is_empty() {
            format!("replica {} did not join a step", list(self.lockstep.silent(self.round())))
        } else {
            let late = (0..self.config.shards).filter(|&shard| self.finished[shard] == 0).collect();
            format!("rank {} of replica {replica} did not complete a step", list(late))
        };
        Some(format!("{culprit} within {step_timeout:?} (--step-timeout)"))
    }

    fn stop(&mut self, reason: String) {
        self.phase = Phase::Stopped(Failure::Engine(reason));
    }

    fn flush(&mut self, effects: &mut Vec<Effect>) {
        effects.extend(self.queues.to_blocks.drain(..).map(Effect::Blocks));
        // Before the callers hear, so that none of them can read figures that leave out its own request.
        let stats = self.queues.stats();
        if stats != self.reported {
            self.reported = stats.clone();
            effects.push(Effect::Report(Box::new(stats)));
        }
        if !self.queues.to_callers.is_empty() {
            effects.push(Effect::Notify(std::mem::take(&mut self.queues.to_callers)));
        }
    }
}

impl Machine for Scheduler {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, now: Time, effects: &mut Vec<Effect>) {
        match message {
            Message::Submit(requests) => {
                requests.into_iter().for_each(|(first, request)| self.queues.submit(first, request, &self.config));
                self.changed = true;
            }
            _ if matches!(self.phase, Phase::Stopped(_)) => {}
            Message::Cancel(sequence, failure) => {
                self.queues.fail(sequence, failure);
                self.changed = true;
            }
            Message::Granted(grant) => self.phase = self.take_grant(grant),
            Message::Completed { shard, spans } => self.complete(shard, spans, now),
            Message::Intent(intent) => self.lockstep.hear(intent),
            Message::Alarm => {
                self.alarm_set = false;
                if let Some(reason) = self.overdue(now) {
                    effects.push(Effect::Halt(reason.clone()));
                    self.stop(reason);
                }
            }
            Message::Stop(reason) => self.stop(reason),
        }
        if let Phase::Stopped(failure) = &self.phase {
            self.queues.fail_all(failure);
        } else {
            self.advance(now, effects);
            if self.is_waiting() && !std::mem::replace(&mut self.alarm_set, true) {
                effects.push(Effect::Alarm(self.waiting_since + self.config.step_timeout));
            }
        }
        self.flush(effects);
    }
}
