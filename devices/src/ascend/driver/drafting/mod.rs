//! Runs a program's drafter around each step, so that its guesses never have to leave the device.
//!
//! Attention takes its lengths from the host on most families, so the host must learn how many guesses were accepted
//! before it can queue the next step. The drafter's work is therefore cut in two. A *closing* pass follows the sampling
//! and depends on no acceptance, so the device runs it while the answer goes to the scheduler and the next step comes
//! back. The deeper guesses are made by *opening* passes of that next step, before its own plan.

mod passes;

use self::passes::{Firsts, Opening, Pass};
use super::recording::{Recorder, Recording};
use super::resources::Resources;
use crate::ascend::batch::Batch;
use crate::ascend::cann::operators::IndexSelect;
use crate::ascend::cann::{DataType, Event};
use crate::ascend::guesswork::{Guesswork, Promise};
use crate::ascend::inputs::{MOST_GUESSES, Source};
use crate::ascend::math::Math;
use crate::ascend::model::Model;
use crate::ascend::weights::{Constant, Uploader};
use crate::{Command, Error, Extent, PlanId, Purpose, Result, SegmentId, Shape, Span, Step, Stream, TokenId, Topology};

pub struct Drafter {
    recordings: Vec<(Shape, Recording)>,
    reads_hidden: bool,
    /// Its rank also begins the next step. Otherwise the first stage needs the guesses by name.
    may_keep: bool,
    draft: PlanId,
    follow: PlanId,
    /// The token that each of its logits stands for.
    tokens: Constant,
    /// Room for [`Opening::picks`].
    picks: Constant,
    /// The end of the latest pass.
    latest_pass: Event,
    firsts: Firsts,
    /// The closing pass of the step at hand. If steps are not chained, no stream may wait for the sampling, and so it
    /// stays here until the next step begins.
    closing: Option<(Pass, Shape)>,
}

impl Drafter {
    /// None if the program has no drafter.
    pub fn new(model: &Model, topology: &Topology, uploader: &mut Uploader) -> Result<Option<Self>> {
        let program = &model.program;
        let Some(drafter) = &program.drafter else { return Ok(None) };
        let lacks = |what| Error::Fault(format!("the program's drafter has no {what}"));
        let plan = |purpose| program.plan_for(purpose).ok_or_else(|| lacks("plan"));
        let draft = plan(Purpose::Draft)?;
        let logits = program.plan(draft).logits().ok_or_else(|| lacks("logits"))?;
        let token = |column: usize| drafter.token(column as TokenId);
        let tokens: Vec<u8> = (0..logits.vocabulary).flat_map(|column| token(column).to_le_bytes()).collect();
        let context = &uploader.context();
        Ok(Some(Self {
            recordings: Vec::new(),
            reads_hidden: drafter.reads_hidden,
            may_keep: topology.stages == 1,
            draft,
            follow: plan(Purpose::Follow)?,
            tokens: uploader.constant(DataType::I32, &[logits.vocabulary], &tokens, "the drafter's tokens")?,
            picks: Constant::new(context, DataType::I32, &[program.max_extent.rows], "the drafter's rows")?,
            latest_pass: Event::new(context)?,
            firsts: Firsts::new(),
            closing: None,
        }))
    }

    /// Records the passes that are common around steps of this shape. The others are launched op by op.
    pub fn record(&mut self, resources: &mut Resources, step: Shape) -> Result<()> {
        let plans = match (self.reads_hidden, step.decode) {
            (true, true) => &[self.draft, self.follow][..],
            (true, false) | (false, true) => &[self.draft][..],
            (false, false) => &[self.follow][..],
        };
        let mut outcome = resources.main().record(&self.latest_pass);
        // Also after a failure, since the other ranks wait for this one's collectives.
        for &plan in plans {
            let shape = Shape { plan, ..step };
            let mut recorder = Recorder::begin(resources, shape);
            for segment in 0..resources.model.program.plan(plan).segments.len() {
                recorder.record(resources, Command::Run(SegmentId::new(segment)));
            }
            let recording = recorder.end(resources.main());
            outcome = outcome.and(recording.map(|recording| self.recordings.push((shape, recording))));
        }
        outcome
    }

