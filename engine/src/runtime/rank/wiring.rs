//! Wires one rank's stream actors and Prefetcher to one another, to its device and to the scheduler.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use indicatif::ProgressBar;
use jumar_actors::prefetcher::{self, Budget, Prefetcher};
use jumar_actors::shell::{self, Address, Mailbox};
use jumar_actors::stream::{self, StreamActor};
use jumar_devices::{Command, Completion, Device, Program, Rank, Stream, WeightId, WeightSource};

use super::Assignment;
use crate::runtime::switchboard::Switchboard;
use crate::runtime::trace::Track;
use crate::{Error, Result};

/// Enough to keep a fast disk busy while the device repacks, and little enough to stay in a small page cache.
const READ_AHEAD_BYTES: usize = 512 << 20;

/// What the actors of one rank share. They all run on one thread.
pub(super) struct Wiring {
    rank: Rank,
    board: Arc<Switchboard>,
    pub(super) device: RefCell<Box<dyn Device>>,
    /// By [`Stream`].
    pub(super) streams: [Address<StreamActor>; 3],
    pub(super) prefetcher: Address<Prefetcher>,
    /// Tells the start that the weights are loaded, or how a recording went.
    done: flume::Sender<jumar_devices::Result<()>>,
}

impl Wiring {
    /// Starts the actors on this thread, and gives them the `device`.
    pub(super) fn start(
        assignment: &Assignment,
        board: &Arc<Switchboard>,
        device: Box<dyn Device>,
        done: flume::Sender<jumar_devices::Result<()>>,
        progress: ProgressBar,
    ) -> Result<Rc<Self>> {
        let streams = Stream::ALL.map(|_| shell::address());
        let (prefetcher, prefetcher_mailbox) = shell::address();
        let wiring = Rc::new(Self {
            rank: assignment.rank,
            board: board.clone(),
            device: RefCell::new(device),
            streams: streams.each_ref().map(|(address, _)| address.clone()),
            prefetcher,
            done,
        });
        for (stream, (_, mailbox)) in Stream::ALL.into_iter().zip(streams) {
            let actor = StreamActor::new(stream, assignment.program.clone());
            let wiring = wiring.clone();
            mailbox.start(actor, board.host(assignment.rank, Track::StreamActor(stream)), move |effect| match effect {
                stream::Effect::Submit(command) => wiring.submit(command),
                stream::Effect::Tell(peer, message) => wiring.streams[peer as usize].send(message),
                stream::Effect::Announce(walk) => wiring.prefetcher.send(prefetcher::Message::Walk(walk)),
            });
        }
        wiring.clone().start_prefetcher(assignment, prefetcher_mailbox, progress)?;
        Ok(wiring)
    }

    fn start_prefetcher(
        self: Rc<Self>,
        assignment: &Assignment,
        mailbox: Mailbox<Prefetcher>,
        progress: ProgressBar,
    ) -> Result<()> {
        let execution = &self.board.settings.execution;
        let capabilities = self.board.backend.capabilities();
        let budget = Budget {
            // The rest of the cache is left to the activations and the KV blocks that the step is reading meanwhile.
            cache_bytes: execution.prefetch_bytes.unwrap_or(capabilities.cache_bytes / 8),
            max_rows: execution.prefetch_max_tokens,
            read_ahead_bytes: READ_AHEAD_BYTES,
        };
        let actor = Prefetcher::new(&assignment.program, assignment.sizes.clone(), budget);
        let mut loading = Some((start_reader(assignment, self.prefetcher.clone())?, assignment.source.clone()));
        mailbox.start(actor, self.board.host(self.rank, Track::Prefetcher), move |effect| match (effect, &loading) {
            (prefetcher::Effect::Warm(walk, warming), _) => {
                self.streams[Stream::Prefetch as usize].send(stream::Message::Warm(walk, warming));
            }
            (prefetcher::Effect::PageIn(weight), Some((reader, _))) => _ = reader.send(weight),
            (prefetcher::Effect::Repack(weight), Some((_, source))) => self.repack(weight, &**source),
            (prefetcher::Effect::Progress(bytes), _) => progress.inc(bytes as u64),
            (prefetcher::Effect::Loaded, _) => {
                // This ends the reader's thread and closes the checkpoint's files.
                loading = None;
                _ = self.done.send(Ok(()));
            }
            (effect, None) => unreachable!("{effect:?} after the model was loaded"),
        });
        Ok(())
    }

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

/// The thread that may wait for the disk.
fn start_reader(assignment: &Assignment, prefetcher: Address<Prefetcher>) -> Result<flume::Sender<WeightId>> {
    let program = assignment.program.clone();
    let source = assignment.source.clone();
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

/// Posts a step's end straight to the scheduler, from the device's thread.
pub(super) fn completion(board: &Arc<Switchboard>, rank: Rank, program: &Arc<Program>) -> Completion {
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
