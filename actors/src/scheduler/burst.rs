//! Short prompts that arrive together are computed together, in full steps.
//!
//! Pacing them for the sake of whichever came first would delay the first token of all the others, and small steps
//! make poor use of a device.

use std::time::Duration;

use super::sequence::Sequence;

/// The requests of a burst arrive within this time.
const WINDOW: Duration = Duration::from_millis(100);
/// None of their prompts is longer.
const MAX_PROMPT: usize = 512;
/// It is over once a reply has this many tokens, so no stream sits through more full steps than that.
const MAX_TOKENS: usize = 3;

/// Whether these sequences, which are all that run, are one burst.
pub(super) fn is_burst<'a>(running: impl Iterator<Item = &'a Sequence> + Clone) -> bool {
    let is_young = |sequence: &Sequence| {
        sequence.prompt_len() <= MAX_PROMPT && sequence.tokens.end() < sequence.prompt_len() + MAX_TOKENS
    };
    if !running.clone().all(is_young) {
        return false;
    }
    let arrivals = running.map(|sequence| sequence.origin.arrived);
    arrivals.clone().min().zip(arrivals.max()).is_some_and(|(first, last)| last - first <= WINDOW)
}
