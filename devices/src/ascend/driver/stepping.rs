//! A step between `Begin` and `End`: its inputs, its plan, and the hand-over to the watcher.

use std::sync::Arc;
use std::time::Instant;

use super::drafting::Drafter;
use super::recording::Recording;
use super::resources::Resources;
use crate::ascend::batch::Batch;
use crate::ascend::cann::Event;
use crate::ascend::watcher::{Flight, Slot, Timeline};
use crate::{Command, Extent, Result, Shape, Step, Stream};

pub struct Stepping {
    step: Arc<Step>,
    batch: Batch,
    extent: Extent,
    slot: Slot,
    /// Its plan is being handed over command by command.
    walked: bool,
    timeline: Option<Timeline>,
}

impl Stepping {
    pub fn new(step: Arc<Step>, shape: Shape, slot: Slot) -> Self {
        let extent = Extent { rows: shape.rows, outputs: step.outputs() };
        Self { batch: Batch::new(&step, shape), step, extent, slot, walked: false, timeline: None }
    }

    pub fn shape(&self) -> Shape {
        self.batch.shape
    }

    /// Queues what comes before the plan: the drafter's opening passes, and the copies of the step's inputs.
    pub fn upload(&mut self, resources: &mut Resources, drafter: Option<&mut Drafter>) -> Result<()> {
        let Self { step, batch, slot, .. } = self;
        for block in resources.suspects.taken_over(step, resources.model.cut.block_size) {
            resources.cache.zero(block, resources.main())?;
        }
        let sources = match drafter.zip(slot.guesswork.as_mut()) {
            Some((drafter, work)) => drafter.open(resources, step, batch.shape, work)?,
            None => Vec::new(),
        };
        // SAFETY: the slot is used again only when the watcher has seen this step end.
        unsafe {
            resources.inputs.upload(&resources.model, step, &sources, batch, &mut slot.inputs, resources.main())
        }?;
        // SAFETY: as above.
        unsafe { resources.see(step, batch.shape, &mut slot.pictures) }?;
        resources.schedule(step, batch.shape)?;
        if let Some((recurrent, host)) = resources.recurrent.as_ref().zip(slot.lists.as_mut()) {
            // SAFETY: as above.
            unsafe { recurrent.upload(host, resources.main()) }?;
        }
        if let Some(adapters) = &mut resources.adapters {
            adapters.seat(step, &resources.latest_step)?;
        }
        if let Some((adapters, host)) = resources.adapters.as_ref().zip(slot.adapters.as_mut()) {
            // SAFETY: as above.
            unsafe { adapters.upload(step, batch.shape.rows, host, resources.main()) }?;
        }
        let launcher = resources.launcher(Stream::Main, batch, self.extent);
        let Some(attention) = launcher.attention else { return Ok(()) };
        // SAFETY: as above.
        unsafe { attention.begin(step, batch, &mut slot.mask, &launcher.queue.stream) }
    }

    /// Queues the whole plan.
    pub fn replay(&self, resources: &mut Resources, recording: &Recording) -> Result<()> {
        recording.replay(resources, &self.batch, self.extent)?;
        recording.update(resources, &resources.latest_step)
    }

    /// Queues a part of the plan.
    pub fn walk(&mut self, resources: &mut Resources, command: Command) -> Result<()> {
        if !std::mem::replace(&mut self.walked, true) {
            if self.step.timed {
                let origin = timestamp(resources, Stream::Main)?;
                self.timeline = Some(Timeline { origin, queued: Instant::now(), segments: Vec::new() });
            }
            resources.open_plan(self.shape())?;
        }
        let Command::Run(segment) = command else { return resources.order(command) };
        let program = resources.model.program.clone();
        let plan = program.plan(self.shape().plan);
        let stream = plan.segment(segment).stream;
        let start = self.timeline.as_ref().map(|_| timestamp(resources, stream)).transpose()?;
        let mut launcher = resources.launcher(stream, &self.batch, self.extent);
        for node in plan.nodes_of(segment) {
            launcher.run(&node.op)?;
        }
        if let Some((timeline, start)) = self.timeline.as_mut().zip(start) {
            timeline.segments.push((segment, [start, timestamp(resources, stream)?]));
        }
        Ok(())
    }

    /// Queues what follows the plan.
    pub fn close(&mut self, resources: &mut Resources, drafter: Option<&mut Drafter>) -> Result<()> {
        let main = resources.main();
        let plan = resources.model.program.plan(self.shape().plan);
        if let Some((host, value)) = self.slot.pooled.as_mut().zip(plan.pooled()) {
            // SAFETY: the watcher reads the slot only after the event below.
            unsafe { host.fetch(main, resources.model.value(plan, value, self.extent)) }?;
        }
        let Slot { computed, sampled, guesswork, .. } = &mut self.slot;
        let hand_over = |resources: &Resources| {
            let main = resources.main();
            main.record(computed)?;
            main.record(&resources.latest_step)?;
            // What comes next needs the tokens, and overwrites the logits.
            sampled.as_ref().map_or(Ok(()), |sampled| main.wait(sampled).and_then(|()| main.reset(sampled)))
        };
        let Some((drafter, work)) = drafter.zip(guesswork.as_mut()) else { return hand_over(resources) };
        drafter.close(resources, work, hand_over)?;
        if resources.settling.is_some() { resources.main().record(&work.closed) } else { Ok(()) }
    }

    pub fn into_flight(self, resources: &Resources) -> Flight {
        let logits = resources.logits(self.shape());
        Flight {
            step: self.step,
            slot: self.slot,
            logits,
            timeline: self.timeline,
            settling: resources.settling.clone(),
        }
    }
}

fn timestamp(resources: &Resources, stream: Stream) -> Result<Event> {
    let event = Event::timed(resources.main().context())?;
    resources.stream(stream).record(&event)?;
    Ok(event)
}
