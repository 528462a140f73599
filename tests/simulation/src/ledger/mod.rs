//! A replica's blocks, kept from the messages alone, against which the BlockManager and the scheduler are checked.
//!
//! A device runs steps in order, which would hide a block that is freed or published a step early. The ledger doesn't.

mod slots;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use jumar_actors::blocks::{BlockKey, Census, Effect, Grant, Loaded, Message};
use jumar_actors::{ExternalStats, SchedulerStats, SequenceId};
use jumar_devices::{BlockId, Step};

use self::slots::SlotLedger;
use crate::device::Device;
use crate::scenario::Scenario;
use crate::tally::Tally;

pub struct Ledger {
    block_size: usize,
    /// Whether a position may be computed again without a mask, after a wrong draft or a lapse.
    may_redo: bool,
    leases: BTreeMap<SequenceId, Lease>,
    /// By block.
    holders: Vec<usize>,
    reported_usage: usize,
    slots: SlotLedger,
    /// As the BlockManager last reported them.
    external: ExternalStats,
    loaded_states: u64,
    /// Steps that have been launched, each with the number of ranks that have not finished it.
    flights: VecDeque<(Arc<Step>, usize)>,
    steps: u64,
    step_tokens: u64,
}

struct Lease {
    table: Vec<BlockId>,
    /// Positions that were found in the cache or given to a step.
    scheduled: usize,
    /// Positions that were found in the cache or published.
    published: usize,
}

impl Ledger {
    pub fn new(scenario: &Scenario, may_redo: bool) -> Self {
        Self {
            block_size: scenario.block_size,
            may_redo,
            leases: BTreeMap::new(),
            holders: vec![0; scenario.blocks],
            reported_usage: 0,
            slots: SlotLedger::default(),
            external: ExternalStats::default(),
            loaded_states: 0,
            flights: VecDeque::new(),
            steps: 0,
            step_tokens: 0,
        }
    }

    pub fn count(&self, tally: &mut Tally) {
        self.slots.count(tally);
        tally.add("tokens loaded from the second tier", self.external.tier_hits);
        tally.add("tokens loaded from a peer", self.external.peer_hits);
        tally.add("recurrent states loaded", self.loaded_states);
        tally.add("prompts computed because their transfer failed", self.external.failed_fetches);
    }

    /// The BlockManager of the replica with these devices is about to take `message`.
    pub fn told(&mut self, message: &Message, devices: &[Device]) {
        match message {
            Message::Reserve(_) | Message::Moved(..) | Message::Fetched(..) | Message::Alarm => {}
            Message::Pass(id, slot) => self.slots.pass(*id, *slot, self.flights.iter().map(|(step, _)| &**step)),
            Message::Publish(id, keys) => {
                let lease = self.leases.get_mut(id).unwrap_or_else(|| panic!("{id:?} publishes without blocks"));
                for (position, &token) in (lease.published..).zip(keys.iter().flat_map(BlockKey::tokens)) {
                    let block = lease.table[position / self.block_size];
                    let offset = position % self.block_size;
                    let slot = block.index() * self.block_size + offset;
                    let written = devices.iter().all(|device| device.memory.holds(slot, position, token));
                    assert!(written, "{id:?} published position {position} before it was written");
                }
                lease.published += keys.len() * self.block_size;
                self.slots.publish(*id, lease.published, devices);
            }
            Message::Release(id) => {
                self.slots.release(*id, self.flights.iter().map(|(step, _)| &**step));
                for block in self.leases.remove(id).into_iter().flat_map(|lease| lease.table) {
                    self.holders[block.index()] -= 1;
                    let in_use = self.flights.iter().any(|(step, _)| step.blocks.contains(&block));
                    assert!(self.holders[block.index()] > 0 || !in_use, "{block:?} was freed under a step in flight");
                }
            }
        }
    }

