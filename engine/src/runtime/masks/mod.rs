//! The threads on which clients' grammars run, away from the steps and the actors.
//!
//! The [`queue`] decides who is next. A mask that takes too long is interrupted, and fails its own sequence.

mod queue;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jumar_actors::SequenceId;
use jumar_actors::grammar::{Interrupter, MaskJob, Masked};
use rustix::time::{ClockId, clock_gettime};

use self::queue::{Lane, Queue};
use crate::{Error, Result};

/// Grammars are walked by recursion in places. Only the pages that are used are ever resident.
const STACK_BYTES: usize = 16 << 20;
/// With this niceness a thread gets about a tenth of a core that a step wants too, and all of an idle one.
#[cfg(target_os = "linux")]
const SLOW_NICENESS: i32 = 10;

/// Takes what a job gave.
type Answer = Box<dyn FnOnce(Result<Masked, String>) + Send>;

/// The handle to the threads, which end when it is closed or dropped.
pub(super) struct MaskThreads(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// By lane.
    wake: [Condvar; 2],
    /// The most processor time of one job.
    timeout: Duration,
    epoch: Instant,
}

struct State {
    queue: Queue<(MaskJob, Answer)>,
    running: BTreeMap<SequenceId, Running>,
    closed: bool,
}

struct Running {
    interrupter: Interrupter,
    /// Until it is interrupted. It is counted down, so that a host which was suspended fails nobody.
    time_left: Duration,
}

impl Lane {
    fn threads(self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        match self {
            Lane::Quick => (cores / 4).clamp(2, 16),
            Lane::Slow => (cores / 8).clamp(1, 16),
        }
    }

    /// How much longer than its processor time a job may take on a busy host.
    fn stretch(self) -> u32 {
        match self {
            Lane::Quick => 2,
            Lane::Slow => 10,
        }
    }
}

impl MaskThreads {
    pub(super) fn start(timeout: Duration) -> Result<Self> {
        let state = Mutex::new(State { queue: Queue::new(), running: BTreeMap::new(), closed: false });
        let handle = Self(Arc::new(Shared { state, wake: Default::default(), timeout, epoch: Instant::now() }));
        for lane in [Lane::Quick, Lane::Slow] {
            let threads = lane.threads();
            for _ in 0..threads {
                let shared = handle.0.clone();
                let thread = std::thread::Builder::new().name("jumar-mask".to_owned()).stack_size(STACK_BYTES);
                let started = thread.spawn(move || shared.serve(lane, threads));
                started.map_err(|error| Error::Startup(format!("cannot start a thread for masks: {error}")))?;
            }
        }
        Ok(handle)
    }

    /// Never waits for a grammar. `answer` is called on the thread that ran the job.
    pub(super) fn submit(&self, job: MaskJob, answer: impl FnOnce(Result<Masked, String>) + Send + 'static) {
        let lane = self.0.state().queue.push(job.submission, (job, Box::new(answer)), self.0.epoch.elapsed());
        self.0.wake[lane as usize].notify_one();
    }

    /// Drops a sequence's job, or interrupts it.
    pub(super) fn cancel(&self, sequence: SequenceId) {
        let mut state = self.0.state();
        match state.running.get(&sequence) {
            Some(running) => (running.interrupter)(),
            None => drop(state.queue.remove(|(job, _)| job.sequence == sequence)),
        }
    }

    /// Interrupts the jobs that are overdue, now that `passed` has gone by since the last call.
    pub(super) fn tick(&self, passed: Duration) {
        let mut state = self.0.state();
        state.queue.tidy(self.0.epoch.elapsed());
        for running in state.running.values_mut() {
            if running.time_left.is_zero() {
                (running.interrupter)();
            }
            running.time_left = running.time_left.saturating_sub(passed);
        }
    }

    /// Ends the threads without waiting for them. Jobs that are left get no answer.
    pub(super) fn close(&self) {
        let mut state = self.0.state();
        state.closed = true;
        for running in state.running.values() {
            (running.interrupter)();
        }
        for lane in &self.0.wake {
            lane.notify_all();
        }
    }
}

impl Drop for MaskThreads {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, lane: Lane, threads: usize) {
        #[cfg(target_os = "linux")]
        if lane == Lane::Slow {
            // On Linux this changes only the calling thread. Masks are right at any priority, so it may fail.
            let _ = rustix::process::nice(SLOW_NICENESS);
        }
        while let Some((job, answer)) = self.next_job(lane, threads) {
            answer(self.run(job, lane));
        }
    }

    fn next_job(&self, lane: Lane, threads: usize) -> Option<(MaskJob, Answer)> {
        let mut state = self.state();
        while !state.closed {
            if let Some(job) = state.queue.pop(lane, threads) {
                return Some(job);
            }
            state = self.wake[lane as usize].wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    fn run(&self, job: MaskJob, lane: Lane) -> Result<Masked, String> {
        let MaskJob { sequence, submission, .. } = job;
        let start = processor_time();
        // The limit leaves out the grammar's start, which on another host includes compiling it.
        let watched_from = Cell::new(None);
        let watch = |interrupter| {
            watched_from.set(watched_from.get().or_else(|| Some(processor_time())));
            let time_left = self.timeout.saturating_mul(lane.stretch());
            self.state().running.insert(sequence, Running { interrupter, time_left });
        };
        let result = catch_unwind(AssertUnwindSafe(|| job.run(watch)));
        let end = processor_time();

        let mut state = self.state();
        let was_overdue = state.running.remove(&sequence).is_some_and(|running| running.time_left.is_zero());
        if let Some(lane) = state.queue.charge(submission, end - start, self.epoch.elapsed()) {
            self.wake[lane as usize].notify_one();
        }
        drop(state);

        let result = result.unwrap_or_else(|_| Err("it could not be followed".to_owned()));
        if was_overdue && result.is_err() || watched_from.get().is_some_and(|from| end - from > self.timeout) {
            return Err(format!("it takes longer than {:?} over one token (--mask-timeout)", self.timeout));
        }
        result
    }
}

/// What the calling thread has used. Unlike the time on the clock, it does not depend on how busy the host is.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
