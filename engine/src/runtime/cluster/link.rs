//! The threads that serve one link: one writes, one reads, and one rebuilds requests, which may mean compiling grammars.

use std::io::{self, BufReader, ErrorKind};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use flume::{Receiver, RecvTimeoutError, Sender};
use jumar_actors::scheduler::Message;
use jumar_actors::{Failure, SequenceId, Update};

use super::Peer;
use super::wire::{self, Frame, Portable};
use crate::runtime::Constraints;
use crate::runtime::switchboard::Switchboard;

/// The way to another host. What waits in it is bounded by the live requests and by the silence timeout.
pub(in crate::runtime) struct Link {
    /// Replicas that are known to be on that host.
    pub(in crate::runtime) replicas: Range<usize>,
    outbox: Sender<Frame>,
    /// Disconnects when the last frame is written.
    writing: Receiver<()>,
}

impl Link {
    /// Never blocks. If the link has broken, its threads have stopped the engine.
    pub(in crate::runtime) fn send(&self, frame: Frame) {
        _ = self.outbox.send(frame);
    }

    pub(in crate::runtime) fn forward(&self, replica: usize, message: Message) {
        self.send(match message {
            Message::Submit(requests) => {
                Frame::Submit(replica, requests.into_iter().map(|(id, request)| (id, Portable::new(request))).collect())
            }
            Message::Cancel(sequence, failure) => Frame::Cancel(replica, sequence, failure),
            other => unreachable!("{other:?} is for a local scheduler"),
        });
    }

    /// Waits for [`Frame::Stop`] to be on its way.
    pub(in crate::runtime) fn flush(&self, patience: Duration) {
        _ = self.writing.recv_timeout(patience);
    }

    fn lost(&self, error: &io::Error, silence: Duration) -> String {
        let what = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("it has been silent for {silence:?}"),
            ErrorKind::UnexpectedEof => "it closed the control link".to_owned(),
            _ => error.to_string(),
        };
        let replicas: Vec<String> = self.replicas.clone().map(|replica| replica.to_string()).collect();
        format!("the host of replica {} is lost: {what}", replicas.join(", "))
    }
}

pub(super) fn start(
    board: &Arc<Switchboard>,
    peers: Vec<Peer>,
    silence: Duration,
    constraints: Constraints,
) -> io::Result<()> {
    let (mut links, mut streams) = (Vec::new(), Vec::new());
    for Peer { stream, replicas } in peers {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(silence))?;
        stream.set_write_timeout(Some(silence))?;
        let ((outbox, frames), (is_writing, writing)) = (flume::unbounded(), flume::bounded(0));
        let mut sink = stream.try_clone()?;
        // If writing fails, so does reading, and the reader reports it.
        spawn(move || _ = (write(&mut sink, &frames, silence / 4), is_writing))?;
        links.push(Link { replicas, outbox, writing });
        streams.push(stream);
    }
    // Before any reader runs, since it may have to relay to another link.
    board.links.get_or_init(|| links);

    let (intake, orders) = flume::unbounded();
    for (index, stream) in streams.into_iter().enumerate() {
        let (board, intake) = (board.clone(), intake.clone());
        spawn(move || {
            let link = &board.links()[index];
            let outcome = read(&board, link, stream, &intake).unwrap_or_else(|error| Err(link.lost(&error, silence)));
            board.stop(outcome);
        })?;
    }
    let board = board.clone();
    spawn(move || orders.into_iter().for_each(|order| obey(&board, order, &constraints)))
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("jumar-link".to_owned()).spawn(work).map(drop)
}

fn write(stream: &mut TcpStream, frames: &Receiver<Frame>, heartbeat: Duration) -> io::Result<()> {
    loop {
        match frames.recv_timeout(heartbeat) {
            Ok(last @ Frame::Stop(_)) => return wire::write(stream, &last),
            Ok(frame) => wire::write(stream, &frame)?,
            Err(RecvTimeoutError::Timeout) => wire::write(stream, &Frame::Ping)?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// Returns how the other host says that the engine ended.
fn read(board: &Switchboard, link: &Link, stream: TcpStream, intake: &Sender<Frame>) -> io::Result<Result<(), String>> {
    let mut stream = BufReader::new(stream);
    loop {
        match wire::read_frame(&mut stream)? {
            Frame::Ping => {}
            Frame::Notice(key, notice) => board.spread(&key, notice, Some(link)),
            Frame::Intent(intent) if intent.replica < board.topology.replicas => board.announce(intent),
            order @ (Frame::Submit(replica, _) | Frame::Cancel(replica, ..))
                if board.scheduler(replica).is_some() && !board.leads() =>
            {
                _ = intake.send(order);
            }
            Frame::Updates(updates) if board.leads() => board.notify(updates),
            Frame::Stats(replica, figures) if link.replicas.contains(&replica) => {
                board.report(replica, |stats| *stats = *figures);
            }
            // For the leader's clients it is a failure, however orderly the other host left.
            Frame::Stop(Ok(())) if board.leads() => return Err(io::Error::other("it was shut down")),
            Frame::Stop(outcome) => return Ok(outcome),
            _ => return Err(io::Error::other("it sent a message that was not its to send")),
        }
    }
}

fn obey(board: &Switchboard, order: Frame, constraints: &Constraints) {
    let restore = |(first, request): (SequenceId, Portable)| {
        let ids = (first.0..).map(SequenceId).take(request.choices());
        let fail = |error: &crate::Error| {
            board.notify(ids.map(|id| (id, Update::Failed(Failure::Sampling(error.to_string())))).collect());
        };
        Some((first, request.restore(constraints).inspect_err(fail).ok()?))
    };
    match order {
        Frame::Submit(replica, requests) => {
            board.tell(replica, Message::Submit(requests.into_iter().filter_map(restore).collect()));
        }
        Frame::Cancel(replica, sequence, failure) => board.tell(replica, Message::Cancel(sequence, failure)),
        other => unreachable!("{other:?} is no order"),
    }
}
