//! Streams: where a call's work goes, and waiting for it.

use std::sync::Arc;

use super::device::{Locked, State};
use super::graph::Update;
use super::order::Clock;
use super::worker::Task;
use super::{Current, Kernel, Kind};
use crate::abi::{Handle, Out, Status, entry, out};
use crate::error::{Result, code};
use crate::settings::Trigger;

pub(super) struct Stream {
    pub context: Handle,
    pub queue: usize,
    /// Queues for the side streams of graphs that are replayed on this stream.
    pub side_queues: Vec<usize>,
    /// The capture that this stream is part of, and its lane there.
    pub capture: Option<(Handle, usize)>,
    pub update: Option<Update>,
}

impl State {
    pub fn add_stream(&mut self, handle: Handle, context: Handle) {
        let queue = self.new_queue();
        self.queues[queue].stops_on_failure = false;
        self.streams.insert(handle, Stream { context, queue, side_queues: Vec::new(), capture: None, update: None });
    }

    /// A stream that [`Current::open`] has vouched for under the same lock.
    pub fn stream(&mut self, handle: Handle) -> &mut Stream {
        self.streams.get_mut(&handle).expect("the handle was checked")
    }

    /// Graphs draw on the same budget as streams, one for each of their lanes.
    pub fn streams_in_use(&self) -> usize {
        self.streams.len() + self.graphs.values().map(|graph| graph.lanes).sum::<usize>()
    }
}

impl Current {
    /// Locks the device and checks `stream`, for which NULL is the context's default.
    pub(super) fn open(&self, stream: Handle) -> Result<(Locked<'_>, Handle)> {
        let mut state = self.device.lock();
        if stream == Handle::NULL {
            state
                .forbid_on_capturing_thread(|| error!(CAPTURE_IMPLICIT, "the NULL stream is used during a capture"))?;
        }
        let stream = if stream == Handle::NULL { self.context } else { stream };
        require!(
            state.streams.get(&stream).is_some_and(|stream| stream.context == self.context),
            WRONG_CONTEXT,
            "the stream was destroyed, or is not of this thread's context on device {}",
            self.device.id
        );
        Ok((state, stream))
    }

    /// Hands a kernel to a stream: to its open update, its capture or its queue.
    pub fn submit(&self, stream: Handle, kernel: Kernel) -> Result {
        let (mut state, stream) = self.open(stream)?;
        if let Some(update) = &mut state.stream(stream).update {
            return update.add(kernel);
        }
        if kernel.kind == Kind::Operator && state.lane(stream).is_some() {
            state.operators_captured += 1;
            let fails = Trigger::strikes(self.device.settings.fail_captured, self.device.id, state.operators_captured);
            require!(!fails, OUT_OF_MEMORY, "failure injected by CANN_EMULATOR_FAIL_CAPTURED");
        }
        match state.lane(stream) {
            Some((capture, lane)) => capture.add_kernel(lane, kernel),
            None => self.queue(&mut state, stream, Task::Run(Arc::new(kernel))),
        }
    }

    /// Queues a task on a stream that is not capturing.
    pub(super) fn queue(&self, state: &mut State, stream: Handle, task: Task) -> Result {
        if state.stopped {
            return state.health();
        }
        let stream = state.stream(stream);
        require!(stream.update.is_none(), TASK_GROUP, "only operators may be issued inside an update");
        let queue = stream.queue;
        state.enqueue(queue, task);
        self.device.wake(state);
        Ok(())
    }

    pub fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let (mut state, stream) = self.open(stream)?;
        Ok(state.stream(stream).capture.is_some())
    }

    pub(super) fn synchronize(&self, stream: Handle, timeout_ms: i32) -> Result {
        let (mut state, stream) = self.open(stream)?;
        state.forbid_waiting_on(stream)?;
        let queue = state.stream(stream).queue;
        self.drain(state, &[queue], timeout_ms)
    }

    /// Waits for what `queues` hold now, and reports a fault once, unless it stopped the device.
    fn drain(&self, state: Locked, queues: &[usize], timeout_ms: i32) -> Result {
        let goals: Vec<_> = queues.iter().map(|&queue| (queue, state.queues[queue].issued)).collect();
        let done = |state: &State| goals.iter().all(|&(queue, goal)| state.queues[queue].finished >= goal);
        let mut state = self.device.wait(state, (timeout_ms, code::STREAM_TIMEOUT), done)?;
        let mut reached = Clock::default();
        for &queue in queues {
            reached.join(&state.queues[queue].clock);
        }
        state.observe(&reached);
        if state.stopped { state.health() } else { state.fault.take().map_or(Ok(()), Err) }
    }
}

fn create(stream: Out<Handle>) -> Result {
    let stream = out(stream)?;
    let current = Current::get()?;
    let mut state = current.device.lock();
    let limit = current.device.settings.family.max_streams();
    require!(state.streams_in_use() < limit, NO_STREAMS, "streams and graphs use all {limit} of the device's streams");
    *stream = Handle::fresh();
    state.add_stream(*stream, current.context);
    Ok(())
}

/// Makes a stream in this thread's context.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateStream(stream: Out<Handle>) -> Status {
    entry("aclrtCreateStream", || create(stream))
}

/// Waits for a stream's work, then destroys it.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStream(stream: Handle) -> Status {
    entry("aclrtDestroyStream", || {
        require!(stream != Handle::NULL, BAD_PARAMETER, "the default stream cannot be destroyed");
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        require!(state.stream(stream).capture.is_none(), STREAM_CAPTURED, "the stream is capturing");
        let queue = state.stream(stream).queue;
        let idle = |state: &State| state.queues[queue].finished == state.queues[queue].issued;
        let mut state = current.device.wait(state, (-1, code::STREAM_TIMEOUT), idle)?;
        let reached = state.queues[queue].clock.clone();
        state.observe(&reached);
        if let Some(stream) = state.streams.remove(&stream) {
            state.spare_queues.extend(stream.side_queues.into_iter().chain([queue]));
        }
        Ok(())
    })
}

/// Waits for a stream's work, and reports a task that failed on the device.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStream(stream: Handle) -> Status {
    entry("aclrtSynchronizeStream", || Current::get()?.synchronize(stream, -1))
}

/// [`aclrtSynchronizeStream`] for at most `timeout_ms`, or without limit for -1.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStreamWithTimeout(stream: Handle, timeout_ms: i32) -> Status {
    entry("aclrtSynchronizeStreamWithTimeout", || Current::get()?.synchronize(stream, timeout_ms))
}

/// Waits for every stream of the device.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeDevice() -> Status {
    entry("aclrtSynchronizeDevice", || {
        let current = Current::get()?;
        let mut state = current.device.lock();
        if let Some(capture) = state.captures.values_mut().next() {
            return Err(capture.invalidate(error!(STREAM_CAPTURED, "the device is synchronised during a capture")));
        }
        let queues: Vec<_> = (0..state.queues.len()).collect();
        current.drain(state, &queues, -1)
    })
}

/// With mode 1, a failed task on this stream stops the device, and every later call reports it.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetStreamFailureMode(stream: Handle, mode: u64) -> Status {
    entry("aclrtSetStreamFailureMode", || {
        require!(stream != Handle::NULL, BAD_PARAMETER, "the default stream has no failure mode");
        require!(mode <= 1, BAD_PARAMETER, "mode {mode} is neither continue (0) nor stop (1)");
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let queue = state.stream(stream).queue;
        require!(!state.queues[queue].stops_on_failure, UNSUPPORTED, "a stream's failure mode is set once only");
        state.queues[queue].stops_on_failure = mode == 1;
        Ok(())
    })
}
