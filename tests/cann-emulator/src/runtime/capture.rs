//! Capturing streams into a graph, and the rules that hold meanwhile.
//!
//! A capture has one lane per stream, the origin first. A broken rule invalidates it: further work on it fails, and
//! `aclmdlRICaptureEnd` releases its streams but gives no graph.

use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::device::State;
use super::graph::{Graph, Group, Node, in_slot};
use super::order::Clock;
use super::worker::{Flag, Slot, Task};
use super::{Current, Kernel, Kind, machine};
use crate::abi::{Handle, Out, Status, entry, out};
use crate::error::{Error, Result};
use crate::settings::Trigger;

const GLOBAL: i32 = 0;
const RELAXED: i32 = 2;

pub(super) struct Capture {
    pub handle: Handle,
    mode: i32,
    thread: ThreadId,
    /// Chosen by `CANN_EMULATOR_FAIL_CAPTURE` to fail at its end.
    doomed: bool,
    invalid: Option<String>,
    lanes: Vec<Lane>,
    nodes: Vec<(usize, Node)>,
    forks: usize,
    /// The open task group, with its lane.
    group: Option<(usize, Group)>,
}

#[derive(Default)]
struct Lane {
    /// How many nodes of each lane come before this lane's next.
    clock: Clock,
    /// The latest wait for an EXTERNAL event, behind which a replay cannot start the next task group.
    gate: Option<Arc<Flag>>,
}

/// A captured record: its number in the graph, and what precedes it.
#[derive(Clone)]
pub(super) struct Fork(usize, Clock);

impl Capture {
    pub fn invalidate(&mut self, error: Error) -> Error {
        self.invalid.get_or_insert_with(|| error.text.clone());
        error
    }

    fn validity(&self) -> Result {
        self.invalid.as_ref().map_or(Ok(()), |why| Err(error!(CAPTURE_INVALIDATED, "the capture is invalid: {why}")))
    }

    fn push(&mut self, lane: usize, node: Node) -> Result {
        self.validity()?;
        if self.group.is_some() && !matches!(node, Node::Task(Task::RunSlot(_))) {
            let text = "while a task group is open, only operators may be issued, and only on its stream";
            return Err(self.invalidate(error!(TASK_GROUP, "{text}")));
        }
        let clock = &mut self.lanes[lane].clock;
        clock.advance(lane, clock.get(lane) + 1);
        self.nodes.push((lane, node));
        Ok(())
    }

    pub fn add(&mut self, lane: usize, task: Task) -> Result {
        if let Task::WaitFlag(gate) = &task {
            self.lanes[lane].gate = Some(gate.clone());
        }
        self.push(lane, Node::Task(task))
    }

    pub fn add_kernel(&mut self, lane: usize, kernel: Kernel) -> Result {
        let task = match &mut self.group {
            Some((open, group)) if *open == lane && kernel.kind == Kind::Operator => {
                let slot: Arc<Slot> = Arc::new_cyclic(|slot| Mutex::new(in_slot(kernel, slot.as_ptr())));
                group.slots.push(slot.clone());
                Task::RunSlot(slot)
            }
            _ => Task::Run(Arc::new(kernel)),
        };
        self.add(lane, task)
    }

    pub fn record(&mut self, lane: usize) -> Result<Fork> {
        self.push(lane, Node::Record(self.forks))?;
        self.forks += 1;
        Ok(Fork(self.forks - 1, self.lanes[lane].clock.clone()))
    }

    fn finish(self, free_streams: usize) -> Result<Graph> {
        self.validity()?;
        require!(!self.doomed, NO_STREAMS, "failure injected by CANN_EMULATOR_FAIL_CAPTURE");
        require!(self.group.is_none(), TASK_GROUP, "a task group is still open");
        require!(
            self.lanes.iter().enumerate().all(|(at, lane)| self.lanes[0].clock.get(at) == lane.clock.get(at)),
            STREAM_UNJOINED,
            "a side stream has work that the origin stream does not wait for"
        );
        require!(self.lanes.len() <= free_streams, NO_STREAMS, "the device has no streams left for this graph");
        Ok(Graph { lanes: self.lanes.len(), nodes: self.nodes.into(), forks: self.forks, replays: Vec::new() })
    }
}

impl State {
    /// The capture that a checked stream is part of, and its lane there.
    pub fn lane(&mut self, stream: Handle) -> Option<(&mut Capture, usize)> {
        let (capture, lane) = self.stream(stream).capture?;
        Some((self.captures.get_mut(&capture)?, lane))
    }

    /// Makes `stream` wait for a record in a running capture, which draws it into that capture.
    pub fn join_capture(&mut self, stream: Handle, handle: Handle, fork: &Fork) -> Result {
        let (Some(capture), Some(member)) = (self.captures.get_mut(&handle), self.streams.get_mut(&stream)) else {
            return Err(error!(NOT_CAPTURING, "the event's capture has ended"));
        };
        if stream == member.context {
            return Err(capture.invalidate(error!(CAPTURE_IMPLICIT, "the default stream cannot join a capture")));
        }
        let (owner, lane) = *member.capture.get_or_insert_with(|| {
            capture.lanes.push(Lane::default());
            (handle, capture.lanes.len() - 1)
        });
        if owner != handle {
            return Err(capture.invalidate(error!(CAPTURE_CONFLICT, "the stream is part of another capture")));
        }
        capture.lanes[lane].clock.join(&fork.1);
        capture.push(lane, Node::Wait(fork.0))
    }

