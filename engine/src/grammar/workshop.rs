//! Runs each compilation on a thread of its own, so that the caller can give up on it.
//!
//! llguidance cannot be interrupted while it compiles. One that was given up runs to its end at the lowest priority.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use flume::RecvTimeoutError;

use crate::schema::stack_for;
use crate::{Cancellation, Error, Result};

/// How soon a cancelled request is noticed.
const POLL: Duration = Duration::from_millis(10);
/// Ordinary grammars take milliseconds.
const SLOW: Duration = Duration::from_secs(1);
/// So few slow ones are waited for at once that they leave threads and cores for the ordinary ones.
const MAX_SLOW: usize = 2;
/// While this many that were given up still hold memory, no other starts.
const MAX_ABANDONED: usize = 32;

pub(super) struct Workshop {
    patience: Duration,
    slow: AtomicUsize,
    abandoned: Mutex<Vec<JoinHandle<()>>>,
}

/// A place among the slow compilations.
struct Slow<'a>(&'a AtomicUsize);

impl Drop for Slow<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Workshop {
    pub fn new(patience: Duration) -> Self {
        Self { patience, slow: AtomicUsize::new(0), abandoned: Mutex::default() }
    }

    /// Runs `work` on a grammar of `bytes`, and tells it if it is given up. The inner error is the grammar's fault.
    pub fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        cancellation: &Cancellation,
        work: impl FnOnce(&Cancellation) -> T + Send + 'static,
    ) -> Result<Result<T, String>> {
        if self.abandoned().len() >= MAX_ABANDONED {
            return Err(busy());
        }
        let (sender, receiver) = flume::bounded(1);
        let given_up = Cancellation::default();
        let signal = given_up.clone();
        let thread = std::thread::Builder::new()
            .name("jumar-grammar".into())
            .stack_size(stack_for(bytes))
            .spawn(move || drop(sender.send(work(&signal))))
            .map_err(|error| Error::Overloaded(format!("no thread could be started for a grammar: {error}")))?;
        let outcome = self.wait(&receiver, cancellation);
        if !matches!(outcome, Ok(Ok(_))) {
            given_up.cancel();
            demote(&thread);
            self.abandoned().push(thread);
        }
        outcome
    }

    fn wait<T>(&self, result: &flume::Receiver<T>, cancellation: &Cancellation) -> Result<Result<T, String>> {
        let start = Instant::now();
        let mut place = None;
        loop {
            match result.recv_timeout(POLL.min(self.patience)) {
                Ok(done) => return Ok(Ok(done)),
                Err(RecvTimeoutError::Disconnected) => return Ok(Err("the grammar compiler failed on it".into())),
                Err(RecvTimeoutError::Timeout) => cancellation.check()?,
            }
            if start.elapsed() >= self.patience {
                return Ok(Err(format!("compiling it took longer than the limit of {:?}", self.patience)));
            }
            if start.elapsed() >= SLOW && place.is_none() {
                let taken = self.slow.fetch_update(Relaxed, Relaxed, |slow| (slow < MAX_SLOW).then_some(slow + 1));
                place = Some(taken.map(|_| Slow(&self.slow)).map_err(|_| busy())?);
            }
        }
    }

    /// The threads that were given up and still run.
    fn abandoned(&self) -> MutexGuard<'_, Vec<JoinHandle<()>>> {
        let mut threads = self.abandoned.lock().unwrap_or_else(PoisonError::into_inner);
        threads.retain(|thread| !thread.is_finished());
        threads
    }
}

fn busy() -> Error {
    Error::Overloaded("other large grammars are being compiled; try again shortly".into())
}

/// Lets a thread run only on a core that nothing else wants.
#[cfg(target_os = "linux")]
fn demote(thread: &JoinHandle<()>) {
    use std::os::unix::thread::JoinHandleExt;
    // SAFETY: all zeros is a valid `sched_param`, and the thread has been neither joined nor detached.
    unsafe { libc::pthread_setschedparam(thread.as_pthread_t() as _, libc::SCHED_IDLE, &std::mem::zeroed()) };
}

#[cfg(not(target_os = "linux"))]
fn demote(_: &JoinHandle<()>) {}
