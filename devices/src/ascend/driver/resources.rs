//! What the ops run on, and the work that is the same in a step and in a recording.

use std::sync::Arc;

use super::misplaced;
use crate::ascend::Shared;
use crate::ascend::adapters::Adapters;
use crate::ascend::angles::Angles;
use crate::ascend::attention::{self, Attention};
use crate::ascend::batch::Batch;
use crate::ascend::cache::Cache;
use crate::ascend::cann::{self, Communicator, Event, Pinned, Queue, Tensor};
use crate::ascend::feed::Feed;
use crate::ascend::guesswork::Guesswork;
use crate::ascend::inputs::{Inputs, Vector};
use crate::ascend::math::Math;
use crate::ascend::model::Model;
use crate::ascend::ops::Launcher;
use crate::ascend::pictures::{Shelf, Staged};
use crate::ascend::pooled::Pooled;
use crate::ascend::recurrent::{Recurrent, Sizes};
use crate::ascend::settling::Settling;
use crate::ascend::suspects::Suspects;
use crate::ascend::watcher::Slot;
use crate::ascend::weights::Uploader;
use crate::{CacheSize, Command, Error, Extent, Group, Plan, Purpose, Rank, Result, Shape, Step, Stream, WeightId};

pub struct Resources {
    groups: Vec<(Group, Communicator)>,
    pub attention: Option<Box<dyn Attention>>,
    /// Whether this is the rank that gives a step's results.
    pub answers: bool,
    pub cache: Cache,
    /// If the program has recurrent state.
    pub recurrent: Option<Recurrent>,
    /// If it has room for adapters.
    pub adapters: Option<Adapters>,
    /// If the program has a tower.
    shelf: Option<Shelf>,
    pub suspects: Arc<Suspects>,
    /// If the program has a drafter, and a mover has been made.
    pub settling: Option<Arc<Settling>>,
    pub inputs: Inputs,
    feed: Feed,
    /// For each of the program's ropes.
    angles: Vec<Angles>,
    pub model: Model,
    events: Vec<Event>,
    /// The end of the latest step's ops.
    pub latest_step: Event,
    /// For giving recorded attention calls their lengths.
    pub updates: cann::Stream,
    /// By [`Stream`].
    queues: [Queue; 3],
}

impl Resources {
    pub fn new(
        shared: &Shared,
        model: Model,
        groups: Vec<(Group, Communicator)>,
        uploader: &mut Uploader,
        rank: Rank,
        size: CacheSize,
    ) -> Result<Self> {
        let context = &uploader.context();
        let cache = Cache::new(&model, uploader, size.blocks)?;
        let recurrent = Sizes::of(&model.program)?.map(|sizes| Recurrent::new(&model, sizes, uploader, size.slots));
        let inputs = Inputs::new(&model, uploader, size, rank)?;
        let angles = Angles::all(&model, uploader, inputs.max_length)?;
        let attention = model.needs.attends.then(|| attention::new(shared, &model, &inputs, uploader)).transpose()?;
        let shelf =
            model.program.tower.as_ref().map(|tower| Shelf::new(shared, &model, tower, uploader, size.pictures));
        let shelf = shelf.transpose()?;
        let mut resources = Self {
            groups,
            attention,
            answers: rank.shard == 0,
            cache,
            recurrent: recurrent.transpose()?,
            adapters: Adapters::new(&model, uploader)?,
            shelf,
            suspects: shared.suspects(rank),
            settling: None,
            inputs,
            feed: Feed::new(&model, uploader)?,
            angles,
            events: (0..model.program.events()).map(|_| Event::new(context)).collect::<Result<_>>()?,
            model,
            latest_step: Event::new(context)?,
            updates: cann::Stream::new(context)?,
            queues: [Queue::new(context)?, Queue::new(context)?, Queue::new(context)?],
        };
        // No recording runs the tower or composed attention, so nothing else would grow the scratch before a step does.
        let program = &resources.model.program;
        let for_attention = resources.attention.as_ref().map_or(0, |attention| attention.scratch_bytes(program));
        let scratch = Shelf::scratch_bytes(program).max(for_attention);
        resources.main_queue().workspace(scratch)?;
        resources.main().record(&resources.latest_step)?;
        Ok(resources)
    }

    pub fn main(&self) -> &cann::Stream {
        self.stream(Stream::Main)
    }

    pub fn main_queue(&mut self) -> &mut Queue {
        &mut self.queues[Stream::Main as usize]
    }

    pub fn stream(&self, stream: Stream) -> &cann::Stream {
        &self.queues[stream as usize].stream
    }

    pub fn streams(&self) -> impl Iterator<Item = &cann::Stream> {
        self.queues.iter().map(|queue| &queue.stream).chain([&self.updates])
    }

