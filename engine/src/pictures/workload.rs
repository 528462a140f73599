//! Bounds the threads and the memory that all requests together spend on their pictures while they are prepared.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use flume::{Receiver, Sender};

use crate::{Cancellation, Error, Result};

/// The files and the resized pixels that they may hold together. One request that is alone may hold more.
const MAX_BYTES: usize = 2 << 30;
/// The part of that which files may fill while their requests wait for downloads, so that slow hosts leave room.
const MAX_FETCHING_BYTES: usize = MAX_BYTES / 2;
/// How soon a request that waits for its turn notices that it has been cancelled.
const POLL: Duration = Duration::from_millis(250);

pub(super) struct Workload {
    bytes: AtomicUsize,
    /// Holds a message for each turn that is taken. Senders wait in order.
    taken: (Sender<()>, Receiver<()>),
}

/// One request's part of the workload, which it gives back when it is dropped.
pub(super) struct Ticket<'a> {
    workload: &'a Workload,
    cancellation: &'a Cancellation,
    bytes: usize,
}

/// The right to keep a core busy.
pub(crate) struct Turn<'a>(&'a Workload);

impl Workload {
    /// So many `turns` may be taken at once.
    pub fn new(turns: usize) -> Self {
        Self { bytes: AtomicUsize::new(0), taken: flume::bounded(turns) }
    }

    pub fn enter<'a>(&'a self, cancellation: &'a Cancellation) -> Ticket<'a> {
        Ticket { workload: self, cancellation, bytes: 0 }
    }
}

impl<'a> Ticket<'a> {
    /// Counts more bytes, unless there is no room for them or the request has been cancelled.
    pub fn hold(&mut self, bytes: usize) -> Result<()> {
        self.hold_within(MAX_BYTES, bytes)
    }

    /// The same for the files of a request that has to fetch some.
    pub fn hold_while_fetching(&mut self, bytes: usize) -> Result<()> {
        self.hold_within(MAX_FETCHING_BYTES, bytes)
    }

    fn hold_within(&mut self, most: usize, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.workload.bytes.fetch_add(bytes, Relaxed) + bytes > most.max(self.bytes) {
            return Err(busy());
        }
        self.cancellation.check()
    }

    /// Waits until few enough others work.
    pub fn turn(&self) -> Result<Turn<'a>> {
        loop {
            self.cancellation.check()?;
            if self.workload.taken.0.send_timeout((), POLL).is_ok() {
                return Ok(Turn(self.workload));
            }
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.workload.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.taken.1.recv().expect("the workload holds the sender");
    }
}

fn busy() -> Error {
    Error::Overloaded("too many other pictures are being prepared; try again shortly".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_past_the_bound_are_refused_until_others_leave() {
        let workload = Workload::new(1);
        let wanted = Cancellation::default();
        let mut tickets: Vec<_> = (0..2).map(|_| workload.enter(&wanted)).collect();
        assert_eq!([tickets[0].hold(MAX_BYTES + 1), tickets[1].hold(1)], [Ok(()), Err(busy())]);
        tickets.clear();
        assert_eq!(workload.enter(&wanted).hold(1), Ok(()));
    }

    #[test]
    fn downloads_leave_room_for_the_others() {
        let workload = Workload::new(1);
        let wanted = Cancellation::default();
        let mut stalled = workload.enter(&wanted);
        assert_eq!(stalled.hold_while_fetching(MAX_FETCHING_BYTES), Ok(()));
        assert_eq!(workload.enter(&wanted).hold_while_fetching(1), Err(busy()));
        assert_eq!(workload.enter(&wanted).hold(MAX_BYTES - MAX_FETCHING_BYTES), Ok(()));
    }

    #[test]
    fn a_request_waits_for_a_turn_until_it_is_cancelled() {
        let workload = Workload::new(1);
        let wanted = Cancellation::default();
        let given_up = Cancellation::default();
        let first = workload.enter(&wanted);
        let turn = first.turn().unwrap();
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| workload.enter(&given_up).turn().is_ok());
            std::thread::sleep(Duration::from_millis(20));
            given_up.cancel();
            assert!(!waiting.join().unwrap());
        });
        drop(turn);
        assert!(first.turn().is_ok());
    }
}
