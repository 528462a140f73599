//! Shares a step's rows among the running sequences.
//!
//! Every decoding sequence gets its row first, and drafts come next. Of what is left for prompts, half goes to the one
//! that was admitted first, so that none is starved, and the rest to the shortest, so that none waits for a long one.
//! A prompt that comes to a picture spends its share on the tower, until that picture can be shown.

use std::collections::BTreeMap;
use std::ops::Range;

use jumar_devices::{Span, Step};

use super::guessing::Draft;
use super::guidance::Debt;
use super::outbox::Outbox;
use super::pace::{Pace, Prefill};
use super::sequence::Sequence;
use super::shelf::{Need, Shelf};
use super::thrift::Offer;
use super::{Config, Speculation, pipeline};
use crate::{SequenceId, Time};

/// What the scheduler remembers of a span until its result is in.
#[derive(Clone, Debug)]
pub(super) struct Share {
    pub(super) id: SequenceId,
    pub(super) positions: Range<usize>,
    /// How many of its last rows need logits.
    pub(super) outputs: usize,
    /// How many of those are guesses.
    pub(super) drafted: usize,
    /// How many guesses the device makes after it.
    pub(super) guesses: usize,
}

/// A step, and what the scheduler remembers of it.
pub(super) struct Batch {
    pub(super) step: Step,
    pub(super) shares: Vec<Share>,
    pub(super) prefill: Prefill,
    /// Whether it has decoding sequences.
    pub(super) decodes: bool,
    pub(super) built: Time,
}

/// What a step is built from, beside the sequences.
pub(super) struct Occasion<'a> {
    pub(super) config: &'a Config,
    pub(super) number: u64,
    pub(super) now: Time,
    /// Given if prefill is to be sized by time.
    pub(super) pace: Option<&'a Pace>,
    /// The most rows of one prompt.
    pub(super) max_chunk: usize,
    /// How many sequences run.
    pub(super) running: usize,
    /// Given if there is speculation.
    pub(super) offer: Option<Offer>,
}

impl<'a> Occasion<'a> {
    pub(super) fn speculation(&self) -> Option<(&'a Speculation, Offer)> {
        self.config.speculation.as_ref().zip(self.offer)
    }
}

struct Pick<'a> {
    id: SequenceId,
    sequence: &'a mut Sequence,
    /// Rows for known tokens, or one for a pending token.
    rows: usize,
    /// What the tower does for it, in rows.
    effort: usize,
    draft: Draft,
}

/// What is left of a step.
#[derive(Clone, Copy)]
struct Budget {
    rows: usize,
    outputs: usize,
    /// For prefill, if it is sized by time.
    seconds: f64,
}

