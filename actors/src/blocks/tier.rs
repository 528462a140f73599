//! The prefix cache's second tier: copies of blocks and snapshots in the host's memory.
//!
//! A block is copied as soon as it is published, so evicting it from the device later costs nothing. A snapshot is copied
//! only if it is still there when its sequence ends, since a reply replaces most of its own. Pages go by the digests of
//! their prefixes, and the one that was used longest ago makes room.

use std::collections::{BTreeMap, HashMap};

use jumar_devices::Digest;

use crate::Page;

/// How large the second tier is, and what its pages take of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TierSize {
    /// In all.
    pub bytes: usize,
    /// Above 0.
    pub block_bytes: usize,
    /// 0 if the model has no recurrent state.
    pub slot_bytes: usize,
}

/// What a page holds of the prefix with this digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Name {
    LastBlock(Digest),
    Snapshot(Digest),
}

pub(super) struct Tier {
    size: TierSize,
    /// Only looked up, never iterated, so its order cannot affect a run.
    entries: HashMap<Name, Entry>,
    by_use: BTreeMap<u64, Name>,
    uses: u64,
    pub(super) used_bytes: usize,
}

struct Entry {
    /// None while it is on its way from the device.
    page: Option<Page>,
    last_use: u64,
}

impl Tier {
    pub(super) fn new(size: TierSize) -> Self {
        Self { size, entries: HashMap::new(), by_use: BTreeMap::new(), uses: 0, used_bytes: 0 }
    }

    /// The most blocks of one sequence that are worth keeping. More would push out those that they follow.
    pub(super) fn longest_path(&self) -> usize {
        self.size.bytes.saturating_sub(self.size.slot_bytes) / self.size.block_bytes
    }

    pub(super) fn page(&self, name: Name) -> Option<&Page> {
        self.entries.get(&name)?.page.as_ref()
    }

    /// Notes a use of `name`, which must fit. Returns whether it was lacking, so that room was made for its page.
    pub(super) fn keep(&mut self, name: Name) -> bool {
        self.uses += 1;
        self.by_use.insert(self.uses, name);
        if let Some(entry) = self.entries.get_mut(&name) {
            self.by_use.remove(&std::mem::replace(&mut entry.last_use, self.uses));
            return false;
        }
        self.entries.insert(name, Entry { page: None, last_use: self.uses });
        self.used_bytes += self.bytes(name);
        while self.used_bytes > self.size.bytes {
            let (_, oldest) = self.by_use.pop_first().expect("bytes are counted only for entries");
            self.entries.remove(&oldest);
            self.used_bytes -= self.bytes(oldest);
        }
        true
    }

    /// Takes a page that has arrived, unless its room has gone to another since.
    pub(super) fn fill(&mut self, name: Name, page: Page) {
        if let Some(entry) = self.entries.get_mut(&name) {
            entry.page = Some(page);
        }
    }

    fn bytes(&self, name: Name) -> usize {
        match name {
            Name::LastBlock(_) => self.size.block_bytes,
            Name::Snapshot(_) => self.size.slot_bytes,
        }
    }
}
