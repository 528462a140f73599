//! What an engine reports of its work.

use jumar_actors::blocks::Slots;
use jumar_actors::{DepotStats, ExternalStats, SchedulerStats, StateStats};

/// One replica's load now, and its totals since the start.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Sequences that hold blocks.
    pub running: usize,
    /// Sequences in the queue.
    pub waiting: usize,
    /// Blocks that live sequences hold.
    pub used_blocks: usize,
    /// Blocks in the pool.
    pub total_blocks: usize,
    /// Steps run.
    pub steps: u64,
    /// Steps by their number of tokens: entry `i` counts those with at most `2^i` and more than half of that. The
    /// last entry also counts all that are larger.
    pub steps_by_tokens: Vec<u64>,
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
    /// Slots of recurrent state that live sequences hold. All figures of state are 0 for a model that has none.
    pub used_state_slots: usize,
    /// Slots that there are for them.
    pub total_state_slots: usize,
    /// Snapshots of recurrent state in the prefix cache.
    pub snapshots: usize,
    /// The most that it can have.
    pub max_snapshots: usize,
    /// Snapshots that have entered it.
    pub snapshots_taken: u64,
    /// Those that gave way to another, or lost their blocks.
    pub snapshots_evicted: u64,
    /// Tokens whose blocks were cached, and that were computed again for lack of a snapshot.
    pub recomputed_tokens: u64,
    /// Tokens that the devices lacked, and that were asked of the second tier or of another engine.
    pub external_queries: u64,
    /// Those that came from the second tier.
    pub tier_hits: u64,
    /// Those that came from another engine.
    pub peer_hits: u64,
    /// Requests that were to take over a prompt, and had to compute it.
    pub failed_transfers: u64,
    /// What the second tier holds.
    pub tier_bytes: usize,
    /// All that has been copied there.
    pub tier_saved_bytes: u64,
    /// Prompts whose caches have been kept for another engine.
    pub handovers: u64,
    /// Those that another engine came for.
    pub handovers_fetched: u64,
    /// Those that ran out of time or room.
    pub handovers_dropped: u64,
    /// The size of those that wait.
    pub handover_bytes: usize,
}

impl Stats {
    pub(crate) fn new(counted: jumar_actors::Stats, total_blocks: usize, slots: Slots) -> Self {
        // Taken apart, so that a new counter cannot be forgotten here.
        let jumar_actors::Stats {
            scheduler,
            used_blocks,
            states: StateStats { used_slots, snapshots, snapshots_taken, snapshots_evicted, recomputed_tokens },
            external: ExternalStats { queries, tier_hits, peer_hits, failed_fetches, tier_bytes, saved_bytes },
            depot: DepotStats { bytes, offered, fetched, dropped },
        } = counted;
        let SchedulerStats {
            running,
            waiting,
            steps,
            steps_by_tokens,
            step_tokens,
            prompt_tokens,
            generated_tokens,
            preemptions,
            encoded_pictures,
            prefix_queries,
            prefix_hits,
            drafts,
            draft_tokens,
            accepted_tokens,
            draft_tokens_by_position,
            accepted_tokens_by_position,
        } = scheduler;
        Self {
            running,
            waiting,
            used_blocks,
            total_blocks,
            steps,
            steps_by_tokens: steps_by_tokens.into(),
            step_tokens,
            prompt_tokens,
            generated_tokens,
            preemptions,
            encoded_pictures,
            prefix_queries,
            prefix_hits,
            drafts,
            draft_tokens,
            accepted_tokens,
            draft_tokens_by_position,
            accepted_tokens_by_position,
            used_state_slots: used_slots,
            total_state_slots: slots.working,
            snapshots,
            max_snapshots: slots.snapshots,
            snapshots_taken,
            snapshots_evicted,
            recomputed_tokens,
            external_queries: queries,
            tier_hits,
            peer_hits,
            failed_transfers: failed_fetches,
            tier_bytes,
            tier_saved_bytes: saved_bytes,
            handovers: offered,
            handovers_fetched: fetched,
            handovers_dropped: dropped,
            handover_bytes: bytes,
        }
    }
}
