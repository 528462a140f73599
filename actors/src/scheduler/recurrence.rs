//! Where a running sequence's recurrent state is, and where each of its spans leaves it.
//!
//! State cannot be rewound. So a span saves it at every position from which the sequence may have to go on: after each
//! row of a draft, and on both sides of a row whose mask may come late. Otherwise it is advanced in place,
//! and if such a row gives no token after all, the sequence is preempted.
//!
//! A position that has a snapshot is saved to the snapshot's slot alone, and the next span starts from there. So a
//! reply's snapshots cost no writing at all.

use std::ops::{Range, RangeInclusive};

use jumar_devices::sampling::Tokens;
use jumar_devices::{Save, SlotId, SpanState};

use super::Config;
use crate::blocks::{Purpose, Scope, StateAt, Wish};

/// How many of the last tokens of a prompt or a reply a chat's next turn may lack. Qwen's templates end a prompt with
/// up to four tokens of a think block, which they drop from earlier turns, and they trim a reply.
const REWRITTEN_TOKENS: usize = 8;

/// A sequence that hands its prompt over generates one token. It needs a slot to compute in, and one for its bundle.
pub const SLOTS_TO_HAND_OVER: usize = 2;

/// The most working slots that a sequence needs at once, if its drafts have up to `draft_tokens`.
pub fn working_slots(draft_tokens: usize, has_grammar: bool) -> usize {
    // A late mask sets a sequence back by every step in flight, and a span with a draft is its only one.
    let steps_in_flight = if draft_tokens > 0 { 1 } else { 2 };
    1 + draft_tokens + if has_grammar { steps_in_flight } else { 0 }
}

/// The snapshots to take while `tokens` are computed, the most useful first.
pub(super) fn wishes(tokens: &Tokens, scope: Option<&Scope>, config: &Config) -> Vec<Wish> {
    let before = |end: usize, purpose| Wish { position: end / config.block_size * config.block_size, purpose };
    let prompt_len = tokens.prompt().len();
    // The same prompt, or another choice, must still compute the last token for its logits.
    let for_the_same_prompt = before(prompt_len - 1, Purpose::Prompt);
    match scope {
        _ if !config.recurrent || config.pools => Vec::new(),
        None => Vec::new(),
        Some(Scope::Request(_)) => vec![for_the_same_prompt],
        Some(Scope::Shared(_)) => vec![
            for_the_same_prompt,
            before(prompt_len.saturating_sub(REWRITTEN_TOKENS), Purpose::Prompt),
            before(tokens.end(), Purpose::Reply),
        ],
    }
}

pub(super) struct Recurrence {
    /// The working slots that hold nothing of use. The one that was given up last is taken first.
    spare: Vec<SlotId>,
    /// What the other working slots hold once the steps in flight have run.
    saved: Vec<StateAt>,
    /// Those at positions that have been scheduled are written by then too.
    snapshots: Vec<StateAt>,
}

impl Recurrence {
    pub(super) fn new(slots: Vec<SlotId>, snapshots: Vec<StateAt>) -> Self {
        Self { spare: slots, saved: Vec::new(), snapshots }
    }

    /// Its position must not have been scheduled yet.
    pub(super) fn add_snapshot(&mut self, snapshot: StateAt) {
        self.snapshots.push(snapshot);
    }

    /// Sees that the state at `position`, which has not been passed, lasts as a snapshot would. It takes a working slot.
    pub(super) fn keep(&mut self, position: usize) {
        if !self.has_snapshot(position) {
            let saved = self.saved.extract_if(.., |state| state.position == position).next();
            let slot = saved.map(|state| state.slot).or_else(|| self.spare.pop());
            self.snapshots.push(StateAt { position, slot: slot.expect("a sequence has a slot for its bundle") });
        }
    }

    /// Goes on from a state that was loaded before any span ran, and gives the snapshots that this skips.
    pub(super) fn skip_to(&mut self, state: StateAt) -> impl Iterator<Item = SlotId> {
        if !self.has_snapshot(state.position) {
            self.spare.retain(|&slot| slot != state.slot);
            self.saved.push(state);
        }
        let is_skipped = move |snapshot: &mut StateAt| snapshot.position < state.position;
        self.snapshots.extract_if(.., is_skipped).map(|snapshot| snapshot.slot)
    }

    pub(super) fn has_snapshot(&self, position: usize) -> bool {
        self.snapshots.iter().any(|snapshot| snapshot.position == position)
    }

    /// Whether a span can start at `position`, which has been scheduled.
    pub(super) fn can_start_at(&self, position: usize) -> bool {
        position == 0 || self.slot_at(position).is_some()
    }

    /// The slots of a span over `positions`, after which the sequence goes on from one of `outcomes`, if at all.
    pub(super) fn span(&mut self, positions: Range<usize>, outcomes: Range<usize>) -> SpanState {
        let start = positions.start;
        let from = self.slot_at(start);
        assert_eq!(from.is_some(), start > 0, "the state at position {start} was not kept");
        if !outcomes.contains(&start) {
            self.discard(|position| position == start);
        }

        let mut saves = Vec::new();
        for StateAt { position, slot } in self.snapshots.iter().copied() {
            if start < position && position <= positions.end {
                saves.push(Save { rows: position - start, slot });
            }
        }
        for position in outcomes {
            if position > start && !self.has_snapshot(position) {
                let slot = self.spare.pop().expect("a sequence has a slot for every outcome");
                self.saved.push(StateAt { position, slot });
                saves.push(Save { rows: position - start, slot });
            }
        }
        saves.sort_unstable_by_key(|save| save.rows);
        SpanState { from, saves }
    }

    /// Keeps only the states at `live` positions, and gives the snapshots that the sequence has left behind.
    ///
    /// Those are the ones that it has passed by more than a next turn rewrites, so a reply's snapshot replaces the one
    /// before only when that can no longer be the better one.
    pub(super) fn settle(&mut self, live: RangeInclusive<usize>) -> impl Iterator<Item = SlotId> {
        self.discard(|position| !live.contains(&position));
        let is_behind = move |snapshot: &mut StateAt| snapshot.position + REWRITTEN_TOKENS <= *live.start();
        self.snapshots.extract_if(.., is_behind).map(|snapshot| snapshot.slot)
    }

    pub(super) fn slot_at(&self, position: usize) -> Option<SlotId> {
        self.snapshots.iter().chain(&self.saved).find(|state| state.position == position).map(|state| state.slot)
    }

    fn discard(&mut self, is_spent: impl Fn(usize) -> bool) {
        let spent = self.saved.extract_if(.., |state| is_spent(state.position));
        self.spare.extend(spent.map(|state| state.slot));
    }
}
