//! Bounds every wait, from what one scheduler is told and what it asks for.
//!
//! A sequence may wait for those ahead of it. It may not wait for all of a submission's choices, for all of a long
//! prompt, for a stream of short ones, or for another's grammar.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jumar_actors::blocks::{self, Admitted};
use jumar_actors::scheduler::{Config, Effect, Message, Priorities};
use jumar_actors::{SequenceId, Submission, SubmissionId, Time, Update};
use jumar_devices::{Digest, Grid, Placed, Step, Tower};

use crate::scenario::{SLOW_MASK, Scenario};
use crate::tally::Tally;

/// What is due must happen within this many steps: one may be built already, and another have its blocks.
const MOST_STEPS: usize = 3;

pub struct Fairness {
    priorities: Priorities,
    seats: usize,
    tower: Tower,
    max_adapters: usize,
    roomy: bool,
    /// Nothing but the scheduler can keep a stream waiting.
    calm: bool,
    /// Memory never runs short and no state is lost, so only a sequence that waits can have another preempted.
    secure: bool,
    /// A sequence waited when the scheduler was last told something.
    contended: bool,
    preemptions: u64,
    live: BTreeMap<SequenceId, Sequence>,
    paused: BTreeSet<SubmissionId>,
    /// The submissions that have been paused, or have had a sequence admitted.
    touched: BTreeSet<SubmissionId>,
    /// A sequence ran, and was not paused, when blocks were last asked for.
    had_active_run: bool,
    admissions: usize,
    overtakers: u64,
    deferrals: u64,
    crowded_steps: u64,
    /// The steps that were launched since the last check.
    unchecked: usize,
    /// The steps in a row in which an admission was due, and there was none.
    overdue: usize,
}

struct Sequence {
    submission: SubmissionId,
    priority: i64,
    is_first_choice: bool,
    has_grammar: bool,
    adapter: Option<Digest>,
    /// Its prompt and the tokens that its caller has heard.
    length: usize,
    pictures: Arc<[Placed]>,
    /// None while it waits.
    run: Option<Run>,
}

struct Run {
    admission: usize,
    scheduled: usize,
    /// It waits for the second tier or a peer, and so holds up nobody.
    loading: bool,
    /// The steps in a row that it sat out as the oldest prompt.
    passed_over: usize,
    last_token: Option<Time>,
}

impl Sequence {
    fn party(&self) -> (SubmissionId, i64) {
        (self.submission, self.priority)
    }

    /// The tokens that it has left to compute, if it runs and is in its prompt.
    fn prefill(&self) -> Option<usize> {
        self.length.checked_sub(self.run.as_ref().filter(|run| !run.loading)?.scheduled).filter(|&left| left > 1)
    }

    /// Whether a step has the tower work on the picture at which it stands.
    fn is_encoded_for(&self, step: &Step) -> bool {
        let position = self.run.as_ref().map_or(0, |run| run.scheduled);
        let next = Placed::within(&self.pictures, &(position..position + 1)).first();
        next.is_some_and(|next| step.encodes.iter().any(|encode| encode.picture.digest == next.picture.digest))
    }
}

impl Fairness {
    pub fn new(config: &Config, scenario: &Scenario) -> Self {
        Self {
            priorities: config.priorities,
            seats: config.max_running,
            tower: scenario.tower.clone(),
            max_adapters: config.max_adapters,
            roomy: scenario.roomy,
            calm: scenario.roomy && scenario.fault.is_none(),
            secure: scenario.roomy && scenario.lapses == 0,
            contended: false,
            preemptions: 0,
            live: BTreeMap::new(),
            paused: BTreeSet::new(),
            touched: BTreeSet::new(),
            had_active_run: false,
            admissions: 0,
            overtakers: 0,
            deferrals: 0,
            crowded_steps: 0,
            unchecked: 0,
            overdue: 0,
        }
    }

    pub fn count(&self, tally: &mut Tally) {
        tally.add("short prompts admitted ahead of their turn", self.overtakers);
        tally.add("waits for the snapshot of another prompt", self.deferrals);
        tally.add("steps with more adapters wanted than there is room for", self.crowded_steps);
    }

