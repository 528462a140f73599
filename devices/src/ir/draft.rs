//! What a step asks of a device that makes drafts itself, with a head or a smaller model: its *drafter*.
//!
//! The drafter goes along with every span, and after some of them it guesses the next tokens. The sequence's next span
//! then verifies those guesses like any other draft. So whatever a drafter does, it cannot change a token.

use serde::{Deserialize, Serialize};

use crate::TokenId;

/// The drafter's part in one span. By default it goes along, and guesses nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drafting {
    /// How many tokens to guess after the last that the span gives. The span's blocks cover as many more positions.
    pub guesses: usize,
    /// How many of the span's last rows are a draft.
    pub drafted: usize,
    /// Those rows take [kept](Guesses::Kept) guesses, and their tokens in the step mean nothing.
    pub kept: bool,
    /// The token after the span, if that is known already.
    pub next: Option<TokenId>,
    /// The drafter leaves the span out. Only a draft model is told to, since a head needs the step's hidden rows.
    pub skipped: bool,
    /// The last of the tokens that it has left out. They end where the span begins, in its own block, and it takes
    /// them in first.
    pub missed: Vec<TokenId>,
}

/// What a drafter has guessed after a span.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Guesses {
    /// The tokens, which may be fewer than were asked for.
    Named(Vec<TokenId>),
    /// Up to so many tokens stay on the device, for the very next step alone. The device may still be working on them,
    /// so that step can be built and queued meanwhile. A masked span never gets these, as a grammar must see a draft.
    Kept(usize),
}
