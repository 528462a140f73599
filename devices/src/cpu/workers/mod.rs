//! Threads, and how they wait for one another.
//!
//! loom checks the synchronisation under every interleaving with up to a few preemptions, in a few minutes:
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test -p jumar-devices --lib interleaving
//! ```

mod barrier;
mod bell;
mod pool;
mod shares;

#[cfg(not(all(test, loom)))]
use std::{sync, thread};

pub(super) use barrier::Barrier;
#[cfg(all(test, loom))]
use loom::{sync, thread};
pub(super) use pool::{Chores, Pool};

/// Keeps a much-written value on cache lines of its own. Two lines, since CPUs fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

#[cfg(all(test, loom))]
mod interleavings {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    /// A number that loom watches for unordered accesses.
    #[derive(Default)]
    struct Watched(UnsafeCell<usize>);

    // SAFETY: loom fails the test if two accesses are not ordered.
    unsafe impl Sync for Watched {}

    impl Watched {
        fn get(&self) -> usize {
            // SAFETY: as above.
            self.0.with(|number| unsafe { *number })
        }

        fn add(&self, amount: usize) {
            // SAFETY: as above.
            self.0.with_mut(|number| unsafe { *number += amount });
        }
    }

    struct NoChores;
    impl Chores for NoChores {}

    fn check(preemptions: usize, model: fn()) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(preemptions);
        builder.check(model);
    }

    /// Each job's items read what the job before wrote, and the owner reads what they write.
    fn jobs(count: usize) {
        let pool = Pool::new(2, std::sync::Arc::new(NoChores)).unwrap();
        let stages: Vec<_> = (0..=count).map(|_| [Watched::default(), Watched::default()]).collect();
        for (job, pair) in stages.windows(2).enumerate() {
            pool.each(2, &|item| pair[1][item].add(pair[0][1 - item].get() + 1));
            assert_eq!(pair[1].each_ref().map(Watched::get), [job + 1; 2]);
        }
    }

    #[test]
    fn each_item_runs_once_and_no_wake_up_is_lost() {
        check(3, || jobs(1));
    }

    #[test]
    fn a_helper_that_comes_late_works_on_the_right_job() {
        check(2, || jobs(2));
    }

    #[test]
    fn a_barrier_orders_what_comes_before_and_after_it() {
        check(4, || {
            let shared = Arc::new((Barrier::new(2), [Watched::default(), Watched::default()]));
            let party = |me: usize, shared: Arc<(Barrier, [Watched; 2])>| {
                let (barrier, numbers) = &*shared;
                numbers[me].add(1);
                assert!(barrier.wait());
                assert_eq!(numbers[1 - me].get(), 1);
                assert!(barrier.wait());
                numbers[me].add(1);
                // Leaving for good must not fail a peer that has yet to notice its release.
                barrier.abandon();
            };
            let theirs = shared.clone();
            let peer = thread::spawn(move || party(1, theirs));
            party(0, shared);
            peer.join().unwrap();
        });
    }

    #[test]
    fn an_abandoned_barrier_frees_its_waiter() {
        check(4, || {
            let barrier = Arc::new(Barrier::new(2));
            let theirs = barrier.clone();
            let peer = thread::spawn(move || theirs.wait());
            barrier.abandon();
            assert!(!peer.join().unwrap());
        });
    }
}