    /// The scheduler is about to take `message`.
    pub fn told(&mut self, message: &Message) {
        match message {
            Message::Submit(submission) => self.submit(submission),
            Message::Granted(grant) => {
                if let Some(id) = grant.deferred {
                    self.defer(id, &grant.admitted);
                }
                for admitted in &grant.admitted {
                    self.admit(admitted);
                }
            }
            Message::Loaded(loaded) => {
                if let Some(run) = self.live.get_mut(&loaded.sequence).and_then(|sequence| sequence.run.as_mut()) {
                    run.loading = false;
                    run.scheduled = loaded.reached.map_or(run.scheduled, |reached| reached.position);
                }
            }
            Message::Pause(submission) => {
                self.paused.insert(*submission);
                self.touched.insert(*submission);
            }
            Message::Resume(submission) => _ = self.paused.remove(submission),
            _ => {}
        }
        self.contended = self.live.values().any(|sequence| sequence.run.is_none());
    }

    fn submit(&mut self, submission: &Submission) {
        for (first, request) in &submission.requests {
            for choice in 0..request.choices {
                let sequence = Sequence {
                    submission: submission.id,
                    priority: if self.priorities == Priorities::Ignored { 0 } else { request.terms.priority },
                    is_first_choice: choice == 0,
                    has_grammar: request.grammar.is_some(),
                    adapter: request.terms.realm().adapter,
                    length: request.prompt.len(),
                    pictures: request.pictures.clone(),
                    run: None,
                };
                self.live.insert(first.after(choice), sequence);
            }
        }
    }

    /// A sequence may wait for the snapshot of one that is being admitted, but of none that is paused.
    fn defer(&mut self, id: SequenceId, admitted: &[Admitted]) {
        assert!(!admitted.is_empty() || self.had_active_run, "{id:?} waits for a snapshot that nobody is taking");
        self.overdue = 0;
        self.deferrals += 1;
    }

    /// Only a short prompt passes an earlier submission that is as urgent and has had no turn. But a request without
    /// an adapter may pass a submission in which any has one.
    fn admit(&mut self, &Admitted { sequence: id, cached_tokens, overtook, loading, .. }: &Admitted) {
        self.overdue = 0;
        self.admissions += 1;
        self.overtakers += u64::from(overtook);
        let Some(&Sequence { submission, priority, adapter, .. }) = self.live.get(&id) else { return };
        let has_adapter = |party| self.live.values().any(|one| one.party() == party && one.adapter.is_some());
        let is_ahead = |other: &Sequence| {
            let is_earlier = other.submission < submission && !self.touched.contains(&other.submission);
            is_earlier && other.priority <= priority && (adapter.is_some() || !has_adapter(other.party()))
        };
        assert!(overtook || !self.live.values().any(is_ahead), "{id:?} jumped the queue");
        self.touched.insert(submission);
        let run =
            Run { admission: self.admissions, scheduled: cached_tokens, loading, passed_over: 0, last_token: None };
        self.live.entry(id).and_modify(|sequence| sequence.run = Some(run));
    }

    pub fn asked(&mut self, effect: &Effect, now: Time) {
        match effect {
            Effect::Blocks(blocks::Message::Release(id)) => {
                self.live.entry(*id).and_modify(|sequence| sequence.run = None);
            }
            Effect::Blocks(blocks::Message::Reserve(_)) => {
                let has_active_run = self.active().any(|(_, sequence)| sequence.run.is_some());
                self.had_active_run = has_active_run;
            }
            Effect::Report(stats) => {
                let preempts = std::mem::replace(&mut self.preemptions, stats.preemptions) < stats.preemptions;
                assert!(!preempts || self.contended || !self.secure, "a sequence was preempted for nobody");
            }
            Effect::Notify(updates) => {
                for (id, update) in updates {
                    self.hear(*id, update, now);
                }
            }
            _ => {}
        }
    }

