//! A replica's scheduler and BlockManager.

use std::sync::Arc;

use jumar::internals::scheduler_config;
use jumar_actors::blocks::{self, BlockManager};
use jumar_actors::scheduler::{Config, Effect, Message, PromptLookup, Scheduler, Source, Speculation};
use jumar_actors::stream::{self, StreamJob};
use jumar_actors::{Launch, Routes, SchedulerStats};
use jumar_devices::{Extent, Rank, Step, Stream};

use super::{World, effects_of};
use crate::deployment::Deployment;
use crate::fairness::Fairness;
use crate::ledger::Ledger;
use crate::model::Clairvoyant;
use crate::network::{Event, Link};
use crate::pictures::TowerLedger;
use crate::scenario::{Fault, Guesser, SLOW_MASK, STEP_TIMEOUT, Scenario};
use crate::tally::Tally;
use crate::transfers::PATIENCE;

pub struct Replica {
    scheduler: Scheduler,
    blocks: BlockManager,
    pub ledger: Ledger,
    fairness: Fairness,
    tower: TowerLedger,
    /// As the scheduler last reported them.
    stats: SchedulerStats,
}

impl Replica {
    pub fn new(replica: usize, deployment: &Deployment, scenario: &Scenario, routes: &Routes) -> Self {
        let Deployment { topology, capabilities, settings, whole, .. } = deployment;
        let source = match scenario.guesser {
            Guesser::PromptLookup => Source::Host(Arc::new(PromptLookup { min_match: 1, max_match: 3 })),
            Guesser::Host => Source::Host(Arc::new(Clairvoyant { layers: deployment.layers.clone() })),
            Guesser::Head => Source::Head,
            Guesser::Model => Source::Model,
        };
        let speculation = settings.scheduling.prompt_lookup;
        let shipped = scheduler_config(settings, capabilities, topology, whole, routes);
        let config = Config {
            replica,
            max_extent: Extent { outputs: scenario.max_outputs, ..shipped.max_extent },
            tower: Some(scenario.tower.clone()),
            shelf_rows: scenario.tower.room,
            pacing: scenario.pacing,
            block_size: scenario.block_size,
            prefix_caching: scenario.prefix_caching,
            asynchronous: scenario.asynchronous,
            speculation: speculation.map(|lookup| Speculation { source, draft_tokens: lookup.draft_tokens }),
            step_timeout: STEP_TIMEOUT,
            ..shipped
        };
        Self {
            fairness: Fairness::new(&config, scenario),
            scheduler: Scheduler::new(config),
            blocks: BlockManager::new(scenario.blocks, scenario.block_size, scenario.slots)
                .reaching_out(scenario.beyond.tier, PATIENCE),
            ledger: Ledger::new(scenario, speculation.is_some() || scenario.lapses > 0),
            tower: TowerLedger::default(),
            stats: SchedulerStats::default(),
        }
    }

    pub fn count(&self, tally: &mut Tally) {
        self.fairness.count(tally);
        self.ledger.count(tally);
        tally.add("preemptions", self.stats.preemptions);
        tally.add("prompt tokens found in the cache", self.stats.prefix_hits);
        tally.add("draft tokens accepted", self.stats.accepted_tokens);
        tally.add("draft tokens refuted", self.stats.draft_tokens - self.stats.accepted_tokens);
    }
}

