//! The workers of one rank. The thread that owns the pool posts a job and works on it too; the helpers join in.
//!
//! Workers claim a job's shares as they go, so a slow core takes fewer. The barrier after a job counts shares, not
//! workers: a helper that is asleep, or has lost its core between two jobs, holds up nobody.
//!
//! A claim is one subtraction, which cannot fail. If it were a compare-and-swap, the workers that arrive together would
//! make each other try again, as often as the square of their number.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::bell::Bell;
use super::shares::Shares;
use super::sync::Arc;
use super::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use super::{OwnCacheLine, thread};
use crate::{Error, Result};

/// What workers do besides jobs.
pub(in crate::cpu) trait Chores: Send + Sync {
    /// Runs first on each helper's thread. Helpers count from 1.
    fn settle(&self, _worker: usize) {}

    /// Does about a microsecond's work in place of waiting, and says whether there was any.
    fn idle(&self) -> bool {
        false
    }
}

/// Runs one job at a time. It is not `Sync`, so a job cannot post another.
pub(in crate::cpu) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<thread::JoinHandle<()>>,
    /// None unless somebody has asked for one.
    tally: Cell<Option<Tally>>,
}

/// The jobs that were shared among the workers, each of which ends in a barrier.
#[derive(Clone, Copy, Default)]
pub(in crate::cpu) struct Tally {
    pub(in crate::cpu) jobs: usize,
    pub(in crate::cpu) time: Duration,
}

struct Shared {
    workers: usize,
    chores: std::sync::Arc<dyn Chores>,
    offer: OwnCacheLine<Offer>,
    /// Shares of the job that have not ended. The job stays alive while this is above zero.
    unfinished: OwnCacheLine<AtomicUsize>,
    posted: Bell,
    finished: Bell,
}

#[derive(Default)]
struct Offer {
    /// Whoever lowers it from above zero owns a share of the current job, and only then may look at `job`.
    unclaimed: AtomicIsize,
    job: AtomicPtr<()>,
    closed: AtomicBool,
}

