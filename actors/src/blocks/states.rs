//! The slots of recurrent state, and who holds them.
//!
//! A sequence is admitted with all the *working* slots that it can come to need, so it never waits for one. Snapshots
//! have slots of their own, so they never keep a sequence out: when all of those are held, no snapshot is taken.

use std::collections::BTreeMap;

use jumar_devices::{BlockId, SlotId};
use serde::{Deserialize, Serialize};

use super::pool::Prefix;
use super::snapshots::Snapshots;
use super::{Admission, Hit, Purpose, StateAt, Wish};
use crate::{SequenceId, StateStats};

/// How many states a replica has room for. A model without recurrent state has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots {
    /// For the sequences that run. They must suffice for any one sequence.
    pub working: usize,
    /// For the prefix cache.
    pub snapshots: usize,
}

impl Slots {
    /// How many the device must have.
    pub fn total(self) -> usize {
        self.working + self.snapshots
    }
}

pub(super) struct States {
    slots: Slots,
    block_size: usize,
    /// The working slots that nobody has.
    free: Vec<SlotId>,
    snapshots: Snapshots,
    holdings: BTreeMap<SequenceId, Holding>,
    recomputed_tokens: u64,
}

/// What one sequence holds.
#[derive(Default)]
struct Holding {
    working: Vec<SlotId>,
    /// Each with the wish that it was granted for, unless the sequence resumed from it.
    snapshots: Vec<(SlotId, Option<Wish>)>,
    /// The snapshot that it has yet to write on a path that is cached already: its position and its prefix.
    promise: Option<(usize, Prefix)>,
    /// The latest snapshot of its reply that it has left behind.
    reply: Option<Prefix>,
}

impl States {
    pub(super) fn new(slots: Slots, block_size: usize) -> Self {
        let free = (slots.snapshots..slots.total()).rev().map(SlotId::new).collect();
        let snapshots = Snapshots::new(slots.snapshots);
        Self { slots, block_size, free, snapshots, holdings: BTreeMap::new(), recomputed_tokens: 0 }
    }

    /// Working slots that nobody has.
    pub(super) fn available(&self) -> usize {
        self.free.len()
    }

    pub(super) fn stats(&self) -> StateStats {
        StateStats {
            used_slots: self.slots.working - self.free.len(),
            snapshots: self.snapshots.indexed(),
            snapshots_taken: self.snapshots.taken,
            snapshots_evicted: self.snapshots.evicted,
            recomputed_tokens: self.recomputed_tokens,
        }
    }

    /// The slot of the snapshot of `prefix`, if there is one.
    pub(super) fn snapshot(&self, prefix: &Prefix) -> Option<SlotId> {
        self.snapshots.find(prefix)
    }

    /// How many blocks of a cached path lie before its last snapshot.
    pub(super) fn last_snapshot(&self, path: &[(BlockId, Prefix)]) -> usize {
        path.iter().rposition(|(_, prefix)| self.snapshots.has(prefix)).map_or(0, |index| index + 1)
    }

    /// Whether one of `sequences` is on its way to a snapshot that would make more of a hit usable.
    pub(super) fn is_promised(&self, hit: &Hit, sequences: &[SequenceId]) -> bool {
        let mut promises = sequences.iter().filter_map(|sequence| self.holdings.get(sequence)?.promise.as_ref());
        promises.any(|(position, promised)| {
            let blocks = position / self.block_size;
            blocks > hit.usable && hit.path.get(blocks - 1).is_some_and(|(_, prefix)| prefix == promised)
        })
    }

