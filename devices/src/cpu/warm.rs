//! The prefetch stream: workers that would otherwise wait at a barrier pull the next weights into the cache.
//!
//! A core that fetches a weight early spends the time that it saves later, so only idle time can gain. These are
//! hints: a race between workers may warm a slice twice or not at all, and can do no other harm.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use super::lines::CACHE_LINE;
use crate::simd::prefetch;
use crate::{SegmentId, WeightId};

/// What a worker fetches between two looks at its barrier: about a third of a microsecond.
const SLICE: usize = 4096;
/// A layer asks for two or three weights.
const LANES: usize = 4;

/// The stretches of memory that are being warmed, shared by a rank's workers.
pub(super) struct Warmer {
    lanes: [Lane; LANES],
    epoch: Instant,
}

#[derive(Default)]
struct Lane {
    next: AtomicUsize,
    end: AtomicUsize,
    /// When its latest slice was fetched, in nanoseconds from the epoch.
    latest: AtomicU64,
}

impl Warmer {
    pub(super) fn new() -> Self {
        Self { lanes: Default::default(), epoch: Instant::now() }
    }

    /// Fetches a slice, if any is wanted.
    pub(super) fn warm(&self) -> bool {
        let lane = self.lanes.iter().find(|lane| lane.next.load(Relaxed) < lane.end.load(Relaxed));
        lane.inspect(|lane| self.warm_slice(lane)).is_some()
    }

    fn warm_slice(&self, lane: &Lane) {
        let start = lane.next.fetch_add(SLICE, Relaxed);
        for address in (start..lane.end.load(Relaxed).min(start + SLICE)).step_by(CACHE_LINE) {
            prefetch(std::ptr::without_provenance::<u8>(address));
        }
        lane.latest.store(self.epoch.elapsed().as_nanos() as u64, Relaxed);
    }
}

/// What one step has asked of the [`Warmer`].
pub(super) struct Warming<'a> {
    warmer: &'a Warmer,
    lanes: [Option<(WeightId, SegmentId, Instant)>; LANES],
    /// Told when each request's first slice began and its last one ended.
    report: &'a dyn Fn(SegmentId, Range<Instant>),
}

impl<'a> Warming<'a> {
    pub(super) fn new(warmer: &'a Warmer, report: &'a dyn Fn(SegmentId, Range<Instant>)) -> Self {
        Self { warmer, lanes: [None; LANES], report }
    }

    /// Fetches the first slice of `bytes`, and leaves the rest to idle workers.
    pub(super) fn start(&mut self, weight: WeightId, segment: SegmentId, bytes: &[u8]) {
        let Some(free) = self.lanes.iter().position(Option::is_none) else { return };
        self.lanes[free] = Some((weight, segment, Instant::now()));
        let lane = &self.warmer.lanes[free];
        lane.next.store(bytes.as_ptr().addr(), Relaxed);
        lane.end.store(bytes.as_ptr().addr() + bytes.len(), Relaxed);
        self.warmer.warm_slice(lane);
    }

    /// Gives up what is left of the weights for which it is `too_late`.
    pub(super) fn stop(&mut self, too_late: impl Fn(WeightId) -> bool) {
        for (request, lane) in self.lanes.iter_mut().zip(&self.warmer.lanes) {
            if let Some((_, segment, start)) = request.take_if(|&mut (weight, ..)| too_late(weight)) {
                lane.end.store(0, Relaxed);
                let end = self.warmer.epoch + Duration::from_nanos(lane.latest.load(Relaxed));
                (self.report)(segment, start..end.max(start));
            }
        }
    }
}

impl Drop for Warming<'_> {
    fn drop(&mut self) {
        self.stop(|_| true);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn idle_workers_warm_what_was_asked_for_until_it_is_too_late() {
        let warmer = Warmer::new();
        let weight = [0; 3 * SLICE];
        let reported = RefCell::new(Vec::new());
        let report = |segment, _| reported.borrow_mut().push(segment);
        let mut warming = Warming::new(&warmer, &report);
        warming.start(WeightId(0), SegmentId(7), &weight);
        warming.start(WeightId(1), SegmentId(8), &weight);
        warming.stop(|weight| weight == WeightId(1));
        assert_eq!([(); 3].map(|()| warmer.warm()), [true, true, false]);
        drop(warming);
        assert_eq!(reported.into_inner(), [SegmentId(8), SegmentId(7)]);
    }
}
