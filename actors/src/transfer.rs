//! What passes from a replica that computes a prompt to one that goes on with it.
//!
//! A *bundle* is what the stores hold of all but the prompt's last token: the pages of its blocks, and then the page of
//! its recurrent state, if the model has any. The taker computes the last token itself, for its logits.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use jumar_devices::{BlockId, Place, SlotId};
use serde::{Deserialize, Serialize};

/// A block or a slot in the host's memory, as a [`PageFormat`](jumar_devices::PageFormat) has it for the whole model.
#[derive(Clone, PartialEq, Eq)]
pub struct Page(pub Arc<Vec<u8>>);

/// Names a bundle and unlocks it. Only who has the same model, the same prompt and the request's secret can make it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundleKey(pub [u8; 32]);

/// A request's part in a transfer. It concerns only the first choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    /// Its bundle is kept for another replica. Such a request has one token to generate.
    HandOver(BundleKey),
    /// Its bundle is fetched. If that fails, it computes its prompt.
    TakeOver(Claim),
    /// It named a bundle that must not be fetched. That counts as a failure, and it runs like any other request.
    Declined,
}

/// Where a bundle waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The host that has it.
    pub peer: SocketAddr,
    /// What it is fetched with.
    pub key: BundleKey,
    /// The peer is known to belong to the cluster. Otherwise no other request may ever see what it sends.
    pub trusted: bool,
}

/// Where a sequence has the pages of some `positions`, which start at a block's edge.
pub(crate) fn places(
    table: &[BlockId],
    block_size: usize,
    positions: Range<usize>,
    state: Option<SlotId>,
) -> impl Iterator<Item = Place> {
    let end = positions.end;
    let block =
        move |start: usize| Place::Block { block: table[start / block_size], tokens: block_size.min(end - start) };
    positions.step_by(block_size).map(block).chain(state.map(Place::Slot))
}

impl From<Vec<u8>> for Page {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }
}

impl fmt::Debug for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Page({} bytes)", self.0.len())
    }
}

impl fmt::Debug for BundleKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BundleKey(..)")
    }
}
