//! Which pictures lie where on the ranks' shelves, and how far the tower has come with each.
//!
//! A picture stays until its place is needed, so a prompt that shows it again costs no tower time. No sequence holds a
//! place, so there is nothing to give back when one ends or is preempted. Each step only *claims* the pictures that its
//! prompts will show next. The oldest prompt may override the claims of the others, so it never waits for a place.

use std::collections::BTreeMap;
use std::sync::Arc;

use jumar_devices::{Digest, Encode, Grid, Picture, Placed, Tower};

use crate::Salt;
use crate::blocks::Effort;

/// A picture of one request. Those under different salts are kept apart, as blocks are.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub(super) picture: &'a Arc<Picture>,
    pub(super) salt: Option<Salt>,
    /// All that it takes to encode, in rows of a prompt.
    pub(super) effort: usize,
}

type Name = (Option<Salt>, Digest);

/// How much the step that is being built needs a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    None,
    /// It is the next that a prompt will show.
    Claimed,
    /// The step encodes or shows it. All its encodes run before its spans, so the place cannot pass on within it.
    Used,
}

struct Entry {
    name: Name,
    room: usize,
    /// The effort that has been given to steps.
    spent: usize,
    /// The latest step that needed it, and how much.
    needed: (u64, Need),
}

#[derive(Default)]
pub(super) struct Shelf {
    rows: usize,
    /// By place.
    entries: BTreeMap<usize, Entry>,
    places: BTreeMap<Name, usize>,
    /// Counts the steps that were built, launched or not.
    step: u64,
    encodes: Vec<Encode>,
    /// How many pictures have been given all their effort.
    pub(super) encoded: u64,
}

/// What each of a prompt's pictures costs.
pub(super) fn efforts(pictures: &[Placed], tower: Option<&Tower>) -> Arc<[Effort]> {
    let effort = |placed: &Placed| {
        let tower = tower.expect("only a model with a tower is given pictures");
        Effort { until: placed.positions().end, rows: tower.effort(Grid::of(&placed.picture)) }
    };
    pictures.iter().map(effort).collect()
}

impl Item<'_> {
    fn name(self) -> Name {
        (self.salt, self.picture.digest)
    }
}

impl Shelf {
    /// It must have room for the largest picture that can be submitted.
    pub(super) fn new(rows: usize) -> Self {
        Self { rows, ..Self::default() }
    }

    /// Starts on a step, with the picture that each of its prompts will show next.
    pub(super) fn begin_step<'a>(&mut self, claims: impl Iterator<Item = Item<'a>>) {
        self.step += 1;
        for item in claims {
            if let Some(entry) = self.place(item).and_then(|place| self.entries.get_mut(&place)) {
                entry.needed = (self.step, Need::Claimed);
            }
        }
    }

    /// The tower's work in the step.
    pub(super) fn end_step(&mut self) -> Vec<Encode> {
        std::mem::take(&mut self.encodes)
    }

    pub(super) fn place(&self, item: Item) -> Option<usize> {
        self.places.get(&item.name()).copied()
    }

    /// The effort that a picture still takes before it can be shown.
    pub(super) fn lacks(&self, item: Item) -> usize {
        item.effort - self.place(item).map_or(0, |place| self.entries[&place].spent)
    }

    /// Gives a picture up to `most` effort in this step, and says how much that came to. It keeps its place for the
    /// step. To get one, it may displace pictures that are needed no more than `overrides`.
    pub(super) fn encode(&mut self, item: Item, most: usize, overrides: Need) -> usize {
        let Some(place) = self.place(item).or_else(|| (most > 0).then(|| self.put(item, overrides))?) else { return 0 };
        let entry = self.entries.get_mut(&place).expect("a place has its entry");
        entry.needed = (self.step, Need::Used);
        let effort = entry.spent..item.effort.min(entry.spent.saturating_add(most));
        if effort.is_empty() {
            return 0;
        }
        entry.spent = effort.end;
        self.encoded += u64::from(effort.end == item.effort);
        match self.encodes.iter_mut().find(|encode| encode.place == place) {
            Some(earlier) => earlier.effort.end = effort.end,
            None => self.encodes.push(Encode { picture: item.picture.clone(), place, effort: effort.clone() }),
        }
        effort.len()
    }

    /// Takes the lowest free place, or else the one whose pictures were needed least and longest ago.
    fn put(&mut self, item: Item, overrides: Need) -> Option<usize> {
        let room = Grid::of(item.picture).room();
        assert!(room <= self.rows, "a picture of {room} rows was submitted, and the shelf has {}", self.rows);
        let need = |(step, need): (u64, Need)| if step == self.step { need } else { Need::None };
        let loss = |place: usize| self.entries.range(place..place + room).map(|(_, entry)| entry.needed).max();
        // Any other place could be moved down to one of these, and would cover no further picture.
        let starts = [0].into_iter().chain(self.entries.iter().map(|(place, entry)| place + entry.room));
        let (loss, place) = starts.filter(|start| start + room <= self.rows).map(|start| (loss(start), start)).min()?;
        if loss.is_some_and(|needed| need(needed) > overrides) {
            return None;
        }
        for (_, displaced) in self.entries.extract_if(place..place + room, |_, _| true) {
            self.places.remove(&displaced.name);
        }
        self.places.insert(item.name(), place);
        self.entries.insert(place, Entry { name: item.name(), room, spent: 0, needed: (self.step, Need::Used) });
        Some(place)
    }
}
