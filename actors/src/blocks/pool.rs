//! Reference counts, the prefix index and eviction.
//!
//! The index is a trie with a block per edge, keyed by the tokens themselves and by the SHA-256 of any picture.
//! Free blocks are reused before cached ones are evicted, least recently released first. Every call costs the
//! logarithm of the pool's size, and the hashing of one block's tokens.

use std::collections::{BTreeMap, HashMap};

use jumar_devices::BlockId;

use super::{BlockKey, Scope};

/// Names a run of whole blocks from the start of a sequence. A number is never used again once it is evicted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Prefix {
    Empty(Scope),
    Numbered(u64),
}

/// A prefix, and the block after it.
type Edge = (Prefix, BlockKey);

/// How the blocks of a pool stand. The three add up to its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    /// They hold nothing of use.
    pub free: usize,
    /// They are in the index, and nobody holds them.
    pub cached: usize,
    /// At least one sequence holds them.
    pub held: usize,
}

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    edge: Option<Edge>,
    /// Its key in [`Pool::cached`], while it is there.
    released: u64,
}

pub(super) struct Pool {
    blocks: Vec<Block>,
    /// A stack, so that memory which was never touched stays so for as long as possible.
    free: Vec<BlockId>,
    cached: BTreeMap<u64, BlockId>,
    /// Only looked up, never iterated, so its order cannot affect a run.
    index: HashMap<Edge, (BlockId, Prefix)>,
    /// Numbers prefixes and releases.
    counter: u64,
}

impl Pool {
    pub(super) fn new(size: usize) -> Self {
        let free = (0..size).rev().map(BlockId::new).collect();
        Self { blocks: vec![Block::default(); size], free, cached: BTreeMap::new(), index: HashMap::new(), counter: 0 }
    }

    pub(super) fn size(&self) -> usize {
        self.blocks.len()
    }

    /// Blocks that nobody holds.
    pub(super) fn available(&self) -> usize {
        self.free.len() + self.cached.len()
    }

    pub(super) fn is_held(&self, block: BlockId) -> bool {
        self.blocks[block.index()].holders > 0
    }

    /// The block that holds `key` after `prefix`, and the prefix that ends with it.
    pub(super) fn find(&self, prefix: &Prefix, key: BlockKey) -> Option<(BlockId, Prefix)> {
        self.index.get(&(prefix.clone(), key)).cloned()
    }

    /// Enters a written block, unless another sequence holds one with the same, and gives the prefix that ends with it.
    pub(super) fn index(&mut self, prefix: Prefix, key: BlockKey, block: BlockId) -> Prefix {
        let (entered, longer) = self.index.entry((prefix, key)).or_insert_with_key(|edge| {
            self.blocks[block.index()].edge = Some(edge.clone());
            self.counter += 1;
            (block, Prefix::Numbered(self.counter))
        });
        // An idle twin gives way. It would be evicted before the blocks that follow this one, and cut them off.
        let twin = &mut self.blocks[entered.index()];
        if twin.holders == 0 {
            self.cached.remove(&twin.released);
            self.blocks[block.index()].edge = twin.edge.take();
            self.free.push(std::mem::replace(entered, block));
        }
        longer.clone()
    }

    /// Takes blocks for new tokens, and tells `evicted` of each prefix that this ends. There must be as many available.
    pub(super) fn allocate(&mut self, count: usize, mut evicted: impl FnMut(&Prefix)) -> impl Iterator<Item = BlockId> {
        (0..count).map(move |_| {
            let block = self.free.pop().unwrap_or_else(|| self.evict(&mut evicted));
            self.blocks[block.index()].holders = 1;
            block
        })
    }

    /// Shares a block that was found in the index.
    pub(super) fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.index()];
        if block.holders == 0 {
            self.cached.remove(&block.released);
        }
        block.holders += 1;
    }

    pub(super) fn let_go(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.index()];
        block.holders -= 1;
        match (block.holders, &block.edge) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.counter += 1;
                block.released = self.counter;
                self.cached.insert(self.counter, id);
            }
            _ => {}
        }
    }

    fn evict(&mut self, evicted: impl FnOnce(&Prefix)) -> BlockId {
        let (_, block) = self.cached.pop_first().expect("the caller checked that a block is available");
        let entry = self.blocks[block.index()].edge.take().and_then(|edge| self.index.remove(&edge));
        let (_, prefix) = entry.expect("a cached block is in the index");
        evicted(&prefix);
        block
    }

    pub(super) fn audit<'a>(&self, leased: impl Iterator<Item = &'a BlockId>) -> Census {
        let mut holders = vec![0; self.size()];
        for block in leased {
            holders[block.index()] += 1;
        }
        let mut listed = vec![0; self.size()];
        for block in self.free.iter().chain(self.cached.values()) {
            listed[block.index()] += 1;
        }
        for (number, block) in self.blocks.iter().enumerate() {
            assert_eq!(block.holders, holders[number], "block {number} miscounts its holders");
            assert_eq!(listed[number], u32::from(block.holders == 0), "block {number} is lost or listed twice");
            let entry = block.edge.as_ref().map(|edge| self.index.get(edge).map(|(block, _)| block.index()));
            assert!(entry.is_none_or(|entry| entry == Some(number)), "block {number} disagrees with the index");
        }
        let is_indexed = |block: &BlockId| self.blocks[block.index()].edge.is_some();
        assert!(
            self.cached.values().all(is_indexed) && !self.free.iter().any(is_indexed),
            "a block is on the wrong list"
        );
        assert_eq!(self.index.len(), self.blocks.iter().filter(|block| block.edge.is_some()).count());
        Census { free: self.free.len(), cached: self.cached.len(), held: self.size() - self.available() }
    }
}
