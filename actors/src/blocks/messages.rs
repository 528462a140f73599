//! All that a BlockManager can be told, and all that it answers.

use std::ops::Range;
use std::sync::Arc;

use jumar_devices::sampling::Tokens;
use jumar_devices::{BlockId, Place, Placed, SlotId};

use super::{BlockKey, Realm};
use crate::{Claim, ExternalStats, Page, SequenceId, StateStats, Time, Transfer};

/// Whose blocks a sequence may share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Those of every request in this realm.
    Shared(Realm),
    /// Only those of the request whose first choice this is.
    Request(SequenceId),
}

/// The blocks that the next step needs.
#[derive(Clone, Debug, Default)]
pub struct Reserve {
    /// Running sequences, the most deserving first, each with the number of blocks that it lacks.
    pub grow: Vec<(SequenceId, usize)>,
    /// Running sequences, each with a block edge of its reply at which it would take a snapshot.
    pub reply_edges: Vec<(SequenceId, usize)>,
    /// The running sequences that are getting on with their prompts, so that a snapshot of theirs is worth waiting for.
    pub prefilling: Vec<SequenceId>,
    /// Waiting sequences, in order. None is admitted unless all of `grow` was granted, nor after one that lacks blocks.
    pub admit: Vec<Admission>,
    /// The most that are admitted.
    pub seats: usize,
    /// They are admitted in turn until they have this many tokens to compute.
    pub token_budget: usize,
    /// After that, only those that have at most this many to compute are admitted.
    pub short: usize,
    /// And those only until they have this many together.
    pub short_budget: usize,
}

/// A sequence that asks for blocks for all its tokens.
#[derive(Clone, Debug)]
pub struct Admission {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its prompt, and what it generated before it was preempted.
    pub tokens: Tokens,
    /// The pictures in its prompt.
    pub pictures: Arc<[Placed]>,
    /// What each of them costs.
    pub efforts: Arc<[Effort]>,
    /// How many of the first tokens may come from the cache. The logits of the others are needed.
    pub reusable: usize,
    /// None if it neither reads the prefix index nor adds to it.
    pub scope: Option<Scope>,
    /// The slots that it needs for itself; 0 if the model has no recurrent state.
    pub slots: usize,
    /// The snapshots that it would take, the most useful first. It is admitted without them if need be.
    pub wishes: Vec<Wish>,
    /// Its request's part in a transfer, if it is the first choice and has never run.
    pub transfer: Option<Transfer>,
}

impl Admission {
    /// The rows that it takes to compute all but its first `cached_tokens`, with the tower's work.
    pub fn work(&self, cached_tokens: usize) -> usize {
        let needed = self.efforts.iter().filter(|effort| effort.until > cached_tokens);
        self.tokens.end() - cached_tokens + needed.map(|effort| effort.rows).sum::<usize>()
    }
}

/// The tower's work on one of a prompt's pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effort {
    /// The position after the picture. A hit that reaches so far spares the work.
    pub until: usize,
    /// As many rows of a prompt take as long.
    pub rows: usize,
}

/// A snapshot that is worth taking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wish {
    /// A block edge.
    pub position: usize,
    /// Who would resume there.
    pub purpose: Purpose,
}

/// Why a snapshot is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A prompt leaves the cached path there, and more are likely to.
    Fork,
    /// A prompt ends soon after it.
    Prompt,
    /// The reply may end soon after it. It replaces the reply's snapshot before.
    Reply,
}

/// The slot that holds a sequence's state after its first `position` tokens, or is to hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateAt {
    /// How many tokens the state has taken in.
    pub position: usize,
    /// Where it is.
    pub slot: SlotId,
}

