//! Copies of recurrent state, by the prefix that they have taken in, and which of them to give up.
//!
//! A slot is free, held by sequences, or idle: in the index, and held by nobody. The idle one that was used longest ago
//! is evicted first. Every reply makes snapshots and few are ever read, so the *forks*, at which several prompts part,
//! are sheltered from that flood.

use std::collections::{BTreeMap, HashMap};

use jumar_devices::SlotId;

use super::Purpose;
use super::pool::Prefix;

/// A snapshot is a fork once so many sequences have resumed from it.
const FORK_RESUMES: u32 = 2;
/// The latest forks are sheltered, in up to one in this many of the slots.
const SHELTER_PARTS: usize = 4;

#[derive(Clone, Default)]
struct Entry {
    holders: u32,
    /// None until it is written, and once nobody is to find it.
    prefix: Option<Prefix>,
    resumes: u32,
    /// Its key in [`Snapshots::exposed`] or [`Snapshots::sheltered`], while it is idle.
    last_use: u64,
}

pub(super) struct Snapshots {
    /// By slot.
    entries: Vec<Entry>,
    /// A stack, so that memory which was never touched stays so for as long as possible.
    free: Vec<SlotId>,
    exposed: BTreeMap<u64, SlotId>,
    sheltered: BTreeMap<u64, SlotId>,
    /// Only looked up, never iterated, so its order cannot affect a run.
    index: HashMap<Prefix, SlotId>,
    uses: u64,
    pub(super) taken: u64,
    pub(super) evicted: u64,
}

impl Snapshots {
    /// They have the first `slots` slots.
    pub(super) fn new(slots: usize) -> Self {
        Self {
            entries: vec![Entry::default(); slots],
            free: (0..slots).rev().map(SlotId::new).collect(),
            exposed: BTreeMap::new(),
            sheltered: BTreeMap::new(),
            index: HashMap::new(),
            uses: 0,
            taken: 0,
            evicted: 0,
        }
    }

    /// How many can be found.
    pub(super) fn indexed(&self) -> usize {
        self.index.len()
    }

    pub(super) fn has(&self, prefix: &Prefix) -> bool {
        self.index.contains_key(prefix)
    }

    pub(super) fn find(&self, prefix: &Prefix) -> Option<SlotId> {
        self.index.get(prefix).copied()
    }

    pub(super) fn prefix_of(&self, slot: SlotId) -> Option<&Prefix> {
        self.entries[slot.index()].prefix.as_ref()
    }

    /// Holds a slot for a new snapshot, unless all are held.
    pub(super) fn allocate(&mut self, purpose: Purpose) -> Option<SlotId> {
        if self.free.is_empty() {
            let (_, &oldest) = self.exposed.first_key_value().or(self.sheltered.first_key_value())?;
            let prefix = self.prefix_of(oldest).expect("an idle snapshot is in the index").clone();
            self.evict(&prefix);
        }
        let slot = self.free.pop()?;
        let resumes = if purpose == Purpose::Fork { FORK_RESUMES } else { 0 };
        self.entries[slot.index()] = Entry { holders: 1, resumes, ..Entry::default() };
        Some(slot)
    }

    /// Enters a written snapshot, unless another sequence was first with the same.
    pub(super) fn enter(&mut self, prefix: &Prefix, slot: SlotId) {
        if !self.has(prefix) {
            self.index.insert(prefix.clone(), slot);
            self.entries[slot.index()].prefix = Some(prefix.clone());
            self.taken += 1;
        }
    }

    /// Holds the snapshot of `prefix` for a sequence that starts from it.
    pub(super) fn resume(&mut self, prefix: &Prefix) -> SlotId {
        let slot = self.index[prefix];
        self.wake(slot);
        let entry = &mut self.entries[slot.index()];
        entry.holders += 1;
        entry.resumes = entry.resumes.saturating_add(1);
        slot
    }

    pub(super) fn let_go(&mut self, slot: SlotId) {
        let entry = &mut self.entries[slot.index()];
        entry.holders -= 1;
        if entry.holders > 0 {
            return;
        }
        if entry.prefix.is_none() {
            self.free.push(slot);
            return;
        }
        self.uses += 1;
        entry.last_use = self.uses;
        let idle = if entry.resumes >= FORK_RESUMES { &mut self.sheltered } else { &mut self.exposed };
        idle.insert(self.uses, slot);
        if self.sheltered.len() > self.entries.len().div_ceil(SHELTER_PARTS) {
            self.exposed.extend(self.sheltered.pop_first());
        }
    }

    /// Gives up the snapshot of `prefix`, if there is one, to make room.
    pub(super) fn evict(&mut self, prefix: &Prefix) {
        if self.has(prefix) {
            self.evicted += 1;
            self.remove(prefix);
        }
    }

    /// Gives up the snapshot of `prefix` for a later one of the same reply, unless somebody has had a use for it.
    pub(super) fn supersede(&mut self, prefix: &Prefix) {
        if self.index.get(prefix).is_some_and(|slot| self.entries[slot.index()].resumes == 0) {
            self.remove(prefix);
        }
    }

    /// Those who hold it keep it until they let go.
    fn remove(&mut self, prefix: &Prefix) {
        let slot = self.index.remove(prefix).expect("the caller found it");
        self.entries[slot.index()].prefix = None;
        if self.wake(slot) {
            self.free.push(slot);
        }
    }

    /// Takes a slot off the idle lists, and returns whether it was on one.
    fn wake(&mut self, slot: SlotId) -> bool {
        let last_use = self.entries[slot.index()].last_use;
        self.exposed.remove(&last_use).or_else(|| self.sheltered.remove(&last_use)).is_some()
    }

    pub(super) fn audit(&self, held: impl Iterator<Item = SlotId> + Clone) {
        for (number, entry) in self.entries.iter().enumerate() {
            let slot = SlotId::new(number);
            let holders = held.clone().filter(|&other| other == slot).count();
            assert_eq!(entry.holders as usize, holders, "{slot:?} miscounts its holders");
            let free = self.free.iter().filter(|&&other| other == slot).count();
            let idle = self.exposed.values().chain(self.sheltered.values()).filter(|&&other| other == slot).count();
            let unheld = usize::from(holders == 0);
            let expected = if entry.prefix.is_some() { (0, unheld) } else { (unheld, 0) };
            assert_eq!((free, idle), expected, "{slot:?} is lost, listed twice or on the wrong list");
            let is_found = entry.prefix.as_ref().is_none_or(|prefix| self.index.get(prefix) == Some(&slot));
            assert!(is_found, "{slot:?} disagrees with the index");
        }
        assert_eq!(self.index.len(), self.entries.iter().filter(|entry| entry.prefix.is_some()).count());
    }
}