    /// Drops what was recorded for steps of this shape, so that all ranks run their passes alike.
    pub fn forget(&mut self, step: Shape) {
        self.recordings.retain(|(shape, _)| Shape { plan: step.plan, ..*shape } != step);
    }

    /// Queues the passes before a step's plan, and gives the sources of the step's rows.
    pub fn open(
        &mut self,
        resources: &mut Resources,
        step: &Step,
        shape: Shape,
        work: &mut Guesswork,
    ) -> Result<Vec<Option<Source>>> {
        work.clear();
        if let Some((pass, shape)) = self.closing.take() {
            let batch = load(resources, &pass, shape, work)?;
            self.run(resources, &pass, &batch)?;
        }
        let Opening { picks, passes, sources } =
            if self.reads_hidden { Opening::of_head(step, &self.firsts)? } else { Opening::of_model(step) };
        for (index, pass) in passes.iter().enumerate() {
            let shape = self.shape_for(pass);
            if index == 0 && self.reads_hidden {
                self.pick_hidden_rows(resources, &picks, shape.rows, work)?;
            }
            let batch = load(resources, pass, shape, work)?;
            self.run(resources, pass, &batch)?;
        }
        if resources.answers {
            // SAFETY: the slot is used again only when the watcher has waited for this copy.
            unsafe { work.fetch_drafts(&resources.inputs, &sources, resources.main()) }?;
        }

        self.closing = self.plan_closing(step, shape, &sources);
        work.promises = step.spans.iter().map(|span| self.promise(span, resources.model.chained)).collect();
        Ok(sources)
    }

    fn plan_closing(&mut self, step: &Step, shape: Shape, sources: &[Option<Source>]) -> Option<(Pass, Shape)> {
        let (pass, shape) = if self.reads_hidden {
            let (pass, firsts) = passes::closing_of_head(step);
            self.firsts = firsts;
            // With more padding than the step has, it would read hidden rows that nothing wrote.
            let shape = Shape { plan: self.plan_of(&pass), ..shape };
            (pass, shape)
        } else {
            let pass = passes::closing_of_model(step, sources);
            let shape = self.shape_for(&pass);
            (pass, shape)
        };
        (!pass.step.spans.is_empty()).then_some((pass, shape))
    }

    /// A grammar must see its draft. Only a head's first guess can be named, and only if the closing pass runs at once.
    fn promise(&self, span: &Span, chained: bool) -> Promise {
        match self.firsts.get(&span.sampling.sampler) {
            _ if span.drafting.guesses == 0 => Promise::Nothing,
            _ if self.may_keep && !span.sampling.masked => Promise::Kept(span.drafting.guesses.min(MOST_GUESSES)),
            Some(&(_, first)) if chained => {
                Promise::Named { first, scored: span.outputs - passes::choosing_rows(span) }
            }
            _ => Promise::Nothing,
        }
    }

    /// Queues `hand_over`, after which the step's tokens are on the device, and then the closing pass.
    pub fn close(
        &mut self,
        resources: &mut Resources,
        work: &mut Guesswork,
        hand_over: impl FnOnce(&Resources) -> Result<()>,
    ) -> Result<()> {
        let Some((pass, shape)) = self.closing.take_if(|_| resources.model.chained) else {
            return hand_over(resources);
        };
        // Its inputs go first, as the slot that they come from is free again once the step has been sampled.
        let batch = load(resources, &pass, shape, work)?;
        hand_over(resources)?;
        self.run(resources, &pass, &batch)?;
        if resources.answers {
            // SAFETY: the slot is used again only when the watcher has waited for this copy.
            unsafe { work.fetch_named(&resources.inputs, pass.step.outputs(), resources.main()) }?;
        }
        Ok(())
    }

    fn plan_of(&self, pass: &Pass) -> PlanId {
        if pass.purpose() == Purpose::Draft { self.draft } else { self.follow }
    }

