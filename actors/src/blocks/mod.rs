//! The actor that owns a replica's KV pool, and its slots of recurrent state.
//!
//! Every block is free, cached (in the prefix index, held by nobody) or held by sequences. A block enters the index
//! only when the scheduler says that it is full and written, and is never written again, so sharing needs no copies.
//! The scheduler releases a sequence only after the last step in flight that uses its blocks.

mod external;
mod key;
mod loads;
mod messages;
mod pool;
mod snapshots;
mod states;
#[cfg(test)]
mod tests;
mod tier;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use jumar_devices::BlockId;

use self::external::External;
pub use self::key::{BlockKey, Realm, keys};
pub use self::messages::{Admission, Admitted, Effect, Effort, Grant, Message, Purpose, Reserve, Scope, StateAt, Wish};
pub use self::messages::{Errand, Fetch, Loaded, MoveId, Reached};
pub use self::pool::Census;
use self::pool::{Pool, Prefix};
pub use self::states::Slots;
use self::states::States;
pub use self::tier::TierSize;
use crate::{Machine, SequenceId, Time};

/// The state of one replica's BlockManager.
pub struct BlockManager {
    block_size: usize,
    pool: Pool,
    states: States,
    external: External,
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
    /// Its blocks, each with the prefix that ends with it.
    path: Vec<(BlockId, Prefix)>,
    /// How many of them the sequence can start from. With recurrent state, those end at a snapshot.
    usable: usize,
}

impl BlockManager {
    /// A pool of `blocks`, and `slots` beside it, that are all free.
    pub fn new(blocks: usize, block_size: usize, slots: Slots) -> Self {
        let states = States::new(slots, block_size);
        let external = External::new(block_size, None, Duration::ZERO);
        Self { block_size, pool: Pool::new(blocks), states, external, leases: BTreeMap::new() }
    }

    /// The same with a second `tier`, if there is one, and with the `patience` that it has for each page from a peer.
    pub fn reaching_out(self, tier: Option<TierSize>, patience: Duration) -> Self {
        Self { external: External::new(self.block_size, tier, patience), ..self }
    }

    /// The grant that has been made and waits for a copy, if there is one.
    pub fn withheld(&self) -> Option<&Grant> {
        self.external.withheld()
    }

    /// Counts the blocks, and panics unless the counts, the leases and the index all agree. It walks the whole pool.
    pub fn audit(&self) -> Census {
        self.states.audit();
        self.pool.audit(self.leases.values().flat_map(|lease| &lease.table))
    }

    fn reserve(&mut self, reserve: Reserve) -> Grant {
        let mut grant = Grant::default();
        for (sequence, position) in reserve.reply_edges {
            let snapshot = self.states.grant(sequence, Wish { position, purpose: Purpose::Reply });
            grant.snapshots.extend(snapshot.map(|snapshot| (sequence, snapshot)));
        }
        for (sequence, lacking) in reserve.grow {
            if lacking > self.pool.available() {
                return Grant { starved: Some(sequence), ..grant };
            }
            let lease = self.leases.get_mut(&sequence).expect("a running sequence has a lease");
            for block in self.pool.allocate(lacking, |evicted| self.states.forget(evicted)) {
                lease.table.push(block);
                grant.grown.push((sequence, block));
            }
        }
        let Reserve { mut token_budget, mut short_budget, mut prefilling, .. } = reserve;
        for (place, admission) in reserve.admit.iter().enumerate() {
            let overtook = token_budget == 0;
            if grant.admitted.len() == reserve.seats || overtook && short_budget.min(reserve.short) == 0 {
                break;
            }
            let mut hit = self.find(admission);
            let cached_tokens = hit.usable * self.block_size;
            let to_compute = admission.work(cached_tokens);
            if overtook && to_compute > reserve.short {
                continue;
            }
            // It would only compute the same tokens beside the other. Its turn is spent, so nobody gains by its wait.
            if !overtook && self.states.is_promised(&hit, &prefilling) {
                grant.deferred = Some(admission.sequence);
                token_budget = 0;
                continue;
            }
            let Some(table) = self.lease(admission, &hit) else {
                grant.refused = (place == grant.admitted.len()).then_some(admission.sequence);
                break;
            };
            let supply = self.external.supply(admission, &hit);
            let start = supply.as_ref().map_or(cached_tokens, |supply| supply.end);
            let budget = if overtook { &mut short_budget } else { &mut token_budget };
            *budget = budget.saturating_sub(admission.work(start));
            // A load that passes the cached path leaves nothing of it to compute again, or to take a snapshot of.
            if start >= hit.path.len() * self.block_size {
                hit.path.truncate(hit.usable);
            }
            let sequence = admission.sequence;
            let (slots, snapshots) = self.states.admit(admission, &hit);
            let mut admitted =
                Admitted { sequence, table, cached_tokens, overtook, slots, snapshots, loading: false, tier_tokens: 0 };
            if let Some(supply) = supply {
                self.external.accept(supply, &mut admitted, &mut self.states);
            }
            grant.admitted.push(admitted);
            prefilling.push(sequence);
        }
        grant
    }

