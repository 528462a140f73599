//! Collectives between the ranks of one process, which read one another's arenas between two barriers.

use std::sync::{Arc, Mutex, PoisonError};

use super::arena::Values;
use super::attention::merge_ranks;
use super::kernels;
use super::memory::Mapping;
use super::workers::{Barrier, Pool};
use crate::simd::Level;
use crate::{Collective, Error, Result, TokenId, ValueId};

/// Numbers that a worker takes at least: a few microseconds.
const GRAIN: usize = 8192;

/// What the ranks of a group share.
pub(super) struct Meeting {
    barrier: Barrier,
    offers: Vec<Mutex<Option<Offer>>>,
    /// The latest broadcast.
    tokens: Mutex<Vec<TokenId>>,
}

/// A rank's input to a collective. It keeps the arena mapped, even if its rank fails and leaves.
#[derive(Clone)]
struct Offer {
    kind: Collective,
    arena: Arc<Mapping>,
    offset: usize,
    numbers: usize,
}

/// One rank's place in a [`Meeting`].
#[derive(Clone)]
pub(super) struct Seat {
    pub(super) meeting: Arc<Meeting>,
    pub(super) index: usize,
}

impl Meeting {
    pub(super) fn new(ranks: usize) -> Arc<Self> {
        let offers = (0..ranks).map(|_| Mutex::new(None)).collect();
        Arc::new(Self { barrier: Barrier::new(ranks), offers, tokens: Mutex::default() })
    }

    /// Makes every rank that waits here, now or later, fail.
    pub(super) fn abandon(&self) {
        self.barrier.abandon();
    }
}

impl Seat {
    /// Waits until every rank of the group has come this far.
    fn meet(&self) -> Result<()> {
        let gone = || Error::Fault("another rank has failed or stopped, so this one gave up waiting for it".into());
        self.meeting.barrier.wait().then_some(()).ok_or_else(gone)
    }

    /// Gives every rank the tokens that the first one makes.
    pub(super) fn broadcast(&self, make: impl FnOnce() -> Vec<TokenId>) -> Result<Vec<TokenId>> {
        let posted = || self.meeting.tokens.lock().unwrap_or_else(PoisonError::into_inner);
        if self.index == 0 {
            *posted() = make();
        }
        self.meet()?;
        let tokens = posted().clone();
        self.meet()?;
        Ok(tokens)
    }

    /// Runs a collective from `x` into `out`.
    ///
    /// # Safety
    /// Nothing else uses `out`, or writes `x`, meanwhile.
    pub(super) unsafe fn exchange(
        &self,
        workers: (&Pool, Level),
        kind: Collective,
        values: Values<'_>,
        [x, out]: [ValueId; 2],
    ) -> Result<()> {
        let numbers = values.all::<f32>(x).len();
        let offset = values.plan.offsets[x.index()];
        let offers = self.swap(Offer { kind, arena: values.arena.clone(), offset, numbers })?;
        // SAFETY: each offer is a value within its arena, which it keeps mapped; and its rank leaves it alone
        // until the barrier below.
        let read = |offer: &Offer| unsafe {
            std::slice::from_raw_parts(offer.arena.as_ptr().add(offer.offset).cast::<f32>(), numbers)
        };
        let inputs: Vec<&[f32]> = offers.iter().map(read).collect();
        // SAFETY: passed on from the caller.
        unsafe { combine(workers, kind, &inputs, self.index, values, [x, out]) };
        self.meet()
    }

    /// Every rank's offer, in rank order.
    fn swap(&self, mine: Offer) -> Result<Vec<Offer>> {
        let slot = |index: usize| self.meeting.offers[index].lock().unwrap_or_else(PoisonError::into_inner);
        let kind = mine.kind;
        let numbers = mine.numbers;
        *slot(self.index) = Some(mine);
        self.meet()?;
        let matching = |index| {
            slot(index).clone().filter(|offer| (offer.kind, offer.numbers) == (kind, numbers)).ok_or_else(|| {
                Error::Fault(format!("rank {index} did not join rank {}'s {kind:?} of {numbers} numbers", self.index))
            })
        };
        (0..self.meeting.offers.len()).map(matching).collect()
    }
}

/// Makes `out` of every rank's `x`, for the rank at `index`.
///
/// # Safety
/// Nothing else uses `out` meanwhile.
pub(super) unsafe fn combine(
    (pool, level): (&Pool, Level),
    kind: Collective,
    inputs: &[&[f32]],
    index: usize,
    values: Values<'_>,
    [x, out]: [ValueId; 2],
) {
    let outputs = values.height(out) * values.width(out);
    // A gather takes this many numbers from each rank in turn.
    let turn = if kind == Collective::AllGatherColumns { values.width(x) } else { inputs[0].len() };
    // A head is merged as a whole.
    let unit = if let Collective::MergeAttention { head_width } = kind { head_width } else { 1 };
    pool.split(outputs / unit, GRAIN.div_ceil(unit), &|units| {
        let run = units.start * unit..units.end * unit;
        let heads = values.width(out) / unit;
        // SAFETY: the caller has `out` to itself, and the pool gives these numbers to this worker alone.
        let mut out = unsafe { values.part_mut::<f32>(out, run.clone()) };
        match kind {
            Collective::AllReduce => kernels::sum(level, inputs, run.start, out),
            Collective::ReduceScatter => kernels::sum(level, inputs, index * outputs + run.start, out),
            Collective::MergeAttention { .. } => {
                for (head, out) in units.zip(out.chunks_exact_mut(unit)) {
                    let first = head / heads * values.width(x) + (index * heads + head % heads) * (unit + 1);
                    merge_ranks(inputs.iter().map(|input| &input[first..][..=unit]), out);
                }
            }
            Collective::AllGather | Collective::AllGatherColumns => {
                while !out.is_empty() {
                    let at = run.end - out.len();
                    let turns = at / turn;
                    let within = at % turn;
                    let input = &inputs[turns % inputs.len()][turns / inputs.len() * turn..][within..turn];
                    let (now, later) = out.split_at_mut(input.len().min(out.len()));
                    now.copy_from_slice(&input[..now.len()]);
                    out = later;
                }
            }
        }
    });
}
