//! Turns the stream actors' commands into work on CANN's streams. Nothing here waits for the device.

use std::sync::Arc;
use std::time::Instant;

use super::Shared;
use super::angles::Angles;
use super::attention::{self, Attention};
use super::batch::Batch;
use super::cache::Cache;
use super::cann::{self, Communicator, Event, Pinned, Queue, Tensor};
use super::inputs::{Inputs, Vector};
use super::logits::Ranking;
use super::model::Model;
use super::ops::Launcher;
use super::pooled::Pooled;
use super::recording::{Recorder, Recording};
use super::watcher::{Errand, POLL, Slot, Timeline, Watcher};
use super::weights::{Cost, Uploader};
use crate::{
    Command, Completion, Error, Extent, Group, Op, Plan, Result, SegmentId, Shape, Step, Stream, ValueId, WeightId,
};

/// What exists between `install` and `allocate_cache`.
pub struct Loading {
    pub uploader: Uploader,
    pub model: Model,
    pub groups: Vec<(Group, Communicator)>,
    pub completion: Completion,
    pub cost: Cost,
}

/// A device that is ready for steps. The fields drop in the order that CANN asks for: graphs first, streams last.
pub struct Driver {
    /// The last of a shape counts. None is dropped early, as the watcher may be updating its graph.
    recordings: Vec<(Shape, Recording)>,
    state: State,
    resources: Resources,
    watcher: Watcher,
}

/// What the ops run on.
struct Resources {
    groups: Vec<(Group, Communicator)>,
    attention: Option<Box<dyn Attention>>,
    /// Whether this is the rank that gives a step's results.
    answers: bool,
    /// On that rank, if the program has logits.
    ranking: Option<Ranking>,
    cache: Cache,
    inputs: Inputs,
    /// If the program rotates.
    angles: Option<Angles>,
    model: Model,
    events: Vec<Event>,
    /// By [`Stream`].
    queues: [Queue; 3],
}

enum State {
    Idle,
    Stepping(Box<Stepping>),
    Recording(Recorder),
}

/// A step between `Begin` and `End`.
struct Stepping {
    step: Arc<Step>,
    batch: Batch,
    extent: Extent,
    slot: Slot,
    /// Its plan is being handed over command by command.
    walked: bool,
    timeline: Option<Timeline>,
}

const MAIN: usize = Stream::Main as usize;

impl Driver {
    /// Allocates the cache and all else that steps need.
    pub fn new(
        shared: &Arc<Shared>,
        loading: Loading,
        answers: bool,
        blocks: usize,
        max_length: usize,
    ) -> Result<Self> {
        let Loading { mut uploader, model, groups, completion, .. } = loading;
        let context = &uploader.context();
        let cache = Cache::new(&model, &mut uploader, blocks)?;
        let inputs = Inputs::new(context, &model, blocks, max_length)?;
        let angles = model.needs.rotates.then(|| Angles::new(&model, &mut uploader, inputs.max_length)).transpose()?;
        let attention =
            model.needs.attends.then(|| attention::new(shared, &model, &inputs, &mut uploader)).transpose()?;
        let logits = model.program.plans.iter().find_map(Plan::logits).filter(|_| answers);
        let resources = Resources {
            groups,
            attention,
            answers,
            ranking: logits.map(|logits| Ranking::new(context, &model, logits.vocabulary)).transpose()?,
            events: (0..model.program.events()).map(|_| Event::new(context)).collect::<Result<_>>()?,
            queues: [Queue::new(context)?, Queue::new(context)?, Queue::new(context)?],
            cache,
            inputs,
            angles,
            model,
        };
        let slots = [resources.new_slot()?, resources.new_slot()?];
        let watcher = Watcher::start(shared.clone(), context, completion)?;
        for slot in slots {
            watcher.add_slot(slot);
        }
        Ok(Self { recordings: Vec::new(), state: State::Idle, resources, watcher })
    }

    /// The program and its memory.
    pub fn model(&self) -> &Model {
        &self.resources.model
    }

    /// The main stream.
    pub fn main(&self) -> &cann::Stream {
        self.resources.main()
    }

