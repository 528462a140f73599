//! The threads that serve one link: one writes and one reads.

use std::io::{self, BufReader, ErrorKind};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use flume::{Receiver, RecvTimeoutError, Sender};
use jumar_actors::Submission;
use jumar_devices::{Courier, Rank, Topology};

use super::Peer;
use super::adapters::{Received, Sent};
use super::holding::{self, Holding};
use super::portable::Portable;
use super::steps::KnownParams;
use super::wire::{self, Frame};
use crate::runtime::GrammarCompiler;
use crate::runtime::switchboard::Switchboard;

/// The way to another host. What waits in it is bounded by the live requests and by the silence timeout.
pub(in crate::runtime) struct Link {
    /// What that host is known to have.
    pub(in crate::runtime) holding: Holding,
    outbox: Sender<Frame>,
    /// Disconnects when the last frame is written.
    writing: Receiver<()>,
}

impl Link {
    /// Never blocks. If the link has broken, its threads have stopped the engine.
    pub(in crate::runtime) fn send(&self, frame: Frame) {
        _ = self.outbox.send(frame);
    }

    pub(in crate::runtime) fn submit(&self, replica: usize, submission: Submission) {
        self.send(Frame::Submit(replica, Portable::new(submission)));
    }

    pub(in crate::runtime) fn courier(&self) -> Courier {
        let outbox = self.outbox.clone();
        Box::new(move |parcel| _ = outbox.send(Frame::Rows(parcel)))
    }

    /// Waits for [`Frame::Stop`] to be on its way.
    pub(in crate::runtime) fn flush(&self, patience: Duration) {
        _ = self.writing.recv_timeout(patience);
    }

    fn lost(&self, topology: &Topology, error: &io::Error, silence: Duration) -> String {
        let what = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("it has been silent for {silence:?}"),
            ErrorKind::UnexpectedEof => "it closed the control link".to_owned(),
            _ => error.to_string(),
        };
        format!("the host of {} is lost: {what}", holding::name(topology, self.holding.clone()))
    }
}

pub(super) fn start(
    board: &Arc<Switchboard>,
    peers: Vec<Peer>,
    silence: Duration,
    grammars: GrammarCompiler,
) -> io::Result<()> {
    let mut links = Vec::new();
    let mut streams = Vec::new();
    for Peer { stream, holding } in peers {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(silence))?;
        stream.set_write_timeout(Some(silence))?;
        let (outbox, frames) = flume::unbounded();
        let (is_writing, writing) = flume::bounded(0);
        let mut sink = stream.try_clone()?;
        // If writing fails, so does reading, and the reader reports it.
        spawn(move || _ = (write(&mut sink, &frames, silence / 4), is_writing))?;
        links.push(Link { holding, outbox, writing });
        streams.push(stream);
    }
    // Before any reader runs, since it may have to relay to another link.
    board.links.get_or_init(|| links);

    for (index, stream) in streams.into_iter().enumerate() {
        let board = board.clone();
        let grammars = grammars.clone();
        spawn(move || {
            let link = &board.links()[index];
            let outcome = read(&board, link, stream, &grammars)
                .unwrap_or_else(|error| Err(link.lost(&board.topology, &error, silence)));
            board.stop(outcome);
        })?;
    }
    Ok(())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("jumar-link".to_owned()).spawn(work).map(drop)
}

fn write(stream: &mut TcpStream, frames: &Receiver<Frame>, heartbeat: Duration) -> io::Result<()> {
    let mut sent = Sent::default();
    loop {
        let frame = match frames.recv_timeout(heartbeat) {
            Ok(last @ Frame::Stop(_)) => return wire::write(stream, &last),
            Ok(frame) => frame,
            Err(RecvTimeoutError::Timeout) => Frame::Ping,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        sent.announce(frame.adapters(), |part| wire::write(stream, &Frame::Adapter(part)))?;
        wire::write_frame(stream, &frame)?;
    }
}

/// Returns how the other host says that the engine ended.
fn read(
    board: &Switchboard,
    link: &Link,
    stream: TcpStream,
    grammars: &GrammarCompiler,
) -> io::Result<Result<(), String>> {
    let mut stream = BufReader::new(stream);
    let mut adapters = Received::default();
    let mut params = KnownParams::new();
    let Topology { shards, stages, replicas, .. } = board.topology;
    let exists = |rank: Rank| rank.replica < replicas && rank.stage < stages && rank.shard < shards;
    let obeys = |replica| board.scheduler(replica).is_some() && !board.takes_requests();
    let misplaced = || io::Error::other("it sent a message that was not its to send");
    loop {
        match wire::read_frame(&mut stream)? {
            Frame::Ping => {}
            Frame::Notice(key, notice) => board.spread(&key, notice, Some(link)),
            Frame::Intent(intent) if intent.replica < replicas => board.announce(intent, Some(link)),
            Frame::Submit(replica, submission) if obeys(replica) => {
                board.submit(replica, submission.restore(grammars, &adapters)?)
            }
            Frame::Adapter(part) => adapters.take(part)?,
            Frame::Order(replica, order) if obeys(replica) => board.order(replica, order),
            Frame::Updates(updates) if board.leads() => board.notify(updates),
            Frame::Stats(replica, figures) if replica < replicas && link.holding.contains(&(replica * stages)) => {
                board.report(replica, |stats| *stats = *figures);
            }
            Frame::Step(first, mut shipment) if exists(first) => {
                shipment.attach(&adapters)?;
                if let Some(onward) = board.link_to(first) {
                    onward.send(Frame::Step(first, shipment));
                } else {
                    let (step, launch) = shipment.unpack(&mut params).ok_or_else(misplaced)?;
                    board.launch_here(first.replica, &step, launch);
                }
            }
            Frame::Masks(replica, masks) if replica < replicas => board.send_masks(replica, masks),
            Frame::Completed(rank, spans) if exists(rank) => board.complete(rank, spans),
            Frame::Rows(parcel) if exists(parcel.to) => board.deliver(parcel),
            // For this host's clients it is a failure, however orderly the other host left.
            Frame::Stop(Ok(())) if board.takes_requests() => return Err(io::Error::other("it was shut down")),
            Frame::Stop(outcome) => return Ok(outcome),
            _ => return Err(misplaced()),
        }
    }
}
