//! Keeps the reading of weights from the disk a bounded distance ahead of the device.

use jumar_devices::WeightId;

use super::Effect;

/// How far the loading of a model has come.
pub(super) struct Loading {
    /// By weight.
    sizes: Vec<usize>,
    max_bytes_ahead: usize,
    /// Weights are asked for in order; this many have been.
    requested: usize,
    repacked: usize,
    bytes_ahead: usize,
}

impl Loading {
    pub fn new(sizes: Vec<usize>, max_bytes_ahead: usize) -> Self {
        Self { sizes, max_bytes_ahead, requested: 0, repacked: 0, bytes_ahead: 0 }
    }

    /// Asks for as many weights as the budget allows, or says that all are loaded.
    pub fn read_ahead(&mut self, effects: &mut Vec<Effect>) {
        while let Some(&size) = self.sizes.get(self.requested)
            && (self.requested == self.repacked || self.bytes_ahead + size <= self.max_bytes_ahead)
        {
            effects.push(Effect::PageIn(WeightId::new(self.requested)));
            self.requested += 1;
            self.bytes_ahead += size;
        }
        if self.repacked == self.sizes.len() {
            effects.push(Effect::Loaded);
        }
    }

    /// A weight is on the device, which makes room for more.
    pub fn on_repacked(&mut self, weight: WeightId, effects: &mut Vec<Effect>) {
        let size = self.sizes[weight.index()];
        self.repacked += 1;
        self.bytes_ahead -= size;
        effects.push(Effect::Progress(size));
        self.read_ahead(effects);
    }
}
