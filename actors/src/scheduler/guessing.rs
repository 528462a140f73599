//! A running sequence's drafts: the one that its next span verifies, and what that span asks of the device's drafter.

use std::ops::Range;

use jumar_devices::{Drafting, Guesses, TokenId};

use super::batch::Occasion;
use super::guidance::Guidance;
use super::sequence::Sequence;
use super::thrift::{Offer, Record};
use super::{Config, Source, Speculation};

/// After a rest, a draft model takes in at most so many of the tokens that it missed. With more, a trial would cost as
/// much as if it had never rested.
const CATCH_UP: usize = 32;

/// What the scheduler remembers between a sequence's drafts. It starts afresh at each admission.
#[derive(Default)]
pub(super) struct Guessing {
    pub(super) record: Record,
    /// What the device has guessed after the sequence's latest token.
    pub(super) guesses: Option<Guesses>,
    /// The end of the latest span that the drafter went along with.
    followed: usize,
}

impl Guessing {
    pub(super) fn new(record: Record, cached_tokens: usize) -> Self {
        Self { record, guesses: None, followed: cached_tokens }
    }
}

/// The guesses in a span.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) tokens: Vec<TokenId>,
    /// They are on the device, and `tokens` only counts them.
    is_kept: bool,
}

impl Sequence {
    /// Whether the host would make it a draft now, for which it needs the latest token.
    pub(super) fn wants_a_proposal(&self, offer: &Offer) -> bool {
        self.is_streaming() && offer.depth(&self.guessing.record) > 0
    }

    /// The draft, of at most `limit` tokens, for its span in the step that is being built.
    pub(super) fn take_draft(&mut self, limit: usize, occasion: &Occasion) -> Draft {
        let guesses = self.guessing.guesses.take();
        let Some((speculation, offer)) = occasion.speculation() else { return Draft::default() };
        if limit == 0 || self.backlog() == 0 || !self.guidance.as_ref().is_none_or(Guidance::takes_draft) {
            return Draft::default();
        }
        let mut tokens = match (&speculation.source, guesses) {
            (Source::Host(proposer), _) => {
                let depth = offer.depth(&self.guessing.record).min(limit);
                let tokens = if depth > 0 { proposer.propose(&self.tokens, depth) } else { Vec::new() };
                if !tokens.is_empty() {
                    offer.take_up(&mut self.guessing.record);
                }
                tokens
            }
            (_, Some(Guesses::Named(tokens))) => tokens,
            (_, Some(Guesses::Kept(count))) if self.last_step + 1 == occasion.number => {
                return Draft { tokens: vec![0; count.min(limit)], is_kept: true };
            }
            (_, Some(Guesses::Kept(_)) | None) => Vec::new(),
        };
        // The rows after a stop token would be computed for nothing.
        tokens.truncate(tokens.iter().take(limit).take_while(|token| !self.stops_at(**token)).count());
        Draft { tokens, is_kept: false }
    }

    /// What the drafter does for its span over `positions`, which end with `draft`.
    pub(super) fn drafting(&mut self, positions: Range<usize>, draft: &Draft, occasion: &Occasion) -> Drafting {
        let guessed_by_the_device = |(speculation, _): &(&Speculation, _)| speculation.source.is_device();
        let Some((speculation, offer)) = occasion.speculation().filter(guessed_by_the_device) else {
            return Drafting::default();
        };
        let Config { max_extent, block_size, .. } = *occasion.config;
        let next = self.tokens.get(positions.end);
        let room = self.horizon().min(self.table.len() * block_size) - positions.end;
        let may_guess = next.is_none() && self.guidance.as_ref().is_none_or(Guidance::is_punctual);
        let guesses = if may_guess { offer.depth(&self.guessing.record).min(room) } else { 0 };
        if guesses > 0 {
            offer.take_up(&mut self.guessing.record);
        }

        let only_decodes = positions.len() == 1 && positions.start >= self.prompt_len() && guesses == 0;
        let skipped = matches!(speculation.source, Source::Model) && only_decodes;
        let mut missed = Vec::new();
        if !skipped {
            // The blocks before the span's own may have been published, and are never written again.
            let most = CATCH_UP.min(max_extent.rows / occasion.running).min(positions.start % block_size);
            let first = self.guessing.followed.clamp(positions.start - most, positions.start);
            missed.extend_from_slice(&self.tokens.slice(first..positions.start));
            self.guessing.followed = positions.end;
        }
        Drafting { guesses, drafted: draft.tokens.len(), kept: draft.is_kept, next, skipped, missed }
    }
}
