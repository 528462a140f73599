//! One request and one sequence, as the scheduler sees them.

use std::ops::Range;
use std::sync::Arc;

use jumar_devices::sampling::{Params, Sampled, Sampling, Tokens};
use jumar_devices::{BlockId, Placed, SamplerId, Sight, SpanState, TokenId};

use super::guessing::Guessing;
use super::guidance::Guidance;
use super::line::Party;
use super::outbox::Outbox;
use super::recurrence::{self, Recurrence};
use super::shelf::{self, Item, Shelf};
use super::{Config, Priorities};
use crate::blocks::{self, Admission, Effort, Scope};
use crate::{Finish, Request, SequenceId, SubmissionId, Time, Transfer, Update};

/// A request that has been submitted. Its choices share it, and have nothing of their own until they are admitted.
pub(super) struct Origin {
    pub(super) request: Request,
    /// Its first choice, which computes the prompt for all, and scores it.
    pub(super) first: SequenceId,
    pub(super) party: Party,
    pub(super) scope: Option<Scope>,
    pub(super) arrived: Time,
    /// For each of its pictures.
    efforts: Arc<[Effort]>,
}

impl Origin {
    pub(super) fn new(
        submission: SubmissionId,
        first: SequenceId,
        request: Request,
        config: &Config,
        arrived: Time,
    ) -> Self {
        // What a peer sends who may be anybody must stay with the request that named it, as must all that follows from it.
        let is_suspect = matches!(request.terms.transfer, Some(Transfer::TakeOver(claim)) if !claim.trusted);
        let scope = if config.prefix_caching && !is_suspect {
            Some(Scope::Shared(request.terms.realm()))
        } else {
            (request.choices > 1).then_some(Scope::Request(first))
        };
        let priority = if config.priorities == Priorities::Ignored { 0 } else { request.terms.priority };
        let efforts = shelf::efforts(&request.pictures, config.tower.as_ref());
        Self { request, first, party: Party { priority, submission }, scope, arrived, efforts }
    }

    /// The pictures that have a token at `position` or later, each with the position of its first.
    pub(super) fn pictures_from(&self, position: usize) -> impl Iterator<Item = (usize, Item<'_>)> {
        let passed = self.efforts.partition_point(|effort| effort.until <= position);
        let salt = self.request.terms.cache_salt;
        self.request.pictures[passed..].iter().zip(&self.efforts[passed..]).map(move |(placed, effort)| {
            (placed.position, Item { picture: &placed.picture, salt, effort: effort.rows })
        })
    }

    /// What its pictures mean for a span over `positions`. Those in the span must be on the shelf.
    pub(super) fn sight(&self, positions: Range<usize>, shelf: &Shelf) -> Sight {
        let place = |placed: &Placed| {
            let (_, item) = self.pictures_from(placed.position).next().expect("it is one of the request's");
            shelf.place(item).expect("a picture keeps its place in the step that shows it")
        };
        Sight::of(&self.request.pictures, positions, place)
    }

    pub(super) fn ids(&self) -> Range<SequenceId> {
        self.first..self.first.after(self.request.choices)
    }

    /// Whether the prompt is scored for this choice.
    pub(super) fn scores(&self, id: SequenceId) -> bool {
        id == self.first && self.request.params.prompt_logprobs.is_some()
    }

    /// What a choice that has never run asks of the BlockManager.
    pub(super) fn first_admission(&self, id: SequenceId, config: &Config) -> Admission {
        let admission = self.admission(id, Tokens::new(self.request.prompt.clone()), self.unreported(id) - 1, config);
        Admission { transfer: self.request.terms.transfer.filter(|_| id == self.first), ..admission }
    }

    fn admission(&self, id: SequenceId, tokens: Tokens, reusable: usize, config: &Config) -> Admission {
        let has_grammar = self.request.grammar.is_some();
        let hands_over = matches!(self.request.terms.transfer, Some(Transfer::HandOver(_)));
        let least = if hands_over { recurrence::SLOTS_TO_HAND_OVER } else { 0 };
        let working = recurrence::working_slots(config.draft_tokens(), has_grammar).max(least);
        let slots = if config.recurrent { working } else { 0 };
        let wishes = recurrence::wishes(&tokens, self.scope.as_ref(), config);
        let pictures = self.request.pictures.clone();
        let efforts = self.efforts.clone();
        Admission {
            sequence: id,
            tokens,
            pictures,
            efforts,
            reusable,
            scope: self.scope.clone(),
            slots,
            wishes,
            transfer: None,
        }
    }

