//! A Chrome trace of the engine's first steps, which Perfetto opens.
//!
//! Each rank is a process, with a track per stream for the segments that its device ran, and a track per actor for
//! the messages that it handled. A device that cannot time its segments shows when they were queued instead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jumar_devices::{Command, PlanId, Program, Rank, SegmentId, Stream};
use serde_json::{Value, json};

use super::grid::MOST_RANKS;
use crate::{Error, Result};

/// The steps that devices are asked to time.
pub(super) const STEPS: u64 = 1000;
/// With their arrows, so many spans make a file of some 30 MB at the most.
const SPANS: usize = 60_000;

type Timeline = Vec<(SegmentId, Range<Instant>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Track {
    Stream(Stream),
    StreamActor(Stream),
    Prefetcher,
    Scheduler,
    BlockManager,
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Track::Stream(stream) => write!(f, "{stream}"),
            Track::StreamActor(stream) => write!(f, "{stream} stream's actor"),
            other => write!(f, "{other:?}"),
        }
    }
}

pub(super) struct Trace {
    path: PathBuf,
    epoch: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// None once it is written.
    file: Option<File>,
    messages: Vec<(Rank, Track, Range<Instant>)>,
    /// The timed steps in flight on each rank.
    queued: BTreeMap<Rank, VecDeque<Queued>>,
    steps: Vec<TimedStep>,
    spans: usize,
}

struct Queued {
    plan: PlanId,
    rows: usize,
    begun: Instant,
    segments: Timeline,
}

struct TimedStep {
    rank: Rank,
    program: Arc<Program>,
    step: Queued,
    ended: Instant,
}

impl Trace {
    /// Creates the file at once, so that a bad path is reported at the start and not at the end.
    pub(super) fn create(path: &Path, epoch: Instant) -> Result<Self> {
        let file = File::create(path)
            .map_err(|error| Error::Startup(format!("cannot write the trace to {}: {error}", path.display())))?;
        Ok(Self { path: path.to_owned(), epoch, state: Mutex::new(State { file: Some(file), ..State::default() }) })
    }

    pub(super) fn message(&self, rank: Rank, track: Track, span: Range<Instant>) {
        let mut state = self.state();
        // The start would use up the room: loading and recording take thousands of messages.
        if state.spans < SPANS && !state.queued.is_empty() {
            state.spans += 1;
            state.messages.push((rank, track, span));
        }
    }

    /// Submits a command, and notes when.
    pub(super) fn submit<T>(&self, rank: Rank, command: Command, submit: impl FnOnce(Command) -> T) -> T {
        let begun = Instant::now();
        match command {
            Command::Begin { ref step, shape } if step.timed => {
                let step = Queued { plan: shape.plan, rows: step.tokens.len(), begun, segments: Vec::new() };
                self.state().queued.entry(rank).or_default().push_back(step);
            }
            Command::Run(segment) | Command::Prefetch { segment, .. } => {
                let result = submit(command);
                if let Some(step) = self.state().queued.get_mut(&rank).and_then(VecDeque::back_mut) {
                    step.segments.push((segment, begun..Instant::now()));
                }
                return result;
            }
            _ => {}
        }
        submit(command)
    }

    /// The rank's oldest step has ended.
    pub(super) fn step(&self, rank: Rank, program: &Arc<Program>, timeline: &Timeline) {
        let mut state = self.state();
        let Some(mut step) = state.queued.get_mut(&rank).and_then(VecDeque::pop_front) else { return };
        if !timeline.is_empty() {
            step.segments.clone_from(timeline);
        }
        if state.spans < SPANS {
            state.spans += step.segments.len().max(1);
            state.steps.push(TimedStep { rank, program: program.clone(), step, ended: Instant::now() });
        }
    }

