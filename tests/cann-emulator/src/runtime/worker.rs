//! Runs a device's queues: late, in a random order, and only as far as their waits allow.
//!
//! One worker serves all queues, and another takes over while it is inside a collective or a layer's time. Idle
//! workers sleep.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::device::{Locked, State};
use super::order::{Clock, Started};
use super::{Device, Kernel, Kind, Region, Span};
use crate::abi::{contain, lock};
use crate::error::Result;
use crate::settings::Trigger;

/// How long an idle device ignores new work, unless the host waits for it.
const DAWDLE_MICROS: std::ops::Range<u64> = 200..1000;
/// A worker turns to another stream after about this many tasks.
const BURST: u32 = 8;
/// How many of a queue's past kernels the order check remembers: several steps of the deepest model.
const HISTORY: usize = 8192;

/// One record of an event, set when the stream passes it.
pub(super) type Mark = Arc<OnceLock<(Clock, Instant)>>;

/// The device-side state of an old-style event: set by a record, cleared by a reset.
pub(super) type Flag = Mutex<Option<Clock>>;

/// A captured operator that an update can replace.
pub(super) type Slot = Mutex<Arc<Kernel>>;

#[derive(Clone)]
pub(super) enum Task {
    Run(Arc<Kernel>),
    RunSlot(Arc<Slot>),
    /// A record that the host can wait for.
    Record(Mark),
    /// A record within a replay.
    Signal(Mark),
    Wait(Mark),
    SetFlag(Arc<Flag>),
    WaitFlag(Arc<Flag>),
    ResetFlag(Arc<Flag>),
}

impl Task {
    fn kernel(&self) -> Option<Arc<Kernel>> {
        match self {
            Self::Run(kernel) => Some(kernel.clone()),
            Self::RunSlot(slot) => Some(lock(slot).clone()),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Queue {
    /// Each task, with what the host had seen when it was queued, and the time of that.
    tasks: VecDeque<(Task, Arc<Clock>, Instant)>,
    pub issued: u64,
    pub finished: u64,
    /// What is ordered before the next task.
    pub clock: Clock,
    pub stops_on_failure: bool,
    running: Option<&'static str>,
    history: VecDeque<(u64, Started)>,
}

impl Queue {
    fn is_ready(&self) -> bool {
        self.running.is_none()
            && self.tasks.front().is_some_and(|(task, ..)| match task {
                Task::Wait(mark) => mark.get().is_some(),
                Task::WaitFlag(flag) => lock(flag).is_some(),
                _ => true,
            })
    }

    fn remember(&mut self, started: Started) {
        self.history.push_back((self.finished + 1, started));
        if self.history.len() > HISTORY {
            self.history.pop_front();
        }
    }

    /// The kernels that have started and are not among the first `known` tasks.
    fn started_after(&self, known: u64) -> impl Iterator<Item = &Started> {
        self.history.iter().rev().take_while(move |(tick, _)| *tick > known).map(|(_, kernel)| kernel)
    }
}

#[derive(Default)]
pub(super) struct Crew {
    /// Workers that will look for a task without being woken.
    awake: usize,
    asleep: usize,
    /// Wake-ups that no sleeper has taken yet.
    calls: usize,
    pub waiting_hosts: usize,
}

impl State {
    pub fn new_queue(&mut self) -> usize {
        self.spare_queues.pop().unwrap_or_else(|| {
            self.queues.push(Queue::default());
            self.queues.len() - 1
        })
    }

    /// Queues a task; [`Device::wake`] must follow.
    pub fn enqueue(&mut self, queue: usize, task: Task) {
        self.queues[queue].tasks.push_back((task, self.seen.clone(), Instant::now()));
        self.queues[queue].issued += 1;
    }

    /// A kernel that conflicts with `region`, and that the host has not seen finish.
    pub fn unfinished_user(&self, region: &Region) -> Option<&'static str> {
        self.queues.iter().enumerate().find_map(|(index, queue)| {
            let queued = queue.tasks.iter().filter_map(|(task, ..)| task.kernel());
            let started = queue.started_after(self.seen.get(index)).map(|started| started.kernel.clone());
            let mut kernels = started.chain(queued);
            kernels.find(|kernel| kernel.conflicts(region)).map(|kernel| kernel.name)
        })
    }

    /// Lets go of finished kernels, and so of the freed memory that they keep mapped.
    pub fn forget_finished(&mut self) {
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.history.retain(|(tick, _)| *tick > self.seen.get(index));
        }
    }

    pub fn describe_queues(&self) -> String {
        let places = self.queues.iter().filter_map(|queue| {
            queue.running.or(queue.tasks.front().map(|(task, ..)| match task {
                Task::Wait(_) => "a wait for another stream",
                Task::WaitFlag(_) => "a wait for an event that nobody has recorded",
                _ => "work that is ready to run",
            }))
        });
        places.collect::<Vec<_>>().join("; ")
    }

    /// Books the device for a layer from when the layer could first have started, however late the worker is.
    fn book(&mut self, index: usize, layer_time: Duration) -> Instant {
        let start = self.queues[index].clock.time.max(self.busy_until).unwrap_or_else(Instant::now);
        crate::meter::count_layer(start - self.busy_until.unwrap_or(start), layer_time);
        self.busy_until = Some(start + layer_time);
        self.queues[index].clock.time = self.busy_until;
        start + layer_time
    }

    /// Refuses a kernel whose memory is gone, or that races with one on another queue.
    fn admit(&self, index: usize, kernel: &Arc<Kernel>) -> Result<Started> {
        require!(!kernel.spans.iter().any(Span::is_freed), CORE_FAULT, "its memory was freed after it was queued");
        let started = Started::new(kernel.clone());
        let clock = &self.queues[index].clock;
        for (other, queue) in self.queues.iter().enumerate().filter(|&(other, _)| other != index) {
            for earlier in queue.started_after(clock.get(other)) {
                require!(
                    !started.conflicts(earlier),
                    CORE_FAULT,
                    "race with {} on another stream: one writes what the other uses, and no wait orders them",
                    earlier.kernel.name
                );
            }
        }
        Ok(started)
    }
}

impl Device {
    /// Makes sure that a worker will look at the queues.
    pub(super) fn wake(self: &Arc<Self>, state: &mut State) {
        let crew = &mut state.crew;
        if crew.awake > 0 {
            return;
        }
        crew.awake += 1;
        if crew.asleep > 0 {
            crew.asleep -= 1;
            crew.calls += 1;
            self.work.notify_one();
        } else {
            let device = self.clone();
            std::thread::spawn(move || device.serve());
        }
    }