    fn hear(&mut self, id: SequenceId, update: &Update, now: Time) {
        if let (Update::Token(..), Some(sequence)) = (update, self.live.get_mut(&id)) {
            sequence.length += 1;
            let previous = sequence.run.as_mut().and_then(|run| run.last_token.replace(now));
            let gap = now - previous.unwrap_or(now);
            assert!(gap < SLOW_MASK / 2 || sequence.has_grammar || !self.calm, "{id:?} waited {gap:?} for a token");
        }
        if update.is_final() {
            // It may have been granted a seat that it never took.
            self.touched.extend(self.live.remove(&id).map(|sequence| sequence.submission));
        }
    }

    pub fn launched(&mut self, step: &Step, sequences: &[SequenceId]) {
        self.check_oldest_prompt(step, sequences);
        for (span, id) in step.spans.iter().zip(sequences) {
            if let Some(run) = self.live.get_mut(id).and_then(|sequence| sequence.run.as_mut()) {
                run.scheduled = span.end();
            }
        }
        self.unchecked += 1;
        self.crowded_steps += u64::from(self.lacks_adapter_room());
    }

    /// After all the effects of a message.
    pub fn check(&mut self) {
        for _ in 0..std::mem::take(&mut self.unchecked) {
            let due = self.due_for_admission().filter(|_| !self.lacks_adapter_room());
            self.overdue = if due.is_some() { self.overdue + 1 } else { 0 };
            assert!(self.overdue <= MOST_STEPS, "{due:?} is kept waiting");
        }
    }

    fn check_oldest_prompt(&mut self, step: &Step, sequences: &[SequenceId]) {
        let prompts = self.active().filter(|(_, sequence)| sequence.prefill().is_some());
        let oldest =
            prompts.min_by_key(|(_, sequence)| (sequence.priority, sequence.run.as_ref().map(|run| run.admission)));
        let oldest =
            oldest.filter(|(id, sequence)| !sequences.contains(id) && !sequence.is_encoded_for(step)).map(|(id, _)| id);
        for (&id, sequence) in &mut self.live {
            let Some(run) = &mut sequence.run else { continue };
            run.passed_over = if oldest == Some(id) { run.passed_over + 1 } else { 0 };
            assert!(run.passed_over <= MOST_STEPS, "the prompt of {id:?} is starved");
        }
    }

    /// A waiting sequence that has a right to a seat now, so that it or one ahead of it must be admitted.
    fn due_for_admission(&self) -> Option<SequenceId> {
        let running: Vec<&Sequence> = self.live.values().filter(|sequence| sequence.run.is_some()).collect();
        let waiting = || self.active().filter(|(_, sequence)| sequence.run.is_none());
        let best = waiting().map(|(_, sequence)| sequence.priority).min()?;
        let least_prefill = self.active().filter_map(|(_, sequence)| sequence.prefill()).min();

        let has_a_seat = self.roomy && running.len() < self.seats;
        let is_hogged = running.windows(2).any(|pair| pair[0].party() == pair[1].party() && pair[0].priority >= best);
        let outranks = self.priorities == Priorities::Preemptive && running.iter().any(|other| other.priority > best);
        let is_due = |sequence: &Sequence| {
            let is_shut_out = running.iter().all(|other| other.party() != sequence.party());
            let efforts = sequence.pictures.iter().map(|placed| self.tower.effort(Grid::of(&placed.picture)));
            let work = sequence.length + efforts.sum::<usize>();
            let fits_the_steps = least_prefill.is_none_or(|left| has_a_seat && 2 * work <= left);
            fits_the_steps && (has_a_seat || outranks || is_hogged && is_shut_out)
        };
        let mut candidates = waiting().filter(|(_, sequence)| sequence.priority == best && sequence.is_first_choice);
        candidates.find(|(_, sequence)| is_due(sequence)).map(|(id, _)| id)
    }

    fn lacks_adapter_room(&self) -> bool {
        BTreeSet::from_iter(self.live.values().filter_map(|sequence| sequence.adapter)).len() > self.max_adapters
    }

    /// The live sequences that are not paused.
    fn active(&self) -> impl Iterator<Item = (SequenceId, &Sequence)> {
        let active = self.live.iter().filter(|(_, sequence)| !self.paused.contains(&sequence.submission));
        active.map(|(&id, sequence)| (id, sequence))
    }
}
