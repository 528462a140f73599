//! A replica's sequences, and every change in their lives: arrival, admission, results, preemption and the end.
//!
//! What the BlockManager and the callers must hear of these changes collects in two outboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use jumar_devices::SpanOutput;
use jumar_devices::sampling::Sampled;

use super::Config;
use super::batch::Share;
use super::sequence::{Key, Sequence};
use crate::blocks::{self, Admitted, Grant, Reserve, Scope};
use crate::{Failure, Request, SequenceId, Stats, Update};

#[derive(Default)]
pub(super) struct Queues {
    pub(super) running: BTreeMap<Key, Sequence>,
    waiting: BTreeMap<Key, Sequence>,
    /// Of every sequence in either queue.
    keys: BTreeMap<SequenceId, Key>,
    /// Sequences that have ended, by the number of the last step in flight that uses their blocks.
    parting: BTreeMap<u64, Vec<SequenceId>>,
    /// The number of the latest step whose results are in.
    retired: u64,
    pub(super) totals: Stats,
    pub(super) to_blocks: Vec<blocks::Message>,
    pub(super) to_callers: Vec<(SequenceId, Update)>,
}

impl Queues {
    pub(super) fn stats(&self) -> Stats {
        Stats { running: self.running.len(), waiting: self.waiting.len(), ..self.totals.clone() }
    }

    /// Queues a request whose choices are numbered from `first`.
    pub(super) fn submit(&mut self, first: SequenceId, Request { choices, terms }: Request, config: &Config) {
        let Some(prompt) = choices.first().map(|sampler| Arc::new(sampler.prompt().to_vec())) else { return };
        let scope = match config.prefix_caching {
            true => Some(Scope::Salt(terms.cache_salt.clone())),
            false => (choices.len() > 1).then_some(Scope::Request(first)),
        };
        let leader = Key { priority: terms.priority, id: first };
        for (id, sampler) in (first.0..).map(SequenceId).zip(choices) {
            let mut sequence = Sequence::new(sampler, prompt.clone(), terms.clone(), scope.clone());
            sequence.leader = (id != first).then_some(leader);
            self.keys.insert(id, Key { id, ..leader });
            self.waiting.insert(Key { id, ..leader }, sequence);
        }
    }

    /// What the next step needs, whatever the steps in flight turn out to give.
    pub(super) fn reserve(&self, config: &Config) -> Reserve {
        let rows = 1 + config.speculation.as_ref().map_or(0, |speculation| speculation.draft_tokens);
        let mut reserve = Reserve { token_budget: config.max_extent.rows, ..Reserve::default() };
        for (key, sequence) in &self.running {
            let blocks = (sequence.scheduled + rows).min(sequence.horizon()).div_ceil(config.block_size);
            if blocks > sequence.table.len() {
                reserve.grow.push((key.id, blocks - sequence.table.len()));
            }
            reserve.token_budget = reserve.token_budget.saturating_sub(sequence.backlog().max(1));
        }
        let seats = if reserve.token_budget > 0 { config.max_running - self.running.len() } else { 0 };
        let is_prefilling = |leader: Key| {
            let running = self.running.get(&leader);
            running.map_or_else(|| self.waiting.contains_key(&leader), |leader| leader.written < leader.prompt_len())
        };
        // The other choices of a request wait for the first to publish the blocks of their prompt, if it fills any.
        let ready = self.waiting.iter().take(seats).filter(|(_, sequence)| {
            sequence.prompt_len() <= config.block_size || !sequence.leader.is_some_and(is_prefilling)
        });
        reserve.admit = ready.map(|(key, sequence)| sequence.admission(key.id)).collect();
        reserve
    }

    /// Passes over sequences that have ended since the request. Their release is on its way already.
    pub(super) fn take_grant(&mut self, grant: Grant, replica: usize) {
        for (id, block) in grant.grown {
            if let Some(sequence) = self.keys.get(&id).and_then(|key| self.running.get_mut(key)) {
                sequence.table.push(block);
            }
        }
        for Admitted { sequence: id, table, cached_tokens } in grant.admitted {
            let waiting = self.keys.get(&id).and_then(|key| self.waiting.remove_entry(key));
            let Some((key, mut sequence)) = waiting else { continue };
            (sequence.table, sequence.scheduled, sequence.written) = (table, cached_tokens, cached_tokens);
            if !std::mem::replace(&mut sequence.started, true) {
                self.to_callers.push((id, Update::Started { cached_tokens, replica }));
                if matches!(sequence.scope, Some(Scope::Salt(_))) {
                    self.totals.prefix_queries += sequence.prompt_len() as u64;
                    self.totals.prefix_hits += cached_tokens as u64;
                }
            }
            self.running.insert(key, sequence);
        }
    }

