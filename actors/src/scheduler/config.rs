//! The fixed terms on which a scheduler works.

use std::time::Duration;

use jumar_devices::{Extent, Tower};

use super::{Pacing, Speculation};
use crate::Routes;

/// One replica's terms. The pool must hold the longest sequence that can be submitted.
#[derive(Clone)]
pub struct Config {
    /// Which replica this is.
    pub replica: usize,
    /// The ranks of each of its stages.
    pub shards: usize,
    /// Its stages, through all of which every step passes.
    pub stages: usize,
    /// How many replicas step together; 1 unless they share their experts.
    pub lockstep_replicas: usize,
    /// How steps are launched.
    pub routes: Routes,
    /// The most rows and outputs in a step.
    pub max_extent: Extent,
    /// The most sequences that hold blocks; no more than either figure of `max_extent`.
    pub max_running: usize,
    /// The most different adapters among them, or 0 if no request has one.
    pub max_adapters: usize,
    /// The most rows of one prompt in a step, while it has company.
    pub max_chunk: usize,
    /// Sizes prefill by time while streams run. With none, prompts fill every step.
    pub pacing: Option<Pacing>,
    /// What a request's priority means.
    pub priorities: Priorities,
    /// Tokens in a block.
    pub block_size: usize,
    /// Whether requests share blocks with one another.
    pub prefix_caching: bool,
    /// Whether the model has recurrent state.
    pub recurrent: bool,
    /// Its vision tower, if it has one.
    pub tower: Option<Tower>,
    /// The rows of each rank's shelf, which must hold the largest picture that can be submitted.
    pub shelf_rows: usize,
    /// Whether it pools, so that no prompt is ever continued.
    pub pools: bool,
    /// Whether the next step is prepared while one runs.
    pub asynchronous: bool,
    /// The device's [`chains_steps`](jumar_devices::Capabilities::chains_steps).
    pub chains_steps: bool,
    /// Speculative decoding.
    pub speculation: Option<Speculation>,
    /// The engine stops if a step takes longer.
    pub step_timeout: Duration,
    /// How many of the first steps are timed for a trace.
    pub timed_steps: u64,
}

impl Config {
    /// The most tokens in a draft.
    pub(super) fn draft_tokens(&self) -> usize {
        self.speculation.as_ref().map_or(0, |speculation| speculation.draft_tokens)
    }

    /// Whether the device makes drafts.
    pub(super) fn has_drafter(&self) -> bool {
        self.speculation.as_ref().is_some_and(|speculation| speculation.source.is_device())
    }
}

/// What a request's priority means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priorities {
    /// Nothing.
    Ignored,
    /// The more urgent request is admitted first, and preempted last.
    Ordered,
    /// It also takes the place of a less urgent one that runs.
    Preemptive,
}
