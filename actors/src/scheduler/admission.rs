//! Who is given a seat and blocks, and who has to give them up.
//!
//! Prompts are admitted in the line's order until they fill a step. Admitting more would gain nothing, and a prompt that
//! waits may yet find its beginning in the cache. Only a prompt that is short beside those which fill the step goes
//! ahead of its turn. It never counts against those whom it passes, so they wait no longer for their admission.

use std::collections::BTreeSet;

use super::line::Party;
use super::queues::Queues;
use super::sequence::{Origin, Sequence};
use super::{Config, Priorities};
use crate::SequenceId;
use crate::blocks::{Admission, Reserve};

/// How far down the line a short prompt is looked for. Each place costs a search of the prefix index in each step.
const LOOKAHEAD: usize = 256;

/// How much a running sequence deserves its place: the least is preempted last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Standing {
    priority: i64,
    /// How many of its party run, and came before it.
    siblings: usize,
    id: SequenceId,
}

/// The rows that prompts may bring into the steps, the tower's work included.
struct Room {
    /// For those whose turn it is.
    in_turn: usize,
    /// A prompt with at most this many left to compute may pass them.
    short: usize,
}

impl Queues {
    /// What the next step needs, whatever the steps in flight turn out to give.
    pub(super) fn reserve(&self, config: &Config) -> Reserve {
        let mut reserve =
            Reserve { grow: self.growth(config), reply_edges: self.reply_edges(config), ..Reserve::default() };
        let seats = config.max_running - self.running.len();
        let Some((party, _)) = self.first_in_line(config).filter(|_| seats > 0) else { return reserve };
        let room = self.room(party.priority, config);
        if room.in_turn > 0 || room.short > 0 {
            // A short prompt may stand further back than there are seats.
            let count = if room.short > 0 { seats.max(LOOKAHEAD) } else { seats };
            reserve.admit =
                self.next_in_line(count, config).into_iter().map(|(_, id)| self.admission(id, config)).collect();
            reserve.prefilling = self.prefilling(party.priority);
            reserve.seats = seats;
            reserve.token_budget = room.in_turn;
            reserve.short = room.short;
            reserve.short_budget = config.max_extent.rows;
        }
        reserve
    }

    /// Who must give up its blocks for a running sequence that lacks some: the least deserving, unless it is that one.
    pub(super) fn victim_for_growth(&self, starved: SequenceId) -> Option<SequenceId> {
        self.standings()
            .max()
            .map(|last| last.id)
            .filter(|&last| last != starved && self.running.contains_key(&starved))
    }

    /// Who must give up its place to a waiting sequence, if anybody: one of a party that has at least two more running,
    /// or one that is less urgent where priorities preempt.
    pub(super) fn victim_for_admission(&self, waiting: SequenceId, config: &Config) -> Option<SequenceId> {
        let party = self.origin(waiting)?.party;
        let running = self.line.running(party);
        let yields = |other: &Standing| {
            let has_more = other.priority >= party.priority && other.siblings > running;
            has_more || other.priority > party.priority && config.priorities == Priorities::Preemptive
        };
        self.standings().filter(yields).max().map(|victim| victim.id)
    }

    /// The same for the first in line, provided that the steps have room for its prompt.
    pub(super) fn victim_for_first_in_line(&self, config: &Config) -> Option<SequenceId> {
        let (party, id) = self.first_in_line(config)?;
        let victim = self.victim_for_admission(id, config)?;
        let room = self.room(party.priority, config);
        (room.in_turn > 0 || self.admission(id, config).work(0) <= room.short).then_some(victim)
    }

    /// The blocks that running sequences lack, the most deserving first.
    fn growth(&self, config: &Config) -> Vec<(SequenceId, usize)> {
        let lack = |(standing, sequence): (Standing, &Sequence)| {
            let guesses = if config.has_drafter() { config.draft_tokens() } else { 0 };
            let blocks = (sequence.reach(config) + guesses).min(sequence.horizon()).div_ceil(config.block_size);
            (blocks > sequence.table.len()).then(|| (standing, blocks - sequence.table.len()))
        };
        let mut lacking: Vec<_> = self.standings().zip(self.running.values()).filter_map(lack).collect();
        lacking.sort_unstable();
        lacking.into_iter().map(|(standing, blocks)| (standing.id, blocks)).collect()
    }

