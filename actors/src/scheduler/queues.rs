//! A replica's sequences, and every change in their lives: arrival, admission, results, preemption and the end.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jumar_devices::sampling::{SampleError, Sampled};
use jumar_devices::{Answer, Guesses, SamplerId, SpanOutput};

use super::Config;
use super::batch::Share;
use super::guessing::Guessing;
use super::line::Line;
use super::outbox::Outbox;
use super::recurrence::Recurrence;
use super::sequence::{Origin, Seat, Sequence};
use super::shelf::Shelf;
use super::thrift::Thrift;
use crate::blocks::{self, Admitted, Grant, Scope};
use crate::grammar::Masked;
use crate::{Failure, SchedulerStats, SequenceId, Submission, SubmissionId, Time, Update};

pub(super) struct Queues {
    pub(super) running: BTreeMap<SequenceId, Sequence>,
    /// All that wait, for their first admission or after a preemption.
    pub(super) line: Line,
    pub(super) preempted: BTreeMap<SequenceId, Sequence>,
    /// The submissions whose callers have fallen behind.
    pub(super) paused: BTreeSet<SubmissionId>,
    /// The requests by their first choice, each with the number of its choices that are alive.
    origins: BTreeMap<SequenceId, (Arc<Origin>, usize)>,
    /// A sampler is free as soon as its sequence stops running, since the device takes steps in order.
    free_samplers: Vec<SamplerId>,
    admissions: u64,
    /// Sequences that have ended, by the number of the last step in flight that uses their blocks.
    parting: BTreeMap<u64, Vec<SequenceId>>,
    /// Those whose bundles are leaving the devices, each with the number of its last step.
    pub(super) exporting: BTreeMap<SequenceId, u64>,
    /// The number of the latest step whose results are in.
    retired: u64,
    pub(super) shelf: Shelf,
    pub(super) thrift: Thrift,
    pub(super) totals: SchedulerStats,
    pub(super) outbox: Outbox,
}

impl Queues {
    pub(super) fn new(max_running: usize, shelf_rows: usize) -> Self {
        Self {
            running: BTreeMap::new(),
            line: Line::default(),
            preempted: BTreeMap::new(),
            paused: BTreeSet::new(),
            origins: BTreeMap::new(),
            free_samplers: (0..max_running).rev().map(SamplerId::new).collect(),
            admissions: 0,
            parting: BTreeMap::new(),
            exporting: BTreeMap::new(),
            retired: 0,
            shelf: Shelf::new(shelf_rows),
            thrift: Thrift::default(),
            totals: SchedulerStats::default(),
            outbox: Outbox::default(),
        }
    }

    pub(super) fn stats(&self) -> SchedulerStats {
        let encoded_pictures = self.shelf.encoded;
        SchedulerStats {
            running: self.running.len(),
            waiting: self.line.waiting(),
            encoded_pictures,
            ..self.totals.clone()
        }
    }

    /// The request of a sequence that is running or waiting.
    pub(super) fn origin(&self, id: SequenceId) -> Option<&Arc<Origin>> {
        let (_, (origin, _)) = self.origins.range(..=id).next_back()?;
        let is_alive = self.running.contains_key(&id) || self.line.is_waiting(origin.party, id);
        (origin.ids().contains(&id) && is_alive).then_some(origin)
    }

    pub(super) fn submit(&mut self, submission: Submission, config: &Config, now: Time) {
        for (first, request) in submission.requests.into_iter().filter(|(_, request)| request.choices > 0) {
            let choices = request.choices;
            let origin = Origin::new(submission.id, first, request, config, now);
            self.line.arrive(origin.party, SequenceId::each(origin.ids()));
            self.origins.insert(first, (Arc::new(origin), choices));
        }
    }

    pub(super) fn pause(&mut self, submission: SubmissionId, paused: bool) {
        if paused {
            self.paused.insert(submission);
        } else {
            self.paused.remove(&submission);
        }
        for sequence in self.running.values_mut().filter(|sequence| sequence.origin.party.submission == submission) {
            sequence.paused = paused;
        }
    }