    pub fn forbid_on_capturing_thread(&mut self, error: impl FnOnce() -> Error) -> Result {
        let capture = self.captures.values_mut().find(|capture| capture.thread == thread::current().id());
        capture.map_or(Ok(()), |capture| Err(capture.invalidate(error())))
    }

    pub fn forbid_waiting_on(&mut self, stream: Handle) -> Result {
        let error = || error!(STREAM_CAPTURED, "a stream is synchronised during a capture");
        self.forbid_on_capturing_thread(error)?;
        self.lane(stream).map_or(Ok(()), |(capture, _)| Err(capture.invalidate(error())))
    }
}

/// Refuses a blocking copy or fill if the mode of any capture, on any device, forbids it on this thread.
pub(super) fn forbid_blocking_transfer() -> Result {
    for device in machine::get()?.open_devices() {
        for capture in device.lock().captures.values_mut() {
            if capture.mode == GLOBAL || (capture.mode != RELAXED && capture.thread == thread::current().id()) {
                return Err(capture.invalidate(error!(CAPTURE_MODE, "a blocking copy or fill during a capture")));
            }
        }
    }
    Ok(())
}

fn not_capturing() -> Error {
    error!(NOT_CAPTURING, "the stream is not capturing")
}

/// Starts a capture in mode GLOBAL (0), THREAD_LOCAL (1) or RELAXED (2).
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureBegin(stream: Handle, mode: i32) -> Status {
    entry("aclmdlRICaptureBegin", || {
        require!(stream != Handle::NULL, CAPTURE_IMPLICIT, "the NULL stream cannot be captured");
        require!((GLOBAL..=RELAXED).contains(&mode), BAD_PARAMETER, "there is no capture mode {mode}");
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        require!(state.stream(stream).capture.is_none(), STREAM_CAPTURED, "the stream is already capturing");
        require!(state.stream(stream).update.is_none(), TASK_GROUP, "the stream has an update open");
        state.captures_begun += 1;
        let capture = Capture {
            handle: Handle::fresh(),
            mode,
            thread: thread::current().id(),
            doomed: Trigger::strikes(current.device.settings.fail_capture, current.device.id, state.captures_begun),
            invalid: None,
            lanes: vec![Lane::default()],
            nodes: Vec::new(),
            forks: 0,
            group: None,
        };
        state.stream(stream).capture = Some((capture.handle, 0));
        state.captures.insert(capture.handle, capture);
        Ok(())
    })
}

/// Ends the capture that began on this stream.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureEnd(stream: Handle, graph: Out<Handle>) -> Status {
    entry("aclmdlRICaptureEnd", || {
        let graph = out(graph)?;
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let (capture, lane) = state.lane(stream).ok_or_else(not_capturing)?;
        require!(lane == 0, CAPTURE_UNMATCHED, "the capture began on another stream");
        let same_thread = capture.thread == thread::current().id();
        require!(same_thread || capture.mode == RELAXED, WRONG_THREAD, "the capture began on another thread");
        let handle = capture.handle;
        for stream in state.streams.values_mut() {
            stream.capture.take_if(|(capture, _)| *capture == handle);
        }
        let free_streams = current.device.settings.family.max_streams().saturating_sub(state.streams_in_use());
        let finished = state.captures.remove(&handle).ok_or_else(not_capturing)?.finish(free_streams);
        let finished = finished.inspect_err(|_| state.groups.retain(|_, group| group.graph != handle))?;
        state.graphs.insert(handle, finished);
        *graph = handle;
        Ok(())
    })
}

/// Writes whether the stream is not capturing (0), capturing (1) or in an invalidated capture (2).
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureGetInfo(stream: Handle, status: Out<i32>, graph: Out<Handle>) -> Status {
    entry("aclmdlRICaptureGetInfo", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let capture = state.lane(stream).map(|(capture, _)| &*capture);
        if let Some(status) = status {
            *status = capture.map_or(0, |capture| 1 + i32::from(capture.invalid.is_some()));
        }
        if let Some(graph) = graph {
            *graph = capture.map_or(Handle::NULL, |capture| capture.handle);
        }
        Ok(())
    })
}

/// Opens a group of operators that can be updated later.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureTaskGrpBegin(stream: Handle) -> Status {
    entry("aclmdlRICaptureTaskGrpBegin", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let (capture, lane) = state.lane(stream).ok_or_else(not_capturing)?;
        capture.validity()?;
        require!(capture.group.is_none(), TASK_GROUP, "a task group is already open");
        let gate = capture.lanes[lane].gate.clone();
        capture.group = Some((lane, Group { graph: capture.handle, slots: Vec::new(), gate }));
        Ok(())
    })
}

/// Closes the open group.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureTaskGrpEnd(stream: Handle, handle: Out<Handle>) -> Status {
    entry("aclmdlRICaptureTaskGrpEnd", || {
        let handle = out(handle)?;
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let (capture, lane) = state.lane(stream).ok_or_else(not_capturing)?;
        let group = capture.group.take_if(|(open, _)| *open == lane);
        let (_, group) = group.ok_or_else(|| error!(TASK_GROUP, "the stream has no task group open"))?;
        capture.validity()?;
        *handle = Handle::fresh();
        state.groups.insert(*handle, group);
        Ok(())
    })
}