    /// The first position that a choice's caller wants to hear of.
    fn unreported(&self, id: SequenceId) -> usize {
        if self.scores(id) { 1 } else { self.request.prompt.len() }
    }
}

/// A choice that has been admitted, even if it was preempted since.
///
/// While it runs, `written <= scheduled`, and `scheduled` passes `tokens.end()` only by rows whose token is pending or
/// drafted. Every position is given to a step once, unless its row gave no result or the sequence was preempted.
pub(super) struct Sequence {
    pub(super) origin: Arc<Origin>,
    pub(super) tokens: Tokens,
    pub(super) table: Vec<BlockId>,
    /// While it runs, if the model has recurrent state.
    pub(super) recurrence: Option<Recurrence>,
    /// Positions that are in the cache or in a step in flight.
    pub(super) scheduled: usize,
    /// Positions that are in the cache.
    pub(super) written: usize,
    /// The number of the latest step that it was part of.
    pub(super) last_step: u64,
    /// Of its latest admission.
    pub(super) seat: Seat,
    /// Its caller has fallen behind, so it takes no rows.
    pub(super) paused: bool,
    pub(super) guessing: Guessing,
    /// Its next positions are on their way from the second tier or from a peer, so it takes no rows either.
    pub(super) loading: bool,
    pub(super) guidance: Option<Guidance>,
    /// Where its bundle ends, if it has one to hand over.
    pub(super) bundle_end: Option<usize>,
    params: Arc<Params>,
    /// Positions that the caller has heard of, or does not care about.
    reported: usize,
}

/// A sequence's place among those that run.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) sampler: SamplerId,
    /// Counts the replica's admissions.
    pub(super) number: u64,
    /// It was admitted ahead of its turn, for being short.
    pub(super) overtook: bool,
    /// A step has told the sampler whom it now serves.
    pub(super) introduced: bool,
}

impl Sequence {
    pub(super) fn new(id: SequenceId, origin: Arc<Origin>, seat: Seat) -> Self {
        let Request { prompt, params, grammar, .. } = &origin.request;
        let params = Params {
            seed: params.seed.wrapping_add(id.0 - origin.first.0),
            prompt_logprobs: params.prompt_logprobs.filter(|_| origin.scores(id)),
            ..params.clone()
        };
        Self {
            tokens: Tokens::new(prompt.clone()),
            table: Vec::new(),
            recurrence: None,
            scheduled: 0,
            written: 0,
            last_step: 0,
            seat,
            paused: false,
            guessing: Guessing::default(),
            loading: false,
            guidance: grammar.clone().map(|grammar| Guidance::new(id, origin.party.submission, grammar)),
            bundle_end: origin.bundle(id).map(|(_, end)| end),
            params: Arc::new(params),
            reported: origin.unreported(id),
            origin,
        }
    }

    pub(super) fn prompt_len(&self) -> usize {
        self.tokens.prompt().len()
    }

    pub(super) fn priority(&self) -> i64 {
        self.origin.party.priority
    }

    /// The most positions that it can come to need. Its last token is never fed back.
    pub(super) fn horizon(&self) -> usize {
        self.prompt_len() + self.origin.request.terms.max_tokens - 1
    }

    /// The first position whose logits are needed.
    pub(super) fn first_output(&self) -> usize {
        self.reported - 1
    }

    /// Known tokens that no step has taken yet.
    pub(super) fn backlog(&self) -> usize {
        self.tokens.end().saturating_sub(self.scheduled)
    }

    /// Its backlog, and the tower's work that this waits for, in rows.
    pub(super) fn work(&self, shelf: &Shelf) -> usize {
        self.backlog() + self.origin.pictures_from(self.scheduled).map(|(_, item)| shelf.lacks(item)).sum::<usize>()
    }

    /// Whether it waits neither for its caller nor for a load.
    pub(super) fn is_active(&self) -> bool {
        !self.paused && !self.loading
    }

