//! What a task touches, and whether two tasks are ordered.
//!
//! Every queue numbers its tasks. A [`Clock`] says how many of each queue's tasks are known to have finished; it
//! travels from a record to its waits, and through the host from a synchronise to whatever is queued afterwards.

use std::sync::Arc;
use std::time::Instant;

use super::Span;
use crate::error::Result;

#[derive(Clone, Default)]
pub(super) struct Clock {
    ticks: Vec<u64>,
    /// When those tasks would have ended on a device on which only layers take time.
    pub time: Option<Instant>,
}

impl Clock {
    pub fn get(&self, queue: usize) -> u64 {
        self.ticks.get(queue).copied().unwrap_or(0)
    }

    pub fn advance(&mut self, queue: usize, tick: u64) {
        if self.ticks.len() <= queue {
            self.ticks.resize(queue + 1, 0);
        }
        self.ticks[queue] = self.ticks[queue].max(tick);
    }

    pub fn join(&mut self, other: &Self) {
        self.time = self.time.max(other.time);
        for (queue, &tick) in other.ticks.iter().enumerate() {
            self.advance(queue, tick);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The bytes from `start` to `end`, or with a `pitch` only the first `run` of every `pitch` bytes among them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Region {
    pub start: usize,
    pub end: usize,
    pub run: usize,
    pub pitch: Option<usize>,
    pub access: Access,
}

impl Region {
    pub fn solid(start: usize, len: usize, access: Access) -> Self {
        Self { start, end: start + len, run: len, pitch: None, access }
    }

    pub fn of(span: &Span, access: Access) -> Self {
        Self::solid(span.address, span.len, access)
    }

    /// Whether the two share a byte that one of them writes. Column slices of one matrix do not.
    pub fn conflicts(&self, other: &Self) -> bool {
        let (low, high) = if self.start <= other.start { (self, other) } else { (other, self) };
        let apart = low.pitch.is_some_and(|pitch| {
            let shift = (high.start - low.start) % pitch;
            high.pitch.is_none_or(|other| other == pitch) && shift >= low.run && shift + high.run <= pitch
        });
        (self.access == Access::Write || other.access == Access::Write) && high.start < low.end && !apart
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The only kind that a task group may hold.
    Operator,
    /// Waits for other devices, so it must not hold up this device's other streams.
    Collective,
    /// Copies, fills, prefetches and updates.
    Transfer,
}

/// Work for a stream. Whatever came from the host is frozen inside `run`.
pub(crate) struct Kernel {
    pub name: &'static str,
    pub kind: Kind,
    pub regions: Vec<Region>,
    /// Memory that must still be allocated when this runs.
    pub spans: Vec<Span>,
    pub run: Box<dyn Fn() -> Result + Send + Sync>,
    /// For an operator that goes into a pool by indices: `regions`, with only those rows of the pool that the indices
    /// name. It is asked just before the kernel runs.
    pub narrow: Option<Box<dyn Fn() -> Vec<Region> + Send + Sync>>,
}

/// A kernel that has begun to run.
pub(super) struct Started {
    pub kernel: Arc<Kernel>,
    narrowed: Option<Vec<Region>>,
}

impl Started {
    pub fn new(kernel: Arc<Kernel>) -> Self {
        Self { narrowed: kernel.narrow.as_ref().map(|narrow| narrow()), kernel }
    }

    /// Whether the two need an order. A copy may use the rows of a pool that an operator leaves alone. Two operators
    /// may not share a pool, since either might be given other indices in the next step.
    pub fn conflicts(&self, other: &Self) -> bool {
        let is_copy = self.kernel.kind == Kind::Transfer || other.kernel.kind == Kind::Transfer;
        let [own, others] = [self, other]
            .map(|started| started.narrowed.as_ref().filter(|_| is_copy).unwrap_or(&started.kernel.regions));
        own.iter().any(|own| others.iter().any(|other| own.conflicts(other)))
    }
}

impl Kernel {
    /// A kernel that touches the whole of each span.
    pub fn over(
        name: &'static str,
        kind: Kind,
        spans: &[(&Span, Access)],
        run: impl Fn() -> Result + Send + Sync + 'static,
    ) -> Self {
        let regions = spans.iter().map(|&(span, access)| Region::of(span, access)).collect();
        let spans = spans.iter().map(|&(span, _)| span.clone()).collect();
        Self { name, kind, regions, spans, run: Box::new(run), narrow: None }
    }

    /// Every layer of a model calls attention once, so that is where a layer's time is charged.
    pub(super) fn is_attention(&self) -> bool {
        self.name.contains("Attention")
    }

    pub(super) fn conflicts(&self, region: &Region) -> bool {
        self.regions.iter().any(|own| own.conflicts(region))
    }
}
