//! The actor that decides what runs in each step of a replica.
//!
//! Every step goes the same way: reserve blocks, get the grant, build the batch, launch it, take its results. The next
//! step's blocks are reserved while this one runs. On a device that chains steps it is also built and launched by
//! then, with a pending row for each token that is still being sampled. A step with drafts must be answered first, since
//! nobody knows until then where its sequences stand. A device that keeps its guesses answers while it still works. A
//! replica with several stages has no pending rows, but a step in flight for each stage.
//!
//! A sequence is preempted only once the steps in flight have ended. So a result is late only if its sequence has
//! ended, and since ids are never reused, it is simply not found.

mod adapters;
mod admission;
mod batch;
mod burst;
mod config;
mod draft;
mod guessing;
mod guidance;
mod line;
mod lockstep;
mod messages;
mod outbox;
mod pace;
mod pipeline;
mod price;
mod queues;
mod recurrence;
mod sequence;
mod shelf;
#[cfg(test)]
mod tests;
mod thrift;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jumar_devices::{Rank, SpanOutput};

use self::batch::{Batch, Occasion, Share};
pub use self::config::{Config, Priorities};
pub use self::draft::{PromptLookup, Proposer, Source, Speculation};
pub use self::lockstep::Intent;
use self::lockstep::Lockstep;
pub use self::messages::{Effect, Message};
pub use self::pace::Pacing;
use self::pace::{Pace, Prefill};
use self::queues::Queues;
pub use self::recurrence::{SLOTS_TO_HAND_OVER, working_slots};
use self::sequence::Sequence;
use self::thrift::Offer;
pub use self::transfer::Packing;
use crate::blocks::{self, Grant};
use crate::{Demand, Failure, Machine, SchedulerStats, SequenceId, Time};

/// A step waits for masks for at most one part in this many of a decode step's time, if anybody else is in it.
const PATIENCE_PARTS: u32 = 8;
/// Otherwise it waits this long. That costs less than computing the rows again, and delays only a newcomer.
const LONE_PATIENCE: Duration = Duration::from_millis(50);

/// How far the next step has come.
enum Phase {
    /// Its blocks have not been asked for.
    Unplanned,
    /// Requests and cancels still arrive meanwhile.
    AwaitingGrant,
    /// It has its blocks, and is built as soon as it can be launched.
    Granted,
    /// A sequence should give up its place, which has to wait for the steps in flight.
    Draining,
    /// It is built, and waits for the other replicas' intents.
    Proposed(Batch),
    /// There will be none, and every sequence fails in this way.
    Stopped(Failure),
}

/// A step that has been launched, and whose results are not all in.
struct Flight {
    shares: Vec<Share>,
    outputs: Vec<SpanOutput>,
    prefill: Prefill,
    decodes: bool,
    /// It does not wait for a larger prefill or a tower on another replica, so its time is its own.
    sets_the_pace: bool,
    built: Time,
}

impl Flight {
    /// The drafted tokens that it works on. One that the device makes counts half here and half where it is verified.
    fn drafted(&self, config: &Config) -> f64 {
        let tokens: usize = self.shares.iter().map(|share| share.drafted + share.guesses).sum();
        tokens as f64 * if config.has_drafter() { 0.5 } else { 1.0 }
    }
}

/// The state of one replica's scheduler.
pub struct Scheduler {
    config: Config,
    queues: Queues,
    phase: Phase,
    /// Whether anything has happened since the last `Reserve` that could change its answer.
    changed: bool,
    flights: VecDeque<Flight>,
    /// By rank: how many of `flights` it has finished.
    finished: Vec<usize>,
    lockstep: Lockstep,
    pace: Pace,
    /// When the oldest step in flight, or else the proposed one, began to be waited for.
    waiting_since: Time,
    alarm_set: bool,
    reported: SchedulerStats,
}

