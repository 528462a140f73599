//! The actor that brings weights closer before they are needed: from the disk to memory while the model loads, and
//! from memory to the device's cache in decode steps.

use std::sync::Arc;

use jumar_devices::{Op, Plan, Program, SegmentId, WeightId};

use crate::stream::Walk;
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

/// The first `bytes` of a weight, to be warmed as part of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Warming {
    /// A segment of the prefetch stream.
    pub segment: SegmentId,
    /// The weight.
    pub weight: WeightId,
    /// Never zero.
    pub bytes: usize,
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
    budget: Budget,
    /// By weight.
    sizes: Vec<usize>,
    /// By plan.
    warmings: Vec<Arc<[Warming]>>,
    /// Weights are asked for in order; this many have been.
    requested: usize,
    repacked: usize,
    bytes_ahead: usize,
}

impl Prefetcher {
    /// A Prefetcher for `program`, whose weights have these `sizes` in bytes.
    pub fn new(program: &Program, sizes: Vec<usize>, budget: Budget) -> Self {
        let warmings = program.plans.iter().map(|plan| share_budget(plan, &sizes, budget.cache_bytes)).collect();
        Self { budget, sizes, warmings, requested: 0, repacked: 0, bytes_ahead: 0 }
    }

    fn read_ahead(&mut self, effects: &mut Vec<Effect>) {
        while let Some(&size) = self.sizes.get(self.requested)
            && (self.requested == self.repacked || self.bytes_ahead + size <= self.budget.read_ahead_bytes)
        {
            effects.push(Effect::PageIn(WeightId::new(self.requested)));
            self.requested += 1;
            self.bytes_ahead += size;
        }
        if self.repacked == self.sizes.len() {
            effects.push(Effect::Loaded);
        }
    }
}

impl Machine for Prefetcher {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, _: Time, effects: &mut Vec<Effect>) {
        match message {
            Message::Load => self.read_ahead(effects),
            Message::PagedIn(weight) => effects.push(Effect::Repack(weight)),
            Message::Repacked(weight) => {
                self.repacked += 1;
                self.bytes_ahead -= self.sizes[weight.index()];
                effects.push(Effect::Progress(self.sizes[weight.index()]));
                self.read_ahead(effects);
            }
            Message::Walk(walk) if walk.shape.rows > self.budget.max_rows => {
                effects.push(Effect::Warm(walk, Arc::new([])));
            }
            Message::Walk(walk) => effects.push(Effect::Warm(walk, self.warmings[walk.shape.plan.index()].clone())),
        }
    }
}

/// Gives each segment's budget to its hints in order, passing over weights that the step has warmed already.
fn share_budget(plan: &Plan, sizes: &[usize], cache_bytes: usize) -> Arc<[Warming]> {
    let (mut warmings, mut warm) = (Vec::new(), vec![false; sizes.len()]);
    for segment in (0..plan.segments.len()).map(SegmentId::new) {
        let mut left = cache_bytes;
        for node in plan.nodes_of(segment) {
            if let Op::Prefetch { weight } = node.op
                && left > 0
                && !std::mem::replace(&mut warm[weight.index()], true)
            {
                let bytes = sizes[weight.index()].min(left);
                left -= bytes;
                warmings.push(Warming { segment, weight, bytes });
            }
        }
    }
    warmings.into()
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