impl World<'_> {
    pub(super) fn tell_scheduler(&mut self, replica: usize, message: Message) {
        let mut cancelled = None;
        match &message {
            Message::Submit(submission) => {
                for (first, request) in &submission.requests {
                    self.clients.queued(*first, request.choices);
                }
            }
            Message::Cancel(ids, _) => cancelled = Some(ids.start),
            _ => {}
        }
        self.replicas[replica].fairness.told(&message);
        for effect in effects_of(&mut self.replicas[replica].scheduler, message, self.network.now) {
            self.replicas[replica].fairness.asked(&effect, self.network.now);
            self.perform(replica, effect);
        }
        assert!(cancelled.is_none_or(|id| self.clients.has_ended(id)), "{cancelled:?} outlives its cancel");
        let Replica { ledger, fairness, stats, .. } = &mut self.replicas[replica];
        fairness.check();
        ledger.check_stats(stats);
        self.clients.check_stats(replica, stats);
    }

    fn perform(&mut self, replica: usize, effect: Effect) {
        match effect {
            Effect::Blocks(message) => self.network.send(Link::ToBlocks { replica }, Event::Blocks(replica, message)),
            Effect::Pack(packing) => self.pack(replica, packing),
            Effect::Launch(step, launch) => self.launch(replica, &step, launch),
            Effect::MakeMasks(job) => {
                let is_slow = self.clients.arrival(job.sequence).slow_masks && self.network.rng.u8(..4) == 0;
                let answer = Event::Scheduler(replica, Message::Masked(job.sequence, job.run(drop)));
                if is_slow {
                    self.network.at(self.network.now + SLOW_MASK, answer);
                } else {
                    self.network.work(answer);
                }
            }
            // The answer may be on its way already, so the scheduler has to cope with one.
            Effect::DropMasks(_) => self.tally.add("mask jobs dropped", true),
            Effect::Masks(masks) => {
                self.tally.add("masks for drafts", masks.masks.len() > 1);
                let topology = &self.deployment.topology;
                let rank = topology.local_index(Rank { replica, stage: topology.stages - 1, shard: 0 });
                self.network
                    .send(Link::Jobs { rank }, Event::Stream(rank, Stream::Main, stream::Message::Masks(masks)));
            }
            Effect::Announce(intent) => {
                let silent = matches!(self.fault, Some(Fault::SilentReplica { replica: silent }) if silent == replica);
                for to in (0..self.replicas.len()).filter(|&to| to != replica && !silent) {
                    self.network.send(Link::Peers { from: replica, to }, Event::Scheduler(to, Message::Intent(intent)));
                }
            }
            Effect::Alarm(time) => self.network.at(time, Event::Scheduler(replica, Message::Alarm)),
            Effect::Report(stats) => self.replicas[replica].stats = *stats,
            Effect::Notify(updates) => {
                for (id, update) in updates {
                    if update.is_final() {
                        self.events_since_an_end = 0;
                    }
                    if let Some(failure) = self.clients.hear(id, update) {
                        self.network.post(Event::Cancel(id, failure));
                    }
                }
            }
            Effect::Halt(reason) => self.halt(&reason),
        }
    }

    fn launch(&mut self, replica: usize, step: &Arc<Step>, launch: Launch) {
        let ranks = self.deployment.topology.ranks_per_replica();
        self.external.check_step(replica, step, self.scenario.block_size);
        let sequences = self.replicas[replica].ledger.launched(step, ranks);
        self.replicas[replica].fairness.launched(step, &sequences);
        let requests: Vec<_> = sequences.iter().map(|&id| &self.clients.arrival(id).request).collect();
        self.replicas[replica].tower.launched(step, &requests, self.scenario, &mut self.tally);
        for rank in replica * ranks..(replica + 1) * ranks {
            let job = stream::Message::Job(StreamJob::Step(step.clone(), launch));
            self.network.send(Link::Jobs { rank }, Event::Stream(rank, Stream::Main, job));
        }
        let in_flight = self.replicas[replica].ledger.in_flight();
        self.tally.add("steps that fill three stages", in_flight == 3);
        self.tally.add("steps replayed", launch.replay.is_some());
        self.tally.add("steps padded", launch.shape.rows > step.tokens.len());
        self.tally.add("steps that only lend experts", step.spans.is_empty() && step.encodes.is_empty());
        self.tally.add("steps launched before their tokens", step.spans.iter().any(|span| span.pending));
        let masked_ahead = step.spans.iter().any(|span| span.pending && span.sampling.masked);
        self.tally.add("steps launched before their masks could be asked for", masked_ahead);
        for span in &step.spans {
            let has_kept = span.drafting.kept;
            self.tally.add("kept guesses verified with recurrent state", has_kept && !span.state.saves.is_empty());
            self.tally.add("guesses asked for before the token", span.pending && span.drafting.guesses > 0);
            self.tally.add("draft models that caught up", !span.drafting.missed.is_empty());
        }
        self.count_step();
    }

    pub(super) fn tell_blocks(&mut self, replica: usize, message: blocks::Message) {
        let Replica { blocks, ledger, .. } = &mut self.replicas[replica];
        let ranks = self.deployment.topology.ranks_per_replica();
        ledger.told(&message, &self.devices[replica * ranks..][..ranks]);
        let reserves = matches!(message, blocks::Message::Reserve(_));
        let effects = effects_of(blocks, message, self.network.now);
        // A grant's places are taken when it is made, however late it is sent.
        if let Some(grant) = blocks.withheld().filter(|_| reserves) {
            ledger.granted(grant);
        }
        for effect in effects.iter().filter(|effect| reserves || !matches!(effect, blocks::Effect::Grant(_))) {
            ledger.answered(effect);
        }
        ledger.check_census(blocks.audit());
        self.tally.add("grants withheld for a copy", reserves && blocks.withheld().is_some());

        for effect in effects {
            let mut tell =
                |message| self.network.send(Link::FromBlocks { replica }, Event::Scheduler(replica, message));
            match effect {
                blocks::Effect::Grant(grant) => tell(Message::Granted(grant)),
                blocks::Effect::Loaded(loaded) => tell(Message::Loaded(loaded)),
                blocks::Effect::Errand(errand) => self.run_errand(replica, errand),
                blocks::Effect::Usage(_) | blocks::Effect::States(_) | blocks::Effect::External(_) => {}
            }
        }
    }
}
