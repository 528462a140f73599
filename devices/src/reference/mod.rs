//! A device that is slow and obviously right, to hold the real ones to.
//!
//! It runs each segment the moment that it is submitted, in f32, in an arena laid out as the plan says and filled
//! with NaN before every step. So a plan whose values overlap wrongly, or a walk in a wrong order, changes its results.

mod adapters;
mod drafts;
mod exchange;
mod mover;
mod ops;
mod pictures;
mod recurrent;
mod weights;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use self::exchange::Exchange;
use self::mover::ReferenceMover;
use self::ops::{Context, State};
pub use self::weights::MemoryWeights;
#[cfg(test)]
pub(crate) use self::weights::random_blocks;
use crate::sampling::{MaskInbox, Samplers, SpanMasks};
use crate::{
    Backend, CacheSize, Capabilities, Command, Completion, Device, Error, Extent, Fusions, Memory, PlanId, Program,
    Rank, Rendezvous, Result, SegmentId, Shape, Step, StepOutput, Topology, ValueId, WeightId, WeightSource,
};

/// The back end of the reference devices.
pub struct Reference {
    capabilities: Capabilities,
    exchange: Arc<Exchange>,
}

impl Reference {
    /// A back end whose ranks, each on a thread of its own, meet in memory.
    pub fn new(topology: &Topology) -> Self {
        let capabilities = Capabilities {
            float_bytes: size_of::<f32>(),
            alignment: size_of::<i64>(),
            guard_bytes: 0,
            fusions: Fusions::ALL,
            cache_bytes: 1 << 20,
            side_streams_pay: false,
            fixed_shapes: false,
            piece_budget: None,
            chains_steps: topology.shards == 1,
            block_size: 16,
            block_numbers: None,
            step_tokens: 256,
            ..crate::cpu::capabilities(crate::CacheType::Auto)
        };
        Self { capabilities, exchange: Arc::new(Exchange::new(topology.clone())) }
    }
}

impl Backend for Reference {
    fn describe(&self) -> String {
        "the reference device".to_owned()
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn open(&self, rank: Rank, _: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        let (to_inbox, inbox) = MaskInbox::open();
        Ok(Box::new(ReferenceDevice {
            rank,
            exchange: self.exchange.clone(),
            installed: None,
            state: State::default(),
            samplers: Samplers::default(),
            to_inbox,
            inbox,
            step: None,
            recording: None,
            recordings: BTreeMap::new(),
        }))
    }

    fn abort(&self) {
        self.exchange.abort();
    }
}

struct ReferenceDevice {
    rank: Rank,
    exchange: Arc<Exchange>,
    installed: Option<(Arc<Program>, Completion)>,
    state: State,
    samplers: Samplers,
    to_inbox: mpsc::Sender<SpanMasks>,
    inbox: MaskInbox,
    step: Option<(Arc<Step>, Shape)>,
    recording: Option<Shape>,
    recordings: BTreeMap<Shape, Vec<SegmentId>>,
}

fn out_of_order() -> Error {
    Error::Fault("the reference device was called out of order".to_owned())
}

impl ReferenceDevice {
    fn context(&mut self) -> Result<Context<'_>> {
        let (program, _) = self.installed.as_ref().ok_or_else(out_of_order)?;
        let (step, shape) = self.step.as_ref().ok_or_else(out_of_order)?;
        Ok(Context {
            state: &mut self.state,
            program,
            plan: program.plan(shape.plan),
            step,
            samplers: &self.samplers,
            extent: Extent { rows: shape.rows, outputs: step.outputs() },
            rank: self.rank,
            exchange: &self.exchange,
            pass: None,
        })
    }

    fn run(&mut self, segment: SegmentId) -> Result<()> {
        let mut context = self.context()?;
        let nodes = context.plan.nodes_of(segment);
        nodes.iter().try_for_each(|node| context.run(&node.op))
    }

    /// Runs the step's passes through the tower.
    fn encode(&mut self) -> Result<()> {
        let Context { program, step, state, samplers, rank, exchange, .. } = self.context()?;
        for pass in &program.passes(&step.encodes) {
            let plan = program.plan(pass.shape().plan);
            let extent = pass.extent();
            let mut context =
                Context { state, program, plan, step, samplers, extent, rank, exchange, pass: Some(pass) };
            plan.nodes[pass.nodes.clone()].iter().try_for_each(|node| context.run(&node.op))?;
            state.clear_arena();
        }
        Ok(())
    }

    fn results(&mut self) -> Result<StepOutput> {
        let (step, _) = self.step.as_ref().ok_or_else(out_of_order)?;
        // Masks come on this very thread, so it is no use to wait for them.
        let masks = self.inbox.take(step);
        let context = self.context()?;
        if context.rank.shard != 0 {
            return Ok(StepOutput::default());
        }
        let spans = if let Some(logits) = context.plan.logits() {
            let mut rows = context.read(logits.value);
            context.samplers.sample_all(context.step, &masks, rows.iter_mut().map(|row| &mut row[..logits.vocabulary]))
        } else if let Some(pooled) = context.plan.pooled() {
            context.step.deal_pooled(context.read(pooled).into_iter())
        } else {
            Vec::new()
        };
        Ok(StepOutput { spans, timeline: Vec::new() })
    }
}

impl Device for ReferenceDevice {
    fn memory(&self) -> Result<Memory> {
        // The cache is a map that grows with use, so any modest figure is as true as another.
        Ok(Memory { free: 1 << 30, total: 1 << 30 })
    }

    fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()> {
        self.state = State::new(&program, block_size);
        self.installed = Some((program, completion));
        Ok(())
    }

    fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()> {
        let (program, _) = self.installed.as_ref().ok_or_else(out_of_order)?;
        self.state.weights[weight.index()] = program.weights[weight.index()].to_f32(source)?;
        Ok(())
    }

    fn allocate_cache(&mut self, _: CacheSize) -> Result<()> {
        Ok(())
    }

    fn mover(&mut self) -> Result<Box<dyn crate::Mover>> {
        let (program, _) = self.installed.as_ref().ok_or_else(out_of_order)?;
        let State { stores, block_size, .. } = &self.state;
        Ok(Box::new(ReferenceMover { stores: stores.clone(), program: program.clone(), block_size: *block_size }))
    }

    fn submit(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Begin { step, shape } => {
                self.state.clear_arena();
                self.samplers.begin(&step);
                self.step = Some((step, shape));
                self.encode()?;
            }
            Command::Masks(masks) => _ = self.to_inbox.send(masks),
            Command::Run(segment) => match self.recording {
                Some(shape) => self.recordings.entry(shape).or_default().push(segment),
                None => self.run(segment)?,
            },
            Command::Prefetch { .. } | Command::Record { .. } | Command::Wait { .. } => {}
            Command::Replay(shape) => {
                let segments = self.recordings.get(&shape).ok_or_else(out_of_order)?.clone();
                for segment in segments {
                    self.run(segment)?;
                }
            }
            Command::End => {
                let output = self.results().and_then(|output| self.draft(output));
                let (_, completion) = self.installed.as_ref().ok_or_else(out_of_order)?;
                completion(output);
            }
            Command::BeginRecording(shape) => {
                self.recordings.insert(shape, Vec::new());
                self.recording = Some(shape);
            }
            Command::EndRecording => self.recording = None,
        }
        Ok(())
    }

    fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
        let (program, _) = self.installed.as_ref().ok_or_else(out_of_order)?;
        Ok(self.state.arena[ops::place(program.plan(plan), value, extent)].to_vec())
    }
}