    /// The block edges that replies may come to in the next step. Any of them may turn out to be a reply's last.
    fn reply_edges(&self, config: &Config) -> Vec<(SequenceId, usize)> {
        let mut edges = Vec::new();
        if !config.prefix_caching || config.pools {
            return edges;
        }
        for (&id, sequence) in &self.running {
            let Some(recurrence) = &sequence.recurrence else { continue };
            let first = sequence.tokens.end().max(sequence.scheduled + 1).next_multiple_of(config.block_size);
            let ahead = (first..=sequence.reach(config)).step_by(config.block_size);
            edges.extend(ahead.filter(|&edge| !recurrence.has_snapshot(edge)).map(|edge| (id, edge)));
        }
        edges
    }

    /// The prompts that get rows at least as soon as one of this priority would.
    fn prefilling(&self, priority: i64) -> Vec<SequenceId> {
        let gets_on = |sequence: &Sequence| {
            sequence.is_active() && sequence.priority() <= priority && sequence.written + 1 < sequence.tokens.end()
        };
        self.running.iter().filter(|(_, sequence)| gets_on(sequence)).map(|(&id, _)| id).collect()
    }

    /// In the order of `running`, where the sequences of a party stand together.
    fn standings(&self) -> impl Iterator<Item = Standing> {
        let mut previous: Option<(Party, usize)> = None;
        self.running.iter().map(move |(&id, sequence)| {
            let party = sequence.origin.party;
            let siblings = previous.filter(|&(other, _)| other == party).map_or(0, |(_, siblings)| siblings + 1);
            previous = Some((party, siblings));
            Standing { priority: party.priority, siblings, id }
        })
    }

    /// For a prompt of this priority, which less urgent ones do not hold up.
    fn room(&self, priority: i64, config: &Config) -> Room {
        let active = || self.running.values().filter(|sequence| sequence.is_active());
        let decodes = active().filter(|sequence| sequence.backlog() <= 1).count();
        // If the decodes fill a step, a prompt can only get in by taking the place of one.
        let rows = (config.max_extent.rows - decodes).max(1);
        let mut prompts: Vec<_> =
            active().filter(|sequence| sequence.backlog() > 1 && sequence.priority() <= priority).collect();
        prompts.sort_by_cached_key(|prompt| prompt.work(&self.shelf));

        let chunk = |prompt: &Sequence| prompt.work(&self.shelf).min(config.max_chunk);
        let in_turn: usize = prompts.iter().filter(|prompt| !prompt.seat.overtook).map(|prompt| chunk(prompt)).sum();
        // Steps serve the shortest first, so a newcomer gets rows at once if it is shorter than the one that fills them.
        let mut taken = 0;
        let fills_the_step = prompts.iter().find(|prompt| {
            taken += chunk(prompt);
            taken >= rows
        });
        let short = fills_the_step.map_or(0, |prompt| prompt.work(&self.shelf) / 2);
        Room { in_turn: rows.saturating_sub(in_turn), short }
    }

    fn first_in_line(&self, config: &Config) -> Option<(Party, SequenceId)> {
        self.next_in_line(1, config).pop()
    }

    fn next_in_line(&self, count: usize, config: &Config) -> Vec<(Party, SequenceId)> {
        if config.max_adapters == 0 {
            return self.next_ready(count, config);
        }
        let mut next = self.next_ready(count.max(LOOKAHEAD), config);
        self.keep_to_adapter_room(&mut next, config);
        next.truncate(count);
        next
    }

    /// The first who wait, whatever their adapters.
    pub(super) fn next_ready(&self, count: usize, config: &Config) -> Vec<(Party, SequenceId)> {
        let ready = |party: Party, waiting: &BTreeSet<SequenceId>, mut from: SequenceId| {
            if self.paused.contains(&party.submission) {
                return None;
            }
            loop {
                let &id = waiting.range(from..).next()?;
                let origin = self.origin(id).expect("a waiting sequence has a request");
                if id == origin.first || !self.others_stand_aside(origin, config) {
                    return Some(id);
                }
                from = origin.ids().end;
            }
        };
        self.line.next(count, ready)
    }

    /// Whether a request's other choices wait for its first: to publish the prompt's blocks, or to deliver its scores.
    fn others_stand_aside(&self, origin: &Origin, config: &Config) -> bool {
        let prompt_len = origin.request.prompt.len();
        let is_prefilling = match self.running.get(&origin.first) {
            Some(first) => first.written < prompt_len,
            None => self.line.is_waiting(origin.party, origin.first),
        };
        is_prefilling && (prompt_len > config.block_size || origin.scores(origin.first))
    }

    fn admission(&self, id: SequenceId, config: &Config) -> Admission {
        match self.preempted.get(&id) {
            Some(sequence) => sequence.admission(id, config),
            None => self.origin(id).expect("a waiting sequence has a request").first_admission(id, config),
        }
    }
}