    pub fn answered(&mut self, effect: &Effect) {
        match effect {
            Effect::Grant(grant) => self.granted(grant),
            Effect::Usage(blocks) => self.reported_usage = *blocks,
            Effect::States(states) => self.slots.reported = *states,
            Effect::External(external) => self.external = *external,
            Effect::Loaded(Loaded { sequence, reached: Some(reached) }) => {
                self.leases.get_mut(sequence).expect("only a lease is loaded").scheduled = reached.position;
                self.loaded_states += u64::from(reached.state.is_some());
            }
            Effect::Loaded(_) | Effect::Errand(_) => {}
        }
    }

    pub fn granted(&mut self, grant: &Grant) {
        self.slots.granted(grant);
        for admitted in &grant.admitted {
            let table = admitted.table.clone();
            let cached = admitted.cached_tokens;
            for (index, &block) in table.iter().enumerate() {
                self.hold(block, index < cached / self.block_size);
            }
            self.leases.insert(admitted.sequence, Lease { table, scheduled: cached, published: cached });
        }
        for &(id, block) in &grant.grown {
            self.hold(block, false);
            self.leases.get_mut(&id).expect("only a lease can grow").table.push(block);
        }
    }

    fn hold(&mut self, block: BlockId, shared: bool) {
        assert!(shared || self.holders[block.index()] == 0, "{block:?} was handed out while it is held");
        self.holders[block.index()] += 1;
    }

    pub fn check_census(&self, census: Census) {
        let held = self.holders.iter().filter(|&&holders| holders > 0).count();
        assert_eq!(census.free + census.cached + census.held, self.holders.len(), "the blocks do not add up");
        assert_eq!((census.held, self.reported_usage), (held, held), "the blocks in use are miscounted");
        self.slots.check_usage();
    }

    /// Each span must go on where its sequence stands, in blocks that are that sequence's alone. Gives those
    /// sequences.
    pub fn launched(&mut self, step: &Arc<Step>, ranks: usize) -> Vec<SequenceId> {
        let mut sequences = Vec::new();
        for span in &step.spans {
            let table = step.table(span);
            let first = span.position - span.drafting.missed.len();
            let written = &table[first / self.block_size..span.reach().div_ceil(self.block_size)];
            assert!(
                written.iter().all(|block| self.holders[block.index()] == 1),
                "a span writes to blocks not its own"
            );
            let lease = self.leases.iter_mut().find(|(_, lease)| lease.table.starts_with(table));
            let (&id, lease) = lease.expect("a span's blocks are one sequence's");
            let may_redo = self.may_redo || span.sampling.masked;
            let redone = may_redo && (lease.published..lease.scheduled).contains(&span.position);
            assert!(span.position == lease.scheduled || redone, "a position was skipped, or computed twice");
            assert!(first >= lease.published, "a published block is written again");
            lease.scheduled = span.end();
            self.slots.launched(id, span);
            sequences.push(id);
        }
        self.flights.push_back((step.clone(), ranks));
        self.steps += 1;
        self.step_tokens += step.tokens.len() as u64;
        sequences
    }

    /// The steps that some rank has not finished.
    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    /// A rank has finished `step`.
    pub fn completed(&mut self, step: &Arc<Step>) {
        self.flights.retain_mut(|(flight, ranks)| {
            *ranks -= usize::from(Arc::ptr_eq(flight, step));
            *ranks > 0
        });
    }

    pub fn check_stats(&self, stats: &SchedulerStats) {
        assert_eq!((stats.steps, stats.step_tokens), (self.steps, self.step_tokens));
        assert_eq!(stats.steps_by_tokens.iter().sum::<u64>(), self.steps);
    }

    /// When all work has ended in a sound engine, nothing may be left.
    pub fn check_idle(&self) {
        assert!(self.flights.is_empty(), "a step never completed");
        assert!(self.leases.is_empty(), "{:?} never gave their blocks back", self.leases.keys());
    }
}
