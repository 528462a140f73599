//! One device's state, under one lock, and how the host waits for it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::capture::Capture;
use super::event::Event;
use super::graph::{Graph, Group};
use super::memory::Heap;
use super::order::Clock;
use super::stream::Stream;
use super::worker::{Crew, Queue};
use crate::abi::{Handle, lock};
use crate::error::{Error, Result};
use crate::settings::Settings;

pub(crate) struct Device {
    pub id: usize,
    pub settings: Arc<Settings>,
    pub default_context: Handle,
    state: Mutex<State>,
    /// Wakes an idle worker.
    pub(super) work: Condvar,
    /// Cuts a worker's dawdling short, because the host is waiting.
    pub(super) hurry: Condvar,
    /// Wakes the host.
    pub(super) progress: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub closed: bool,
    pub heap: Heap,
    /// A context's default stream is filed under the context's own handle.
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    /// A capture becomes the graph with the same handle.
    pub captures: BTreeMap<Handle, Capture>,
    pub graphs: BTreeMap<Handle, Graph>,
    pub groups: BTreeMap<Handle, Group>,
    /// Clocks are indexed by position here, so a queue is reused but never removed.
    pub queues: Vec<Queue>,
    pub spare_queues: Vec<usize>,
    /// What the host, on any thread, has seen finish.
    pub seen: Arc<Clock>,
    /// The first failed task that no stream synchronise has reported.
    pub fault: Option<Error>,
    /// A task failed on a stream that stops on failure; `fault` stays for good.
    pub stopped: bool,
    pub crew: Crew,
    /// When the latest layer ends.
    pub busy_until: Option<Instant>,
    pub operators_run: u64,
    pub operators_captured: u64,
    pub captures_begun: u64,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

impl Device {
    pub(super) fn open(id: usize, settings: Arc<Settings>) -> Arc<Self> {
        let default_context = Handle::fresh();
        let mut state = State::default();
        state.add_stream(default_context, default_context);
        let [work, hurry, progress] = Default::default();
        Arc::new(Self { id, settings, default_context, state: Mutex::new(state), work, hurry, progress })
    }

    /// Drops all state, unfinished work included, and ends the workers.
    pub(super) fn close(&self) {
        *self.lock() = State { closed: true, ..State::default() };
        for condition in [&self.work, &self.hurry, &self.progress] {
            condition.notify_all();
        }
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        lock(&self.state)
    }

    /// Counts memory that the runtime itself holds as used, or with a negative number as free again.
    pub(crate) fn charge(&self, bytes: isize) {
        let mut state = self.lock();
        state.heap.used = state.heap.used.saturating_add_signed(bytes);
    }

    /// Blocks until `done`. A negative timeout is none; when it passes, the error has `timeout_code`.
    pub(super) fn wait<'a>(
        &self,
        mut state: Locked<'a>,
        (timeout_ms, timeout_code): (i32, i32),
        done: impl Fn(&State) -> bool,
    ) -> Result<Locked<'a>> {
        state.crew.waiting_hosts += 1;
        self.hurry.notify_all();
        let timeout = u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis);
        let pending = |state: &mut State| !state.closed && !state.stopped && !done(state);
        let (mut state, outcome) =
            self.progress.wait_timeout_while(state, timeout, pending).unwrap_or_else(PoisonError::into_inner);
        require!(!state.closed, NO_CONTEXT, "device {} was reset during the wait", self.id);
        state.crew.waiting_hosts -= 1;
        if outcome.timed_out() {
            state.health()?;
            let text = format!("not finished after {timeout_ms} ms; streams are at: {}", state.describe_queues());
            return Err(Error { code: timeout_code, text });
        }
        Ok(state)
    }
}

impl State {
    /// Notes that the host now knows all of `clock` to have finished.
    pub fn observe(&mut self, clock: &Clock) {
        Arc::make_mut(&mut self.seen).join(clock);
    }

    pub fn health(&self) -> Result {
        self.fault.clone().map_or(Ok(()), Err)
    }
}

/// A thread's context.
#[derive(Clone)]
pub(crate) struct Current {
    pub device: Arc<Device>,
    pub(super) context: Handle,
}

thread_local! {
    static CURRENT: RefCell<Option<Current>> = const { RefCell::new(None) };
}

impl Current {
    pub fn get() -> Result<Self> {
        let current = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
        current
            .filter(|current| current.device.lock().streams.contains_key(&current.context))
            .ok_or_else(|| error!(NO_CONTEXT, "this thread has no context; call aclrtSetDevice on it"))
    }

    pub(super) fn bind(self) {
        CURRENT.set(Some(self));
    }
}
