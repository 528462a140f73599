//! What lies beyond the steps: the copies between devices and host, the depots, and a network that loses and delays pages.
//!
//! A copy happens only at its very end, so a place that is reused or read too early gives wrong tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jumar_actors::blocks::{self, Errand, Fetch, MoveId};
use jumar_actors::scheduler::{self, Packing};
use jumar_actors::{Depot, Page, SequenceId, Time};
use jumar_devices::{Digest, Place, Step};

use super::World;
use crate::deployment::pick;
use crate::device::Contents;
use crate::network::Event;
use crate::tally::Tally;
use crate::transfers::{Beyond, PATIENCE};

pub struct External {
    /// What each page holds, by rank, once it has been exported. A [`Page`] is only an index into this.
    pages: Vec<Option<Vec<Contents>>>,
    /// The copies that are under way, by their numbers.
    trips: BTreeMap<u64, Trip>,
    begun: u64,
    /// By replica: when its latest copy ends.
    busy_until: Vec<Time>,
    /// By replica. A bundle is its pages, each with the time at which it has left the devices.
    depots: Vec<Depot<Vec<(Time, Page)>>>,
    /// The sequences whose peers fall silent for longer than they are waited for.
    stalled: BTreeSet<SequenceId>,
}

struct Trip {
    replica: usize,
    place: Place,
    page: Page,
    purpose: Purpose,
}

#[derive(Clone, Copy)]
enum Purpose {
    Save(MoveId),
    Load(MoveId),
    Pack { sequence: SequenceId, is_last: bool },
}

/// What befalls a fetch, from one of its pages on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mishap {
    None,
    /// The peer dies, or sends what the wire refuses.
    Broken,
    Lost,
    /// The pages come, but after the wait for them has ended.
    Late,
    /// Each comes just in time.
    Slow,
}

impl External {
    pub fn new(beyond: &Beyond, replicas: usize) -> Self {
        Self {
            pages: Vec::new(),
            trips: BTreeMap::new(),
            begun: 0,
            busy_until: vec![Time::ZERO; replicas],
            depots: (0..replicas).map(|_| Depot::new(beyond.depot_pages, beyond.lifetime)).collect(),
            stalled: BTreeSet::new(),
        }
    }

    /// No step may write a place that is being copied, or read one that is being filled.
    pub fn check_step(&self, replica: usize, step: &Step, block_size: usize) {
        for trip in self.trips.values().filter(|trip| trip.replica == replica) {
            let is_filled = matches!(trip.purpose, Purpose::Load(_));
            let meets = step.spans.iter().any(|span| match trip.place {
                Place::Block { block, .. } => {
                    step.table(span)[if is_filled { 0 } else { span.position / block_size }..].contains(&block)
                }
                Place::Slot(slot) => {
                    span.state.saves.iter().any(|save| save.slot == slot) || is_filled && span.state.from == Some(slot)
                }
            });
            assert!(!meets, "a step uses {:?} while it is being copied", trip.place);
        }
    }

    /// Once nothing more can happen, every bundle must have been fetched or given up.
    pub fn close(&self, tally: &mut Tally) {
        for stats in self.depots.iter().map(Depot::stats) {
            assert_eq!((stats.bytes, stats.offered), (0, stats.fetched + stats.dropped), "a bundle waits for ever");
            tally.add("bundles fetched", stats.fetched);
            tally.add("bundles given up", stats.dropped);
        }
    }

    fn blank_page(&mut self) -> Page {
        self.pages.push(None);
        Vec::from((self.pages.len() - 1).to_le_bytes()).into()
    }

    fn contents(&mut self, page: &Page) -> &mut Option<Vec<Contents>> {
        &mut self.pages[usize::from_le_bytes(page.0[..].try_into().expect("a page is an index"))]
    }
}