    /// Queues a command's work.
    pub fn submit(&mut self, command: Command) -> Result<()> {
        let resources = &mut self.resources;
        match (&mut self.state, command) {
            (_, Command::Masks(masks)) => {
                self.watcher.send_masks(masks);
                Ok(())
            }
            (State::Idle, Command::Begin { step, shape }) => self.begin(step, shape),
            (State::Stepping(_), Command::End) => self.end(),
            (State::Stepping(stepping), Command::Replay(shape)) => {
                let recording = self.recordings.iter().rfind(|made| made.0 == shape && shape == stepping.batch.shape);
                let (_, recording) = recording.ok_or_else(|| Error::Fault(format!("no recording fits {shape:?}")))?;
                resources.replay(recording, stepping, &self.watcher)
            }
            (State::Stepping(stepping), command) => resources.walk(stepping, command),
            (State::Idle, Command::BeginRecording(shape)) => {
                resources.check(shape, 0, 0)?;
                let mut recorder = Recorder::begin(Batch::new(&Step::default(), shape), resources.main());
                if recorder.is_sound() {
                    recorder.note(resources.open_plan(shape));
                }
                self.state = State::Recording(recorder);
                Ok(())
            }
            (State::Recording(_), Command::EndRecording) => self.end_recording(),
            (State::Recording(recorder), command) => {
                let outcome = resources.record(recorder, command);
                recorder.note(outcome);
                Ok(())
            }
            (_, command) => Err(misplaced(&command)),
        }
    }

    fn begin(&mut self, step: Arc<Step>, shape: Shape) -> Result<()> {
        let resources = &mut self.resources;
        let extent = Extent { rows: shape.rows, outputs: step.outputs() };
        resources.check(shape, step.tokens.len(), extent.outputs)?;
        // Two slots serve two steps in flight. A third is made only if the watcher is late in handing one back.
        let slot = self.watcher.take_slot().map_or_else(|| resources.new_slot(), Ok)?;
        let mut stepping =
            Stepping { batch: Batch::new(&step, shape), step, extent, slot, walked: false, timeline: None };
        let outcome = resources.upload(&mut stepping);
        // Also after a failure, so that the slot outlives the copies from it.
        self.state = State::Stepping(Box::new(stepping));
        outcome
    }

    fn end(&mut self) -> Result<()> {
        if let State::Stepping(stepping) = &mut self.state {
            self.resources.download(stepping)?;
        }
        let State::Stepping(stepping) = std::mem::replace(&mut self.state, State::Idle) else {
            return Err(misplaced(&Command::End));
        };
        self.watcher.send(Errand::Finish(stepping.step, Box::new(stepping.slot), stepping.timeline))
    }

    fn end_recording(&mut self) -> Result<()> {
        let State::Recording(mut recorder) = std::mem::replace(&mut self.state, State::Idle) else {
            return Err(misplaced(&Command::EndRecording));
        };
        let shape = recorder.batch.shape;
        if recorder.is_sound() {
            recorder.note(self.resources.find_candidates(shape, self.resources.recorded_extent(shape)));
        }
        self.recordings.push((shape, recorder.end(self.resources.main())?));
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if matches!(self.state, State::Recording(_)) {
            let _ = self.end_recording();
        }
        self.watcher.stop();
        let context = self.main().context();
        let mut streams = self.resources.queues.iter().map(|queue| &queue.stream).chain([&*self.watcher.stream]);
        if !context.is_abandoned() && streams.any(|stream| stream.finish(POLL).is_err()) {
            context.abandon();
        }
    }
}

fn misplaced(command: &Command) -> Error {
    let name = format!("{command:?}");
    Error::Fault(format!("the NPU was given {} out of turn", name.split([' ', '(']).next().unwrap_or_default()))
}

impl Resources {
    fn main(&self) -> &cann::Stream {
        &self.queues[MAIN].stream
    }

