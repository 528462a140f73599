//! The threads that carry pages between a replica's ranks and the host's memory, beside the steps.
//!
//! Each rank has one, which takes its trips in order and sees to that rank's share of each page. Whichever is the last
//! to finish with a page passes it on.

use std::iter::{repeat_n, zip};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use jumar_actors::Page;
use jumar_devices::{Mover, PageFormat, PageShare, Place, Rank, Store, StorePart, panic_text};

use super::switchboard::Switchboard;
use crate::{Error, Result};

/// One rank's thread. Dropping it waits for the thread's end.
pub(super) struct Porter {
    /// Of the whole model.
    format: Arc<PageFormat>,
    share: PageShare,
    running: Option<(flume::Sender<Arc<Trip>>, JoinHandle<()>)>,
}

/// The threads of all ranks of a replica. There are none unless it has a second tier or transfers.
#[derive(Clone)]
pub(super) struct Porters(pub(super) Vec<Arc<Porter>>);

type Inbox = flume::Receiver<Arc<Trip>>;

struct Trip {
    place: Place,
    cargo: Cargo,
    done: Box<dyn FnOnce(Page) + Send + Sync>,
}

enum Cargo {
    Out(Mutex<Vec<u8>>),
    In(Page),
}

impl Porter {
    /// The rank holds `parts` of the model's `stores`.
    pub(super) fn start(
        board: &Arc<Switchboard>,
        rank: Rank,
        mover: Box<dyn Mover>,
        stores: Vec<Store>,
        parts: &[StorePart],
    ) -> Result<Self> {
        let format = Arc::new(PageFormat { stores, types: mover.types() });
        let share = format.share(parts, board.topology.spread_of(rank));
        let (trips, inbox) = flume::unbounded();
        let work = {
            let board = board.clone();
            let share = share.clone();
            move || run(&board, rank, mover, &share, &inbox)
        };
        let thread = std::thread::Builder::new().name("jumar-porter".to_owned()).spawn(work);
        let thread =
            thread.map_err(|error| Error::Startup(format!("cannot start a thread to copy the cache: {error}")))?;
        Ok(Self { format, share, running: Some((trips, thread)) })
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        if let Some((trips, thread)) = self.running.take() {
            drop(trips);
            _ = thread.join();
        }
    }
}

impl Porters {
    pub(super) fn format(&self) -> &Arc<PageFormat> {
        &self.0[0].format
    }

    /// The size of the page of `place`.
    pub(super) fn page_bytes(&self, place: Place) -> usize {
        self.0[0].share.whole_bytes(place)
    }

    /// Never blocks. `done` gets the page, after those of all earlier trips, unless the engine stops.
    pub(super) fn export(&self, place: Place, done: impl FnOnce(Page) + Send + Sync + 'static) {
        let cargo = Cargo::Out(Mutex::new(vec![0; self.page_bytes(place)]));
        self.send(Trip { place, cargo, done: Box::new(done) });
    }

    /// The same in the other direction.
    pub(super) fn import(&self, place: Place, page: Page, done: impl FnOnce(Page) + Send + Sync + 'static) {
        self.send(Trip { place, cargo: Cargo::In(page), done: Box::new(done) });
    }

    fn send(&self, trip: Trip) {
        // No handle stays here, so one of the ranks has the last.
        for (porter, trip) in zip(&self.0, repeat_n(Arc::new(trip), self.0.len())) {
            let (trips, _) = porter.running.as_ref().expect("it runs until it is dropped");
            _ = trips.send(trip);
        }
    }
}

fn run(board: &Switchboard, rank: Rank, mut mover: Box<dyn Mover>, share: &PageShare, inbox: &Inbox) {
    let mut own = Vec::new();
    for trip in inbox.iter().take_while(|_| board.stop_reason().is_none()) {
        // The engine stops before a failed trip is let go of, so no other rank passes half a page on.
        match catch_unwind(AssertUnwindSafe(|| trip.carry(&mut *mover, share, &mut own))) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => board.fail(rank, error),
            Err(panic) => board.fail(rank, format!("a copy of the cache panicked: {}", panic_text(&*panic))),
        }
        if let Some(Trip { cargo, done, .. }) = Arc::into_inner(trip).filter(|_| board.stop_reason().is_none()) {
            done(match cargo {
                Cargo::Out(page) => page.into_inner().unwrap_or_else(PoisonError::into_inner).into(),
                Cargo::In(page) => page,
            });
        }
    }
}

impl Trip {
    /// Moves one rank's share, by way of `own`.
    fn carry(&self, mover: &mut dyn Mover, share: &PageShare, own: &mut Vec<u8>) -> jumar_devices::Result<()> {
        match &self.cargo {
            Cargo::Out(page) => {
                own.resize(share.own_bytes(self.place), 0);
                mover.export(share.own_place(self.place), own)?;
                share.put(self.place, own, &mut page.lock().unwrap_or_else(PoisonError::into_inner));
                Ok(())
            }
            Cargo::In(page) => {
                share.take(self.place, &page.0, own);
                mover.import(share.own_place(self.place), own)
            }
        }
    }
}