    fn serve(self: Arc<Self>) {
        crate::meter::enrol_worker();
        let mut random = fastrand::Rng::with_seed(self.settings.seed.wrapping_add(self.id as u64));
        let mut state = self.lock();
        let mut queue = 0;
        loop {
            let delay = Duration::from_micros(random.u64(DAWDLE_MICROS));
            let timed = self.settings.layer_time.is_some();
            let unwatched = |state: &mut State| !timed && !state.closed && state.crew.waiting_hosts == 0;
            state = self.hurry.wait_timeout_while(state, delay, unwatched).unwrap_or_else(PoisonError::into_inner).0;
            while !state.closed {
                if !state.queues[queue].is_ready() || random.u32(..BURST) == 0 {
                    let ready = (0..state.queues.len()).filter(|&index| state.queues[index].is_ready());
                    let Some(next) = random.choice(ready.collect::<Vec<_>>()) else { break };
                    queue = next;
                }
                state = self.step(state, queue);
            }
            if state.closed {
                return;
            }
            state.crew.awake -= 1;
            state.crew.asleep += 1;
            let uncalled = |state: &mut State| !state.closed && state.crew.calls == 0;
            state = self.work.wait_while(state, uncalled).unwrap_or_else(PoisonError::into_inner);
            state.crew.calls = state.crew.calls.saturating_sub(1);
        }
    }

    /// Runs the first task of a ready queue.
    fn step<'a>(self: &'a Arc<Self>, mut state: Locked<'a>, index: usize) -> Locked<'a> {
        let Some((task, seen, queued)) = state.queues[index].tasks.pop_front() else { return state };
        let clock = &mut state.queues[index].clock;
        clock.join(&seen);
        clock.time = clock.time.max(Some(queued));
        if let Some(kernel) = task.kernel() {
            state = self.run(state, index, kernel);
            if state.closed || state.queues[index].running.is_some() {
                return state;
            }
        }
        let queue = &mut state.queues[index];
        queue.finished += 1;
        queue.clock.advance(index, queue.finished);
        match &task {
            Task::Run(_) | Task::RunSlot(_) => {}
            Task::Record(mark) | Task::Signal(mark) => _ = mark.set((queue.clock.clone(), Instant::now())),
            Task::Wait(mark) => {
                if let Some((clock, _)) = mark.get() {
                    queue.clock.join(clock);
                }
            }
            Task::SetFlag(flag) => *lock(flag) = Some(queue.clock.clone()),
            Task::WaitFlag(flag) => {
                if let Some(clock) = &*lock(flag) {
                    queue.clock.join(clock);
                }
            }
            Task::ResetFlag(flag) => *lock(flag) = None,
        }
        if matches!(task, Task::Record(_)) || !queue.is_ready() || state.stopped {
            self.progress.notify_all();
        }
        state
    }

    /// Runs a kernel with the lock released. One that hangs leaves its queue `running`.
    fn run<'a>(self: &'a Arc<Self>, mut state: Locked<'a>, index: usize, kernel: Arc<Kernel>) -> Locked<'a> {
        if state.stopped {
            return state;
        }
        state.queues[index].running = Some(kernel.name);
        let mut admitted = state.admit(index, &kernel);
        if kernel.kind == Kind::Operator {
            state.operators_run += 1;
            if Trigger::strikes(self.settings.hang_launch, self.id, state.operators_run) {
                return state;
            }
            if Trigger::strikes(self.settings.fail_launch, self.id, state.operators_run) {
                admitted = Err(error!(CORE_FAULT, "AI Core exception injected by CANN_EMULATOR_FAIL_LAUNCH"));
            }
        }
        let mut outcome = admitted.map(|started| state.queues[index].remember(started));
        if outcome.is_ok() {
            let end = self.settings.layer_time.filter(|_| kernel.is_attention()).map(|time| state.book(index, time));
            let blocks = usize::from(kernel.kind == Kind::Collective || end.is_some());
            state.crew.awake -= blocks;
            if blocks > 0 && state.queues.iter().any(Queue::is_ready) {
                self.wake(&mut state);
            }
            drop(state);
            outcome = contain(&kernel.run);
            if let Some(end) = end {
                std::thread::sleep(end.saturating_duration_since(Instant::now()));
            }
            state = self.lock();
            if state.closed {
                return state;
            }
            state.crew.awake += blocks;
            // No layer that follows could have started before the peers came.
            if kernel.kind == Kind::Collective {
                let clock = &mut state.queues[index].clock;
                clock.time = clock.time.max(Some(Instant::now()));
            }
        }
        state.queues[index].running = None;
        if let Err(fault) = outcome {
            state.stopped |= state.queues[index].stops_on_failure;
            state.fault.get_or_insert(fault.within(&format!("{} failed on device {}", kernel.name, self.id)));
        }
        state
    }
}
