//! Carries out what a replica's actors ask of the world beyond its steps: copies, fetches and bundles.

use std::collections::HashMap;
use std::sync::Arc;

use jumar_actors::blocks::{BlockManager, Errand, Message};
use jumar_actors::scheduler::{self, Packing};
use jumar_actors::shell::Address;
use jumar_actors::{Page, SequenceId};
use tokio::task::AbortHandle;

use super::porter::Porters;
use super::switchboard::Switchboard;
use super::transfer::{Bundle, Dock};

/// Runs a BlockManager's errands, and brings it their results.
pub(super) struct Errands {
    board: Arc<Switchboard>,
    porters: Porters,
    block_size: usize,
    manager: Address<BlockManager>,
    fetches: HashMap<SequenceId, AbortHandle>,
}

impl Errands {
    pub(super) fn new(
        board: Arc<Switchboard>,
        porters: Porters,
        block_size: usize,
        manager: Address<BlockManager>,
    ) -> Self {
        Self { board, porters, block_size, manager, fetches: HashMap::new() }
    }

    pub(super) fn run(&mut self, errand: Errand) {
        let manager = self.manager.clone();
        match errand {
            Errand::Export(id, place) => self.porters.export(place, move |page| manager.send(Message::Moved(id, page))),
            Errand::Import(id, place, page) => {
                self.porters.import(place, page, move |page| manager.send(Message::Moved(id, page)));
            }
            Errand::Fetch(fetch) => {
                let sequence = fetch.sequence;
                let deliver = move |page| manager.send(Message::Fetched(sequence, page));
                let task = dock(&self.board).fetch(fetch, self.porters.format().clone(), self.block_size, deliver);
                self.fetches.retain(|_, task| !task.is_finished());
                self.fetches.insert(sequence, task);
            }
            Errand::Abandon { sequence, is_overdue } => {
                if is_overdue {
                    tracing::warn!("A prompt is computed here, since its transfer has stalled (--kv-transfer-timeout)");
                }
                self.fetches.remove(&sequence).inspect(AbortHandle::abort);
            }
            Errand::Alarm(time) => self.board.set_alarm(time, move || manager.send(Message::Alarm)),
        }
    }
}

/// Puts a bundle in the depot before its pages have left the device, since its taker may come at once.
pub(super) fn pack(board: &Switchboard, porters: &Porters, replica: usize, Packing { sequence, key, places }: Packing) {
    let (sender, pages) = flume::unbounded::<Page>();
    let bytes = places.iter().map(|&place| porters.page_bytes(place)).sum();
    let bundle = Bundle { key, token_bytes: porters.format().token_bytes(), pages };
    if !dock(board).keep(replica, bundle, bytes) {
        tracing::warn!("A prompt is not handed over, since its {bytes} bytes exceed kv_buffer_size");
        return board.tell(replica, scheduler::Message::Packed(sequence));
    }
    let scheduler = board.scheduler(replica).expect("the replica is on this host");
    for (index, &place) in places.iter().enumerate() {
        let sender = sender.clone();
        let scheduler = (index + 1 == places.len()).then(|| scheduler.clone());
        porters.export(place, move |page| {
            // The bundle may have been given up already.
            _ = sender.send(page);
            scheduler.inspect(|scheduler| scheduler.send(scheduler::Message::Packed(sequence)));
        });
    }
}

fn dock(board: &Switchboard) -> &Dock {
    board.dock.as_ref().expect("only an engine with a dock takes requests with a transfer")
}