    pub(super) fn take_grant(&mut self, grant: Grant, replica: usize, now: Time) {
        for (id, block) in grant.grown {
            // If it has ended since, its release is on its way.
            if let Some(sequence) = self.running.get_mut(&id) {
                sequence.table.push(block);
            }
        }
        for (id, snapshot) in grant.snapshots {
            if let Some(recurrence) = self.running.get_mut(&id).and_then(|sequence| sequence.recurrence.as_mut()) {
                recurrence.add_snapshot(snapshot);
            }
        }
        for admitted in grant.admitted {
            match self.origin(admitted.sequence) {
                Some(origin) => self.admit(origin.clone(), admitted, replica, now),
                None => self.outbox.blocks.push(blocks::Message::Release(admitted.sequence)),
            }
        }
    }

    fn admit(&mut self, origin: Arc<Origin>, admitted: Admitted, replica: usize, now: Time) {
        let Admitted { sequence: id, table, cached_tokens, overtook, slots, snapshots, loading, tier_tokens } =
            admitted;
        self.line.admit(origin.party, id);
        self.admissions += 1;
        let sampler = self.free_samplers.pop().expect("no more are admitted than there are seats");
        let seat = Seat { sampler, number: self.admissions, overtook, introduced: false };
        let mut sequence = self.preempted.remove(&id).unwrap_or_else(|| {
            let cached_tokens = cached_tokens + tier_tokens;
            self.outbox.updates.push((id, Update::Started { cached_tokens, replica }));
            if matches!(origin.scope, Some(Scope::Shared(_))) {
                self.totals.prefix_queries += origin.request.prompt.len() as u64;
                self.totals.prefix_hits += cached_tokens as u64;
            }
            Sequence::new(id, origin, seat)
        });
        sequence.seat = seat;
        sequence.table = table;
        sequence.recurrence = (!slots.is_empty()).then(|| Recurrence::new(slots, snapshots));
        sequence.scheduled = cached_tokens;
        sequence.written = cached_tokens;
        sequence.guessing = Guessing::new(self.thrift.newcomer(), cached_tokens);
        sequence.loading = loading;
        sequence.paused = self.paused.contains(&sequence.origin.party.submission);
        if let Some(guidance) = &mut sequence.guidance {
            guidance.ask(&sequence.tokens, &[], now, &mut self.outbox);
        }
        self.running.insert(id, sequence);
    }

    /// Sends a running sequence back to the line. No step may be in flight, so it has no results to come.
    pub(super) fn preempt(&mut self, id: SequenceId) {
        let mut sequence = self.running.remove(&id).expect("a victim runs");
        assert!(sequence.last_step <= self.retired, "{id:?} was preempted with a step in flight");
        sequence.table = Vec::new();
        sequence.recurrence = None;
        self.free_samplers.push(sequence.seat.sampler);
        self.outbox.blocks.push(blocks::Message::Release(id));
        self.line.preempt(sequence.origin.party, id);
        self.preempted.insert(id, sequence);
        self.totals.preemptions += 1;
    }

    /// Takes the masks of a sequence, unless it has ended. Returns whether it was held back for them.
    pub(super) fn take_masks(&mut self, id: SequenceId, masked: Masked, now: Time, in_time: Duration) -> bool {
        let Some(sequence) = self.running.get_mut(&id).or_else(|| self.preempted.get_mut(&id)) else { return false };
        let guidance = sequence.guidance.as_mut().expect("only a sequence with a grammar asks for masks");
        let was_held_back = guidance.holds_back();
        guidance.receive(masked, now, in_time);
        guidance.pay(&sequence.tokens, &mut self.outbox);
        was_held_back
    }

    /// Takes the results of the oldest step in flight. Those of sequences that have ended meanwhile are dropped.
    pub(super) fn retire(&mut self, shares: Vec<Share>, outputs: Vec<SpanOutput>, config: &Config, now: Time) {
        assert_eq!(shares.len(), outputs.len(), "the device must answer every span");
        self.retired += 1;
        self.outbox.updates.reserve(shares.len());
        for (share, output) in shares.into_iter().zip(outputs) {
            match output {
                Ok(Answer::Sampled(results)) => self.take_results(share, results, None, config, now),
                Ok(Answer::Guessed { sampled, guesses }) => {
                    self.take_results(share, sampled, Some(guesses), config, now)
                }
                Ok(Answer::Pooled(row)) => self.take_pooled(share, row, config),
                Err(SampleError::NothingAllowed) => self.fail(share.id, Failure::NothingAllowed),
                Err(SampleError::Fault(cause)) => self.fail(share.id, Failure::Sampling(cause)),
            }
        }
        let parted = self.parting.remove(&self.retired).unwrap_or_default();
        self.outbox.blocks.extend(parted.into_iter().map(blocks::Message::Release));
    }

