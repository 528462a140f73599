//! How many slots of recurrent state a replica gets, out of the memory that it would otherwise give to the KV pool.
//!
//! A state takes as much as a few thousand tokens' keys and values, so neither side can do with the other's leavings.
//! The states get up to half, and of that the snapshots get half. What either has no use for goes to the KV pool.

use jumar_actors::blocks::Slots;
use jumar_actors::scheduler::working_slots;
use jumar_devices::{Footprint, Program};

use super::bytes;
use crate::{Error, Result, SchedulingSettings, Settings};

/// A chat's turn uses one snapshot and leaves two or three.
const SNAPSHOTS_PER_SEQUENCE: usize = 4;
/// Chats wait for their users most of the time, so even a server with one seat keeps snapshots for this many.
const LEAST_CHATS: usize = 16;
/// Without prefix caching, a snapshot only hands a prompt's state to the other choices of its request.
const SNAPSHOTS_FOR_CHOICES: usize = 4;

/// What a model and the settings ask of the slots.
pub(crate) struct StateDemand<'a> {
    settings: &'a Settings,
    /// On this rank; 0 if the model has no recurrent state.
    pub(crate) slot_bytes: usize,
    /// The most sequences that could run if there were slots for all.
    seats: usize,
    /// The working slots of a sequence without a grammar.
    plain: usize,
    /// Those of a sequence with one.
    guided: usize,
}

impl<'a> StateDemand<'a> {
    pub(crate) fn new(settings: &'a Settings, program: &Program, footprint: &dyn Footprint) -> Self {
        let draft_tokens = settings.scheduling.draft_tokens();
        Self {
            settings,
            slot_bytes: footprint.slot_bytes(&program.stores),
            seats: program.max_spans.min(settings.cache.blocks.unwrap_or(usize::MAX)),
            plain: working_slots(draft_tokens, false),
            guided: working_slots(draft_tokens, true),
        }
    }

    /// What any one sequence needs, and the snapshots that the user asked for.
    pub(super) fn least_bytes(&self) -> usize {
        self.guided.saturating_add(self.settings.cache.snapshots.unwrap_or(0)).saturating_mul(self.slot_bytes)
    }

    pub(super) fn check_fit(&self, budget: usize) -> Result<()> {
        if self.least_bytes() <= budget {
            return Ok(());
        }
        let (and_snapshots, lower) = match self.settings.cache.snapshots {
            Some(1..) => (" and of the snapshots", "lower --state-snapshots, or "),
            _ if self.plain > 1 => ("", "lower num_speculative_tokens, or "),
            _ => ("", ""),
        };
        Err(Error::Startup(format!(
            "the recurrent state of one sequence{and_snapshots} needs {} in slots of {}, but the cache has only {}; \
             {lower}make room with --gpu-memory-utilization, --kv-cache-memory-bytes, --quantization or \
             --tensor-parallel-size",
            bytes(self.least_bytes()),
            bytes(self.slot_bytes),
            bytes(budget)
        )))
    }

    /// The slots' part of a `budget` that they [fit](Self::check_fit), of which the KV pool needs `for_blocks`.
    pub(super) fn slots(&self, budget: usize, for_blocks: usize) -> Slots {
        if self.slot_bytes == 0 {
            return Slots::default();
        }
        let given = self.settings.cache.snapshots;
        let affordable = (budget.saturating_sub(for_blocks) / self.slot_bytes).saturating_sub(given.unwrap_or(0));
        let half = (budget / 2 / self.slot_bytes).min(affordable);
        let useful_snapshots = if given.is_some() { 0 } else { self.useful_snapshots() };

        let usual = half - useful_snapshots.min(half / 2);
        let most = if self.seats_were_asked_for() { usual.max(affordable * 2 / 3) } else { usual };
        let one_grammar = (self.seats.saturating_sub(1) * self.plain + self.guided).min(most);
        // Only where memory is ample is there room for a grammar in every seat.
        let all_grammars = (self.seats * self.guided).min(half / 3);
        let working = one_grammar.max(all_grammars).max(self.guided);

        let left = half.saturating_sub(working).max(affordable.saturating_sub(working) / 4);
        Slots { working, snapshots: given.unwrap_or(left.min(useful_snapshots)) }
    }

    /// None if the model has no recurrent state.
    pub(crate) fn describe(&self, slots: Slots) -> Option<String> {
        (self.slot_bytes > 0).then(|| {
            format!(
                "{} in slots of {}, for {} running sequences and {} snapshots",
                bytes(slots.total() * self.slot_bytes),
                bytes(self.slot_bytes),
                self.running(slots),
                slots.snapshots
            )
        })
    }

    /// What the settings promise, and `slots` are too few for.
    pub(crate) fn shortfalls(&self, slots: Slots) -> Vec<String> {
        let mut shortfalls = Vec::new();
        if self.slot_bytes == 0 {
            return shortfalls;
        }
        let running = self.running(slots);
        if self.seats_were_asked_for() && running < self.seats {
            shortfalls.push(format!("--max-num-seqs is cut to {running}, to fit the sequences' recurrent state"));
        }
        if self.settings.cache.prefix_caching && slots.snapshots == 0 {
            shortfalls.push("The prefix cache cannot hit, since it has no slots; see --state-snapshots".to_owned());
        }
        shortfalls
    }

    fn running(&self, slots: Slots) -> usize {
        self.seats.min(slots.working / self.plain)
    }

    fn seats_were_asked_for(&self) -> bool {
        self.settings.scheduling.max_sequences != SchedulingSettings::default().max_sequences
    }

    fn useful_snapshots(&self) -> usize {
        let cache = &self.settings.cache;
        let useful = if cache.prefix_caching {
            SNAPSHOTS_PER_SEQUENCE * self.seats.max(LEAST_CHATS)
        } else {
            SNAPSHOTS_FOR_CHOICES
        };
        // Each stands at the end of a block.
        useful.min(cache.blocks.unwrap_or(usize::MAX))
    }
}
