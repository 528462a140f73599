//! Replaying captured graphs, and updating their task groups.

use std::sync::Arc;

use super::device::State;
use super::worker::{Flag, Mark, Slot, Task};
use super::{Access, Current, Kernel, Kind, Region};
use crate::abi::{Handle, Status, entry, lock};
use crate::error::Result;

pub(super) enum Node {
    Task(Task),
    /// A record or a wait between lanes, by number. Each replay has its own marks for them.
    Record(usize),
    Wait(usize),
}

pub(super) struct Graph {
    pub lanes: usize,
    pub nodes: Arc<[(usize, Node)]>,
    pub forks: usize,
    /// The latest replay, and earlier ones that the host had not seen finish by then.
    pub replays: Vec<Replay>,
}

#[derive(Clone, Copy)]
pub(super) struct Replay {
    queue: usize,
    last_tick: u64,
}

#[derive(Clone)]
pub(super) struct Group {
    pub graph: Handle,
    pub slots: Vec<Arc<Slot>>,
    /// The EXTERNAL event that a replay waits for before it runs the group.
    pub gate: Option<Arc<Flag>>,
}

/// An update between its begin and its end.
pub(super) struct Update {
    group: Group,
    kernels: Vec<Kernel>,
}

impl Update {
    pub fn add(&mut self, kernel: Kernel) -> Result {
        require!(kernel.kind == Kind::Operator, TASK_GROUP, "only operators may be issued inside an update");
        self.kernels.push(kernel);
        Ok(())
    }

    /// The task that installs the new operators when its stream reaches it.
    ///
    /// The order check finds a replay that it races with. That misses a replay that has yet to pass its gate, since the
    /// next record would order the two, so the gate is checked as well.
    fn finish(self) -> Result<Kernel> {
        let Group { slots, gate, .. } = self.group;
        let old: Vec<_> = slots.iter().map(|slot| lock(slot).name).collect();
        let new: Vec<_> = self.kernels.iter().map(|kernel| kernel.name).collect();
        require!(old == new, UPDATE_FAILED, "the group holds {old:?}, but the update issued {new:?}");
        let regions = slots.iter().map(|slot| Region::solid(Arc::as_ptr(slot) as usize, 1, Access::Write)).collect();
        let pairs = self.kernels.into_iter().zip(slots);
        let pairs: Vec<_> = pairs.map(|(kernel, slot)| (in_slot(kernel, Arc::as_ptr(&slot)), slot)).collect();
        let run = Box::new(move || {
            require!(
                gate.as_ref().is_none_or(|gate| lock(gate).is_none()),
                CORE_FAULT,
                "race with a replay that has not yet used the previous update, and no wait orders them"
            );
            for (kernel, slot) in &pairs {
                *lock(slot) = kernel.clone();
            }
            Ok(())
        });
        Ok(Kernel {
            name: "a task group's update",
            kind: Kind::Transfer,
            regions,
            spans: Vec::new(),
            run,
            narrow: None,
        })
    }
}

/// Makes a kernel read its slot as if that were memory, so that the order check also covers updates.
pub(super) fn in_slot(mut kernel: Kernel, slot: *const Slot) -> Arc<Kernel> {
    let region = Region::solid(slot as usize, 1, Access::Read);
    kernel.regions.push(region);
    kernel.narrow = kernel.narrow.map(|narrow| Box::new(move || [narrow(), vec![region]].concat()) as _);
    Arc::new(kernel)
}

impl State {
    fn graph(&mut self, handle: Handle) -> Result<&mut Graph> {
        let missing = || error!(BAD_PARAMETER, "the graph is unfinished, was destroyed, or is of another device");
        self.graphs.get_mut(&handle).ok_or_else(missing)
    }

    /// The replays of a graph that the host has not seen finish.
    fn unfinished_replays(&mut self, handle: Handle) -> Result<Vec<Replay>> {
        let mut replays = self.graph(handle)?.replays.clone();
        replays.retain(|replay| self.seen.get(replay.queue) < replay.last_tick);
        Ok(replays)
    }

    /// A queue for each lane of a graph replayed on `stream`, the stream's own first.
    fn lane_queues(&mut self, stream: Handle, lanes: usize) -> Vec<usize> {
        let origin = self.stream(stream).queue;
        while self.stream(stream).side_queues.len() + 1 < lanes {
            let queue = self.new_queue();
            self.queues[queue].stops_on_failure = self.queues[origin].stops_on_failure;
            self.stream(stream).side_queues.push(queue);
        }
        [origin].into_iter().chain(self.stream(stream).side_queues.iter().copied()).collect()
    }
}

/// Queues one replay.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIExecuteAsync(handle: Handle, stream: Handle) -> Status {
    entry("aclmdlRIExecuteAsync", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        if let Some((capture, _)) = state.lane(stream) {
            return Err(capture.invalidate(error!(STREAM_CAPTURED, "a graph is replayed on a capturing stream")));
        }
        let mut replays = state.unfinished_replays(handle)?;
        let graph = state.graph(handle)?;
        let lanes = graph.lanes;
        let nodes = graph.nodes.clone();
        let marks: Vec<Mark> = (0..graph.forks).map(|_| Mark::default()).collect();
        // An empty task first, which fails if the stream takes no work now.
        current.queue(&mut state, stream, Task::Signal(Mark::default()))?;
        let queues = state.lane_queues(stream, lanes);
        for (lane, node) in nodes.iter() {
            let task = match node {
                Node::Task(task) => task.clone(),
                Node::Record(fork) => Task::Signal(marks[*fork].clone()),
                Node::Wait(fork) => Task::Wait(marks[*fork].clone()),
            };
            state.enqueue(queues[*lane], task);
        }
        replays.push(Replay { queue: queues[0], last_tick: state.queues[queues[0]].issued });
        state.graph(handle)?.replays = replays;
        Ok(())
    })
}

/// Destroys a graph whose replays the host has seen finish.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIDestroy(handle: Handle) -> Status {
    entry("aclmdlRIDestroy", || {
        let device = Current::get()?.device;
        let mut state = device.lock();
        require!(state.unfinished_replays(handle)?.is_empty(), GRAPH_RUNNING, "a replay may still be running");
        state.graphs.remove(&handle);
        state.groups.retain(|_, group| group.graph != handle);
        Ok(())
    })
}

/// Starts replacing a group's operators.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureTaskUpdateBegin(stream: Handle, group: Handle) -> Status {
    entry("aclmdlRICaptureTaskUpdateBegin", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        require!(
            state.stream(stream).capture.is_none(),
            STREAM_CAPTURED,
            "updates go on a stream that is not capturing"
        );
        require!(state.streams.values().all(|stream| stream.update.is_none()), TASK_GROUP, "another update is open");
        let group = state.groups.get(&group).cloned();
        let group = group.ok_or_else(|| error!(BAD_PARAMETER, "this is not a task group of a live graph"))?;
        state.stream(stream).update = Some(Update { group, kernels: Vec::new() });
        Ok(())
    })
}

/// Queues the update, which must have issued the same operators as its group.
#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureTaskUpdateEnd(stream: Handle) -> Status {
    entry("aclmdlRICaptureTaskUpdateEnd", || {
        let current = Current::get()?;
        let (mut state, stream) = current.open(stream)?;
        let update = state.stream(stream).update.take().ok_or_else(|| error!(TASK_GROUP, "no update is open"))?;
        current.queue(&mut state, stream, Task::Run(Arc::new(update.finish()?)))
    })
}