impl Scheduler {
    /// A scheduler with no requests.
    pub fn new(config: Config) -> Self {
        assert!(config.max_running <= config.max_extent.rows.min(config.max_extent.outputs));
        Self {
            queues: Queues::new(config.max_running, config.shelf_rows),
            phase: Phase::Unplanned,
            changed: false,
            flights: VecDeque::new(),
            finished: vec![0; config.stages * config.shards],
            lockstep: Lockstep::new(config.lockstep_replicas),
            pace: Pace::new(config.pacing.unwrap_or_default()),
            waiting_since: Time::ZERO,
            alarm_set: false,
            reported: SchedulerStats::default(),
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

    /// Whether the next step may be built now.
    fn can_build(&self) -> bool {
        if self.config.stages > 1 {
            return self.flights.len() < self.config.stages;
        }
        let Config { asynchronous, chains_steps, pacing, .. } = &self.config;
        let chains = *asynchronous && *chains_steps && !self.drafts_need_answers();
        let is_long = |flight: &Flight| pacing.is_some() && self.pace.is_long(flight.prefill);
        self.flights.len() <= usize::from(chains) && !self.flights.iter().any(is_long)
    }

    /// Whether the steps in flight have drafts, or the host wants their tokens to make some.
    fn drafts_need_answers(&self) -> bool {
        let Some(offer) = self.offer() else { return false };
        let mut running = self.queues.running.values();
        self.flights.iter().any(|flight| flight.drafted(&self.config) > 0.0)
            || !self.config.has_drafter() && running.any(|sequence| sequence.wants_a_proposal(&offer))
    }

    /// The terms for the next step's drafts.
    fn offer(&self) -> Option<Offer> {
        let Config { speculation, max_extent, .. } = &self.config;
        let draft_tokens = speculation.as_ref()?.draft_tokens;
        let decodes = self.queues.running.values().filter(|sequence| sequence.is_streaming()).count();
        let decodes = decodes.div_ceil(self.config.stages).max(1);
        let spare = max_extent.rows.min(max_extent.outputs) - decodes;
        // A device's guesses cost time even if the next step has no rows for them.
        let room = if self.config.has_drafter() { spare.div_ceil(decodes) } else { spare };
        Some(self.queues.thrift.offer(decodes, draft_tokens.min(room)))
    }

    /// Takes the next step as far as it can go now.
    fn advance(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let can_reserve = |flights: usize, config: &Config| flights < config.stages + usize::from(config.asynchronous);
        loop {
            self.phase = match std::mem::replace(&mut self.phase, Phase::Unplanned) {
                Phase::Unplanned if self.changed && can_reserve(self.flights.len(), &self.config) => self.reserve(),
                // With nothing of its own to run, a replica still owes its peers an empty step.
                Phase::Unplanned if self.lockstep.is_open(self.round()) && !self.changed => Phase::Granted,
                Phase::Draining if self.flights.is_empty() => self.reserve(),
                Phase::Granted if self.can_build() => self.propose(now, effects),
                // The step cannot be built yet, so a newcomer may still join it.
                Phase::Granted if self.changed => self.reserve(),
                Phase::Proposed(batch) => match self.lockstep.close(self.round()) {
                    Some(demand) => self.launch(batch, demand, effects),
                    None => {
                        self.phase = Phase::Proposed(batch);
                        return;
                    }
                },
                stuck => {
                    self.phase = stuck;
                    return;
                }
            };
        }
    }

    fn reserve(&mut self) -> Phase {
        self.changed = false;
        if let Some((&lost, _)) = self.queues.running.iter().find(|(_, sequence)| sequence.has_lost_its_state()) {
            return self.preempt(lost);
        }
        if self.queues.running.len() == self.config.max_running
            && let Some(victim) = self.queues.victim_for_first_in_line(&self.config)
        {
            return self.preempt(victim);
        }
        if let Some(victim) = self.queues.victim_for_adapter(&self.config) {
            return self.preempt(victim);
        }
        let reserve = self.queues.reserve(&self.config);
        // Most decode steps need no new block, and then no round trip either.
        if reserve.grow.is_empty() && reserve.reply_edges.is_empty() && reserve.admit.is_empty() {
            return Phase::Granted;
        }
        self.queues.outbox.blocks.push(blocks::Message::Reserve(reserve));
        Phase::AwaitingGrant
    }

    fn take_grant(&mut self, grant: Grant, now: Time) -> Phase {
        let Grant { starved, refused, .. } = grant;
        self.queues.take_grant(grant, self.config.replica, now);
        let victim = match starved {
            // If the starved sequence is the least deserving, it sits out. That must not shut the line out as well.
            Some(starved) => {
                self.queues.victim_for_growth(starved).or_else(|| self.queues.victim_for_first_in_line(&self.config))
            }
            None => refused.and_then(|refused| self.queues.victim_for_admission(refused, &self.config)),
        };
        victim.map_or(Phase::Granted, |victim| self.preempt(victim))
    }

    /// Preempts and asks for blocks again. With steps in flight it only waits, since they may make room themselves.
    fn preempt(&mut self, victim: SequenceId) -> Phase {
        if !self.flights.is_empty() {
            return Phase::Draining;
        }
        self.queues.preempt(victim);
        self.reserve()
    }

    fn propose(&mut self, now: Time, effects: &mut Vec<Effect>) -> Phase {
        let round = self.round();
        let running = self.queues.running.values();
        let streams = running.clone().any(Sequence::is_streaming) && !burst::is_burst(running);
        let is_paced = self.config.pacing.is_some() && (streams || self.lockstep.peers_stream(self.config.replica));
        let occasion = Occasion {
            config: &self.config,
            number: round,
            now,
            pace: is_paced.then_some(&self.pace),
            max_chunk: self.max_chunk(),
            running: self.queues.running.len(),
            offer: self.offer(),
        };
        let Queues { running, shelf, outbox, .. } = &mut self.queues;
        let mut batch = batch::build(running, shelf, &occasion, outbox);
        let encodes = !batch.step.encodes.is_empty();
        if batch.shares.is_empty() && !encodes && !self.lockstep.is_open(round) {
            return Phase::Unplanned;
        }
        if let Some(offer) = occasion.offer {
            self.queues.thrift.count_step(offer);
        }
        batch.step.patience = self.patience();
        if self.flights.is_empty() {
            self.waiting_since = now;
        }
        let mut demand = Demand::of(&batch.step);
        // A step for the tower alone has no rows, but other replicas and stages would then have nothing at all to run.
        let has_peers = self.config.lockstep_replicas > 1 || self.config.stages > 1;
        demand.rows = demand.rows.max(usize::from(encodes && has_peers));
        let intent = Intent { replica: self.config.replica, round, demand, streams, encodes };
        self.lockstep.hear(intent);
        if self.config.lockstep_replicas > 1 {
            effects.push(Effect::Announce(intent));
        }
        Phase::Proposed(batch)
    }

    /// The most rows of one prompt in the next step.
    fn max_chunk(&self) -> usize {
        let has_company = self.queues.running.len() + self.queues.line.waiting() > 1;
        let given = if has_company { self.config.max_chunk } else { usize::MAX };
        let prompts = self.queues.running.values().filter(|sequence| sequence.backlog() > 1);
        let furthest = self.config.pacing.and(prompts.map(|prompt| prompt.scheduled).max());
        furthest.map_or(given, |position| given.min(self.pace.longest_chunk(position)))
    }

    /// How long the next step may wait for masks.
    fn patience(&self) -> Duration {
        let brief = self.pace.decode_step() / PATIENCE_PARTS;
        let is_lone = self.queues.line.parties() == 1 && self.config.lockstep_replicas == 1;
        let patience = if is_lone { brief.max(LONE_PATIENCE) } else { brief };
        patience.min(self.config.step_timeout / PATIENCE_PARTS)
    }

    fn launch(&mut self, batch: Batch, demand: Demand, effects: &mut Vec<Effect>) -> Phase {
        let Batch { step, shares, prefill, decodes, built } = batch;
        let is_largest = demand.decode || step.tokens.len() == demand.rows;
        let sets_the_pace = is_largest && !self.lockstep.peers_encode(self.config.replica);
        self.queues.totals.count_step(step.tokens.len());
        self.queues.outbox.send_masks(effects);
        effects.push(Effect::Launch(Arc::new(step), self.config.routes.launch(demand)));
        self.flights.push_back(Flight { shares, outputs: Vec::new(), prefill, decodes, sets_the_pace, built });
        self.changed = true;
        Phase::Unplanned
    }

    fn complete(&mut self, rank: usize, spans: Vec<SpanOutput>, now: Time) {
        let Config { shards, stages, .. } = self.config;
        if rank == (stages - 1) * shards {
            self.flights[self.finished[rank]].outputs = spans;
        }
        self.finished[rank] += 1;
        if self.finished.contains(&0) {
            return;
        }
        for steps in &mut self.finished {
            *steps -= 1;
        }
        let flight = self.flights.pop_front().expect("a step that completes was launched");
        let time = pipeline::passage(now - flight.built, now - self.waiting_since, stages);
        // A step that waited for another replica still shows that its own work takes no longer than that.
        if flight.sets_the_pace || time.as_secs_f64() < self.pace.seconds(flight.prefill) {
            self.pace.record(flight.prefill, flight.decodes, time);
        }
        if flight.sets_the_pace && self.config.speculation.is_some() && flight.decodes && flight.prefill.is_empty() {
            self.queues.thrift.time_step(flight.shares.len(), flight.drafted(&self.config), time);
        }
        self.queues.retire(flight.shares, flight.outputs, &self.config, now);
        self.waiting_since = now;
        self.changed = true;
    }

    /// Why the engine must stop, if a step is overdue.
    fn overdue(&self, now: Time) -> Option<String> {
        let Config { replica, shards, step_timeout, .. } = self.config;
        if !self.is_waiting() || now < self.waiting_since + step_timeout {
            return None;
        }
        let list = |numbers: Vec<usize>| numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let culprit = if self.flights.is_empty() {
            format!("replica {} did not join a step", list(self.lockstep.silent(self.round())))
        } else {
            let late = (0..self.finished.len()).filter(|&rank| self.finished[rank] == 0);
            let late = late.map(|rank| Rank { replica, stage: rank / shards, shard: rank % shards }.to_string());
            format!("{} did not complete a step", late.collect::<Vec<_>>().join(", "))
        };
        Some(format!("{culprit} within {step_timeout:?} (--step-timeout)"))
    }

    fn stop(&mut self, reason: String) {
        self.phase = Phase::Stopped(Failure::Engine(reason));
    }

    fn flush(&mut self, effects: &mut Vec<Effect>) {
        self.queues.outbox.send_masks(effects);
        effects.extend(self.queues.outbox.blocks.drain(..).map(Effect::Blocks));
        // Before the callers hear, since they send for their bundles.
        effects.extend(self.queues.outbox.packings.drain(..).map(Effect::Pack));
        // Before the callers hear, so that none of them can read figures that leave out its own request.
        let stats = self.queues.stats();
        if stats != self.reported {
            self.reported = stats.clone();
            effects.push(Effect::Report(Box::new(stats)));
        }
        if !self.queues.outbox.updates.is_empty() {
            effects.push(Effect::Notify(std::mem::take(&mut self.queues.outbox.updates)));
        }
    }
}

impl Machine for Scheduler {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, now: Time, effects: &mut Vec<Effect>) {
        match message {
            Message::Submit(submission) => {
                self.queues.submit(submission, &self.config, now);
                self.changed = true;
            }
            _ if matches!(self.phase, Phase::Stopped(_)) => {}
            Message::Cancel(sequences, failure) => {
                self.queues.fail_each(sequences, &failure);
                self.changed = true;
            }
            Message::Pause(submission) | Message::Resume(submission) => {
                self.queues.pause(submission, matches!(message, Message::Pause(_)));
                self.changed = true;
            }
            Message::Granted(grant) => self.phase = self.take_grant(grant, now),
            Message::Loaded(loaded) => {
                self.queues.take_load(loaded, &self.config);
                self.changed = true;
            }
            Message::Packed(sequence) => {
                self.queues.packed(sequence);
                self.changed = true;
            }
            Message::Masked(sequence, Ok(masked)) => {
                let in_time = self.pace.decode_step() + self.patience();
                self.changed |= self.queues.take_masks(sequence, masked, now, in_time);
            }
            Message::Masked(sequence, Err(problem)) => {
                self.queues.fail(sequence, Failure::Grammar(problem));
                self.changed = true;
            }
            Message::Completed { rank, spans } => self.complete(rank, spans, now),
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