    pub fn new_slot(&self) -> Result<Slot> {
        let context = self.main().context();
        let program = &self.model.program;
        let largest = |plan| Some(self.model.value(plan, Plan::pooled(plan)?, program.max_extent));
        let pooled = program.plans.iter().find_map(largest).filter(|_| self.answers);
        Ok(Slot {
            inputs: Pinned::new(context, self.inputs.bytes())?,
            mask: Pinned::new(context, 0)?,
            pictures: Pinned::new(context, 0)?,
            lists: self.recurrent.as_ref().map(|states| Pinned::new(context, states.list_bytes())).transpose()?,
            adapters: self.adapters.as_ref().map(|slots| Pinned::new(context, slots.host_bytes())).transpose()?,
            pooled: pooled.map(|largest| Pooled::new(context, largest, self.model.dtype)).transpose()?,
            guesswork: program.drafter.as_ref().map(|_| Guesswork::new(context)).transpose()?,
            computed: Event::new(context)?,
            sampled: (self.model.chained && self.answers).then(|| Event::gate(context)).transpose()?,
        })
    }

    pub fn check(&self, shape: Shape, step: &Step) -> Result<()> {
        let limit = self.model.program.max_extent;
        let tokens = step.tokens.len();
        let outputs = step.outputs();
        if tokens <= shape.rows && shape.rows <= limit.rows && outputs <= limit.outputs {
            return Ok(());
        }
        Err(Error::Fault(format!("{tokens} tokens and {outputs} outputs do not fit {shape:?} within {limit:?}")))
    }

    /// Where this rank finds the logits that it samples from, with as many rows as any step has.
    pub fn logits(&self, shape: Shape) -> Option<Tensor> {
        let program = &self.model.program;
        let plan = program.plan(shape.plan);
        plan.logits().filter(|_| self.answers).map(|logits| self.model.value(plan, logits.value, program.max_extent))
    }

    pub fn launcher<'a>(&'a mut self, stream: Stream, batch: &'a Batch, extent: Extent) -> Launcher<'a> {
        Launcher {
            model: &self.model,
            cache: &self.cache,
            recurrent: self.recurrent.as_ref(),
            adapters: self.adapters.as_ref(),
            shelf: self.shelf.as_ref(),
            inputs: &self.inputs,
            feed: &self.feed,
            angles: Angles::of(&self.angles, self.model.program.plan(batch.shape.plan)),
            attention: self.attention.as_deref_mut(),
            groups: &self.groups,
            queue: &mut self.queues[stream as usize],
            batch,
            extent,
            captured: None,
        }
    }

    /// Decides how the recurrent ops will run a step, or the recording of a step without spans.
    pub fn schedule(&mut self, step: &Step, shape: Shape) -> Result<()> {
        self.recurrent.as_mut().map_or(Ok(()), |recurrent| recurrent.schedule(step, shape))
    }

    /// Queues what comes before a plan's first op.
    pub fn open_plan(&mut self, shape: Shape) -> Result<()> {
        if shape.rows == 0 {
            return Ok(());
        }
        let queue = &mut self.queues[Stream::Main as usize];
        queue.recycle();
        let shards = self.groups.iter().find(|(group, _)| *group == Group::Shards).map(|(_, ranks)| ranks);
        self.feed.look_up(&self.model, &self.inputs, shards, queue, shape.rows)?;
        let positions = self.inputs.vector(Vector::Positions, shape.rows);
        let plan = self.model.program.plan(shape.plan);
        let angles = Angles::of(&self.angles, plan);
        // The offsets belong to a step's own rows. A drafter sees no pictures, and goes by the positions in the cache.
        let shelf = self.shelf.as_ref().filter(|_| !matches!(plan.purpose, Purpose::Draft | Purpose::Follow));
        let offsets = shelf.map(|shelf| shelf.sights(shape.rows).offsets);
        angles.map_or(Ok(()), |angles| angles.look_up(&mut Math::new(queue, self.model.family), positions, offsets))
    }

    /// Queues the copy of what pictures mean for a step's rows, and its passes through the tower.
    ///
    /// # Safety
    /// `host` must be left alone until the stream has passed this point.
    pub unsafe fn see(&mut self, step: &Step, shape: Shape, host: &mut Pinned) -> Result<()> {
        let Some(shelf) = &self.shelf else { return Ok(()) };
        let program = self.model.program.clone();
        let passes = program.passes(&step.encodes);
        shelf.check(step, &passes)?;
        // SAFETY: the caller's promise.
        let mut staged = unsafe { Staged::new(host, shape.rows, &passes) }?;
        shelf.upload_sights(step, shape.rows, &mut staged, self.main())?;
        for pass in &passes {
            let batch = Batch::new(&Step::default(), pass.shape());
            self.launcher(Stream::Main, &batch, pass.extent()).run_pass(pass, &mut staged)?;
        }
        Ok(())
    }

    /// Queues a command that runs no op.
    pub fn order(&self, command: Command) -> Result<()> {
        match command {
            Command::Record { stream, event } => self.stream(stream).record(&self.events[event.index()]),
            Command::Wait { stream, event } => self.stream(stream).wait(&self.events[event.index()]),
            Command::Prefetch { weight, bytes, .. } => self.prefetch(weight, bytes),
            command => Err(misplaced(&command)),
        }
    }

    fn prefetch(&self, weight: WeightId, mut bytes: usize) -> Result<()> {
        for matrix in self.model.weight(weight)?.matrices.iter().filter(|_| self.model.family.cache_bytes > 0) {
            let tensor = matrix.weight.tensor;
            let share = bytes.min(tensor.bytes());
            if share > 0 {
                self.stream(Stream::Prefetch).prefetch(tensor.address, share)?;
            }
            bytes -= share;
        }
        Ok(())
    }
}
