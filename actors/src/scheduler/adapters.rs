//! Keeps the running sequences to as many different adapters as a step may have.
//!
//! A sequence whose adapter finds no room waits, and so do all behind it that have any adapter. Otherwise newcomers
//! could keep the present adapters in use for ever. Sequences without an adapter pass them, but not those of their own
//! party: the line placed each as if the earlier ones ran, so it could displace a sequence that then comes first again.

use std::collections::{BTreeMap, BTreeSet};

use jumar_devices::Digest;

use super::line::Party;
use super::queues::Queues;
use super::{Config, Priorities};
use crate::SequenceId;

impl Queues {
    /// Drops those of the `waiting` sequences, which are in the line's order, that may not start for their adapters.
    pub(super) fn keep_to_adapter_room(&self, waiting: &mut Vec<(Party, SequenceId)>, config: &Config) {
        if waiting.is_empty() {
            return;
        }
        let mut active: BTreeSet<Digest> = self.adapter_users().into_keys().collect();
        let mut held = BTreeSet::new();
        waiting.retain(|&(party, id)| {
            let lacks_room = self.adapter_of(id).is_some_and(|adapter| {
                active.insert(adapter);
                active.len() > config.max_adapters
            });
            if lacks_room {
                held.insert(party);
            }
            !held.contains(&party)
        });
    }

    /// Where priorities preempt: who must give up its place so that the adapter of the first in line finds room. It
    /// is a user of an adapter that only less urgent sequences have.
    pub(super) fn victim_for_adapter(&self, config: &Config) -> Option<SequenceId> {
        if config.priorities != Priorities::Preemptive || config.max_adapters == 0 {
            return None;
        }
        let (party, id) = self.next_ready(1, config).pop()?;
        let wanted = self.adapter_of(id)?;
        let users = self.adapter_users();
        let is_shut_out = users.len() == config.max_adapters && !users.contains_key(&wanted);
        let (priority, victim) = users.into_values().max()?;
        (is_shut_out && priority > party.priority).then_some(victim)
    }

    /// Each adapter in use, with the most urgent sequence that uses it and that one's priority.
    fn adapter_users(&self) -> BTreeMap<Digest, (i64, SequenceId)> {
        let mut users = BTreeMap::new();
        for (&id, sequence) in &self.running {
            if let Some(adapter) = &sequence.origin.request.terms.adapter {
                let user = (sequence.priority(), id);
                users.entry(adapter.digest).and_modify(|first| *first = user.min(*first)).or_insert(user);
            }
        }
        users
    }

    fn adapter_of(&self, id: SequenceId) -> Option<Digest> {
        Some(self.origin(id)?.request.terms.adapter.as_ref()?.digest)
    }
}