    /// That of the smallest recording which fits the pass, or else its own.
    fn shape_for(&self, pass: &Pass) -> Shape {
        let rows = pass.step.tokens.len();
        let own = Shape { plan: self.plan_of(pass), rows, decode: rows == pass.step.spans.len() };
        let recorded = self.recordings.iter().map(|&(shape, _)| shape);
        recorded.filter(|shape| shape.rows >= rows && Shape { rows, ..*shape } == own).min().unwrap_or(own)
    }

    /// Moves the hidden rows at `picks` to the front of the carry. Padding repeats the first.
    fn pick_hidden_rows(
        &self,
        resources: &mut Resources,
        picks: &[usize],
        rows: usize,
        work: &mut Guesswork,
    ) -> Result<()> {
        let model = &resources.model;
        let plan = model.program.plan(self.draft);
        let input = plan.inputs.first().ok_or_else(|| Error::Fault("the head reads no hidden rows".into()))?;
        let hidden = model.value(plan, input.value, model.program.max_extent);
        let index = self.picks.tensor.narrowed(0, 0..rows);
        let padded = picks.iter().chain(std::iter::repeat(&picks[0])).take(rows);
        // SAFETY: the slot is used again only when the watcher has seen this step's plan end.
        unsafe { work.upload_picks(padded.copied(), index, resources.main()) }?;
        let mut math = math(resources);
        let picked = math.select(hidden, index)?;
        math.queue.stream.copy(picked.address, hidden.address, picked.bytes())
    }

    /// Queues the plan of a pass whose inputs are in place, and then the choice of its guesses.
    fn run(&self, resources: &mut Resources, pass: &Pass, batch: &Batch) -> Result<()> {
        let extent = Extent { rows: batch.shape.rows, outputs: pass.step.outputs() };
        let program = resources.model.program.clone();
        let plan = program.plan(batch.shape.plan);
        if let Some((_, recording)) = self.recordings.iter().rfind(|(shape, _)| *shape == batch.shape) {
            recording.replay(resources, batch, extent)?;
            recording.update(resources, &self.latest_pass)?;
        } else {
            resources.open_plan(batch.shape)?;
            let mut launcher = resources.launcher(Stream::Main, batch, extent);
            plan.nodes.iter().try_for_each(|node| launcher.run(&node.op))?;
        }
        resources.main().record(&self.latest_pass)?;

        // The other shards get the guesses as they get sampled tokens, so all agree even where logits tie.
        let Some(logits) = plan.logits().filter(|_| resources.answers) else { return Ok(()) };
        let rows = resources.model.value(plan, logits.value, extent).narrowed(1, 0..logits.vocabulary);
        let out = resources.inputs.guesses(pass.depth, extent.outputs);
        let mut math = math(resources);
        let [_, columns] = math.largest(rows, 1)?;
        math.queue.launch(IndexSelect { this: self.tokens.tensor, dim: 0, index: columns.flat(), out })
    }
}

/// Queues the copies of a pass's inputs.
fn load(resources: &mut Resources, pass: &Pass, shape: Shape, work: &mut Guesswork) -> Result<Batch> {
    resources.check(shape, &pass.step)?;
    let batch = Batch::new(&pass.step, shape);
    let [inputs, mask] = work.staging(resources.main().context())?;
    inputs.reserve(resources.inputs.bytes_of(&batch))?;
    // SAFETY: the slot is used again only when the watcher has seen this step's plan end, and all copies precede that.
    unsafe { resources.inputs.upload(&resources.model, &pass.step, &pass.sources, &batch, inputs, resources.main()) }?;
    let launcher = resources.launcher(Stream::Main, &batch, Extent { rows: shape.rows, outputs: 0 });
    if let Some(attention) = launcher.attention {
        // SAFETY: as above.
        unsafe { attention.begin(&pass.step, &batch, mask, &launcher.queue.stream) }?;
    }
    Ok(batch)
}

fn math(resources: &mut Resources) -> Math<'_> {
    let family = resources.model.family;
    let queue = resources.main_queue();
    queue.recycle();
    Math::new(queue, family)
}
