//! A grammar as the scheduler knows it: a client's program, which may be slow, and which it therefore never runs.
//!
//! A sequence's [`Constraint`] has one owner at a time. The scheduler sends it away in a [`MaskJob`], some other thread
//! runs the job, and it comes back with the masks.

use std::fmt::Debug;
use std::sync::Arc;

use jumar_devices::TokenId;
use jumar_devices::sampling::Mask;

use crate::{SequenceId, SubmissionId};

/// A rule for whole replies, which all that follow it share.
pub trait Grammar: Debug + Send + Sync {
    /// The constraint of a reply that has no tokens yet. An error, here and below, is a sentence for the client.
    fn start(self: Arc<Self>) -> Result<Box<dyn Constraint>, String>;

    /// A text from which another host can build the same grammar.
    fn source(&self) -> &str;
}

/// Where one reply stands in its grammar.
pub trait Constraint: Debug + Send {
    /// The tokens that may come next.
    fn mask(&mut self) -> Result<Mask, String>;

    /// Moves past a token that the last mask allowed.
    fn accept(&mut self, token: TokenId) -> Result<(), String>;

    /// A copy, with which to try tokens that may be taken back.
    fn fork(&self) -> Box<dyn Constraint>;

    /// The means for another thread to make this constraint's calls fail, a running one too.
    fn interrupter(&self) -> Interrupter;
}

/// See [`Constraint::interrupter`].
pub type Interrupter = Box<dyn Fn() + Send>;

/// The making of one sequence's next masks.
#[derive(Debug)]
pub struct MaskJob {
    /// Whose masks they are.
    pub sequence: SequenceId,
    /// Who is charged for the time.
    pub submission: SubmissionId,
    /// The sequence's grammar.
    pub grammar: Arc<dyn Grammar>,
    /// None in the sequence's first job, so that a choice in the queue holds no copy of the grammar.
    pub constraint: Option<Box<dyn Constraint>>,
    /// What was generated since the last job.
    pub tokens: Vec<TokenId>,
    /// Guesses at what follows, after each of which a further mask is wanted.
    pub draft: Vec<TokenId>,
}

/// What a [`MaskJob`] gives.
#[derive(Debug)]
pub struct Masked {
    /// It has accepted the job's tokens, and none of its draft.
    pub constraint: Box<dyn Constraint>,
    /// For the next token, and then for one more after each token of the draft, as far as the grammar allows those.
    pub masks: Arc<[Mask]>,
}

impl MaskJob {
    /// Runs the grammar, for as long as that takes. `watch` is given the means to interrupt it.
    pub fn run(self, watch: impl Fn(Interrupter)) -> Result<Masked, String> {
        let mut constraint = self.constraint.map_or_else(|| self.grammar.start(), Ok)?;
        watch(constraint.interrupter());
        for token in self.tokens {
            constraint.accept(token)?;
        }
        let mut masks = vec![constraint.mask()?];
        if self.draft.first().is_some_and(|&token| masks[0].may_allow(token)) {
            let mut trial = constraint.fork();
            watch(trial.interrupter());
            for token in self.draft {
                if !masks[masks.len() - 1].may_allow(token) {
                    break;
                }
                // A guess must not fail the sequence. If it is right, the next job meets the same error.
                let Ok(mask) = trial.accept(token).and_then(|()| trial.mask()) else { break };
                masks.push(mask);
            }
        }
        Ok(Masked { constraint, masks: masks.into() })
    }
}
