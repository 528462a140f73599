//! Brings one rank up on its arbiter: the device, its stream actors and Prefetcher, the weights, the KV pool and the
//! recordings. At each stage where ranks must agree, they all wait for one another, on every host.

mod wiring;

use std::sync::Arc;

use indicatif::ProgressBar;
use jumar_actors::stream::{self, StreamJob};
use jumar_actors::{Routes, prefetcher};
use jumar_devices::{
    CacheSize, Capabilities, Device, Memory, Program, Rank, Store, StorePart, Stream, Tensor, WeightSource,
};

use self::wiring::{Wiring, completion};
use super::porter::Porter;
use super::sizing::{self, Capacity, Pools};
use super::switchboard::Switchboard;
use super::transfer;
use crate::Result;

/// What one rank is to run.
pub(super) struct Assignment {
    pub(super) rank: Rank,
    pub(super) program: Arc<Program>,
    /// See [`Compiler::whole`](crate::compile::Compiler::whole).
    pub(super) whole: Arc<Program>,
    pub(super) routes: Routes,
    /// The model's own limit on a sequence's tokens.
    pub(super) context: usize,
    /// The model's stores and the rank's parts of them, if they are ever moved.
    pub(super) movable: Option<(Vec<Store>, Vec<StorePart>)>,
    source: Arc<dyn WeightSource>,
    /// By weight, in bytes.
    sizes: Vec<usize>,
    /// The same without the vision tower, in case there is no room for that.
    text_only: Option<Box<Assignment>>,
}

/// A rank that can take steps.
pub(super) struct Ready {
    pub(super) rank: Rank,
    pub(super) program: Arc<Program>,
    pub(super) whole: Arc<Program>,
    pub(super) weight_bytes: usize,
    /// Less the recordings that failed on any rank.
    pub(super) routes: Routes,
    pub(super) capacity: Capacity,
    pub(super) porter: Option<Arc<Porter>>,
}

impl Assignment {
    /// Finds every tensor in the checkpoint, so that a missing or misshapen one is named before anything is loaded.
    pub(super) fn new(
        rank: Rank,
        program: Program,
        whole: Arc<Program>,
        routes: Routes,
        source: Arc<dyn WeightSource>,
        context: usize,
        device: &Capabilities,
    ) -> Result<Self> {
        let encoding = |part: &Tensor| Ok(source.encoding(&part.stored(0..part.rows.len()))?);
        let sizes = program.weights.iter().map(|weight| sizing::weight_bytes(weight, device, encoding));
        let sizes = sizes.collect::<Result<_>>()?;
        Ok(Self {
            rank,
            program: Arc::new(program),
            whole,
            routes,
            context,
            movable: None,
            source,
            sizes,
            text_only: None,
        })
    }

    /// With what to run instead if the vision tower does not fit.
    pub(super) fn or(self, text_only: Self) -> Self {
        Self { text_only: Some(Box::new(text_only)), ..self }
    }

    /// What the ranks agree to run, now that each knows its `memory`.
    fn settle(mut self, board: &Switchboard, memory: Memory) -> Result<Self> {
        let Some(text_only) = self.text_only.take() else { return Ok(self) };
        let model = (self.weight_bytes(), self.context);
        let fits = sizing::affords_tower(&board.settings, &self.program, model, memory, board.backend.capabilities());
        if !board.gather("the vision tower", self.rank, &fits)?.contains(&false) {
            return Ok(self);
        }
        if board.topology.local_index(self.rank) == 0 {
            tracing::warn!("The model serves text only. {}", sizing::NO_ROOM_FOR_TOWER);
        }
        Ok(*text_only)
    }

    pub(super) fn weight_bytes(&self) -> usize {
        self.sizes.iter().sum()
    }

    pub(super) async fn start(self, board: Arc<Switchboard>, progress: ProgressBar) -> Result<Ready> {
        let device = board.backend.open(self.rank, &*board)?;
        self.settle(&board, device.memory()?)?.load(board, device, progress).await
    }

    async fn load(self, board: Arc<Switchboard>, mut device: Box<dyn Device>, progress: ProgressBar) -> Result<Ready> {
        let rank = self.rank;
        let program = self.program.clone();
        let capabilities = board.backend.capabilities();
        let block_size = sizing::block_size(&board.settings, capabilities, &self.whole);
        let weight_bytes = self.weight_bytes();
        sizing::check_fit(weight_bytes, &program, device.memory()?, capabilities)?;
        device.install(program.clone(), block_size, completion(&board, rank, &program))?;

        let (done, next_done) = flume::unbounded();
        let wiring = Wiring::start(&self, &board, device, done, progress)?;
        let main_stream = wiring.streams[Stream::Main as usize].clone();
        board.enrol(rank, main_stream.clone());
        let next_done = || async { next_done.recv_async().await.expect("the wiring holds the sender") };
        wiring.prefetcher.send(prefetcher::Message::Load);
        next_done().await?;

        // Ranks may share their memory, so none measures it before all have loaded.
        board.gather("the end of loading", rank, &())?;
        let memory = wiring.device.borrow().memory()?;
        let pools = sizing::pools(&board.settings, &program, block_size, self.context, memory, capabilities)?;
        let pools = board.gather("the KV pool", rank, &pools)?.into_iter().fold(pools, Pools::common);
        let mut capacity =
            Capacity::new(&*board.backend, &board.settings, block_size, pools, self.context, board.served.len())?;
        wiring.device.borrow_mut().allocate_cache(CacheSize {
            blocks: pools.blocks,
            slots: pools.slots.total(),
            max_length: capacity.max_model_len,
            pictures: capacity.picture_room,
        })?;

        // Before the recordings, which may use up the device's streams.
        let mut porter = None;
        if let Some((stores, parts)) = self.movable {
            let mover = wiring.device.borrow_mut().mover()?;
            transfer::enrol(&board, rank, mover.types())?;
            capacity.tier = sizing::tier_size(&board.settings, &stores, block_size, capabilities.footprint);
            porter = Some(Arc::new(Porter::start(&board, rank, mover, stores, &parts)?));
        }

        let mut routes = self.routes;
        for (number, shape) in routes.recordings().into_iter().enumerate() {
            main_stream.send(stream::Message::Job(StreamJob::Record(shape)));
            let outcome = next_done().await;
            if let Err(error) = &outcome {
                let kind = if shape.decode { "decode steps" } else { "steps with prefill" };
                tracing::warn!("{kind} of up to {} tokens run uncaptured on {rank}: {error}", shape.rows);
            }
            // After each, because HCCL sets up links while it is captured, and needs all ranks at the same bucket.
            if board.gather(&format!("recording {number}"), rank, &outcome.is_err())?.contains(&true) {
                routes.forget(shape);
                wiring.device.borrow_mut().forget_recording(shape);
            }
        }
        Ok(Ready { rank, program, whole: self.whole, weight_bytes, routes, capacity, porter })
    }
}