/// The answer to a [`Reserve`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Blocks to append to running sequences' tables.
    pub grown: Vec<(SequenceId, BlockId)>,
    /// Snapshots that running sequences must write on their way.
    pub snapshots: Vec<(SequenceId, StateAt)>,
    /// The first running sequence for which the pool had too few.
    pub starved: Option<SequenceId>,
    /// The waiting sequence for which it had too few, if no other was passed over before that one.
    pub refused: Option<SequenceId>,
    /// The waiting sequence that let its turn go by, since another is about to take the snapshot that it lacks.
    pub deferred: Option<SequenceId>,
    /// The sequences that were admitted.
    pub admitted: Vec<Admitted>,
}

/// A sequence's first blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admitted {
    /// The sequence.
    pub sequence: SequenceId,
    /// Its block table.
    pub table: Vec<BlockId>,
    /// How many of its first tokens are in those blocks already.
    pub cached_tokens: usize,
    /// It was admitted for being [short](Reserve::short).
    pub overtook: bool,
    /// The slots that are its own.
    pub slots: Vec<SlotId>,
    /// The snapshot at `cached_tokens`, which it only reads, and later ones that it must write on its way.
    pub snapshots: Vec<StateAt>,
    /// More of its tokens are on their way, so it must wait to be told that it is [`Loaded`].
    pub loading: bool,
    /// How many of those come from the second tier, and so are sure to arrive.
    pub tier_tokens: usize,
}

/// The end of a sequence's load. Nothing is being written into its places any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loaded {
    /// The sequence.
    pub sequence: SequenceId,
    /// None if the load has failed, so that the sequence stands where it was admitted.
    pub reached: Option<Reached>,
}

/// Where a load has brought a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reached {
    /// Its blocks hold all positions before this.
    pub position: usize,
    /// Its recurrent state there: in its snapshot of that position if it has one, and else in a working slot.
    pub state: Option<SlotId>,
}

/// Names one copy between the devices and the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MoveId(pub u64);

/// The part of a bundle that a sequence lacks. A sequence fetches at most once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The sequence.
    pub sequence: SequenceId,
    /// Where the bundle is.
    pub claim: Claim,
    /// From a block's edge to the bundle's end.
    pub positions: Range<usize>,
}

/// Work that goes on beside the steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Errand {
    /// Copy a place of every rank to the host, and answer with [`Message::Moved`].
    Export(MoveId, Place),
    /// Copy a page to every rank, and answer likewise.
    Import(MoveId, Place, Page),
    /// Answer with a [`Message::Fetched`] for each block of the positions, and with one for the recurrent state.
    Fetch(Fetch),
    /// A fetch needs no more answers, because its sequence has left or its peer is overdue.
    Abandon { sequence: SequenceId, is_overdue: bool },
    /// Send [`Message::Alarm`] at this time.
    Alarm(Time),
}

/// What the BlockManager can be told.
#[derive(Clone, Debug)]
pub enum Message {
    /// Match, pin and allocate for one step.
    Reserve(Reserve),
    /// The sequence's next blocks are full and written, and have these keys. So are its snapshots at their ends.
    Publish(SequenceId, Vec<BlockKey>),
    /// The sequence has left this snapshot behind, and no step in flight uses it.
    Pass(SequenceId, SlotId),
    /// Take back whatever the sequence holds, if anything.
    Release(SequenceId),
    /// A copy is done on every rank, and this is its page.
    Moved(MoveId, Page),
    /// The next page of a sequence's fetch, or None if there will be no more. It may come late or never.
    Fetched(SequenceId, Option<Page>),
    /// The time of an [`Errand::Alarm`] has come.
    Alarm,
}

/// What the BlockManager asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Tell the scheduler.
    Grant(Grant),
    /// The number of blocks that sequences hold has changed to this.
    Usage(usize),
    /// The figures of the state slots have changed to these.
    States(StateStats),
    /// Those of the second tier and of the fetches have changed to these.
    External(ExternalStats),
    /// Tell the scheduler, in order with the grants.
    Loaded(Loaded),
    /// See to this.
    Errand(Errand),
}
