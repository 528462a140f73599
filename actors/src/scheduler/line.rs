//! The order in which waiting sequences are admitted: submissions take turns, however many choices they have.
//!
//! Of those with the same priority, the one with the fewest running sequences is next, and then the one that has waited
//! longest for its turn. A sequence in the line is only an id.

use std::collections::{BTreeMap, BTreeSet};

use crate::{SequenceId, SubmissionId};

/// The sequences that were submitted together, with one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Party {
    pub(super) priority: i64,
    pub(super) submission: SubmissionId,
}

/// The least is next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    priority: i64,
    running: usize,
    turn: u64,
    party: Party,
}

struct Members {
    waiting: BTreeSet<SequenceId>,
    running: usize,
    turn: u64,
}

#[derive(Default)]
pub(super) struct Line {
    /// Every party that has a live sequence.
    parties: BTreeMap<Party, Members>,
    /// Those with a waiting one.
    places: BTreeSet<Place>,
    /// The latest turn that was given out.
    turns: u64,
    waiting: usize,
}

impl Line {
    /// How many sequences wait.
    pub(super) fn waiting(&self) -> usize {
        self.waiting
    }

    /// How many parties have a sequence that runs or waits.
    pub(super) fn parties(&self) -> usize {
        self.parties.len()
    }

    pub(super) fn is_waiting(&self, party: Party, id: SequenceId) -> bool {
        self.parties.get(&party).is_some_and(|members| members.waiting.contains(&id))
    }

    /// How many of a party's sequences run.
    pub(super) fn running(&self, party: Party) -> usize {
        self.parties.get(&party).map_or(0, |members| members.running)
    }

    pub(super) fn arrive(&mut self, party: Party, ids: impl Iterator<Item = SequenceId>) {
        self.change(party, |members| members.waiting.extend(ids));
    }

    /// A waiting sequence starts to run. If more of its party wait, they go to the back.
    pub(super) fn admit(&mut self, party: Party, id: SequenceId) {
        self.turns += 1;
        let last_turn = self.turns;
        self.change(party, |members| {
            members.waiting.remove(&id);
            members.running += 1;
            if !members.waiting.is_empty() {
                members.turn = last_turn;
            }
        });
    }

    /// A running sequence waits again. Its party keeps its turn, so those that came later stay behind it.
    pub(super) fn preempt(&mut self, party: Party, id: SequenceId) {
        self.change(party, |members| {
            members.running -= 1;
            members.waiting.insert(id);
        });
    }

    /// A live sequence ends.
    pub(super) fn leave(&mut self, party: Party, id: SequenceId) {
        self.change(party, |members| {
            if !members.waiting.remove(&id) {
                members.running -= 1;
            }
        });
    }

    /// The first `count` sequences, in the order in which they would be admitted one after another. `ready` gives the
    /// first of a party's waiting sequences, from an id on, that could start now.
    pub(super) fn next(
        &self,
        count: usize,
        ready: impl Fn(Party, &BTreeSet<SequenceId>, SequenceId) -> Option<SequenceId>,
    ) -> Vec<(Party, SequenceId)> {
        let head = |place: Place, from| Some((place, ready(place.party, &self.parties[&place.party].waiting, from)?));
        let mut heads: BTreeSet<_> =
            self.places.iter().filter_map(|&place| head(place, SequenceId(0))).take(count).collect();
        let mut next = Vec::new();
        for turn in (self.turns + 1..).take(count) {
            let Some((place, id)) = heads.pop_first() else { break };
            next.push((place.party, id));
            heads.extend(head(Place { running: place.running + 1, turn, ..place }, id.after(1)));
        }
        next
    }

    fn change(&mut self, party: Party, change: impl FnOnce(&mut Members)) {
        let members = self.parties.entry(party).or_insert_with(|| {
            self.turns += 1;
            Members { waiting: BTreeSet::new(), running: 0, turn: self.turns }
        });
        let place =
            |members: &Members| Place { priority: party.priority, running: members.running, turn: members.turn, party };
        self.places.remove(&place(members));
        self.waiting -= members.waiting.len();
        change(members);
        self.waiting += members.waiting.len();
        if !members.waiting.is_empty() {
            self.places.insert(place(members));
        } else if members.running == 0 {
            self.parties.remove(&party);
        }
    }
}
