//! What the BlockManager gets from outside the device and keeps there: the second tier, and the bundles of peers.

use std::collections::BTreeMap;
use std::time::Duration;

use jumar_devices::{BlockId, Digest, Place};

use super::loads::{Loads, Scene, Supplier, Supply};
use super::pool::Prefix;
use super::states::States;
use super::tier::{Name, Tier, TierSize};
use super::traffic::{Reason, Traffic};
use super::{Admission, Admitted, BlockKey, Effect, Grant, Hit, MoveId, Purpose, Scope, Wish, keys};
use crate::{ExternalStats, Page, SequenceId, Time, Transfer};

#[derive(Default)]
pub(super) struct External {
    block_size: usize,
    tier: Option<Tier>,
    /// Of the sequences that use the second tier.
    trails: BTreeMap<SequenceId, Trail>,
    traffic: Traffic,
    loads: Loads,
    stats: ExternalStats,
}

/// The blocks that a sequence has found or published.
struct Trail {
    /// Names all of them together.
    digest: Digest,
    /// Each with the prefix that ends with it, as the two tiers name that.
    blocks: Vec<(BlockId, Digest, Prefix)>,
}

impl Trail {
    fn push(&mut self, key: &BlockKey, block: BlockId, prefix: &Prefix) {
        self.digest = key.digest(self.digest);
        self.blocks.push((block, self.digest, prefix.clone()));
    }
}

impl External {
    pub(super) fn new(block_size: usize, tier: Option<TierSize>, patience: Duration) -> Self {
        let mut external = Self { block_size, tier: tier.map(Tier::new), ..Self::default() };
        external.loads.patience = patience;
        external
    }

    pub(super) fn stats(&self) -> ExternalStats {
        ExternalStats { tier_bytes: self.tier.as_ref().map_or(0, |tier| tier.used_bytes), ..self.stats }
    }

    pub(super) fn withheld(&self) -> Option<&Grant> {
        self.traffic.withheld()
    }

    /// What can be had beyond the device's `hit`, for a sequence that is being admitted.
    pub(super) fn supply(&mut self, admission: &Admission, hit: &Hit) -> Option<Supply> {
        let cached = hit.usable * self.block_size;
        let from_tier = self.search_tier(admission, hit);
        // A bundle ends before the prompt's last token. It is of no use to a request that has its prompt scored.
        let end = admission.tokens.end() - 1;
        let from_peer = match admission.transfer {
            Some(Transfer::TakeOver(claim)) if cached < end && admission.reusable == end => {
                Some(Supply { end, supplier: Supplier::Peer(claim) })
            }
            _ => None,
        };
        self.stats.failed_fetches += u64::from(admission.transfer == Some(Transfer::Declined));
        if from_peer.is_some() || self.trails.contains_key(&admission.sequence) {
            self.stats.queries += (admission.tokens.end() - cached) as u64;
        }
        from_peer.or(from_tier)
    }

    /// Also begins the sequence's trail.
    fn search_tier(&mut self, admission: &Admission, hit: &Hit) -> Option<Supply> {
        let (Some(tier), Some(Scope::Shared(realm))) = (&self.tier, &admission.scope) else { return None };
        let reusable = 0..admission.reusable / self.block_size;
        let mut keys = keys(&admission.tokens, &admission.pictures, self.block_size, reusable);
        let mut trail = Trail { digest: realm.digest(), blocks: Vec::new() };
        for ((block, prefix), key) in hit.path[..hit.usable].iter().zip(&mut keys) {
            trail.push(&key, *block, prefix);
        }
        let mut digest = trail.digest;
        self.trails.insert(admission.sequence, trail);

        let mut pages = Vec::new();
        let mut usable = 0;
        let mut snapshot = None;
        for key in keys {
            digest = key.digest(digest);
            let Some(page) = tier.page(Name::LastBlock(digest)) else { break };
            pages.push(page.clone());
            let state = tier.page(Name::Snapshot(digest));
            if admission.slots == 0 || state.is_some() {
                usable = pages.len();
                snapshot = state;
            }
        }
        pages.truncate(usable);
        pages.extend(snapshot.cloned());
        (usable > 0).then(|| Supply { end: (hit.usable + usable) * self.block_size, supplier: Supplier::Tier(pages) })
    }

