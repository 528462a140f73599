//! Gets a sequence that follows a grammar its masks, without ever making a step wait long for them.
//!
//! While its masks come within a step's time, a sequence is *punctual*: it takes rows like any other, and each mask is
//! made while the layers run. Once one comes late, its row is computed again, and the sequence takes a row only with the
//! mask in hand, until its masks are quick again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jumar_devices::TokenId;
use jumar_devices::sampling::{Mask, SpanMasks, Tokens};

use super::outbox::Outbox;
use crate::grammar::{Constraint, Grammar, MaskJob, Masked};
use crate::{SequenceId, SubmissionId, Time};

pub(super) struct Guidance {
    sequence: SequenceId,
    submission: SubmissionId,
    grammar: Arc<dyn Grammar>,
    /// None before the first job, and while a job has it.
    constraint: Option<Box<dyn Constraint>>,
    /// How many generated tokens the jobs have been given.
    told: usize,
    next: Next,
    punctual: bool,
    /// The spans that were built and have not been sent masks, oldest first.
    owed: VecDeque<Debt>,
}

/// The masks for the sequence's next token.
enum Next {
    Unasked,
    Asked(Time),
    Ready(Arc<[Mask]>),
}

/// A span that waits for masks.
#[derive(Clone, Copy)]
pub(super) struct Debt {
    pub(super) step: u64,
    pub(super) span: usize,
    /// Of the first token that it chooses.
    pub(super) position: usize,
}

impl Guidance {
    pub(super) fn new(sequence: SequenceId, submission: SubmissionId, grammar: Arc<dyn Grammar>) -> Self {
        Self {
            sequence,
            submission,
            grammar,
            constraint: None,
            told: 0,
            next: Next::Unasked,
            punctual: true,
            owed: VecDeque::new(),
        }
    }

    pub(super) fn is_punctual(&self) -> bool {
        self.punctual
    }

    /// Whether the row that chooses the next token has to wait for its mask.
    pub(super) fn holds_back(&self) -> bool {
        !self.punctual && !matches!(self.next, Next::Ready(_))
    }

    /// Whether masks can still be made for a draft.
    pub(super) fn takes_draft(&self) -> bool {
        matches!(self.next, Next::Unasked)
    }

    /// Has the masks made that follow `tokens`, unless that has been done.
    pub(super) fn ask(&mut self, tokens: &Tokens, draft: &[TokenId], now: Time, outbox: &mut Outbox) {
        if !matches!(self.next, Next::Unasked) {
            return;
        }
        outbox.jobs.push(MaskJob {
            sequence: self.sequence,
            submission: self.submission,
            grammar: self.grammar.clone(),
            constraint: self.constraint.take(),
            tokens: tokens.generated()[self.told..].to_vec(),
            draft: draft.to_vec(),
        });
        self.told = tokens.generated().len();
        self.next = Next::Asked(now);
    }

    /// Takes what a job gave. A step would have had masks that took no longer than `in_time`.
    pub(super) fn receive(&mut self, Masked { constraint, masks }: Masked, now: Time, in_time: Duration) {
        let Next::Asked(asked) = self.next else { panic!("{:?} got masks that it did not ask for", self.sequence) };
        self.punctual = now - asked <= in_time;
        self.constraint = Some(constraint);
        self.next = Next::Ready(masks);
    }

    pub(super) fn owe(&mut self, debt: Debt) {
        self.owed.push_back(debt);
    }

    /// Sends the masks that follow `tokens`, if they are ready and a span waits for them.
    pub(super) fn pay(&mut self, tokens: &Tokens, outbox: &mut Outbox) {
        if let Next::Ready(masks) = &self.next
            && let Some(debt) = self.owed.pop_front_if(|debt| debt.position == tokens.end())
        {
            outbox.masks.push(SpanMasks { step: debt.step, span: debt.span, masks: masks.clone() });
        }
    }

    /// The sequence has new tokens, so its masks are used up.
    pub(super) fn move_on(&mut self) {
        self.next = Next::Unasked;
    }

    /// A step went on without the sequence's mask.
    pub(super) fn miss(&mut self, outbox: &mut Outbox) {
        self.punctual = false;
        self.cancel_debts(outbox);
    }

    /// The sequence has ended.
    pub(super) fn close(mut self, outbox: &mut Outbox) {
        self.cancel_debts(outbox);
        if matches!(self.next, Next::Asked(_)) {
            outbox.unwanted.push(self.sequence);
        }
    }

    /// Tells the steps in flight not to wait.
    fn cancel_debts(&mut self, outbox: &mut Outbox) {
        let nothing = |debt: Debt| SpanMasks { step: debt.step, span: debt.span, masks: Arc::default() };
        outbox.masks.extend(self.owed.drain(..).map(nothing));
    }
}
