//! The figures that a replica keeps.

use serde::{Deserialize, Serialize};

/// One replica's load now, and its totals since the start. Each field has an owner, who reports it whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// The sequences and the steps.
    pub scheduler: SchedulerStats,
    /// Blocks that live sequences hold.
    pub used_blocks: usize,
    /// The slots of recurrent state.
    pub states: StateStats,
    /// The second tier, and what was fetched from peers.
    pub external: ExternalStats,
    /// What waits for peers.
    pub depot: DepotStats,
}

/// What a replica's scheduler counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchedulerStats {
    /// Sequences that hold blocks.
    pub running: usize,
    /// Sequences in the queue.
    pub waiting: usize,
    /// Steps run.
    pub steps: u64,
    /// Steps by their number of tokens: entry `i` counts those with at most `2^i` and more than half of that.
    pub steps_by_tokens: [u64; 20],
    /// Tokens in all steps.
    pub step_tokens: u64,
    /// Prompt tokens of the requests that have reached their first generated token.
    pub prompt_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Times that a sequence gave up its blocks for another.
    pub preemptions: u64,
    /// Pictures that the vision tower has encoded. A pair of a video's frames counts as one.
    pub encoded_pictures: u64,
    /// Prompt tokens looked up in the prefix cache.
    pub prefix_queries: u64,
    /// Prompt tokens found there.
    pub prefix_hits: u64,
    /// Speculative drafts verified.
    pub drafts: u64,
    /// Tokens in those drafts.
    pub draft_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// Drafted tokens by their place in the draft, from 0, as far as any draft has reached.
    pub draft_tokens_by_position: Vec<u64>,
    /// Those of them that were right; as many entries.
    pub accepted_tokens_by_position: Vec<u64>,
}

/// What a replica has got from beyond its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExternalStats {
    /// Tokens that the devices lacked, and that were asked of the second tier or of a peer.
    pub queries: u64,
    /// Those that came from the second tier.
    pub tier_hits: u64,
    /// Those that came from a peer.
    pub peer_hits: u64,
    /// Requests that named a bundle, and had to do without it.
    pub failed_fetches: u64,
    /// What the second tier holds.
    pub tier_bytes: usize,
    /// All that has been copied there.
    pub saved_bytes: u64,
}

/// What has become of a replica's bundles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DepotStats {
    /// Of those that wait.
    pub bytes: usize,
    /// All that there have been.
    pub offered: u64,
    /// Those that a peer came for.
    pub fetched: u64,
    /// Those that ran out of time or room.
    pub dropped: u64,
}

/// How a replica's slots of recurrent state are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateStats {
    /// Working slots that live sequences hold.
    pub used_slots: usize,
    /// Snapshots in the prefix cache.
    pub snapshots: usize,
    /// Snapshots that have entered it.
    pub snapshots_taken: u64,
    /// Those that gave way to another, or lost their blocks.
    pub snapshots_evicted: u64,
    /// Tokens whose blocks were cached, and that were computed again for lack of a snapshot.
    pub recomputed_tokens: u64,
}

impl SchedulerStats {
    pub(crate) fn count_step(&mut self, tokens: usize) {
        let bucket = (tokens.next_power_of_two().ilog2() as usize).min(self.steps_by_tokens.len() - 1);
        self.steps += 1;
        self.steps_by_tokens[bucket] += 1;
        self.step_tokens += tokens as u64;
    }

    pub(crate) fn count_draft(&mut self, drafted: usize, accepted: usize) {
        self.drafts += 1;
        self.draft_tokens += drafted as u64;
        self.accepted_tokens += accepted as u64;
        let lists = [(&mut self.draft_tokens_by_position, drafted), (&mut self.accepted_tokens_by_position, accepted)];
        for (counts, tokens) in lists {
            counts.resize(counts.len().max(drafted), 0);
            for count in &mut counts[..tokens] {
                *count += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_and_the_last_bucket_take_the_steps_beyond_them() {
        let mut stats = SchedulerStats::default();
        for tokens in [0, 1, 1 << 30] {
            stats.count_step(tokens);
        }
        assert!(matches!(stats.steps_by_tokens, [2, .., 1]));
    }
}
