//! Sequences that go on from positions which no step here has computed, and those that leave theirs to another replica.

use jumar_devices::Place;

use super::Config;
use super::guessing::Guessing;
use super::queues::Queues;
use super::sequence::Origin;
use crate::blocks::{self, Loaded, Reached, StateAt};
use crate::{BundleKey, SequenceId, Transfer, transfer};

/// A bundle that is ready to leave the device.
#[derive(Clone, Debug)]
pub struct Packing {
    /// Whose it is. The sequence has ended, and keeps its places until it hears that they have been exported.
    pub sequence: SequenceId,
    /// What it will be asked for with.
    pub key: BundleKey,
    /// Where its pages are, in order.
    pub places: Vec<Place>,
}

impl Origin {
    /// The key of a choice's bundle and the position at which that ends, if it has one to hand over.
    pub(super) fn bundle(&self, id: SequenceId) -> Option<(BundleKey, usize)> {
        let end = self.request.prompt.len() - 1;
        match self.request.terms.transfer? {
            // Whoever goes on with a request that has its prompt scored must compute it all again.
            Transfer::HandOver(key) if id == self.first && end > 0 && !self.scores(id) => Some((key, end)),
            Transfer::HandOver(_) | Transfer::TakeOver(_) | Transfer::Declined => None,
        }
    }
}

impl Queues {
    /// Lets a sequence that was loading take rows, unless it has left its seat meanwhile.
    pub(super) fn take_load(&mut self, Loaded { sequence: id, reached }: Loaded, config: &Config) {
        let Some(sequence) = self.running.get_mut(&id) else { return };
        assert!(std::mem::take(&mut sequence.loading), "{id:?} awaited no load");
        let Some(Reached { position, state }) = reached else { return };
        // Before their blocks are published, which would offer the snapshots that no step has written.
        if let Some((recurrence, slot)) = sequence.recurrence.as_mut().zip(state) {
            let skipped = recurrence.skip_to(StateAt { position, slot });
            self.outbox.blocks.extend(skipped.map(|slot| blocks::Message::Pass(id, slot)));
        }
        sequence.scheduled = position;
        sequence.guessing = Guessing::new(self.thrift.newcomer(), position);
        sequence.note_written(id, position, config, &mut self.outbox);
    }

    /// Has the bundle of a running sequence exported, if it has one, now that its prompt is computed.
    pub(super) fn hand_over(&mut self, id: SequenceId, config: &Config) {
        let sequence = &self.running[&id];
        let Some((key, end)) = sequence.origin.bundle(id) else { return };
        let state = sequence.recurrence.as_ref().map(|states| states.slot_at(end).expect("that state was kept"));
        let places = transfer::places(&sequence.table, config.block_size, 0..end, state).collect();
        self.exporting.insert(id, sequence.last_step);
        self.outbox.packings.push(Packing { sequence: id, key, places });
    }

    pub(super) fn packed(&mut self, id: SequenceId) {
        let last_step = self.exporting.remove(&id).expect("only a bundle that was to be exported is");
        self.release_after(id, last_step);
    }
}