struct PoolJob<'a> {
    shares: Shares,
    count: usize,
    work: &'a (dyn Fn(Range<usize>) + Sync),
    panic: std::sync::Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// Starts `workers - 1` helpers.
    pub(in crate::cpu) fn new(workers: usize, chores: std::sync::Arc<dyn Chores>) -> Result<Self> {
        let (offer, unfinished, posted, finished) = Default::default();
        let shared = Arc::new(Shared { workers, chores, offer, unfinished, posted, finished });
        let mut pool = Self { shared, helpers: Vec::new(), tally: Cell::new(None) };
        for worker in 1..workers {
            let shared = pool.shared.clone();
            let helper = thread::Builder::new().name(format!("jumar-cpu-{worker}")).spawn(move || shared.help(worker));
            pool.helpers.push(helper.map_err(|error| {
                Error::Unavailable(format!("cannot start worker {worker} of {workers}: {error}. Lower --threads"))
            })?);
        }
        Ok(pool)
    }

    /// How many threads work on a job.
    pub(in crate::cpu) fn workers(&self) -> usize {
        self.shared.workers
    }

    /// Counts the jobs that `work` shares out.
    pub(in crate::cpu) fn tally<T>(&self, work: impl FnOnce() -> T) -> (T, Tally) {
        self.tally.set(Some(Tally::default()));
        let result = work();
        (result, self.tally.take().unwrap_or_default())
    }

    /// Covers `0..items` with disjoint [runs](Shares) of at least `grain` items. A panic in `work` goes on in the
    /// caller, once every worker has let go of the job.
    pub(in crate::cpu) fn split(&self, items: usize, grain: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        self.run(items, grain.max(1), work);
    }

    /// Hands out `0..items` one by one, in order: for items of uneven cost, the largest first.
    pub(in crate::cpu) fn each(&self, items: usize, work: &(dyn Fn(usize) + Sync)) {
        self.run(items, 0, &|run| run.for_each(work));
    }

    /// [`Self::each`], with every item's result.
    pub(in crate::cpu) fn map<T: Send + Sync>(&self, items: usize, work: &(dyn Fn(usize) -> T + Sync)) -> Vec<T> {
        let results: Vec<_> = (0..items).map(|_| OnceLock::new()).collect();
        self.each(items, &|item| drop(results[item].set(work(item))));
        results.into_iter().map(|result| result.into_inner().expect("every item has run")).collect()
    }

    /// [`Self::split`] for items that can fail. What is left after an error is skipped.
    pub(in crate::cpu) fn try_split(&self, items: usize, work: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
        let failure = OnceLock::new();
        self.split(items, 1, &|run| {
            if let Err(error) = run.take_while(|_| failure.get().is_none()).try_for_each(work) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn run(&self, items: usize, grain: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        if items == 0 {
            return;
        }
        if items <= grain.max(1) || self.helpers.is_empty() {
            return work(0..items);
        }
        let tally = self.tally.get().map(|tally| (tally, Instant::now()));
        let shares = Shares { items, grain, workers: self.workers() };
        let count = shares.count();
        let job = PoolJob { shares, count, work, panic: std::sync::Mutex::new(None) };
        let shared = &*self.shared;
        let offer = &self.shared.offer.0;
        shared.unfinished.0.store(count, Relaxed);
        offer.job.store((&raw const job).cast_mut().cast(), Relaxed);
        // A worker may still be failing to claim the last job. Loom orders that against a swap, but not against a store.
        offer.unclaimed.swap(count.cast_signed(), Release);
        shared.posted.ring();
        shared.work();
        shared.finished.wait(|| shared.unfinished.0.load(Acquire) == 0, || shared.chores.idle());
        self.tally
            .set(tally.map(|(Tally { jobs, time }, start)| Tally { jobs: jobs + 1, time: time + start.elapsed() }));
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.offer.0.closed.store(true, Release);
        self.shared.posted.ring();
        for helper in self.helpers.drain(..) {
            drop(helper.join());
        }
    }
}

impl Shared {
    fn help(&self, worker: usize) {
        self.chores.settle(worker);
        let offer = &self.offer.0;
        let called = || offer.unclaimed.load(Relaxed) > 0 || offer.closed.load(Acquire);
        while !offer.closed.load(Acquire) {
            self.work();
            self.posted.wait(called, || self.chores.idle());
        }
    }

    /// Works until nothing is left to claim.
    fn work(&self) {
        let offer = &self.offer.0;
        let mut done = 0;
        while offer.unclaimed.load(Relaxed) > 0 {
            let Ok(left @ 1..) = usize::try_from(offer.unclaimed.fetch_sub(1, Acquire)) else { break };
            // SAFETY: the claim synchronises with the posting of the job that it took a share of, and `run` keeps
            // that job alive, and posts no other, until the share is counted as finished below.
            let job = unsafe { &*offer.job.load(Relaxed).cast::<PoolJob<'_>>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(job.shares.get(job.count - left))))
                && let Ok(mut slot) = job.panic.lock()
            {
                slot.get_or_insert(panic);
            }
            done += 1;
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, AcqRel) == done {
            self.finished.ring();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    struct NoChores;
    impl Chores for NoChores {}

    fn pool(workers: usize) -> Pool {
        Pool::new(workers, Arc::new(NoChores)).unwrap()
    }

    #[test]
    fn every_item_runs_exactly_once() {
        let pool = pool(5);
        for items in 0..200 {
            let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            pool.split(items, items % 7, &|run| run.for_each(|item| _ = runs[item].fetch_add(1, Relaxed)));
            pool.each(items, &|item| _ = runs[item].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 2));
        }
    }

    #[test]
    fn items_run_at_the_same_time_and_a_helpers_panic_reaches_the_owner() {
        let pool = pool(2);
        let owner = thread::current().id();
        let both = std::sync::Barrier::new(2);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pool.each(2, &|_| {
                both.wait();
                assert!(thread::current().id() == owner, "a helper fails");
            });
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"a helper fails"));
        pool.each(2, &|_| _ = both.wait());
    }
}
