//! One rank's NPU: its set-up, stage by stage, and its orderly end.

use std::sync::Arc;

use super::cache::Cache;
use super::cann::{Communicator, Context, Pinned};
use super::driver::{Driver, Loading};
use super::model::Model;
use super::sampling::Sampling;
use super::weights::{Cost, Loader, Uploader, widen};
use super::{PATIENCE, Shared, numa};
use crate::{
    CacheSize, Command, Completion, Device, Error, Extent, Footprint, Group, Memory, PlanId, Program, Rank, Rendezvous,
    Result, Shape, ValueId, WeightId, WeightSource,
};

/// A rank's device.
pub struct Npu {
    stage: Stage,
    shared: Arc<Shared>,
    rank: Rank,
    context: Arc<Context>,
}

enum Stage {
    Opened(Vec<(Group, Communicator)>),
    Loading(Box<Loading>),
    Serving(Box<Driver>),
    Failed,
}

fn out_of_order(call: &str) -> Error {
    Error::Fault(format!("the NPU is not at the stage of its set-up at which {call} can be called"))
}

impl Npu {
    /// Takes the rank's device for this thread and joins its groups.
    pub fn open(shared: Arc<Shared>, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Self> {
        let device = shared.topology.local_index(rank);
        numa::bind(shared.install, device, shared.options.bind);
        let context = shared.claims.open(shared.install, device)?;
        let groups = shared.topology.groups(rank).map(|group| {
            let first = shared.topology.members(rank, group).next().expect("a rank is in its groups");
            // Both ends of a pair of stages must come to the same name.
            let kind = if group == Group::Upstream { Group::Downstream } else { group };
            let name = format!("{kind:?} of {first}");
            let ranks = shared.topology.size(group);
            let on_vector_cores = group == Group::Shards && shared.hccl_aiv;
            Ok((group, Communicator::join(&context, &name, rank.within(group), ranks, on_vector_cores, rendezvous)?))
        });
        Ok(Self { stage: Stage::Opened(groups.collect::<Result<_>>()?), shared, rank, context })
    }
}

impl Device for Npu {
    fn memory(&self) -> Result<Memory> {
        let mut memory = self.context.memory()?;
        if let Stage::Loading(loading) = &self.stage {
            let model = &loading.model;
            let padding_tokens = Cache::padding_blocks(model) * model.cut.block_size;
            let padding = model.family.cache_bytes(&model.program, padding_tokens);
            let sampling = if self.rank.shard == 0 { Sampling::bytes(&self.shared, model) } else { 0 };
            let scratch = model.family.scratch_bytes(&model.program);
            // Workspaces, graphs, masks and the rope table: CANN tells their sizes only when they are made.
            memory.free = memory.free.saturating_sub(padding + scratch + sampling + (memory.total / 64).min(1 << 30));
        }
        Ok(memory)
    }

    fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()> {
        let Stage::Opened(groups) = &mut self.stage else { return Err(out_of_order("install")) };
        let uploader = Uploader::new(&self.context)?;
        let model = Model::new(&self.shared, &self.context, &uploader, program, block_size)?;
        let groups = std::mem::take(groups);
        self.stage = Stage::Loading(Box::new(Loading { uploader, model, groups, completion, cost: Cost::default() }));
        Ok(())
    }

    fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()> {
        let Stage::Loading(loading) = &mut self.stage else { return Err(out_of_order("load_weight")) };
        let Loading { uploader, model, cost, .. } = &mut **loading;
        let index = weight.index();
        let mut loader = Loader { shared: &self.shared, dtype: model.dtype, source, uploader, cost };
        model.weights[index] = Some(loader.load(&model.program.weights[index], model.needs.usage[index])?);
        Ok(())
    }

    fn allocate_cache(&mut self, size: CacheSize) -> Result<()> {
        let Stage::Loading(loading) = std::mem::replace(&mut self.stage, Stage::Failed) else {
            return Err(out_of_order("allocate_cache"));
        };
        if let Some(report) = loading.cost.report(self.shared.family.name).filter(|_| self.context.device() == 0) {
            tracing::warn!("{report}");
        }
        let size = CacheSize { blocks: size.blocks.saturating_mul(loading.model.cut.parts), ..size };
        let driver = Driver::new(&self.shared, *loading, self.rank, size)?;
        self.stage = Stage::Serving(Box::new(driver));
        Ok(())
    }

    fn mover(&mut self) -> Result<Box<dyn crate::Mover>> {
        let Stage::Serving(driver) = &mut self.stage else { return Err(out_of_order("mover")) };
        Ok(Box::new(driver.mover()?))
    }

    fn submit(&mut self, command: Command) -> Result<()> {
        let Stage::Serving(driver) = &mut self.stage else { return Err(out_of_order("submit")) };
        let cut = driver.model().cut;
        match command {
            Command::Begin { step, shape } => driver.submit(Command::Begin { step: cut.apply(step), shape }),
            other => driver.submit(other),
        }
    }

    fn forget_recording(&mut self, shape: Shape) {
        if let Stage::Serving(driver) = &mut self.stage {
            driver.forget_recording(shape);
        }
    }

    fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
        let Stage::Serving(driver) = &self.stage else { return Err(out_of_order("read_value")) };
        let model = driver.model();
        let stream = driver.main();
        let value = model.value(model.program.plan(plan), value, extent);
        let mut host = Pinned::new(&self.context, value.bytes())?;
        // SAFETY: `host` is used only after the stream has finished, and is never freed if it does not.
        let copied = unsafe { stream.download(value.address, host.bytes_mut()) };
        copied.and_then(|()| stream.finish(PATIENCE)).inspect_err(|_| self.context.abandon())?;
        Ok(widen(host.bytes(), model.dtype).collect())
    }
}
