//! Keeps every stage of a replica busy.
//!
//! There are up to as many steps in flight as stages. A token comes out of the last stage before its row can enter the
//! first, so a reply is in only one of those steps, and the replies are dealt evenly to them. More steps than that would
//! only read the weights more often. A prompt's chunks need no token, and follow one another closely.

use std::time::Duration;

use super::sequence::Sequence;

/// How many of the `running` sequences may decode in one step.
pub(super) fn most_decodes<'a>(running: impl Iterator<Item = &'a Sequence>, stages: usize) -> usize {
    running.filter(|sequence| !sequence.paused && sequence.backlog() <= 1).count().div_ceil(stages)
}

/// How long a step would take through all stages with nothing in its way. It ended `since_launch` after its launch,
/// which counts its waits for the steps before, and `since_previous` after the latest of those, which in a full pipeline
/// is one stage's time.
pub(super) fn passage(since_launch: Duration, since_previous: Duration, stages: usize) -> Duration {
    since_launch.min(since_previous * stages as u32)
}
