//! The actor that owns a replica's KV pool.
//!
//! Every block is free, cached (in the prefix index, held by nobody) or held by sequences. A block enters the index
//! only when the scheduler says that it is full and written, and is never written again, so sharing needs no copies.
//! The scheduler releases a sequence only after the last step in flight that uses its blocks.

mod pool;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jumar_devices::sampling::Tokens;
use jumar_devices::{BlockId, TokenId};

pub use self::pool::Census;
use self::pool::{Pool, Prefix};
use crate::{Machine, Salt, SequenceId, Time};

/// Whose blocks a sequence may share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Those of every request with this salt.
    Salt(Option<Salt>),
    /// Only those of the request whose first choice this is.
    Request(SequenceId),
}

/// The blocks that the next step needs.
#[derive(Clone, Debug, Default)]
pub struct Reserve {
    /// Running sequences, the most deserving first, each with the number of blocks that it lacks.
    pub grow: Vec<(SequenceId, usize)>,
    /// Waiting sequences, in order. None is admitted unless all of `grow` was granted, nor after one that lacks blocks.
    pub admit: Vec<Admission>,
    /// The most that are admitted.
    pub seats: usize,
    /// They are admitted in turn until they have this many tokens to compute.
    pub token_budget: usize,
    /// After that, only those that have at most this many to compute are admitted.
    pub short: usize,
    /// And those only until they have this many together.
    pub short_budget: usize,
}

/// A sequence that asks for blocks for all its tokens.
#[derive(Clone, Debug)]
pub struct Admission {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its prompt, and what it generated before it was preempted.
    pub tokens: Tokens,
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
    /// The waiting sequence for which it had too few, if no other was passed over before that one.
    pub refused: Option<SequenceId>,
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
    /// It was admitted for being [short](Reserve::short).
    pub overtook: bool,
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

/// The longest beginning of a sequence that the index has.
struct Hit {
    blocks: Vec<BlockId>,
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
        let Reserve { mut token_budget, mut short_budget, .. } = reserve;
        for (place, admission) in reserve.admit.iter().enumerate() {
            let overtook = token_budget == 0;
            if grant.admitted.len() == reserve.seats || overtook && short_budget.min(reserve.short) == 0 {
                break;
            }
            let hit = self.find(admission);
            let cached_tokens = hit.blocks.len() * self.block_size;
            let to_compute = admission.tokens.end() - cached_tokens;
            if overtook && to_compute > reserve.short {
                continue;
            }
            let Some(table) = self.lease(admission, hit) else {
                grant.refused = (place == grant.admitted.len()).then_some(admission.sequence);
                break;
            };
            let budget = if overtook { &mut short_budget } else { &mut token_budget };
            *budget = budget.saturating_sub(to_compute);
            grant.admitted.push(Admitted { sequence: admission.sequence, table, cached_tokens, overtook });
        }
        grant
    }

    fn find(&self, admission: &Admission) -> Hit {
        let mut prefix = admission.scope.clone().map(Prefix::Empty);
        let mut blocks = Vec::new();
        for index in 0..admission.reusable / self.block_size {
            let tokens = admission.tokens.slice(index * self.block_size..(index + 1) * self.block_size);
            let Some((block, longer)) = prefix.as_ref().and_then(|prefix| self.pool.find(prefix, &tokens)) else {
                break;
            };
            blocks.push(block);
            prefix = Some(longer);
        }
        Hit { blocks, prefix }
    }

    /// Shares the blocks that were found and allocates the rest, or does nothing if the pool has too few.
    fn lease(&mut self, admission: &Admission, Hit { blocks: mut table, prefix }: Hit) -> Option<Vec<BlockId>> {
        let indexed = table.len();
        let blocks = admission.tokens.end().div_ceil(self.block_size);
        let taken = blocks - table.iter().filter(|&&block| self.pool.is_held(block)).count();
        // Room for the others to grow, or the newcomer would be preempted as soon as its prompt is computed.
        let headroom = self.leases.len().min(self.pool.size() / 64);
        if taken + headroom > self.pool.available() {
            return None;
        }
        for &block in &table {
            self.pool.hold(block);
        }
        table.extend(self.pool.allocate(blocks - indexed));
        let earlier = self.leases.insert(admission.sequence, Lease { table: table.clone(), indexed, prefix });
        assert!(earlier.is_none(), "{:?} was admitted twice", admission.sequence);
        Some(table)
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
        for block in table.into_iter().rev() {
            self.pool.let_go(block);
        }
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