    /// Makes a sequence that has just been given its places wait for its supply.
    pub(super) fn accept(&mut self, supply: Supply, admitted: &mut Admitted, states: &mut States) {
        admitted.loading = true;
        if let Supplier::Tier(_) = supply.supplier {
            admitted.tier_tokens = supply.end - admitted.cached_tokens;
            // As a snapshot, the state serves the next request too.
            if !admitted.slots.is_empty() && admitted.snapshots.iter().all(|other| other.position != supply.end) {
                let wish = Wish { position: supply.end, purpose: Purpose::Prompt };
                admitted.snapshots.extend(states.grant(admitted.sequence, wish));
            }
        }
        self.loads.add(admitted, supply, self.block_size);
    }

    /// Sends a grant on its way, now or once the copies in its way are done.
    pub(super) fn grant(&mut self, grant: Grant, now: Time, effects: &mut Vec<Effect>) {
        self.traffic.withhold(grant, self.block_size);
        self.send_cleared_grant(now, effects);
    }

    fn send_cleared_grant(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let Some(grant) = self.traffic.cleared_grant() else { return };
        let loading = grant.admitted.iter().filter(|admitted| admitted.loading);
        let loading: Vec<_> = loading.map(|admitted| admitted.sequence).collect();
        effects.push(Effect::Grant(grant));
        let (loads, mut scene) = self.scene(now, effects);
        for sequence in loading {
            loads.start(sequence, &mut scene);
        }
    }

    /// A sequence's next block is full and written, and ends `prefix`.
    pub(super) fn publish(
        &mut self,
        sequence: SequenceId,
        key: &BlockKey,
        (block, prefix): (BlockId, &Prefix),
        effects: &mut Vec<Effect>,
    ) {
        let (Some(tier), Some(trail)) = (&self.tier, self.trails.get_mut(&sequence)) else { return };
        trail.push(key, block, prefix);
        if trail.blocks.len() <= tier.longest_path() {
            let name = Name::LastBlock(trail.digest);
            self.keep(name, Place::Block { block, tokens: self.block_size }, effects);
        }
    }

    /// Ends a sequence's load, and leaves all that the device has of its trail in the second tier too.
    pub(super) fn release(&mut self, sequence: SequenceId, states: &States, effects: &mut Vec<Effect>) {
        self.loads.cancel(sequence, effects);
        let (Some(tier), Some(trail)) = (&self.tier, self.trails.remove(&sequence)) else { return };
        // Last first: it is given up first, and is of no use without those before it.
        for (block, digest, prefix) in trail.blocks.into_iter().take(tier.longest_path()).rev() {
            if let Some(slot) = states.snapshot(&prefix) {
                self.keep(Name::Snapshot(digest), Place::Slot(slot), effects);
            }
            self.keep(Name::LastBlock(digest), Place::Block { block, tokens: self.block_size }, effects);
        }
    }

    fn keep(&mut self, name: Name, place: Place, effects: &mut Vec<Effect>) {
        if self.tier.as_mut().is_some_and(|tier| tier.keep(name)) {
            effects.push(self.traffic.save(place, name));
        }
    }

    pub(super) fn moved(&mut self, id: MoveId, page: Page, now: Time, effects: &mut Vec<Effect>) {
        match self.traffic.end(id) {
            Reason::Save(name) => {
                self.stats.saved_bytes += page.0.len() as u64;
                self.tier.as_mut().expect("only the second tier saves").fill(name, page);
            }
            Reason::Load(sequence) => {
                let (loads, mut scene) = self.scene(now, effects);
                loads.settle(sequence, &mut scene);
            }
        }
        self.send_cleared_grant(now, effects);
    }

    pub(super) fn fetched(&mut self, sequence: SequenceId, page: Option<Page>, now: Time, effects: &mut Vec<Effect>) {
        let (loads, mut scene) = self.scene(now, effects);
        loads.receive(sequence, page, &mut scene);
    }

    pub(super) fn alarm(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let (loads, mut scene) = self.scene(now, effects);
        loads.alarm(&mut scene);
    }

    fn scene<'a>(&'a mut self, now: Time, effects: &'a mut Vec<Effect>) -> (&'a mut Loads, Scene<'a>) {
        (&mut self.loads, Scene { traffic: &mut self.traffic, stats: &mut self.stats, effects, now })
    }
}
