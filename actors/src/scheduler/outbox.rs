//! What others must hear of the changes that one message has caused.

use jumar_devices::sampling::SpanMasks;

use super::Effect;
use crate::grammar::MaskJob;
use crate::{SequenceId, Update, blocks};

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) blocks: Vec<blocks::Message>,
    pub(super) packings: Vec<super::Packing>,
    pub(super) jobs: Vec<MaskJob>,
    /// Sequences that have ended with a job under way.
    pub(super) unwanted: Vec<SequenceId>,
    pub(super) masks: Vec<SpanMasks>,
    pub(super) updates: Vec<(SequenceId, Update)>,
}

impl Outbox {
    /// Sends all that concerns masks. It goes before a launch, so that a mask which is ready cannot be late.
    pub(super) fn send_masks(&mut self, effects: &mut Vec<Effect>) {
        effects.extend(self.jobs.drain(..).map(Effect::MakeMasks));
        effects.extend(self.unwanted.drain(..).map(Effect::DropMasks));
        effects.extend(self.masks.drain(..).map(Effect::Masks));
    }
}
