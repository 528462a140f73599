//! Steps captured as graphs: a decode step whole, and a step with prefill as the pieces between its attentions and
//! delta rules, whose lengths change the very kernels that run.

use super::resources::Resources;
use crate::ascend::attention::Captured;
use crate::ascend::batch::Batch;
use crate::ascend::cann::{Event, Graph, Stream};
use crate::{Command, Error, Extent, Op, Result, SegmentId, Shape, Step};

/// A finished recording.
pub struct Recording {
    /// Each graph, and the op that is launched after it.
    pieces: Vec<(Graph, Option<Op>)>,
    /// What attention has left with it.
    captured: Captured,
}

impl Recording {
    /// Queues it for a batch whose inputs are in place. [`Self::update`] must follow.
    pub fn replay(&self, resources: &mut Resources, batch: &Batch, extent: Extent) -> Result<()> {
        for (graph, cut) in &self.pieces {
            resources.main().replay(graph)?;
            if let Some(op) = cut {
                resources.launcher(crate::Stream::Main, batch, extent).run(op)?;
            }
        }
        Ok(())
    }

    /// Gives its attention calls that batch's lengths, but only once its `previous` replay can no longer see them.
    pub fn update(&self, resources: &Resources, previous: &Event) -> Result<()> {
        let Some(attention) = resources.attention.as_ref().filter(|_| !self.captured.updates.is_empty()) else {
            return Ok(());
        };
        resources.updates.wait(previous)?;
        // SAFETY: `self` holds the graph.
        unsafe { attention.update(&self.captured.updates, &resources.updates) }
    }
}

/// A recording in the making.
///
/// After a failure the streams still join, so that the capture can be ended and they are fit for use. The collectives
/// are still issued too, since HCCL sets up its links while it is captured, and the other ranks would wait for this one.
pub struct Recorder {
    /// A step of the recorded shape that is all padding.
    batch: Batch,
    recording: Recording,
    capturing: bool,
    failure: Option<Error>,
}

impl Recorder {
    /// Starts to capture the main stream.
    pub fn begin(resources: &mut Resources, shape: Shape) -> Self {
        let recording = Recording { pieces: Vec::new(), captured: Captured::default() };
        let batch = Batch::new(&Step::default(), shape);
        let mut recorder = Self { batch, recording, capturing: false, failure: None };
        recorder.note(resources.schedule(&Step::default(), shape));
        recorder.begin_piece(resources.main());
        if recorder.capturing {
            recorder.note(resources.open_plan(shape));
        }
        recorder
    }

    pub fn shape(&self) -> Shape {
        self.batch.shape
    }

    /// Captures a part of the plan.
    pub fn record(&mut self, resources: &mut Resources, command: Command) {
        match command {
            Command::Run(segment) => self.record_segment(resources, segment),
            Command::Prefetch { .. } if self.failure.is_some() => {}
            command => self.note(resources.order(command)),
        }
    }

    /// Ends the capture, and reports its first failure.
    pub fn end(mut self, main: &Stream) -> Result<Recording> {
        self.end_piece(main, None);
        self.failure.map_or(Ok(self.recording), |failure| Err(Error::Recording(failure.to_string())))
    }

    fn record_segment(&mut self, resources: &mut Resources, segment: SegmentId) {
        let program = resources.model.program.clone();
        let shape = self.shape();
        let plan = program.plan(shape.plan);
        // A recording cannot know how many rows will need results, so it computes as many as any step may have.
        let extent = Extent { rows: shape.rows, outputs: shape.rows.min(program.max_extent.outputs) };
        for node in plan.nodes_of(segment) {
            let is_awaited = self.capturing && node.op.group().is_some();
            if self.failure.is_some() && !is_awaited {
                continue;
            }
            if !shape.decode && node.op.cuts_recordings() {
                self.end_piece(resources.main(), Some(node.op.clone()));
                self.begin_piece(resources.main());
                continue;
            }
            let mut launcher = resources.launcher(plan.segment(segment).stream, &self.batch, extent);
            launcher.captured = Some(&mut self.recording.captured);
            let outcome = launcher.run(&node.op);
            self.note(outcome);
        }
    }

    fn note(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    fn begin_piece(&mut self, main: &Stream) {
        let outcome = main.begin_capture();
        self.capturing = outcome.is_ok();
        self.note(outcome);
    }

    /// Ends the graph that is being captured, if any is. `cut` will run after it.
    pub fn end_piece(&mut self, main: &Stream, cut: Option<Op>) {
        if std::mem::take(&mut self.capturing) {
            let outcome = main.end_capture().map(|graph| self.recording.pieces.push((graph, cut)));
            self.note(outcome);
        }
    }
}
