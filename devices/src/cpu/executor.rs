//! What a rank owns, and the loop that takes a step through its phases.

mod drafts;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::adapters::Adapted;
use super::arena::{self, Values};
use super::attention::{Cache, Cell};
use super::auto_cache::is_quantised;
use super::crew::Crew;
use super::memory::Mapping;
use super::mover::CpuMover;
use super::ops::{Frame, Inputs, Shortcuts};
use super::recurrent::Slots;
use super::schedule::{Schedule, Scheduled};
use super::shelf::Shelf;
use super::warm::Warming;
use super::weights::Weights;
use super::workers::Pool;
use crate::sampling::{MaskInbox, Samplers, StepMasks};
use crate::{
    CacheSize, CacheType, Element, Error, Extent, Factors, LogitRows, PlanId, Program, Purpose, Result, SegmentId,
    Shape, Step, StepOutput, TokenId, ValueId, WeightId, WeightSource,
};

/// A step that is ready to run.
pub(super) struct ReadyStep {
    pub(super) step: Arc<Step>,
    pub(super) shape: Shape,
    pub(super) schedule: Arc<Schedule>,
}

pub(super) struct Executor {
    crew: Arc<Crew>,
    pool: Pool,
    program: Arc<Program>,
    /// For each plan.
    shortcuts: Vec<Shortcuts>,
    weights: Weights,
    arena: Arc<Mapping>,
    block_size: usize,
    cache: Arc<Cache>,
    slots: Arc<Slots>,
    shelf: Option<Shelf>,
    /// The input of the matmul at hand, in the form that its kernel reads.
    prepared: Mapping,
    /// Used on shard 0 alone, as are the masks.
    samplers: Samplers,
    masks: RefCell<MaskInbox>,
}

impl Executor {
    pub(super) fn new(crew: Arc<Crew>, program: Arc<Program>, block_size: usize, masks: MaskInbox) -> Result<Self> {
        if block_size == 0 {
            return Err(Error::Unsupported("--block-size must be at least 1; multiples of 16 are fastest".into()));
        }
        arena::check(&program)?;
        Ok(Self {
            pool: Pool::new(crew.places.len(), crew.clone())?,
            shortcuts: program.plans.iter().map(Shortcuts::of).collect(),
            weights: Weights::new(program.weights.len()),
            arena: Arc::new(Mapping::huge(program.arena_bytes())?),
            cache: Cache::new(&program.stores, (crew.level, Cell::F16), block_size, 0)?.into(),
            slots: Slots::new(&program.stores, 0)?.into(),
            shelf: None,
            prepared: Mapping::new(0)?,
            samplers: Samplers::default(),
            masks: RefCell::new(masks),
            crew,
            program,
            block_size,
        })
    }

    pub(super) fn load(&mut self, id: WeightId, source: &dyn WeightSource) -> Result<()> {
        self.weights.load((&self.pool, self.crew.level), id, &self.program.weights[id.index()], source)
    }

    /// Maps the stores, and the room for prepared inputs, whose size depends on how the weights are encoded.
    pub(super) fn allocate(&mut self, size: CacheSize, cache: CacheType) -> Result<()> {
        let mut prepared = 0;
        for plan in &self.program.plans {
            for Factors { x, weight, .. } in plan.nodes.iter().filter_map(|node| node.op.factors()) {
                let rows = plan.value(x).rows.count(self.program.max_extent);
                prepared = prepared.max(rows * self.weights.matrix(weight).input_bytes());
            }
        }
        self.prepared = Mapping::huge(prepared)?;
        let level = self.crew.level;
        let steps = self.program.plans.iter().filter(|plan| plan.purpose == Purpose::Step);
        let encodings = |id| Ok(self.weights.matrix(id).encodings().collect());
        let quantised = is_quantised(steps.flat_map(|plan| &plan.nodes), self.program.drafter.as_ref(), encodings)?;
        let cell = Cell::choose(cache, level, quantised);
        self.cache =
            Cache::new(&self.program.stores, (level, cell), self.block_size / self.program.spread.ranks, size.blocks)?
                .into();
        self.slots = Slots::new(&self.program.stores, size.slots)?.into();
        self.shelf = self.program.tower.as_ref().map(|tower| Shelf::new(tower, level, size.pictures)).transpose()?;
        Ok(())
    }

