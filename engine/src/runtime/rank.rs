//! Brings one rank up on its arbiter: the device, its stream actors and Prefetcher, the weights, the KV pool and the
//! recordings. At each stage where ranks must agree, they all wait for one another, on every host.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use indicatif::ProgressBar;
use jumar_actors::Routes;
use jumar_actors::prefetcher::{self, Budget, Prefetcher};
use jumar_actors::shell::{self, Address, Mailbox};
use jumar_actors::stream::{self, StreamActor, StreamJob};
use jumar_devices::{
    CacheSize, Capabilities, Command, Completion, Device, Memory, Program, Rank, Store, StorePart, Stream, Tensor,
    WeightId, WeightSource,
};

use super::porter::Porter;
use super::sizing::{self, Capacity, Pools};
use super::switchboard::Switchboard;
use super::trace::Track;
use super::transfer;
use crate::{Error, Result};

/// Enough to keep a fast disk busy while the device repacks, and little enough to stay in a small page cache.
const READ_AHEAD_BYTES: usize = 512 << 20;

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

/// What the actors of one rank share. They all run on one thread.
struct Wiring {
    rank: Rank,
    board: Arc<Switchboard>,
    device: RefCell<Box<dyn Device>>,
    /// By [`Stream`].
    streams: [Address<StreamActor>; 3],
    prefetcher: Address<Prefetcher>,
    /// Tells the start that the weights are loaded, or how a recording went.
    done: flume::Sender<jumar_devices::Result<()>>,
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
        let wiring = self.start_actors(&board, device, done, progress)?;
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

    fn start_actors(
        &self,
        board: &Arc<Switchboard>,
        device: Box<dyn Device>,
        done: flume::Sender<jumar_devices::Result<()>>,
        progress: ProgressBar,
    ) -> Result<Rc<Wiring>> {
        let streams = Stream::ALL.map(|_| shell::address());
        let (prefetcher, prefetcher_mailbox) = shell::address();
        let wiring = Rc::new(Wiring {
            rank: self.rank,
            board: board.clone(),
            device: RefCell::new(device),
            streams: streams.each_ref().map(|(address, _)| address.clone()),
            prefetcher,
            done,
        });
        for (stream, (_, mailbox)) in Stream::ALL.into_iter().zip(streams) {
            let actor = StreamActor::new(stream, self.program.clone());
            let wiring = wiring.clone();
            mailbox.start(actor, board.host(self.rank, Track::StreamActor(stream)), move |effect| match effect {
                stream::Effect::Submit(command) => wiring.submit(command),
                stream::Effect::Tell(peer, message) => wiring.streams[peer as usize].send(message),
                stream::Effect::Announce(walk) => wiring.prefetcher.send(prefetcher::Message::Walk(walk)),
            });
        }
        self.start_prefetcher(wiring.clone(), prefetcher_mailbox, progress)?;
        Ok(wiring)
    }

    fn start_prefetcher(&self, wiring: Rc<Wiring>, mailbox: Mailbox<Prefetcher>, progress: ProgressBar) -> Result<()> {
        let execution = &wiring.board.settings.execution;
        let capabilities = wiring.board.backend.capabilities();
        let budget = Budget {
            // The rest of the cache is left to the activations and the KV blocks that the step is reading meanwhile.
            cache_bytes: execution.prefetch_bytes.unwrap_or(capabilities.cache_bytes / 8),
            max_rows: execution.prefetch_max_tokens,
            read_ahead_bytes: READ_AHEAD_BYTES,
        };
        let actor = Prefetcher::new(&self.program, self.sizes.clone(), budget);
        let mut loading = Some((self.start_reader(wiring.prefetcher.clone())?, self.source.clone()));
        mailbox.start(actor, wiring.board.host(self.rank, Track::Prefetcher), move |effect| match (effect, &loading) {
            (prefetcher::Effect::Warm(walk, warming), _) => {
                wiring.streams[Stream::Prefetch as usize].send(stream::Message::Warm(walk, warming));
            }
            (prefetcher::Effect::PageIn(weight), Some((reader, _))) => _ = reader.send(weight),
            (prefetcher::Effect::Repack(weight), Some((_, source))) => wiring.repack(weight, &**source),
            (prefetcher::Effect::Progress(bytes), _) => progress.inc(bytes as u64),
            (prefetcher::Effect::Loaded, _) => {
                // This ends the reader's thread and closes the checkpoint's files.
                loading = None;
                _ = wiring.done.send(Ok(()));
            }
            (effect, None) => unreachable!("{effect:?} after the model was loaded"),
        });
        Ok(())
    }

    /// The thread that may wait for the disk.
    fn start_reader(&self, prefetcher: Address<Prefetcher>) -> Result<flume::Sender<WeightId>> {
        let program = self.program.clone();
        let source = self.source.clone();
        let (sender, wanted) = flume::unbounded();
        let read = move || {
            for weight in wanted {
                let parts = &program.weights[WeightId::index(weight)].parts;
                for part in parts {
                    source.page_in(&part.stored(0..part.rows.len()));
                }
                prefetcher.send(prefetcher::Message::PagedIn(weight));
            }
        };
        let thread = std::thread::Builder::new().name("jumar-reader".to_owned()).spawn(read);
        thread.map_err(|error| Error::Startup(format!("cannot start a thread to read the checkpoint: {error}")))?;
        Ok(sender)
    }
}

impl Wiring {
    fn submit(&self, command: Command) {
        let ends_recording = matches!(command, Command::EndRecording);
        let submit = |command| self.device.borrow_mut().submit(command);
        let result = match &self.board.trace {
            Some(trace) => trace.submit(self.rank, command, submit),
            None => submit(command),
        };
        match result {
            Ok(()) | Err(jumar_devices::Error::Recording(_)) if ends_recording => _ = self.done.send(result),
            Ok(()) => {}
            Err(error) => self.board.fail(self.rank, error),
        }
    }

    fn repack(&self, weight: WeightId, source: &dyn WeightSource) {
        if self.board.stop_reason().is_none() {
            match self.device.borrow_mut().load_weight(weight, source) {
                Ok(()) => self.prefetcher.send(prefetcher::Message::Repacked(weight)),
                Err(error) => self.board.fail(self.rank, error),
            }
        }
    }
}

/// Posts a step's end straight to the scheduler, from the device's thread.
fn completion(board: &Arc<Switchboard>, rank: Rank, program: &Arc<Program>) -> Completion {
    let board = board.clone();
    let program = program.clone();
    Box::new(move |result| {
        match result {
            Ok(output) => {
                board.complete(rank, output.spans);
                if let Some(trace) = &board.trace {
                    trace.step(rank, &program, &output.timeline);
                }
            }
            Err(error) => board.fail(rank, error),
        }
        board.steps_in_flight.fetch_sub(1, Release);
    })
}