    /// Whether a running sequence deserves its blocks less than `starved` does.
    pub(super) fn has_victim_for(&self, starved: SequenceId) -> bool {
        let last = self.running.last_key_value().map(|(key, _)| key);
        self.keys.get(&starved).zip(last).is_some_and(|(starved, last)| starved < last)
    }

    /// Sends the least deserving sequence back to the queue. No step may be in flight, so it has no results to come.
    pub(super) fn preempt(&mut self) {
        let (key, mut sequence) = self.running.pop_last().expect("there is a victim");
        assert!(sequence.last_step <= self.retired, "{:?} was preempted with a step in flight", key.id);
        (sequence.table, sequence.scheduled, sequence.written) = (Vec::new(), 0, 0);
        self.to_blocks.push(blocks::Message::Release(key.id));
        self.waiting.insert(key, sequence);
        self.totals.preemptions += 1;
    }

    /// Takes the results of the oldest step in flight. Those of sequences that have ended meanwhile are dropped.
    pub(super) fn retire(&mut self, shares: Vec<Share>, outputs: Vec<SpanOutput>, block_size: usize) {
        assert_eq!(shares.len(), outputs.len(), "the device must answer every span");
        self.retired += 1;
        self.to_callers.reserve(shares.len());
        for (share, output) in shares.into_iter().zip(outputs) {
            match output {
                Ok(results) => self.take_results(share, results, block_size),
                Err(error) => self.fail(share.key.id, Failure::Sampling(error.to_string())),
            }
        }
        let parted = self.parting.remove(&self.retired).unwrap_or_default();
        self.to_blocks.extend(parted.into_iter().map(blocks::Message::Release));
    }

    fn take_results(&mut self, Share { key, end, drafted }: Share, results: Vec<Sampled>, block_size: usize) {
        let Some(sequence) = self.running.get_mut(&key) else { return };
        let mut refuted = 0;
        if drafted > 0 {
            let accepted = results.len() - 1;
            refuted = drafted - accepted;
            sequence.backoff.record(accepted);
            self.totals.count_draft(drafted, accepted);
        }

        let known = sequence.tokens.len();
        let ended = sequence.accept(results, |update| self.to_callers.push((key.id, update)));
        self.totals.generated_tokens += (sequence.tokens.len() - known) as u64;
        if known == sequence.prompt_len() && sequence.tokens.len() > known && sequence.leader.is_none() {
            self.totals.prompt_tokens += known as u64;
        }

        let in_full_blocks = |positions: usize| positions / block_size * block_size;
        let published = in_full_blocks(sequence.written);
        sequence.scheduled -= refuted;
        sequence.written = (end - refuted).min(sequence.tokens.len());
        let filled = &sequence.tokens[published..in_full_blocks(sequence.written)];
        if !filled.is_empty() && sequence.scope.is_some() {
            self.to_blocks.push(blocks::Message::Publish(key.id, filled.to_vec()));
        }
        if ended {
            self.remove(key.id);
        }
    }

    /// Ends a sequence, unless it has ended already.
    pub(super) fn fail(&mut self, id: SequenceId, failure: Failure) {
        if self.remove(id) {
            self.to_callers.push((id, Update::Failed(failure)));
        }
    }

    pub(super) fn fail_all(&mut self, failure: &Failure) {
        while let Some((&id, _)) = self.keys.first_key_value() {
            self.fail(id, failure.clone());
        }
    }

    /// Forgets a sequence, and has its blocks released once no step uses them. Returns whether it was still alive.
    fn remove(&mut self, id: SequenceId) -> bool {
        let Some(key) = self.keys.remove(&id) else { return false };
        let sequence = self.running.remove(&key).or_else(|| self.waiting.remove(&key)).expect("a key has a sequence");
        // A waiting sequence is released too: a grant for it may be on its way.
        match sequence.last_step > self.retired {
            true => self.parting.entry(sequence.last_step).or_default().push(id),
            false => self.to_blocks.push(blocks::Message::Release(id)),
        }
        true
    }
}