    pub(super) fn mover(&self) -> CpuMover {
        CpuMover { cache: self.cache.clone(), slots: self.slots.clone(), level: self.crew.level }
    }

    pub(super) fn run(&mut self, ready: &ReadyStep) -> Result<StepOutput> {
        if self.logits(ready.shape).is_some() {
            self.samplers.begin(&ready.step);
        }
        if !ready.step.timed {
            return self.run_step(ready);
        }
        let start = Instant::now();
        let (output, shared) = self.pool.tally(|| self.run_step(ready));
        let time = start.elapsed();
        tracing::debug!(
            "a step of {} tokens took {time:.2?}, with {} barriers and {:.2?} on one worker alone",
            ready.step.tokens.len(),
            shared.jobs,
            time.saturating_sub(shared.time),
        );
        output
    }

    /// Only [`Self::run`] calls it, whose `&mut self` keeps other steps away.
    fn run_step(&self, ReadyStep { step, shape, schedule }: &ReadyStep) -> Result<StepOutput> {
        let extent = Extent { rows: shape.rows, outputs: step.outputs() };
        let most = self.program.max_extent;
        if step.tokens.len() > extent.rows || extent.rows > most.rows || extent.outputs > most.outputs {
            return Err(Error::Fault(format!(
                "a step of {} tokens, as {extent:?}, exceeds {most:?}",
                step.tokens.len()
            )));
        }
        self.encode(step)?;
        let answers = self.crew.shards().index == 0;
        let logits = self.logits(*shape);
        let samples = logits.is_some();
        let tokens = if step.spans.iter().any(|span| span.pending) {
            self.crew.shards().broadcast(|| self.samplers.tokens(step))?
        } else {
            step.tokens.clone()
        };
        let frame = self.frame(step, tokens.clone(), shape.plan, extent);
        let timeline = Timeline(step.timed.then(Mutex::default));
        let head = schedule.ops.last().filter(|last| samples && frame.can_shortlist(last.node));

        self.run_phases(&frame, schedule, schedule.ops.len() - usize::from(head.is_some()), &timeline)?;
        let masks = if samples { self.masks.borrow_mut().wait(step) } else { StepMasks::default() };
        let mut spans = match (logits, head) {
            (Some(logits), Some(head)) => timeline.time(head.segment, || {
                // SAFETY: every op before has ended, and no other step runs.
                unsafe { frame.sample_from_shortlists(&self.pool, logits, head.node) }
            }),
            // SAFETY: as above.
            (Some(logits), None) => unsafe { frame.sample(&self.pool, logits, &masks) },
            (None, _) if answers => frame.pooled(),
            (None, _) => Vec::new(),
        };
        self.draft(step, &tokens, &mut spans)?;
        Ok(StepOutput { spans, timeline: timeline.finish() })
    }

    /// Runs a step's passes through the tower.
    fn encode(&self, step: &Step) -> Result<()> {
        let no_spans = Step::default();
        for pass in &self.program.passes(&step.encodes) {
            let frame =
                Frame { pass: Some(pass), ..self.frame(&no_spans, Vec::new(), pass.shape().plan, pass.extent()) };
            // SAFETY: these ops run one at a time, before all others of the step.
            pass.nodes.clone().try_for_each(|node| unsafe { frame.run(&self.pool, node) })?;
        }
        Ok(())
    }

    /// What this rank samples from, if anything.
    fn logits(&self, shape: Shape) -> Option<LogitRows> {
        self.program.plan(shape.plan).logits().filter(|_| self.crew.shards().index == 0)
    }

    pub(super) fn read(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
        let step = Step::default();
        let frame = self.frame(&step, Vec::new(), plan, extent);
        // SAFETY: `&mut self` keeps steps away.
        unsafe { frame.materialise(&self.pool, value) }?;
        Ok(match self.program.plan(plan).value(value).element {
            Element::Float | Element::Wide => frame.values.all(value).to_vec(),
            Element::Index => frame.values.all::<i32>(value).iter().map(|&index| index as f32).collect(),
            Element::Count => frame.values.all::<i64>(value).iter().map(|&count| count as f32).collect(),
        })
    }

