//! All that a scheduler can be told, and all that it can ask for.

use std::ops::Range;
use std::sync::Arc;

use jumar_devices::sampling::SpanMasks;
use jumar_devices::{SpanOutput, Step};

use super::Intent;
use crate::blocks::{self, Grant};
use crate::grammar::{MaskJob, Masked};
use crate::{Failure, Launch, SchedulerStats, SequenceId, Submission, SubmissionId, Time, Update};

/// What the scheduler can be told.
#[derive(Debug)]
pub enum Message {
    /// Queue these requests.
    Submit(Submission),
    /// End those of these sequences that are here and have not ended.
    Cancel(Range<SequenceId>, Failure),
    /// The caller has fallen behind, so make no more tokens for it. A [`Message::Resume`] always follows.
    Pause(SubmissionId),
    /// It has caught up, or has been cut off.
    Resume(SubmissionId),
    /// From the BlockManager.
    Granted(Grant),
    /// From the BlockManager.
    Loaded(blocks::Loaded),
    /// The answer to [`Effect::Pack`]: the bundle has left the devices.
    Packed(SequenceId),
    /// The answer to [`Effect::MakeMasks`], or what was wrong with the grammar.
    Masked(SequenceId, Result<Masked, String>),
    /// The rank at this [place](jumar_devices::Topology::place) has finished its oldest step. Shard 0 of the last
    /// stage has an output for every span.
    Completed { rank: usize, spans: Vec<SpanOutput> },
    /// From the scheduler of another replica.
    Intent(Intent),
    /// The time of an [`Effect::Alarm`] has come.
    Alarm,
    /// The engine has stopped for this reason. Every sequence fails, and so does every later one.
    Stop(String),
}

/// What the scheduler asks for.
#[derive(Debug)]
pub enum Effect {
    /// Tell the BlockManager.
    Blocks(blocks::Message),
    /// Export a bundle for its taker, and answer with [`Message::Packed`].
    Pack(super::Packing),
    /// Give a step to the main stream of every rank.
    Launch(Arc<Step>, Launch),
    /// Run this job on some other thread, and answer with [`Message::Masked`].
    MakeMasks(MaskJob),
    /// This sequence's job needs no answer any more.
    DropMasks(SequenceId),
    /// Give these to the main stream of the rank that samples, in order with the launches.
    Masks(SpanMasks),
    /// Tell the schedulers of all other replicas.
    Announce(Intent),
    /// Send [`Message::Alarm`] at this time.
    Alarm(Time),
    /// The figures have changed. Those of blocks and slots are the BlockManager's to fill in.
    Report(Box<SchedulerStats>),
    /// Tell the callers.
    Notify(Vec<(SequenceId, Update)>),
    /// Stop the whole engine, for this reason.
    Halt(String),
}
