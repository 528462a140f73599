//! The copies that are under way between the device and the host, beside the steps.
//!
//! A place that is being copied is counted and handed out like any other, since it is seldom the one that is chosen. If
//! it is, the grant is withheld until the copy is done. So no step can write the place too early, and nobody is refused
//! or preempted for a copy.

use std::collections::{BTreeMap, BTreeSet};

use jumar_devices::Place;

use super::tier::Name;
use super::{Effect, Errand, Grant, MoveId};
use crate::{Page, SequenceId};

/// What a copy is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Save(Name),
    Load(SequenceId),
}

#[derive(Default)]
pub(super) struct Traffic {
    moves: BTreeMap<MoveId, (Place, Reason)>,
    begun: u64,
    /// A grant, and the copies that it waits for.
    withheld: Option<(Grant, BTreeSet<MoveId>)>,
}

impl Traffic {
    pub(super) fn save(&mut self, place: Place, name: Name) -> Effect {
        Effect::Errand(Errand::Export(self.begin(place, Reason::Save(name)), place))
    }

    pub(super) fn load(&mut self, place: Place, page: Page, sequence: SequenceId) -> Effect {
        Effect::Errand(Errand::Import(self.begin(place, Reason::Load(sequence)), place, page))
    }

    fn begin(&mut self, place: Place, reason: Reason) -> MoveId {
        self.begun += 1;
        self.moves.insert(MoveId(self.begun), (place, reason));
        MoveId(self.begun)
    }

    pub(super) fn end(&mut self, id: MoveId) -> Reason {
        if let Some((_, awaited)) = &mut self.withheld {
            awaited.remove(&id);
        }
        let (_, reason) = self.moves.remove(&id).expect("a copy ends once");
        reason
    }

    pub(super) fn is_loading(&self, sequence: SequenceId) -> bool {
        self.moves.values().rev().any(|&(_, reason)| reason == Reason::Load(sequence))
    }

    /// Takes a grant, to give it back as soon as nothing is being copied from or to the places that it lets others write.
    pub(super) fn withhold(&mut self, grant: Grant, block_size: usize) {
        let awaited = if self.moves.is_empty() { BTreeSet::new() } else { self.in_the_way(&grant, block_size) };
        assert!(self.withheld.replace((grant, awaited)).is_none(), "blocks were asked for before the last grant");
    }

    pub(super) fn withheld(&self) -> Option<&Grant> {
        self.withheld.as_ref().map(|(grant, _)| grant)
    }

    pub(super) fn cleared_grant(&mut self) -> Option<Grant> {
        self.withheld.take_if(|(_, awaited)| awaited.is_empty()).map(|(grant, _)| grant)
    }

    fn in_the_way(&self, grant: &Grant, block_size: usize) -> BTreeSet<MoveId> {
        let mut blocks: BTreeSet<_> = grant.grown.iter().map(|&(_, block)| block).collect();
        let mut slots: BTreeSet<_> = grant.snapshots.iter().map(|(_, snapshot)| snapshot.slot).collect();
        for admitted in &grant.admitted {
            let unwritten = admitted.snapshots.iter().filter(|snapshot| snapshot.position > admitted.cached_tokens);
            blocks.extend(&admitted.table[admitted.cached_tokens / block_size..]);
            slots.extend(unwritten.map(|snapshot| snapshot.slot));
            slots.extend(&admitted.slots);
        }
        let is_granted = |place: &Place| match place {
            Place::Block { block, .. } => blocks.contains(block),
            Place::Slot(slot) => slots.contains(slot),
        };
        self.moves.iter().filter(|(_, (place, _))| is_granted(place)).map(|(&id, _)| id).collect()
    }
}