    /// Gives a sequence its working slots, which must be available, and its snapshots.
    pub(super) fn admit(&mut self, admission: &Admission, hit: &Hit) -> (Vec<SlotId>, Vec<StateAt>) {
        if admission.slots == 0 {
            return Default::default();
        }
        let start = hit.usable * self.block_size;
        let cached = hit.path.len() * self.block_size;
        self.recomputed_tokens += (cached - start) as u64;

        let working = self.free.split_off(self.free.len() - admission.slots);
        let mut holding = Holding { working: working.clone(), ..Holding::default() };
        let mut granted = Vec::new();
        if let Some((_, prefix)) = hit.path[..hit.usable].last() {
            let slot = self.snapshots.resume(prefix);
            holding.snapshots.push((slot, None));
            granted.push(StateAt { position: start, slot });
        }
        // A sequence that comes back after a preemption finds its own reply, from which nobody has branched off.
        let is_fork = cached < admission.tokens.prompt().len();
        let fork = is_fork.then_some(Wish { position: cached, purpose: Purpose::Fork });
        for wish in fork.iter().chain(&admission.wishes).filter(|wish| wish.position > start) {
            if granted.iter().all(|other| other.position != wish.position) {
                granted.extend(holding.grant(*wish, &mut self.snapshots));
            }
        }
        if cached > start && granted.iter().any(|snapshot| snapshot.position == cached) {
            holding.promise = hit.path.last().map(|(_, prefix)| (cached, prefix.clone()));
        }
        self.holdings.insert(admission.sequence, holding);
        (working, granted)
    }

    /// Gives a running sequence a slot for a snapshot, if one can be had.
    pub(super) fn grant(&mut self, sequence: SequenceId, wish: Wish) -> Option<StateAt> {
        self.holdings.get_mut(&sequence).expect("a running sequence has slots").grant(wish, &mut self.snapshots)
    }

    /// A sequence has written all that comes before `position`, which is `prefix`.
    pub(super) fn publish(&mut self, sequence: SequenceId, position: usize, prefix: &Prefix) {
        let Some(holding) = self.holdings.get_mut(&sequence) else { return };
        holding.promise.take_if(|(promised, _)| *promised == position);
        let written = holding.snapshots.iter().find(|(_, wish)| wish.is_some_and(|wish| wish.position == position));
        if let Some(&(slot, _)) = written {
            self.snapshots.enter(prefix, slot);
        }
    }

    pub(super) fn pass(&mut self, sequence: SequenceId, slot: SlotId) {
        let holding = self.holdings.get_mut(&sequence).expect("a sequence passes a snapshot before it is released");
        let place = holding.snapshots.iter().position(|&(held, _)| held == slot);
        let (_, wish) = holding.snapshots.remove(place.expect("a sequence passes a snapshot that it holds"));
        if wish.is_some_and(|wish| wish.purpose == Purpose::Reply)
            && let Some(prefix) = self.snapshots.prefix_of(slot)
            && let Some(earlier) = holding.reply.replace(prefix.clone())
        {
            self.snapshots.supersede(&earlier);
        }
        self.snapshots.let_go(slot);
    }

    pub(super) fn release(&mut self, sequence: SequenceId) {
        let Some(holding) = self.holdings.remove(&sequence) else { return };
        self.free.extend(holding.working);
        for (slot, _) in holding.snapshots {
            self.snapshots.let_go(slot);
        }
    }

    /// The last block of `prefix` has been evicted, and a snapshot is of no use without its blocks.
    pub(super) fn forget(&mut self, prefix: &Prefix) {
        self.snapshots.evict(prefix);
    }

    pub(super) fn audit(&self) {
        let held = self.holdings.values().flat_map(|holding| &holding.working);
        let mut working: Vec<_> = held.chain(&self.free).map(|slot| slot.index()).collect();
        working.sort_unstable();
        assert!(working.into_iter().eq(self.slots.snapshots..self.slots.total()), "a slot is lost or listed twice");
        self.snapshots.audit(self.holdings.values().flat_map(|holding| &holding.snapshots).map(|&(slot, _)| slot));
    }
}

impl Holding {
    fn grant(&mut self, wish: Wish, snapshots: &mut Snapshots) -> Option<StateAt> {
        let slot = snapshots.allocate(wish.purpose)?;
        self.snapshots.push((slot, Some(wish)));
        Some(StateAt { position: wish.position, slot })
    }
}
