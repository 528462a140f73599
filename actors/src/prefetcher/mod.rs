//! The actor that brings weights closer before they are needed: from the disk to memory while the model loads, and
//! from memory to the device's cache in decode steps.

mod loading;
mod warming;

use std::sync::Arc;

use jumar_devices::{Program, WeightId};

use self::loading::Loading;
use self::warming::Warmings;
use crate::stream::{Walk, Warming};
use crate::{Machine, Time};

/// How far the Prefetcher may run ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// The most bytes that one segment of the prefetch stream warms. More would evict what it warmed first.
    pub cache_bytes: usize,
    /// Steps with more rows are bound by arithmetic, not by memory, and warm nothing.
    pub max_rows: usize,
    /// The most bytes that are read from the disk but not yet on the device. One weight always may be.
    pub read_ahead_bytes: usize,
}

/// What the Prefetcher can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Load the model.
    Load,
    /// [`Effect::PageIn`] is done.
    PagedIn(WeightId),
    /// [`Effect::Repack`] is done.
    Repacked(WeightId),
    /// From the main stream: this walk has begun.
    Walk(Walk),
}

/// What the Prefetcher asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Read a weight into the page cache, on a thread that may block.
    PageIn(WeightId),
    /// Have the device load a weight that is now in the page cache.
    Repack(WeightId),
    /// So many more bytes are on the device.
    Progress(usize),
    /// All weights are.
    Loaded,
    /// Tell the prefetch stream what to warm, sorted by segment.
    Warm(Walk, Arc<[Warming]>),
}

/// The state of one rank's Prefetcher.
pub struct Prefetcher {
    loading: Loading,
    warmings: Warmings,
}

impl Prefetcher {
    /// A Prefetcher for `program`, whose weights have these `sizes` in bytes.
    pub fn new(program: &Program, sizes: Vec<usize>, budget: Budget) -> Self {
        let warmings = Warmings::new(program, &sizes, budget);
        Self { loading: Loading::new(sizes, budget.read_ahead_bytes), warmings }
    }
}

impl Machine for Prefetcher {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, _: Time, effects: &mut Vec<Effect>) {
        match message {
            Message::Load => self.loading.read_ahead(effects),
            Message::PagedIn(weight) => effects.push(Effect::Repack(weight)),
            Message::Repacked(weight) => self.loading.on_repacked(weight, effects),
            Message::Walk(walk) => effects.push(Effect::Warm(walk, self.warmings.of(walk.shape))),
        }
    }
}

#[cfg(test)]
mod tests {
    use jumar_devices::{Shape, Stream};

    use super::*;
    use crate::testing::{SHAPE, effects_of, program};

    const BUDGET: Budget = Budget { cache_bytes: 50, max_rows: SHAPE.rows, read_ahead_bytes: 50 };

    #[test]
    fn reading_runs_ahead_of_the_device_by_the_budget_or_else_by_one_weight() {
        use Effect::{Loaded, PageIn, Progress, Repack};
        let mut prefetcher = Prefetcher::new(&program(&[]), vec![20, 30, 20, 10, 90], BUDGET);
        let mut tell = |message| effects_of(&mut prefetcher, message);
        let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(WeightId);
        assert_eq!(tell(Message::Load), [PageIn(a), PageIn(b)]);
        assert_eq!(tell(Message::PagedIn(b)), [Repack(b)]);
        assert_eq!(tell(Message::Repacked(a)), [Progress(20), PageIn(c)]);
        assert_eq!(tell(Message::Repacked(c)), [Progress(20), PageIn(d)]);
        assert_eq!(tell(Message::Repacked(b)), [Progress(30)]);
        assert_eq!(tell(Message::Repacked(d)), [Progress(10), PageIn(e)]);
        assert_eq!(tell(Message::Repacked(e)), [Progress(90), Loaded]);
    }

    #[test]
    fn each_segment_spends_its_budget_on_weights_that_are_still_cold_and_a_large_step_warms_none() {
        let program = program(&[(Stream::Prefetch, &[], &[0, 1, 2], None), (Stream::Prefetch, &[], &[0, 2], None)]);
        let mut prefetcher = Prefetcher::new(&program, vec![40; 3], BUDGET);
        let mut warmed = |rows| {
            let effects =
                effects_of(&mut prefetcher, Message::Walk(Walk { number: 1, shape: Shape { rows, ..SHAPE } }));
            let [Effect::Warm(_, warmings)] = &effects[..] else { panic!("{effects:?}") };
            warmings.iter().map(|warming| (warming.segment.0, warming.weight.0, warming.bytes)).collect::<Vec<_>>()
        };
        assert_eq!(warmed(BUDGET.max_rows), [(0, 0, 40), (0, 1, 10), (1, 2, 40)]);
        assert_eq!(warmed(BUDGET.max_rows + 1), []);
    }
}
