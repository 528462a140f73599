//! Waiting for a condition that another thread makes true: spin briefly, then yield, then sleep.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

use super::sync::atomic::{AtomicUsize, Ordering, fence};
use super::sync::{Condvar, Mutex};

/// A few microseconds, in which most waits within a step end. Spinning on would starve a thread that shares the core.
const SPINS: usize = 128;
/// Longer than the gap between two steps, so that a busy server pays for no wake-ups.
const YIELD_FOR: Duration = Duration::from_micros(500);

/// Wakes the threads that sleep until some condition holds. Ringing it costs a fence while nobody sleeps.
#[derive(Default)]
pub(super) struct Bell {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    rung: Condvar,
}

impl Bell {
    /// Returns once `ready` holds, and meanwhile calls `chore` for as long as that finds something to do.
    pub(super) fn wait(&self, ready: impl Fn() -> bool, chore: impl Fn() -> bool) {
        // Whoever is woken lingers again, even if it came too late: more work is likely to follow.
        while !linger(&ready, &chore) {
            let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
            self.sleepers.fetch_add(1, Ordering::Relaxed);
            // With the fence in `ring`: either the ringer sees this sleeper, or the sleeper sees the condition.
            fence(Ordering::SeqCst);
            if !ready() {
                drop(self.rung.wait(guard));
            }
            self.sleepers.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// To be called after making a condition true.
    pub(super) fn ring(&self) {
        fence(Ordering::SeqCst);
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            // A sleeper holds the lock from its last look at the condition until it is asleep.
            drop(self.lock.lock());
            self.rung.notify_all();
        }
    }
}

/// Whether `ready` came to hold before it was time to sleep.
fn linger(ready: &impl Fn() -> bool, chore: &impl Fn() -> bool) -> bool {
    if cfg!(all(test, loom)) {
        return ready();
    }
    let mut spins = 0;
    let mut yielding_since = None;
    while !ready() {
        if chore() {
            continue;
        } else if spins < SPINS {
            spins += 1;
            std::hint::spin_loop();
        } else if yielding_since.get_or_insert_with(Instant::now).elapsed() < YIELD_FOR {
            std::thread::yield_now();
        } else {
            return false;
        }
    }
    true
}
