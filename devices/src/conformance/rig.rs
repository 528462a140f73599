//! Drives one device step by step, without actors.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::steps::long_position;
use crate::sampling::SpanMasks;
use crate::{
    CacheSize, Command, Device, Error, Extent, Op, PlanId, Program, Result, SegmentId, Shape, Step, StepOutput, Stream,
    ValueId, WeightId, WeightSource,
};

/// Far above any step that a check runs, even on an emulated processor.
const PATIENCE: Duration = Duration::from_secs(300);

/// A device with a program loaded, for checks, benchmarks and calibration.
pub struct Rig {
    device: Box<dyn Device>,
    program: Arc<Program>,
    results: mpsc::Receiver<Result<StepOutput>>,
}

impl Rig {
    /// How many slots it has, if the program keeps states.
    pub const SLOTS: usize = 12;

    /// Installs `program`, loads its weights, and allocates a pool that one sequence may fill.
    pub fn new(
        device: Box<dyn Device>,
        program: Program,
        source: &dyn WeightSource,
        block_size: usize,
        blocks: usize,
    ) -> Result<Self> {
        Self::with_weights(device, program, (source, |_| true), block_size, blocks)
    }

    /// The same, with only the weights that are `wanted`.
    pub(crate) fn with_weights(
        mut device: Box<dyn Device>,
        program: Program,
        (source, wanted): (&dyn WeightSource, impl Fn(WeightId) -> bool),
        block_size: usize,
        blocks: usize,
    ) -> Result<Self> {
        let program = Arc::new(program);
        let (sender, results) = mpsc::channel();
        device.install(program.clone(), block_size, Box::new(move |result| drop(sender.send(result))))?;
        let mut weights = (0..program.weights.len()).map(WeightId::new).filter(|&weight| wanted(weight));
        weights.try_for_each(|weight| device.load_weight(weight, source))?;
        let slots = if program.has_state() { Self::SLOTS } else { 0 };
        let max_length = (blocks * block_size).max(long_position(block_size) + 1);
        let pictures = program.tower.as_ref().map_or(0, |tower| tower.room);
        device.allocate_cache(CacheSize { blocks, slots, max_length, pictures })?;
        Ok(Self { device, program, results })
    }

    /// What it runs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// A way into its stores.
    pub fn mover(&mut self) -> Result<Box<dyn crate::Mover>> {
        self.device.mover()
    }

    /// Records a shape.
    pub fn record(&mut self, shape: Shape) -> Result<()> {
        self.device.submit(Command::BeginRecording(shape))?;
        self.walk(shape.plan, self.in_order(shape.plan))?;
        self.device.submit(Command::EndRecording)
    }

    /// Runs a step, by a replay or else by a walk, and waits for it.
    pub fn run(&mut self, step: Step, shape: Shape, replay: Option<Shape>) -> Result<StepOutput> {
        self.start(step, shape, replay)?;
        self.result(PATIENCE)
    }

    /// Runs a step by walking its segments in the given order, and waits for it.
    pub fn run_in_order(&mut self, step: Step, shape: Shape, order: Vec<SegmentId>) -> Result<StepOutput> {
        self.device.submit(Command::Begin { step: Arc::new(step), shape })?;
        self.walk(shape.plan, order)?;
        self.device.submit(Command::End)?;
        self.result(PATIENCE)
    }

    /// Queues a step, as a replay or else as a walk.
    pub fn start(&mut self, step: Step, shape: Shape, replay: Option<Shape>) -> Result<()> {
        self.device.submit(Command::Begin { step: Arc::new(step), shape })?;
        match replay {
            Some(recording) => self.device.submit(Command::Replay(recording))?,
            None => self.walk(shape.plan, self.in_order(shape.plan))?,
        }
        self.device.submit(Command::End)
    }

    /// Hands over masks, for a step that has been queued or will be.
    pub fn send_masks(&mut self, masks: SpanMasks) -> Result<()> {
        self.device.submit(Command::Masks(masks))
    }

    /// Waits for the oldest step that was queued.
    pub fn result(&mut self, timeout: Duration) -> Result<StepOutput> {
        self.results.recv_timeout(timeout).map_err(|_| Error::Fault("a step never completed".to_owned()))?
    }

    /// The rows of a value after the last step.
    pub fn rows(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<Vec<f32>>> {
        let numbers = self.device.read_value(plan, value, extent)?;
        let value = self.program.plan(plan).value(value);
        if numbers.len() != value.rows.count(extent) * value.width {
            return Err(Error::Fault(format!("the device gave {} numbers for {value:?}", numbers.len())));
        }
        Ok(numbers.chunks(value.width).map(<[f32]>::to_vec).collect())
    }

    fn in_order(&self, plan: PlanId) -> Vec<SegmentId> {
        (0..self.program.plan(plan).segments.len()).map(SegmentId::new).collect()
    }

    fn walk(&mut self, plan: PlanId, order: Vec<SegmentId>) -> Result<()> {
        let plan = self.program.plan(plan);
        for id in order {
            let segment = plan.segment(id);
            let stream = plan.segment(id).stream;
            segment.waits.iter().try_for_each(|&event| self.device.submit(Command::Wait { stream, event }))?;
            if stream != Stream::Prefetch {
                self.device.submit(Command::Run(id))?;
            }
            for node in plan.nodes_of(id) {
                if let Op::Prefetch { weight } = node.op {
                    self.device.submit(Command::Prefetch { segment: id, weight, bytes: 1 << 16 })?;
                }
            }
            segment.record.map_or(Ok(()), |event| self.device.submit(Command::Record { stream, event }))?;
        }
        Ok(())
    }
}