    fn find(&self, admission: &Admission) -> Hit {
        let mut prefix = admission.scope.clone().map(Prefix::Empty);
        let mut path = Vec::new();
        let reusable = 0..admission.reusable / self.block_size;
        for key in keys(&admission.tokens, &admission.pictures, self.block_size, reusable) {
            let Some((block, longer)) = prefix.as_ref().and_then(|prefix| self.pool.find(prefix, key)) else {
                break;
            };
            path.push((block, longer.clone()));
            prefix = Some(longer);
        }
        let usable = if admission.slots == 0 { path.len() } else { self.states.last_snapshot(&path) };
        Hit { path, usable }
    }

    /// Shares the blocks that were found and allocates the rest, or does nothing if blocks or slots are short.
    fn lease(&mut self, admission: &Admission, hit: &Hit) -> Option<Vec<BlockId>> {
        let indexed = hit.usable;
        let found = &hit.path[..indexed];
        let mut table: Vec<_> = found.iter().map(|(block, _)| *block).collect();
        let blocks = admission.tokens.end().div_ceil(self.block_size);
        let taken = blocks - table.iter().filter(|&&block| self.pool.is_held(block)).count();
        // Room for the others to grow, or the newcomer would be preempted as soon as its prompt is computed.
        let headroom = self.leases.len().min(self.pool.size() / 64);
        if taken + headroom > self.pool.available() || admission.slots > self.states.available() {
            return None;
        }
        for &block in &table {
            self.pool.hold(block);
        }
        table.extend(self.pool.allocate(blocks - indexed, |evicted| self.states.forget(evicted)));
        let prefix = found.last().map(|(_, prefix)| prefix.clone()).or(admission.scope.clone().map(Prefix::Empty));
        let earlier = self.leases.insert(admission.sequence, Lease { table: table.clone(), indexed, prefix });
        assert!(earlier.is_none(), "{:?} was admitted twice", admission.sequence);
        Some(table)
    }

    fn publish(&mut self, sequence: SequenceId, keys: Vec<BlockKey>, effects: &mut Vec<Effect>) {
        let lease = self.leases.get_mut(&sequence).expect("a sequence publishes before it is released");
        for key in keys {
            let block = lease.table[lease.indexed];
            lease.prefix = lease.prefix.take().map(|prefix| self.pool.index(prefix, key.clone(), block));
            lease.indexed += 1;
            if let Some(prefix) = &lease.prefix {
                self.states.publish(sequence, lease.indexed * self.block_size, prefix);
                self.external.publish(sequence, &key, (block, prefix), effects);
            }
        }
    }

    fn release(&mut self, sequence: SequenceId, effects: &mut Vec<Effect>) {
        self.external.release(sequence, &self.states, effects);
        let table = self.leases.remove(&sequence).map(|lease| lease.table).unwrap_or_default();
        // Last block first: it is evicted first, and a block is of no use without those before it.
        for block in table.into_iter().rev() {
            self.pool.let_go(block);
        }
        self.states.release(sequence);
    }
}

impl Machine for BlockManager {
    type Message = Message;
    type Effect = Effect;

    fn handle(&mut self, message: Message, now: Time, effects: &mut Vec<Effect>) {
        let available = self.pool.available();
        let states = self.states.stats();
        let external = self.external.stats();
        match message {
            Message::Reserve(reserve) => {
                let grant = self.reserve(reserve);
                self.external.grant(grant, now, effects);
            }
            Message::Publish(sequence, keys) => self.publish(sequence, keys, effects),
            Message::Pass(sequence, slot) => self.states.pass(sequence, slot),
            Message::Release(sequence) => self.release(sequence, effects),
            Message::Moved(id, page) => self.external.moved(id, page, now, effects),
            Message::Fetched(sequence, page) => self.external.fetched(sequence, page, now, effects),
            Message::Alarm => self.external.alarm(now, effects),
        }
        if self.external.stats() != external {
            effects.push(Effect::External(self.external.stats()));
        }
        if self.states.stats() != states {
            effects.push(Effect::States(self.states.stats()));
        }
        if self.pool.available() != available {
            effects.push(Effect::Usage(self.pool.size() - self.pool.available()));
        }
    }
}