impl World<'_> {
    pub(super) fn run_errand(&mut self, replica: usize, errand: Errand) {
        match errand {
            Errand::Export(id, place) => {
                let page = self.external.blank_page();
                self.begin_trip(Trip { replica, place, page, purpose: Purpose::Save(id) });
            }
            Errand::Import(id, place, page) => {
                self.begin_trip(Trip { replica, place, page, purpose: Purpose::Load(id) });
            }
            Errand::Fetch(fetch) => self.network.post(Event::Dial(replica, fetch)),
            // Pages may be on their way already, so the BlockManager has to cope with them.
            Errand::Abandon { sequence, is_overdue } => {
                assert!(!is_overdue || self.external.stalled.contains(&sequence), "a sound peer was given up");
                self.tally.add("fetches given up for a silent peer", is_overdue);
                self.tally.add("fetches given up with their sequences", !is_overdue);
            }
            Errand::Alarm(time) => self.network.at(time, Event::Blocks(replica, blocks::Message::Alarm)),
        }
    }

    pub(super) fn pack(&mut self, replica: usize, Packing { sequence, key, places }: Packing) {
        let mut bundle = Vec::new();
        for (index, &place) in places.iter().enumerate() {
            let page = self.external.blank_page();
            let purpose = Purpose::Pack { sequence, is_last: index + 1 == places.len() };
            bundle.push((self.begin_trip(Trip { replica, place, page: page.clone(), purpose }), page));
        }
        self.external.depots[replica].put(Digest(key.0), bundle, places.len(), self.network.now);
        self.network.at(self.network.now + self.scenario.beyond.lifetime, Event::Expiry(replica));
    }

    pub(super) fn expire(&mut self, replica: usize) {
        self.external.depots[replica].expire(self.network.now);
    }

    /// Gives the time at which the copy will end.
    fn begin_trip(&mut self, trip: Trip) -> Time {
        let duration = Duration::from_nanos(self.network.rng.u64(..self.scenario.beyond.copy_nanos));
        let end = &mut self.external.busy_until[trip.replica];
        *end = self.network.now.max(*end) + duration;
        self.external.begun += 1;
        self.external.trips.insert(self.external.begun, trip);
        self.network.at(*end, Event::Copied(self.external.begun));
        *end
    }

    pub(super) fn end_trip(&mut self, number: u64) {
        let Trip { replica, place, page, purpose } = self.external.trips.remove(&number).expect("a copy ends once");
        let memories = self.devices.iter_mut().filter(|device| device.rank.replica == replica);
        let memories = memories.map(|device| &mut device.memory);
        let contents = self.external.contents(&page);
        if let Purpose::Load(_) = purpose {
            let contents = contents.as_ref().expect("a page is imported before it was exported");
            memories.zip(contents).for_each(|(memory, contents)| memory.import(place, contents));
        } else {
            *contents = Some(memories.map(|memory| memory.export(place)).collect());
        }
        match purpose {
            Purpose::Save(id) | Purpose::Load(id) => {
                self.network.post(Event::Blocks(replica, blocks::Message::Moved(id, page)));
            }
            Purpose::Pack { sequence, is_last: true } => {
                self.network.post(Event::Scheduler(replica, scheduler::Message::Packed(sequence)));
            }
            Purpose::Pack { is_last: false, .. } => {}
        }
    }

    /// A fetch reaches its peer, whose number is the port.
    pub(super) fn dial(&mut self, replica: usize, Fetch { sequence, claim, positions }: Fetch) {
        let answer = |page| Event::Blocks(replica, blocks::Message::Fetched(sequence, page));
        let Some(bundle) = self.external.depots[usize::from(claim.peer.port())].take(&Digest(claim.key.0)) else {
            self.tally.add("fetches that found no bundle", true);
            return self.network.post(answer(None));
        };
        let pages = &bundle[positions.start / self.scenario.block_size..];
        let rng = &mut self.network.rng;
        let mishap = if rng.bool() {
            Mishap::None
        } else {
            pick(rng, [Mishap::Broken, Mishap::Lost, Mishap::Late, Mishap::Slow])
        };
        let sound = rng.usize(..pages.len());
        if matches!(mishap, Mishap::Lost | Mishap::Late) {
            self.external.stalled.insert(sequence);
        }
        let mut time = self.network.now;
        for (index, (exported, page)) in pages.iter().enumerate() {
            time = time.max(*exported) + Duration::from_micros(self.network.rng.u64(..200));
            match mishap {
                _ if index < sound => {}
                Mishap::None => {}
                Mishap::Broken => return self.network.at(time, answer(None)),
                Mishap::Lost => return,
                Mishap::Late if index == sound => time += PATIENCE.mul_f64(1.0 + self.network.rng.f64()),
                Mishap::Late => {}
                Mishap::Slow => time += PATIENCE.mul_f64(0.6),
            }
            self.network.at(time, answer(Some(page.clone())));
        }
    }
}