/// Builds a step from the blocks that the sequences hold, and marks its rows as scheduled.
pub(super) fn build(
    running: &mut BTreeMap<SequenceId, Sequence>,
    shelf: &mut Shelf,
    occasion: &Occasion,
    outbox: &mut Outbox,
) -> Batch {
    let config = occasion.config;
    let most_decodes = pipeline::most_decodes(running.values(), config.stages);
    let mut picks = Vec::with_capacity(running.len());
    let mut prompts = Vec::new();
    for (&id, sequence) in running {
        // Nothing but the host brings a token from the last stage to the first.
        let awaits_token = config.stages > 1 && sequence.backlog() == 0;
        if room(sequence, config) == 0 || sequence.rows_wanted() == 0 || awaits_token {
            continue;
        }
        if sequence.backlog() <= 1 {
            picks.push(Pick { id, sequence, rows: 1, effort: 0, draft: Draft::default() });
        } else {
            prompts.push(Pick { id, sequence, rows: 0, effort: 0, draft: Draft::default() });
        }
    }
    if picks.len() > most_decodes {
        picks.sort_by_key(|pick| pick.sequence.last_step);
        picks.truncate(most_decodes);
    }
    let decodes = !picks.is_empty();
    let mut rows = config.max_extent.rows - picks.len();
    let mut outputs = config.max_extent.outputs - picks.len();

    if config.speculation.is_some() {
        // Guesses must not starve the prompts.
        let spare = rows.min(outputs) / if prompts.is_empty() { 1 } else { 2 };
        let drafted = draft(&mut picks, spare, occasion);
        rows -= drafted;
        outputs -= drafted;
    }
    let next_pictures =
        prompts.iter().filter_map(|Pick { sequence, .. }| sequence.origin.pictures_from(sequence.scheduled).next());
    shelf.begin_step(next_pictures.map(|(_, item)| item));
    share_among(&mut prompts, Budget { rows, outputs, seconds: 0.0 }, shelf, occasion);
    let mut prefill = Prefill::encoding(prompts.iter().map(|prompt| prompt.effort).sum());
    for prompt in prompts.into_iter().filter(|prompt| prompt.rows > 0) {
        prefill.add(Prefill::chunk(prompt.sequence.scheduled, prompt.rows));
        picks.push(prompt);
    }

    // Devices want the spans of one row first.
    picks.sort_by_key(|pick| pick.rows + pick.draft.tokens.len() > 1);
    let mut step = Step { number: occasion.number, timed: occasion.number <= config.timed_steps, ..Step::default() };
    step.encodes = shelf.end_step();
    step.spans.reserve(picks.len());
    let shares = picks.into_iter().map(|pick| pick.append_to(&mut step, shelf, occasion, outbox)).collect();
    Batch { step, shares, prefill, decodes, built: occasion.now }
}

/// The positions that a sequence has blocks for, and has not given to a step.
fn room(sequence: &Sequence, config: &Config) -> usize {
    sequence.table.len() * config.block_size - sequence.scheduled
}

/// Gives the decoding sequences drafts of at most `most` tokens in all, and says how many those came to.
fn draft(picks: &mut [Pick], most: usize, occasion: &Occasion) -> usize {
    let mut drafted = 0;
    for Pick { sequence, draft, .. } in picks {
        let ahead = room(sequence, occasion.config).min(sequence.horizon() - sequence.scheduled) - 1;
        *draft = sequence.take_draft(ahead.min(most - drafted), occasion);
        drafted += draft.tokens.len();
    }
    drafted
}

fn share_among(prompts: &mut [Pick], mut budget: Budget, shelf: &mut Shelf, occasion: &Occasion) {
    let oldest = prompts.iter_mut().min_by_key(|prompt| (prompt.sequence.priority(), prompt.sequence.seat.number));
    let Some(oldest) = oldest else { return };
    budget.seconds = occasion.pace.map_or(0.0, |pace| pace.allowance(oldest.sequence.scheduled));
    let half =
        Budget { rows: budget.rows.div_ceil(2), outputs: budget.outputs.div_ceil(2), seconds: budget.seconds / 2.0 };
    budget.pay(oldest.take(half, Need::Claimed, shelf, occasion));

    prompts
        .sort_by_cached_key(|Pick { sequence, .. }| (sequence.priority(), sequence.work(shelf), sequence.seat.number));
    for prompt in prompts {
        budget.pay(prompt.take(budget, Need::None, shelf, occasion));
    }
}

impl Budget {
    /// What `prefill` takes of a step, if it has so many `outputs`.
    fn of(prefill: Prefill, outputs: usize, occasion: &Occasion) -> Self {
        Self { rows: prefill.rows(), outputs, seconds: occasion.pace.map_or(0.0, |pace| pace.seconds(prefill)) }
    }

    fn pay(&mut self, cost: Self) {
        self.rows -= cost.rows;
        self.outputs -= cost.outputs;
        self.seconds = (self.seconds - cost.seconds).max(0.0);
    }
}

