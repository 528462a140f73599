//! Admitted sequences whose next positions are on their way, from the second tier or from a peer.
//!
//! A load goes into the sequence's own blocks, after those that the device had. If it fails, the sequence starts where
//! it would have started without it. A peer's pages come in order, but any of them may be the last.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use jumar_devices::{Place, SlotId};

use super::traffic::Traffic;
use super::{Admitted, Effect, Errand, Fetch, Loaded, Reached};
use crate::{Claim, ExternalStats, Page, SequenceId, Time, transfer};

/// Where the positions up to `end` come from.
pub(super) struct Supply {
    pub(super) end: usize,
    pub(super) supplier: Supplier,
}

pub(super) enum Supplier {
    Tier(Vec<Page>),
    Peer(Claim),
}

struct Load {
    positions: Range<usize>,
    state: Option<SlotId>,
    is_from_peer: bool,
    /// The places whose pages have not come.
    lacking: VecDeque<Place>,
    stage: Stage,
}

enum Stage {
    /// Its grant is withheld.
    Granted(Supplier),
    /// The peer has until then for the next page.
    Fetching(Time),
    /// No more pages will come. If some are lacking, it has failed.
    Storing,
}

#[derive(Default)]
pub(super) struct Loads {
    loads: BTreeMap<SequenceId, Load>,
    /// How long a peer may take over each page.
    pub(super) patience: Duration,
    alarm_set: bool,
}

/// What loads act on.
pub(super) struct Scene<'a> {
    pub(super) traffic: &'a mut Traffic,
    pub(super) stats: &'a mut ExternalStats,
    pub(super) effects: &'a mut Vec<Effect>,
    pub(super) now: Time,
}

impl Loads {
    /// Notes a load for a sequence that is being admitted. Its state goes where a step would have saved it.
    pub(super) fn add(&mut self, admitted: &Admitted, Supply { end, supplier }: Supply, block_size: usize) {
        let snapshot = admitted.snapshots.iter().find(|snapshot| snapshot.position == end);
        let state = snapshot.map(|snapshot| snapshot.slot).or(admitted.slots.first().copied());
        let positions = admitted.cached_tokens..end;
        let lacking = transfer::places(&admitted.table, block_size, positions.clone(), state).collect();
        let is_from_peer = matches!(supplier, Supplier::Peer(_));
        let load = Load { positions, state, is_from_peer, lacking, stage: Stage::Granted(supplier) };
        self.loads.insert(admitted.sequence, load);
    }

    /// Starts a sequence's load, if it has one, now that its places are free to be written.
    pub(super) fn start(&mut self, sequence: SequenceId, scene: &mut Scene) {
        let Some(load) = self.loads.get_mut(&sequence) else { return };
        match std::mem::replace(&mut load.stage, Stage::Storing) {
            Stage::Granted(Supplier::Tier(pages)) => {
                for (place, page) in load.lacking.drain(..).zip(pages) {
                    scene.effects.push(scene.traffic.load(place, page, sequence));
                }
            }
            Stage::Granted(Supplier::Peer(claim)) => {
                load.stage = Stage::Fetching(scene.now.saturating_add(self.patience));
                let fetch = Fetch { sequence, claim, positions: load.positions.clone() };
                scene.effects.push(Effect::Errand(Errand::Fetch(fetch)));
                self.set_alarm(scene);
            }
            Stage::Fetching(_) | Stage::Storing => unreachable!("{sequence:?} was granted twice"),
        }
    }

    /// Takes a peer's next page, or hears that there will be none. What comes for a fetch that was given up is dropped.
    pub(super) fn receive(&mut self, sequence: SequenceId, page: Option<Page>, scene: &mut Scene) {
        let fetching = self.loads.get_mut(&sequence).filter(|load| matches!(load.stage, Stage::Fetching(_)));
        let Some(load) = fetching else { return };
        load.stage = Stage::Storing;
        let Some(page) = page else { return self.settle(sequence, scene) };
        let place = load.lacking.pop_front().expect("a fetch lacks a page");
        scene.effects.push(scene.traffic.load(place, page, sequence));
        if !load.lacking.is_empty() {
            load.stage = Stage::Fetching(scene.now.saturating_add(self.patience));
        }
    }

    /// Lets a sequence run, if nothing more is to be written into its places.
    pub(super) fn settle(&mut self, sequence: SequenceId, scene: &mut Scene) {
        let is_complete = self.loads.get(&sequence).is_some_and(|load| matches!(load.stage, Stage::Storing));
        if !is_complete || scene.traffic.is_loading(sequence) {
            return;
        }
        let Load { positions, state, is_from_peer, lacking, .. } = self.loads.remove(&sequence).expect("it was found");
        let reached = lacking.is_empty().then_some(Reached { position: positions.end, state });
        match (reached, is_from_peer) {
            (Some(_), false) => scene.stats.tier_hits += positions.len() as u64,
            (Some(_), true) => scene.stats.peer_hits += positions.len() as u64,
            (None, _) => scene.stats.failed_fetches += 1,
        }
        scene.effects.push(Effect::Loaded(Loaded { sequence, reached }));
    }

    /// Gives up on the peers that are overdue.
    pub(super) fn alarm(&mut self, scene: &mut Scene) {
        self.alarm_set = false;
        let overdue: Vec<_> = self.deadlines().filter(|&(_, deadline)| deadline <= scene.now).collect();
        for (sequence, _) in overdue {
            scene.effects.push(Effect::Errand(Errand::Abandon { sequence, is_overdue: true }));
            self.receive(sequence, None, scene);
        }
        self.set_alarm(scene);
    }

    /// Forgets the load of a sequence that is being released.
    pub(super) fn cancel(&mut self, sequence: SequenceId, effects: &mut Vec<Effect>) {
        if let Some(Load { stage: Stage::Fetching(_), .. }) = self.loads.remove(&sequence) {
            effects.push(Effect::Errand(Errand::Abandon { sequence, is_overdue: false }));
        }
    }

    fn set_alarm(&mut self, scene: &mut Scene) {
        let earliest = self.deadlines().map(|(_, deadline)| deadline).min();
        if let Some(deadline) = earliest.filter(|_| !self.alarm_set) {
            self.alarm_set = true;
            scene.effects.push(Effect::Errand(Errand::Alarm(deadline)));
        }
    }

    fn deadlines(&self) -> impl Iterator<Item = (SequenceId, Time)> {
        self.loads.iter().filter_map(|(&sequence, load)| match load.stage {
            Stage::Fetching(deadline) => Some((sequence, deadline)),
            Stage::Granted(_) | Stage::Storing => None,
        })
    }
}