    /// Whether it is past its prompt, and its caller waits for more tokens.
    pub(super) fn is_streaming(&self) -> bool {
        self.is_active() && self.backlog() <= 1 && self.scheduled < self.horizon()
    }

    /// The rows that it could take now: those of its backlog, or one for the token that a step is about to sample.
    pub(super) fn rows_wanted(&self) -> usize {
        if !self.is_active() || self.has_lost_its_state() {
            return 0;
        }
        if self.backlog() > 0 {
            return self.backlog() - usize::from(self.guidance.as_ref().is_some_and(Guidance::holds_back));
        }
        let awaits_token = self.scheduled == self.tokens.end() && self.scheduled < self.horizon();
        usize::from(awaits_token && self.guidance.as_ref().is_none_or(Guidance::is_punctual))
    }

    /// Whether it has been set back to a position whose recurrent state was overwritten.
    pub(super) fn has_lost_its_state(&self) -> bool {
        let is_lost = |recurrence: &Recurrence| !recurrence.can_start_at(self.scheduled);
        self.scheduled < self.horizon() && self.recurrence.as_ref().is_some_and(is_lost)
    }

    pub(super) fn stops_at(&self, token: TokenId) -> bool {
        self.origin.request.terms.stop_tokens.binary_search(&token).is_ok()
    }

    /// What it asks of the BlockManager after a preemption.
    pub(super) fn admission(&self, id: SequenceId, config: &Config) -> Admission {
        self.origin.admission(id, self.tokens.clone(), self.first_output(), config)
    }

    /// The most positions that can have been scheduled once the next step has decoded for it.
    pub(super) fn reach(&self, config: &Config) -> usize {
        (self.scheduled + 1 + config.draft_tokens()).min(self.horizon())
    }

    /// The slots of a span over `positions`, of whose last rows up to `doubtful` may have to be computed again.
    pub(super) fn span_state(&mut self, positions: Range<usize>, doubtful: usize) -> SpanState {
        // Nothing goes on from the horizon, but a device may need a slot to compute a single row in.
        let saves_its_end = positions.end < self.horizon() || positions.len() == 1;
        let outcomes = positions.end - doubtful..positions.end + usize::from(saves_its_end);
        let Some(recurrence) = &mut self.recurrence else { return SpanState::default() };
        if let Some(end) = self.bundle_end {
            recurrence.keep(end);
        }
        recurrence.span(positions, outcomes)
    }

    /// For its next span.
    pub(super) fn sampling(&mut self, masked: bool) -> Sampling {
        let history = (!self.seat.introduced).then(|| self.tokens.clone());
        self.seat.introduced = true;
        Sampling { sampler: self.seat.sampler, params: self.params.clone(), history, masked }
    }

    /// Notes that the cache holds its positions up to `end`, and publishes the blocks that this has filled.
    pub(super) fn note_written(&mut self, id: SequenceId, end: usize, config: &Config, outbox: &mut Outbox) {
        let published = self.written / config.block_size;
        self.written = end.min(self.tokens.end());
        let filled = published..self.written / config.block_size;
        if !filled.is_empty() && self.origin.scope.is_some() {
            let keys = blocks::keys(&self.tokens, &self.origin.request.pictures, config.block_size, filled);
            outbox.blocks.push(blocks::Message::Publish(id, keys.collect()));
        }
        if let Some(recurrence) = &mut self.recurrence {
            let passed = recurrence.settle(self.written..=self.scheduled);
            outbox.blocks.extend(passed.map(|slot| blocks::Message::Pass(id, slot)));
        }
    }

    /// Takes the results of a span's output rows, up to the one that ends the sequence. Returns whether one did.
    pub(super) fn accept(&mut self, mut results: Vec<Sampled>, mut notify: impl FnMut(Update)) -> bool {
        let scores = results.len().min(self.prompt_len().saturating_sub(self.reported));
        if scores > 0 {
            self.reported += scores;
            notify(Update::PromptScores(results.drain(..scores).collect()));
        }
        for sampled in results {
            self.tokens.push(sampled.token);
            self.reported += 1;
            let stop = self.stops_at(sampled.token).then_some(Finish::Stop);
            let finish = stop.or((self.tokens.end() > self.horizon()).then_some(Finish::Length));
            notify(Update::Token(sampled, finish));
            if finish.is_some() {
                return true;
            }
        }
        false
    }
}
