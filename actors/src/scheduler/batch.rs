//! Shares a step's tokens among the running sequences.
//!
//! Every decoding sequence gets its row first, so a long prompt never stalls a stream by more than one step. Drafts
//! come next, and prompts take what is left, in order, a chunk at a time.

use std::collections::BTreeMap;

use jumar_devices::{Span, Step, TokenId};

use super::Config;
use super::sequence::{Key, Sequence};

/// What the scheduler remembers of a span until its result is in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub(super) key: Key,
    /// The position after its last row.
    pub(super) end: usize,
    /// How many of its last rows are guesses.
    pub(super) drafted: usize,
}

struct Pick<'a> {
    key: Key,
    sequence: &'a mut Sequence,
    /// Rows for known tokens, or one for a pending token.
    rows: usize,
    draft: Vec<TokenId>,
}

/// Builds step `number` from the blocks that the sequences hold, and marks its rows as scheduled.
pub(super) fn build(running: &mut BTreeMap<Key, Sequence>, config: &Config, number: u64) -> (Step, Vec<Share>) {
    let room = |sequence: &Sequence| sequence.table.len() * config.block_size - sequence.scheduled;
    let (mut picks, prompts): (Vec<_>, Vec<_>) = running
        .iter_mut()
        .filter(|(_, sequence)| room(sequence) > 0 && (sequence.backlog() > 0 || sequence.awaits_token()))
        .map(|(&key, sequence)| Pick { key, sequence, rows: 1, draft: Vec::new() })
        .partition(|pick| pick.sequence.backlog() <= 1);
    let mut tokens = config.max_extent.rows - picks.len();
    let mut outputs = config.max_extent.outputs - picks.len();

    if let Some(speculation) = &config.speculation {
        for Pick { sequence, draft, .. } in &mut picks {
            let ahead = room(sequence).min(sequence.horizon() - sequence.scheduled) - 1;
            let limit = speculation.draft_tokens.min(ahead).min(tokens).min(outputs);
            if limit > 0 && sequence.backoff.is_due() {
                *draft = speculation.proposer.propose(&sequence.tokens, limit);
                // Nothing may be sampled after a stop token: a grammar that has ended would fail the whole span.
                draft.truncate(draft.iter().take_while(|token| !sequence.stops_at(**token)).count());
                tokens -= draft.len();
                outputs -= draft.len();
            }
        }
    }
    for Pick { key, sequence, draft, .. } in prompts {
        let without_logits = sequence.first_output().saturating_sub(sequence.scheduled);
        let rows = sequence.backlog().min(tokens).min(without_logits + outputs);
        if rows > 0 {
            tokens -= rows;
            outputs -= rows.saturating_sub(without_logits);
            picks.push(Pick { key, sequence, rows, draft });
        }
    }

    // Devices want the spans of one row first.
    picks.sort_by_key(|pick| pick.rows + pick.draft.len() > 1);
    let mut step = Step { timed: number <= config.timed_steps, ..Step::default() };
    step.spans.reserve(picks.len());
    let shares = picks.into_iter().map(|pick| pick.append_to(&mut step, config.block_size, number)).collect();
    (step, shares)
}

impl Pick<'_> {
    fn append_to(self, step: &mut Step, block_size: usize, number: u64) -> Share {
        let Pick { key, sequence, rows, draft } = self;
        let (position, pending) = (sequence.scheduled, sequence.backlog() == 0);
        let (first_row, first_block, end) = (step.tokens.len(), step.blocks.len(), position + rows + draft.len());
        step.tokens.extend(if pending { &[0] } else { &sequence.tokens[position..][..rows] });
        step.tokens.extend(&draft);
        step.blocks.extend(&sequence.table[..end.div_ceil(block_size)]);
        step.spans.push(Span {
            rows: first_row..step.tokens.len(),
            position,
            blocks: first_block..step.blocks.len(),
            outputs: end.saturating_sub(position.max(sequence.first_output())),
            pending,
            sampler: sequence.sampler.clone(),
        });
        (sequence.scheduled, sequence.last_step) = (end, number);
        Share { key, end, drafted: draft.len() }
    }
}
