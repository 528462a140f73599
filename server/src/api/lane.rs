//! Whose turns a body takes while it is understood, so that no request waits behind a slower kind of work.

use std::sync::Arc;

use jumar::{Cancellation, Chat};
use tokio::sync::Semaphore;

use super::Result;
use super::threads::{off_thread, on_own_thread};

/// A body of this size takes tens of milliseconds to tokenise, and far more memory than its own.
const LARGE_BODY: usize = 256 << 10;
/// So few of those are worked on at once that they leave threads and memory for the others.
const LARGE_BODIES_AT_ONCE: usize = 2;
/// So many requests with pictures are worked on at once. They have that many threads beside those for text.
pub const PICTURE_THREADS: usize = 16;
/// A download costs only a sleeping thread, so there can be many more of those.
const DOWNLOADS_AT_ONCE: usize = 256;

/// A kind of work on a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// A small body starts here, and is read again in another lane if it turns out to be more work.
    Text,
    /// It is large, or so is the stored conversation that it continues.
    LargeText,
    /// It brings all its pictures with it, and they take long to decode.
    Pictures,
    /// Some of its pictures are elsewhere, and come when their hosts please.
    Downloads,
    /// It loads an adapter. The engine reads one at a time, perhaps from a hub.
    Adapters,
}

impl Lane {
    /// The one for so many bytes of text.
    pub(super) fn of_text(bytes: usize) -> Self {
        if bytes < LARGE_BODY { Self::Text } else { Self::LargeText }
    }

    /// Whether pictures may be fetched and decoded in it.
    pub(super) fn takes_pictures(self) -> bool {
        matches!(self, Self::Pictures | Self::Downloads)
    }

    /// The one for a chat.
    pub(super) fn of(chat: &Chat) -> Self {
        let mut attachments = chat.messages.iter().flat_map(|message| &message.attachments).peekable();
        if attachments.peek().is_none() {
            Self::Text
        } else if attachments.all(|attachment| attachment.media.is_at_hand()) {
            Self::Pictures
        } else {
            Self::Downloads
        }
    }
}

/// The turns of all lanes.
pub(super) struct Lanes {
    large_texts: Arc<Semaphore>,
    pictures: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
    adapters: Arc<Semaphore>,
}

impl Lanes {
    pub fn new() -> Self {
        let turns = |count| Arc::new(Semaphore::new(count));
        Self {
            large_texts: turns(LARGE_BODIES_AT_ONCE),
            pictures: turns(PICTURE_THREADS),
            downloads: turns(DOWNLOADS_AT_ONCE),
            adapters: turns(1),
        }
    }

    /// Runs `work` on a body. It holds no thread while it waits for its turn.
    pub async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&Cancellation) -> T + Send + 'static,
    ) -> Result<T> {
        let turns = match lane {
            Lane::Text => return off_thread(work).await,
            Lane::LargeText => &self.large_texts,
            Lane::Pictures => &self.pictures,
            Lane::Downloads => &self.downloads,
            Lane::Adapters => &self.adapters,
        };
        let turn = Arc::clone(turns).acquire_owned().await;
        // The turn ends with the work, which may outlast its client.
        let work = move |cancellation: &Cancellation| {
            let _turn = turn;
            work(cancellation)
        };
        match lane {
            Lane::Text | Lane::LargeText | Lane::Pictures => off_thread(work).await,
            Lane::Downloads | Lane::Adapters => on_own_thread(work).await,
        }
    }
}