    fn take_results(
        &mut self,
        share: Share,
        results: Vec<Sampled>,
        guesses: Option<Guesses>,
        config: &Config,
        now: Time,
    ) {
        let Some(sequence) = self.running.get_mut(&share.id) else { return };
        // Its token was pending on a row whose mask came late.
        if share.positions.start != sequence.written {
            return;
        }
        if share.drafted > 0 && !results.is_empty() {
            self.thrift.count_draft(&mut sequence.guessing.record, share.drafted, results.len() - 1);
            self.totals.count_draft(share.drafted, results.len() - 1);
        }
        let unanswered = share.outputs - results.len();
        let end = share.positions.end - unanswered;
        if unanswered > 0 {
            sequence.scheduled = end;
        }

        let known = sequence.tokens.end();
        let ended = sequence.accept(results, |update| self.outbox.updates.push((share.id, update)));
        let generated = sequence.tokens.end() - known;
        if share.guesses > 0 && generated > 0 && guesses.is_none() {
            sequence.guessing.record.count_refusal();
        }
        sequence.guessing.guesses = guesses.filter(|_| generated > 0);
        self.totals.generated_tokens += generated as u64;
        if known == sequence.prompt_len() && generated > 0 && share.id == sequence.origin.first {
            self.totals.prompt_tokens += known as u64;
        }

        sequence.note_written(share.id, end, config, &mut self.outbox);

        let is_in_the_next_step = sequence.backlog() == 0;
        if ended {
            self.hand_over(share.id, config);
            self.remove(share.id);
        } else if let Some(guidance) = &mut sequence.guidance {
            if generated > 0 {
                guidance.move_on();
                // A draft needs masks too, and is made only when the next step is built.
                if config.speculation.is_none() || is_in_the_next_step || !guidance.is_punctual() {
                    guidance.ask(&sequence.tokens, &[], now, &mut self.outbox);
                }
            } else if unanswered > 0 {
                guidance.miss(&mut self.outbox);
            }
        }
    }

    /// Takes a chunk of a prompt that is pooled. Only the last has a row, which ends the sequence.
    fn take_pooled(&mut self, share: Share, row: Vec<f32>, config: &Config) {
        let Some(sequence) = self.running.get_mut(&share.id) else { return };
        sequence.note_written(share.id, share.positions.end, config, &mut self.outbox);
        if share.outputs > 0 {
            self.totals.prompt_tokens += sequence.prompt_len() as u64;
            self.outbox.updates.push((share.id, Update::Pooled(row)));
            self.remove(share.id);
        }
    }

    /// Ends a sequence, unless it has ended already.
    pub(super) fn fail(&mut self, id: SequenceId, failure: Failure) {
        if self.remove(id) {
            self.outbox.updates.push((id, Update::Failed(failure)));
        }
    }

    pub(super) fn fail_each(&mut self, ids: Range<SequenceId>, failure: &Failure) {
        for id in SequenceId::each(ids) {
            self.fail(id, failure.clone());
        }
    }

    pub(super) fn fail_all(&mut self, failure: &Failure) {
        while let Some((_, (origin, _))) = self.origins.first_key_value() {
            self.fail_each(origin.ids(), failure);
        }
    }

    /// Has the blocks of a sequence that has ended released once the step with that number has.
    pub(super) fn release_after(&mut self, id: SequenceId, last_step: u64) {
        if last_step > self.retired {
            self.parting.entry(last_step).or_default().push(id);
        } else {
            self.outbox.blocks.push(blocks::Message::Release(id));
        }
    }

    /// Forgets a sequence, and has its blocks released once no step uses them. Returns whether it was still alive.
    fn remove(&mut self, id: SequenceId) -> bool {
        let Some(origin) = self.origin(id).cloned() else { return false };
        self.line.leave(origin.party, id);
        let (_, alive) = self.origins.get_mut(&origin.first).expect("it was just found");
        *alive -= 1;
        if *alive == 0 {
            self.origins.remove(&origin.first);
        }

        let running = self.running.remove(&id);
        if let Some(sequence) = &running {
            self.free_samplers.push(sequence.seat.sampler);
            if !self.exporting.contains_key(&id) {
                self.release_after(id, sequence.last_step);
            }
        }
        if let Some(guidance) = running.or_else(|| self.preempted.remove(&id)).and_then(|sequence| sequence.guidance) {
            guidance.close(&mut self.outbox);
        }
        true
    }
}