    pub(super) fn write(&self) {
        let State { file: Some(file), messages, steps, .. } = std::mem::take(&mut *self.state()) else { return };
        let mut events = Events { epoch: self.epoch, tracks: BTreeSet::new(), list: Vec::new(), arrows: 0 };
        for step in &steps {
            events.step(step);
        }
        for (rank, track, span) in messages {
            events.span(rank, track, "message", &span, json!({}));
        }
        let written = {
            let mut writer = BufWriter::new(&file);
            serde_json::to_writer(&mut writer, &events.finish()).map_err(Into::into).and_then(|()| writer.flush())
        };
        // The format allows a trace to be cut short, so a stump could pass for a whole one.
        match written.inspect_err(|_| drop(file.set_len(0))) {
            Ok(()) => tracing::info!("The trace is in {}", self.path.display()),
            Err(error) => tracing::error!("Cannot write the trace to {}: {error}", self.path.display()),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Chrome's trace events.
struct Events {
    epoch: Instant,
    tracks: BTreeSet<(Rank, Track)>,
    list: Vec<Value>,
    arrows: usize,
}

impl Events {
    fn step(&mut self, TimedStep { rank, program, step, ended }: &TimedStep) {
        let plan = program.plan(step.plan);
        if step.segments.is_empty() {
            let details = json!({ "plan": plan.name, "tokens": step.rows });
            self.span(*rank, Track::Stream(Stream::Main), "replay", &(step.begun..*ended), details);
            return;
        }
        let mut records = vec![None; plan.events];
        for (id, span) in &step.segments {
            if let Some(event) = plan.segment(*id).record {
                records[event.index()] = Some((plan.segment(*id).stream, span));
            }
        }
        for (id, span) in &step.segments {
            let segment = plan.segment(*id);
            let nodes = plan.nodes_of(*id);
            let name = match nodes {
                [first, _, _, _, _, _, .., last] => format!("{} … {}", first.op.name(), last.op.name()),
                few => few.iter().map(|node| node.op.name()).collect::<Vec<_>>().join(", "),
            };
            let layer = nodes.first().and_then(|node| node.layer);
            let details = json!({ "plan": plan.name, "tokens": step.rows, "layer": layer, "ops": nodes.len() });
            self.span(*rank, Track::Stream(segment.stream), &name, span, details);
            for (stream, recorded) in segment.waits.iter().filter_map(|event| records[event.index()]) {
                // Just inside the span, since an arrow belongs to the span that encloses its end.
                let from = recorded.start.max(recorded.end - Duration::from_nanos(10));
                self.arrows += 1;
                for (phase, stream, time) in [("s", stream, from.min(span.start)), ("f", segment.stream, span.start)] {
                    let arrow = json!({ "ph": phase, "name": "event", "cat": "event", "id": self.arrows, "bp": "e" });
                    self.push(*rank, Track::Stream(stream), time, arrow);
                }
            }
        }
    }

    fn span(&mut self, rank: Rank, track: Track, name: &str, span: &Range<Instant>, details: Value) {
        let micros = (span.end - span.start).as_nanos() as f64 / 1e3;
        self.push(rank, track, span.start, json!({ "ph": "X", "name": name, "dur": micros, "args": details }));
    }

    fn push(&mut self, rank: Rank, track: Track, time: Instant, mut event: Value) {
        self.tracks.insert((rank, track));
        event["pid"] = process(rank).into();
        event["tid"] = thread(rank, track).into();
        event["ts"] = ((time - self.epoch).as_nanos() as f64 / 1e3).into();
        self.list.push(event);
    }

    fn finish(mut self) -> Value {
        for (rank, track) in self.tracks {
            for (kind, name) in [("process_name", rank.to_string()), ("thread_name", track.to_string())] {
                let (pid, tid) = (process(rank), thread(rank, track));
                self.list.push(json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } }));
            }
        }
        Value::from_iter([("traceEvents", self.list)])
    }
}

fn process(rank: Rank) -> usize {
    1 + (rank.stage * MOST_RANKS + rank.replica) * MOST_RANKS + rank.shard
}

/// Unique over all processes, as a thread's id is.
fn thread(rank: Rank, track: Track) -> usize {
    let number = match track {
        Track::Stream(stream) => stream as usize,
        Track::StreamActor(stream) => 3 + stream as usize,
        Track::Prefetcher => 6,
        Track::Scheduler => 7,
        Track::BlockManager => 8,
    };
    10 * process(rank) + number
}