impl Pick<'_> {
    fn position(&self) -> usize {
        self.sequence.scheduled + self.rows
    }

    /// Adds as much of a prompt as fits in `offer`, and gives what that costs. On the shelf, its pictures may displace
    /// those that are needed no more than `overrides`.
    fn take(&mut self, offer: Budget, overrides: Need, shelf: &mut Shelf, occasion: &Occasion) -> Budget {
        let mut left = offer;
        let mut end = self.sequence.scheduled + self.sequence.rows_wanted();
        let origin = self.sequence.origin.clone();
        for (start, item) in origin.pictures_from(self.position()) {
            self.take_rows(start, &mut left, occasion);
            if self.position() >= start {
                let in_time =
                    occasion.pace.map_or(usize::MAX, |pace| pace.effort_within(left.seconds, self.position()));
                let effort = shelf.encode(item, self.rows_allowed(left, occasion).min(in_time), overrides);
                left.pay(Budget::of(Prefill::encoding(effort), 0, occasion));
                self.effort += effort;
            }
            if self.position() < start || shelf.lacks(item) > 0 {
                end = self.position();
                break;
            }
        }
        self.take_rows(end, &mut left, occasion);
        let mut cost = offer;
        cost.pay(left);
        cost
    }

    /// Adds as many of the rows before `end` as `left` can pay for.
    fn take_rows(&mut self, end: usize, left: &mut Budget, occasion: &Occasion) {
        let position = self.position();
        let without_logits = self.sequence.first_output().saturating_sub(position);
        let in_time = occasion.pace.map_or(usize::MAX, |pace| pace.rows_within(left.seconds, position));
        let allowed = self.rows_allowed(*left, occasion).min(in_time).min(without_logits + left.outputs);
        let rows = end.saturating_sub(position).min(allowed);
        left.pay(Budget::of(Prefill::chunk(position, rows), rows.saturating_sub(without_logits), occasion));
        self.rows += rows;
    }

    fn rows_allowed(&self, left: Budget, occasion: &Occasion) -> usize {
        left.rows.min(occasion.max_chunk - self.rows - self.effort)
    }

    fn append_to(self, step: &mut Step, shelf: &Shelf, occasion: &Occasion, outbox: &mut Outbox) -> Share {
        let Pick { id, sequence, rows, draft, .. } = self;
        let position = sequence.scheduled;
        let drafted = draft.tokens.len();
        let end = position + rows + drafted;
        let outputs = end.saturating_sub(position.max(sequence.first_output()));
        let pending = sequence.backlog() == 0;

        let chooses = position + rows >= sequence.tokens.end();
        let masked = chooses && sequence.guidance.is_some();
        if masked && let Some(guidance) = &mut sequence.guidance {
            guidance.ask(&sequence.tokens, &draft.tokens, occasion.now, outbox);
            guidance.owe(Debt { step: step.number, span: step.spans.len(), position: position + rows });
            guidance.pay(&sequence.tokens, outbox);
        }

        let first_row = step.tokens.len();
        if pending {
            step.tokens.push(0);
        } else {
            step.tokens.extend_from_slice(&sequence.tokens.slice(position..position + rows));
        }
        step.tokens.extend(&draft.tokens);
        let drafting = sequence.drafting(position..end, &draft, occasion);
        let guesses = drafting.guesses;
        let first_block = step.blocks.len();
        step.blocks.extend(&sequence.table[..(end + guesses).div_ceil(occasion.config.block_size)]);
        step.spans.push(Span {
            rows: first_row..step.tokens.len(),
            position,
            blocks: first_block..step.blocks.len(),
            state: sequence.span_state(position..end, drafted + usize::from(masked)),
            sight: sequence.origin.sight(position..end, shelf),
            adapter: sequence.origin.request.terms.adapter.clone(),
            outputs,
            pending,
            drafting,
            sampling: sequence.sampling(masked),
        });
        sequence.scheduled = end;
        sequence.last_step = step.number;
        Share { id, positions: position..end, outputs, drafted, guesses }
    }
}
