//! Who holds each slot of recurrent state, and what they may do with it.

use std::collections::BTreeMap;

use jumar_actors::blocks::{Grant, StateAt};
use jumar_actors::{SequenceId, StateStats};
use jumar_devices::{SlotId, Span, Step};

use crate::device::Device;
use crate::tally::Tally;

#[derive(Default)]
pub struct SlotLedger {
    held: BTreeMap<(SlotId, SequenceId), Right>,
    pub reported: StateStats,
    resumed: u64,
    /// Spans that saved a state for each of several outcomes.
    hedged: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Right {
    Working,
    /// It is to save the state of this position there.
    Snapshot(usize),
    /// A snapshot that is in the index.
    ReadOnly,
}

impl SlotLedger {
    pub fn count(&self, tally: &mut Tally) {
        tally.add("snapshots taken", self.reported.snapshots_taken);
        tally.add("snapshots evicted", self.reported.snapshots_evicted);
        tally.add("snapshots resumed from", self.resumed);
        tally.add("cached tokens computed again for lack of a snapshot", self.reported.recomputed_tokens);
        tally.add("spans that saved a state for each outcome", self.hedged);
    }

    pub fn granted(&mut self, grant: &Grant) {
        for &(id, StateAt { position, slot }) in &grant.snapshots {
            self.hold(id, slot, Right::Snapshot(position));
        }
        for admitted in &grant.admitted {
            for &slot in &admitted.slots {
                self.hold(admitted.sequence, slot, Right::Working);
            }
            for &StateAt { position, slot } in &admitted.snapshots {
                let resumes = position == admitted.cached_tokens;
                self.resumed += u64::from(resumes);
                self.hold(admitted.sequence, slot, if resumes { Right::ReadOnly } else { Right::Snapshot(position) });
            }
        }
    }

    fn hold(&mut self, id: SequenceId, slot: SlotId, right: Right) {
        let may_share = |other: Right| right == Right::ReadOnly && other == Right::ReadOnly;
        assert!(self.rights(slot).all(may_share), "{slot:?} was handed out while it is held");
        self.held.insert((slot, id), right);
    }

    fn rights(&self, slot: SlotId) -> impl Iterator<Item = Right> {
        self.held.range((slot, SequenceId(0))..=(slot, SequenceId(u64::MAX))).map(|(_, &right)| right)
    }

    /// A sequence has published its positions up to `end`, and with them its snapshots there.
    pub fn publish(&mut self, id: SequenceId, end: usize, devices: &[Device]) {
        for (&(slot, _), right) in self.held.iter_mut().filter(|((_, holder), _)| *holder == id) {
            if let Right::Snapshot(position) = *right
                && position <= end
            {
                let written = devices.iter().all(|device| device.memory.holds_state(slot, position));
                assert!(written, "{id:?} published the snapshot of position {position} before it was written");
                *right = Right::ReadOnly;
            }
        }
    }

    pub fn pass<'a>(&mut self, id: SequenceId, slot: SlotId, flights: impl Iterator<Item = &'a Step>) {
        self.held.remove(&(slot, id)).unwrap_or_else(|| panic!("{id:?} gave up {slot:?}, which it does not hold"));
        let in_use = flights.flat_map(|step| &step.spans).flat_map(slots_of).any(|used| used == slot);
        assert!(self.rights(slot).next().is_some() || !in_use, "{slot:?} was freed under a step in flight");
    }

    pub fn release<'a>(&mut self, id: SequenceId, flights: impl Iterator<Item = &'a Step> + Clone) {
        let slots: Vec<_> = self.held.keys().filter(|(_, holder)| *holder == id).map(|&(slot, _)| slot).collect();
        for slot in slots {
            self.pass(id, slot, flights.clone());
        }
    }

    pub fn launched(&mut self, id: SequenceId, span: &Span) {
        assert!(slots_of(span).all(|slot| self.held.contains_key(&(slot, id))), "{id:?} uses a slot not its own");
        let mut outcomes = 0;
        for save in &span.state.saves {
            let right = self.held[&(save.slot, id)];
            let may_write = right == Right::Working || right == Right::Snapshot(span.position + save.rows);
            assert!(may_write, "{id:?} overwrites the snapshot in {:?}", save.slot);
            outcomes += u64::from(right == Right::Working);
        }
        self.hedged += u64::from(outcomes > 1);
    }

    pub fn check_usage(&self) {
        let working = self.held.values().filter(|&&right| right == Right::Working).count();
        assert_eq!(self.reported.used_slots, working, "the slots in use are miscounted");
    }
}

fn slots_of(span: &Span) -> impl Iterator<Item = SlotId> {
    span.state.from.into_iter().chain(span.state.saves.iter().map(|save| save.slot))
}
