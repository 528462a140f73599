//! The actor that owns a replica's KV pool.
//!
//! Every block is free, cached (in the prefix index, held by nobody) or held by sequences. A block enters the index
//! only when the scheduler says that it is full and written, and is never written again, so sharing needs no copies.
//! The scheduler releases a sequence only after the last step in flight that uses its blocks.

mod pool;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use jumar_devices::{BlockId, TokenId};

pub use self::pool::Census;
use self::pool::{Pool, Prefix};
use crate::{Machine, SequenceId, Time};

/// Whose blocks a sequence may share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Those of every request with this salt.
    Salt(Option<Arc<str>>),
    /// Only those of the request whose first choice this is.
    Request(SequenceId),
}

/// The blocks that the next step needs.
#[derive(Clone, Debug, Default)]
pub struct Reserve {
    /// Running sequences, the most deserving first, each with the number of blocks that it lacks.
    pub grow: Vec<(SequenceId, usize)>,
    /// Waiting sequences, in order. None is admitted unless all before it were, and all of `grow` was granted.
    pub admit: Vec<Admission>,
    /// Admission stops once the admitted sequences have this many tokens to compute.
    pub token_budget: usize,
}

/// A sequence that asks for blocks for all its tokens.
#[derive(Clone, Debug)]
pub struct Admission {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its prompt, and what it generated before it was preempted.
    pub tokens: Arc<Vec<TokenId>>,
    /// How many of the first tokens may come from the cache. The logits of the others are needed.
    pub reusable: usize,
    /// None if it neither reads the prefix index nor adds to it.
    pub scope: Option<Scope>,
}

/// The answer to a [`Reserve`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Blocks to append to running sequences' tables.
    pub grown: Vec<(SequenceId, BlockId)>,
    /// The first running sequence for which the pool had too few.
    pub starved: Option<SequenceId>,
    /// The sequences that were admitted.
    pub admitted: Vec<Admitted>,
}

/// A sequence's first blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admitted {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its block table.
    pub table: Vec<BlockId>,
    /// How many of its first tokens are in those blocks already.
    pub cached_tokens: usize,
}

/// What the BlockManager can be told.
#[derive(Clone, Debug)]
pub enum Message {
    /// Match, pin and allocate for one step.
    Reserve(Reserve),
    /// The sequence's next blocks are full and written, and hold these tokens.
    Publish(SequenceId, Vec<TokenId>),
    /// Take back whatever the sequence holds, if anything.
    Release(SequenceId),
}

/// What the BlockManager asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Tell the scheduler.
    Grant(Grant),
    /// The number of blocks that sequences hold has changed to this.
    Usage(usize),
}

/// The state of one replica's BlockManager.
pub struct BlockManager {
    block_size: usize,
    pool: Pool,
    leases: BTreeMap<SequenceId, Lease>,
}

struct Lease {
    table: Vec<BlockId>,
    /// How many of its first blocks have been matched or published.
    indexed: usize,
    /// What those blocks hold, if the sequence uses the index.
    prefix: Option<Prefix>,
}

impl BlockManager {
    /// A pool of `blocks` that are all free.
    pub fn new(blocks: usize, block_size: usize) -> Self {
        Self { block_size, pool: Pool::new(blocks), leases: BTreeMap::new() }
    }

    /// Counts the blocks, and panics unless the counts, the leases and the index all agree. It walks the whole pool.
    pub fn audit(&self) -> Census {
        self.pool.audit(self.leases.values().flat_map(|lease| &lease.table))
    }

    fn reserve(&mut self, reserve: Reserve) -> Grant {
        let mut grant = Grant::default();
        for (sequence, lacking) in reserve.grow {
            if lacking > self.pool.available() {
                return Grant { starved: Some(sequence), ..grant };
            }
            let lease = self.leases.get_mut(&sequence).expect("a running sequence has a lease");
            for block in self.pool.allocate(lacking) {
                lease.table.push(block);
                grant.grown.push((sequence, block));
            }
        }
        let mut budget = reserve.token_budget;
        for admission in reserve.admit {
            if budget == 0 {
                break;
            }
            let Some(admitted) = self.admit(&admission) else { break };
            budget = budget.saturating_sub(admission.tokens.len() - admitted.cached_tokens);
            grant.admitted.push(admitted);
        }
        grant
    }

    /// Shares the longest prefix that the index has and allocates the rest, or does nothing if the pool has too few.
    fn admit(&mut self, admission: &Admission) -> Option<Admitted> {
        let mut prefix = admission.scope.clone().map(Prefix::Empty);
        let mut table = Vec::new();
        for tokens in admission.tokens[..admission.reusable].chunks_exact(self.block_size) {
            let Some((block, longer)) = prefix.as_ref().and_then(|prefix| self.pool.find(prefix, tokens)) else {
                break;
            };
            table.push(block);
            prefix = Some(longer);
        }
        let (indexed, blocks) = (table.len(), admission.tokens.len().div_ceil(self.block_size));
        let taken = blocks - table.iter().filter(|&&block| self.pool.is_held(block)).count();
        // Room for the others to grow, or the newcomer would be preempted as soon as its prompt is computed.
        let headroom = self.leases.len().min(self.pool.size() / 64);
        if taken + headroom > self.pool.available() {
            return None;
        }
        table.iter().for_each(|&block| self.pool.hold(block));
        table.extend(self.pool.allocate(blocks - indexed));
        let earlier = self.leases.insert(admission.sequence, Lease { table: table.clone(), indexed, prefix });
        assert!(earlier.is_none(), "{:?} was admitted twice", admission.sequence);
        Some(Admitted { sequence: admission.sequence, table, cached_tokens: indexed * self.block_size })
    }

    fn publish(&mut self, sequence: SequenceId, tokens: &[TokenId]) {
        let lease = self.leases.get_mut(&sequence).expect("a sequence publishes before it is released");
        for tokens in tokens.chunks_exact(self.block_size) {
            lease.prefix =
                lease.prefix.take().map(|prefix| self.pool.index(prefix, tokens, lease.table[lease.indexed]));
            lease.indexed += 1;
        }
    }

    fn release(&mut self, sequence: SequenceId) {
        let table = self.leases.remove(&sequence).map(|lease| lease.table).unwrap_or_default();
        // Last block first: it is evicted first, and a block is of no use without those before it.
        table.into_iter().rev().for_each(|block| self.pool.let_go(block));
    }
}

impl Machine for BlockManager {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, _: Time, effects: &mut Vec<Effect>) {
        let available = self.pool.available();
        match message {
            Message::Reserve(reserve) => effects.push(Effect::Grant(self.reserve(reserve))),
            Message::Publish(sequence, tokens) => self.publish(sequence, &tokens),
            Message::Release(sequence) => self.release(sequence),
        }
        if self.pool.available() != available {
            effects.push(Effect::Usage(self.pool.size() - self.pool.available()));
        }
    }
}