    fn new_slot(&self) -> Result<Slot> {
        let context = self.main().context();
        let program = &self.model.program;
        let largest = |plan| Some(self.model.value(plan, Plan::pooled(plan)?, program.max_extent));
        let pooled = program.plans.iter().find_map(largest).filter(|_| self.answers);
        Ok(Slot {
            inputs: Pinned::new(context, self.inputs.buffer().bytes())?,
            mask: Pinned::new(context, 0)?,
            logits: self.ranking.as_ref().map(|ranking| ranking.host_side(context)).transpose()?,
            pooled: pooled.map(|largest| Pooled::new(context, largest, self.model.dtype)).transpose()?,
            done: Event::new(context)?,
        })
    }

    fn check(&self, shape: Shape, tokens: usize, outputs: usize) -> Result<()> {
        let limit = self.model.program.max_extent;
        if tokens <= shape.rows && shape.rows <= limit.rows && outputs <= limit.outputs {
            return Ok(());
        }
        Err(Error::Fault(format!("{tokens} tokens and {outputs} outputs do not fit {shape:?} within {limit:?}")))
    }

    /// A recording cannot know how many rows will need results, so it computes as many as any step may have.
    fn recorded_extent(&self, shape: Shape) -> Extent {
        Extent { rows: shape.rows, outputs: shape.rows.min(self.model.program.max_extent.outputs) }
    }

    /// Where a step leaves one of its plan's results.
    fn result(&self, shape: Shape, extent: Extent, which: fn(&Plan) -> Option<ValueId>) -> Option<Tensor> {
        let plan = self.model.program.plan(shape.plan);
        which(plan).map(|value| self.model.value(plan, value, extent))
    }

    fn logits(&self, shape: Shape, extent: Extent) -> Option<Tensor> {
        self.result(shape, extent, |plan| plan.logits().map(|logits| logits.value))
    }

    fn launcher<'a>(&'a mut self, stream: Stream, batch: &'a Batch, extent: Extent) -> Launcher<'a> {
        Launcher {
            model: &self.model,
            cache: &self.cache,
            inputs: &self.inputs,
            angles: self.angles.as_ref(),
            attention: self.attention.as_deref_mut(),
            groups: &self.groups,
            queue: &mut self.queues[stream as usize],
            batch,
            extent,
            captured: None,
        }
    }

    fn upload(&mut self, stepping: &mut Stepping) -> Result<()> {
        let Stepping { step, batch, slot, .. } = stepping;
        let main = &self.queues[MAIN].stream;
        let inputs = self.inputs.write(&self.model, step, batch, slot.inputs.bytes_mut())?;
        // SAFETY: the slot is used again only when the watcher has seen this step end.
        unsafe {
            main.upload(inputs, self.inputs.buffer().address())?;
            self.attention.as_mut().map_or(Ok(()), |attention| attention.begin(batch, &mut slot.mask, main))
        }
    }

    /// What comes before a plan's first op.
    fn open_plan(&mut self, shape: Shape) -> Result<()> {
        self.queues[MAIN].recycle();
        match &self.angles {
            Some(angles) if shape.rows > 0 => {
                angles.look_up(&mut self.queues[MAIN], self.inputs.vector(Vector::Positions, shape.rows))
            }
            _ => Ok(()),
        }
    }

    /// What comes after its last.
    fn find_candidates(&mut self, shape: Shape, extent: Extent) -> Result<()> {
        match (&self.ranking, self.logits(shape, extent)) {
            (Some(ranking), Some(logits)) => ranking.find_candidates(&mut self.queues[MAIN], logits),
            _ => Ok(()),
        }
    }

    fn download(&mut self, stepping: &mut Stepping) -> Result<()> {
        let shape = stepping.batch.shape;
        let Stepping { extent, ref mut slot, .. } = *stepping;
        if let Some(host) = &mut slot.pooled
            && let Some(rows) = self.result(shape, extent, Plan::pooled)
        {
            // SAFETY: the watcher reads the slot only after the event below.
            unsafe { host.fetch(self.main(), rows) }?;
        }
        if let Some(host) = &mut slot.logits
            && let Some(logits) = self.logits(shape, extent)
        {
            host.plan(&stepping.step, logits);
            if stepping.walked && host.wants_candidates() {
                self.find_candidates(shape, extent)?;
            }
            if let Some(ranking) = &self.ranking {
                // SAFETY: the watcher reads the slot only after the event below.
                unsafe { ranking.fetch(self.main(), host) }?;
            }
        }
        self.main().record(&slot.done)
    }