    /// Runs the first `ops` of the schedule.
    fn run_phases(&self, frame: &Frame<'_>, schedule: &Schedule, ops: usize, timeline: &Timeline) -> Result<()> {
        let report = |segment, time| timeline.note(segment, time);
        let mut warming = Warming::new(&self.crew.warmer, &report);
        let mut prefetches = schedule.prefetches.iter().peekable();
        for phase in schedule.ops[..ops].chunk_by(|a, b| a.phase == b.phase) {
            while let Some(prefetch) = prefetches.next_if(|prefetch| prefetch.phase <= phase[0].phase) {
                let bytes = self.weights.matrix(prefetch.weight).bytes(0);
                warming.start(prefetch.weight, prefetch.segment, &bytes[..prefetch.bytes.min(bytes.len())]);
            }
            for Factors { weight, .. } in phase.iter().filter_map(|op| frame.op(op.node).factors()) {
                warming.stop(|warmed| warmed == weight);
            }
            self.run_phase(frame, phase, timeline)?;
        }
        Ok(())
    }

    /// Ops that work row by row run side by side, as one job. Any other is large enough to have all workers in turn.
    fn run_phase(&self, frame: &Frame<'_>, phase: &[Scheduled], timeline: &Timeline) -> Result<()> {
        let together = || phase.iter().map(|op| Some((op, frame.row_work(op.node)?))).collect::<Option<Vec<_>>>();
        let Some(mut ops) = (phase.len() > 1).then(together).flatten() else {
            // SAFETY: these ops run one at a time, after all of the phase before.
            let run = |op: &Scheduled| timeline.time(op.segment, || unsafe { frame.run(&self.pool, op.node) });
            return phase.iter().try_for_each(run);
        };
        // Tasks take turns among the ops, so that neighbouring workers start on different streams. The op with the
        // costliest items starts first, and is still running when a helper arrives for the other.
        ops.sort_by_key(|(_, work)| work.grain);
        let shares = ops.iter().map(|(_, work)| work.items.div_ceil(work.grain)).min().unwrap_or(1);
        let shares = shares.clamp(1, 2 * self.pool.workers());
        self.pool.each(shares * ops.len(), &|task| {
            let (op, work) = &ops[task % ops.len()];
            let share = task / ops.len();
            let items = share * work.items / shares..(share + 1) * work.items / shares;
            // SAFETY: no event orders the ops of a phase, so in a checked plan they do not conflict; and each task has
            // items of its own.
            timeline.time(op.segment, || unsafe { frame.run_rows(op.node, items) });
        });
        Ok(())
    }

    fn frame<'a>(&'a self, step: &'a Step, tokens: Vec<TokenId>, plan: PlanId, extent: Extent) -> Frame<'a> {
        Frame {
            crew: &self.crew,
            program: &self.program,
            weights: &self.weights,
            cache: &self.cache,
            slots: &self.slots,
            shelf: self.shelf.as_ref(),
            pass: None,
            prepared: &self.prepared,
            shortcuts: &self.shortcuts[plan.index()],
            values: Values { arena: &self.arena, plan: self.program.plan(plan), extent },
            samplers: &self.samplers,
            adapted: Adapted::new(step),
            step,
            inputs: Inputs::new(
                &self.pool,
                step,
                tokens,
                &self.program,
                &self.program.plan(plan).rope,
                self.block_size,
            ),
        }
    }
}

/// When each segment ran, if the step is timed.
struct Timeline(Option<Mutex<BTreeMap<SegmentId, Range<Instant>>>>);

impl Timeline {
    fn time<T>(&self, segment: SegmentId, work: impl FnOnce() -> T) -> T {
        let start = self.0.as_ref().map(|_| Instant::now());
        let result = work();
        start.inspect(|&start| self.note(segment, start..Instant::now()));
        result
    }

    fn note(&self, segment: SegmentId, time: Range<Instant>) {
        if let Some(segments) = &self.0 {
            let mut segments = segments.lock().unwrap_or_else(PoisonError::into_inner);
            let known = segments.entry(segment).or_insert(time.clone());
            *known = known.start.min(time.start)..known.end.max(time.end);
        }
    }

    fn finish(self) -> Vec<(SegmentId, Range<Instant>)> {
        self.0.into_iter().flat_map(|segments| segments.into_inner().unwrap_or_else(PoisonError::into_inner)).collect()
    }
}