    fn replay(&mut self, recording: &Recording, stepping: &Stepping, watcher: &Watcher) -> Result<()> {
        let batch = &stepping.batch;
        for (graph, attention) in &recording.pieces {
            self.main().replay(graph)?;
            if let Some(call) = *attention {
                self.launcher(Stream::Main, batch, stepping.extent).attend(call)?;
            }
        }
        if recording.updates.is_empty() {
            return Ok(());
        }
        watcher.send(Errand::Update(recording.updates.clone(), batch.lengths(0..batch.sequences())))
    }

    fn walk(&mut self, stepping: &mut Stepping, command: Command) -> Result<()> {
        if !std::mem::replace(&mut stepping.walked, true) {
            if stepping.step.timed {
                let origin = self.timestamp(Stream::Main)?;
                stepping.timeline = Some(Timeline { origin, queued: Instant::now(), segments: Vec::new() });
            }
            self.open_plan(stepping.batch.shape)?;
        }
        let Command::Run(segment) = command else { return self.order(command) };
        let program = self.model.program.clone();
        let plan = program.plan(stepping.batch.shape.plan);
        let stream = plan.segment(segment).stream;
        let start = stepping.timeline.as_ref().map(|_| self.timestamp(stream)).transpose()?;
        let mut launcher = self.launcher(stream, &stepping.batch, stepping.extent);
        for node in plan.nodes_of(segment).iter() {
            launcher.run(&node.op)?;
        }
        if let Some((timeline, start)) = stepping.timeline.as_mut().zip(start) {
            timeline.segments.push((segment, [start, self.timestamp(stream)?]));
        }
        Ok(())
    }

    fn timestamp(&self, stream: Stream) -> Result<Event> {
        let event = Event::timed(self.main().context())?;
        self.queues[stream as usize].stream.record(&event)?;
        Ok(event)
    }

    fn record(&mut self, recorder: &mut Recorder, command: Command) -> Result<()> {
        match command {
            Command::Run(segment) => self.record_segment(recorder, segment),
            Command::Prefetch { .. } if !recorder.is_sound() => Ok(()),
            command => self.order(command),
        }
    }

    fn record_segment(&mut self, recorder: &mut Recorder, segment: SegmentId) -> Result<()> {
        let program = self.model.program.clone();
        let shape = recorder.batch.shape;
        let plan = program.plan(shape.plan);
        let extent = self.recorded_extent(shape);
        for node in plan.nodes_of(segment) {
            if !recorder.is_sound() {
                break;
            }
            let mut launcher = self.launcher(plan.segment(segment).stream, &recorder.batch, extent);
            launcher.captured = Some(&mut recorder.captured);
            if !shape.decode
                && let Op::Attention { q, store, out } = node.op
            {
                let call = launcher.attention_call(q, store, out);
                recorder.cut(self.main(), call);
            } else {
                launcher.run(&node.op)?;
            }
        }
        Ok(())
    }

    /// The commands that are the same in a step and in a recording.
    fn order(&self, command: Command) -> Result<()> {
        match command {
            Command::Record { stream, event } => {
                self.queues[stream as usize].stream.record(&self.events[event.index()])
            }
            Command::Wait { stream, event } => self.queues[stream as usize].stream.wait(&self.events[event.index()]),
            Command::Prefetch { weight, bytes, .. } => self.prefetch(weight, bytes),
            command => Err(misplaced(&command)),
        }
    }

    fn prefetch(&self, weight: WeightId, mut bytes: usize) -> Result<()> {
        for matrix in self.model.weight(weight)?.matrices.iter().filter(|_| self.model.family.cache_bytes > 0) {
            let tensor = matrix.weight.tensor;
            let stream = &self.queues[Stream::Prefetch as usize].stream;
            let share = bytes.min(tensor.bytes());
            if share > 0 {
                stream.prefetch(tensor.address, share)?;
            }
            bytes -= share;
        }
        Ok(())
    }
}
