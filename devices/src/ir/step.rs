//! The inputs and results of one forward pass over many sequences.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::sampling::{SampleError, Sampled, Sampling};
use crate::{Adapter, BlockId, Drafting, Encode, Guesses, SegmentId, Sight, SlotId, TokenId};

/// What differs from one step to the next. It may have no spans, when it only encodes pictures, or when a replica
/// only lends its experts to the others.
///
/// A [`Shape`](crate::Shape) may have more rows than the step has tokens. The rest are padding: they hold finite
/// numbers of no meaning, and never read or write a block or a slot of the pools.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    /// Counts a replica's steps, so that masks can say which step they are for.
    pub number: u64,
    /// A token per row, span after span.
    pub tokens: Vec<TokenId>,
    /// The sequences, those with one row first.
    pub spans: Vec<Span>,
    /// The spans' block tables, end to end.
    pub blocks: Vec<BlockId>,
    /// The tower's work, which is done first, in order. Only the first stage does it, so no other host is sent it.
    #[serde(skip)]
    pub encodes: Vec<Encode>,
    /// How long the sampling may wait for masks, once the logits are there.
    pub patience: Duration,
    /// Whether to fill in [`StepOutput::timeline`].
    pub timed: bool,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// Its part of [`Step::tokens`]; never empty.
    pub rows: Range<usize>,
    /// The position of its first row. The cache holds all positions before it.
    pub position: usize,
    /// Its part of [`Step::blocks`], which covers positions `0..self.reach()`.
    pub blocks: Range<usize>,
    /// Where its recurrent state comes from and goes. A plan without per-sequence stores does not read it.
    pub state: SpanState,
    /// The pictures in it, and what those before it have done to the rope.
    pub sight: Sight,
    /// What changes the model's matrices for it. A step has no more different ones than its program has room for.
    #[serde(skip)]
    pub adapter: Option<Arc<Adapter>>,
    /// How many of its last rows need results.
    pub outputs: usize,
    /// The first row's token was still being sampled when the step was built, and its sampler has it by the time
    /// the step starts. Only a device with [`chains_steps`](crate::Capabilities::chains_steps) sees this set.
    pub pending: bool,
    /// What the program's drafter does for it, if there is one.
    pub drafting: Drafting,
    /// How its logits become tokens. A plan without logits does not read it.
    pub sampling: Sampling,
}

/// The slots that a span reads and writes. This one form serves a sequence that goes on in place, a prefix hit, a
/// snapshot and a draft that may be refuted, so a device never copies or clears a slot by itself.
///
/// Several spans of a step may start from one slot. A slot that is saved to is saved to once in the step, and no other
/// span starts from it. It may be the span's own `from`, which is read first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpanState {
    /// Holds the state after the positions before the span's. None at position 0, where the state is zeros.
    pub from: Option<SlotId>,
    /// The states to keep, in ascending order of rows. There need be none for the last of several rows. A span of
    /// one row has one, so that a recorded decode step can advance every state in place.
    pub saves: Vec<Save>,
}

/// A state that a span leaves behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    /// How many of the span's rows it has taken in; at least one.
    pub rows: usize,
    /// Where it is written.
    pub slot: SlotId,
}

impl Span {
    /// One whose last row needs a result, and that has no state, picture, adapter, pending token or draft.
    pub fn plain(rows: Range<usize>, position: usize, blocks: Range<usize>, sampling: Sampling) -> Self {
        Self {
            rows,
            position,
            blocks,
            state: SpanState::default(),
            sight: Sight::default(),
            adapter: None,
            outputs: 1,
            pending: false,
            drafting: Drafting::default(),
            sampling,
        }
    }

    /// The sequence's length once this step has run.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The end of the positions that it, or the drafter after it, may write.
    pub fn reach(&self) -> usize {
        self.end() + self.drafting.guesses
    }

    /// The rows that need results.
    pub fn output_rows(&self) -> Range<usize> {
        self.rows.end - self.outputs..self.rows.end
    }
}

impl Step {
    /// How many rows need results.
    pub fn outputs(&self) -> usize {
        self.spans.iter().map(|span| span.outputs).sum()
    }

    /// Deals a plan's pooled rows, one for each output, to the spans.
    pub fn deal_pooled(&self, mut rows: impl Iterator<Item = Vec<f32>>) -> Vec<SpanOutput> {
        let answer = |span: &Span| {
            let numbers: Vec<f32> = rows.by_ref().take(span.outputs).flatten().collect();
            if numbers.iter().all(|number| number.is_finite()) {
                return Ok(Answer::Pooled(numbers));
            }
            let cause = "the model's output is NaN or infinite: its weights are damaged, or its activations overflow";
            Err(SampleError::Fault(cause.into()))
        };
        self.spans.iter().map(answer).collect()
    }

    /// The block table of a span.
    pub fn table(&self, span: &Span) -> &[BlockId] {
        &self.blocks[span.blocks.clone()]
    }

    /// Every row's position in the cache.
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        self.spans.iter().flat_map(|span| span.position..span.end())
    }

    /// Every row's place in the cache: `block * block_size + position % block_size`.
    pub fn slots(&self, block_size: usize) -> impl Iterator<Item = usize> + '_ {
        self.spans.iter().flat_map(move |span| {
            let table = self.table(span);
            (span.position..span.end()).map(move |at| table[at / block_size].index() * block_size + at % block_size)
        })
    }
}

/// What a step gives one span, or why its sequence cannot go on.
pub type SpanOutput = Result<Answer, SampleError>;

/// What comes of a span's output rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// A token for each, or for the first few: rows after a wrong draft give none, and neither does a row whose mask
    /// or pending token never came, or, once in a sequence's life, a row in which an NPU met too many ties. Such rows are
    /// computed again in a later step.
    Sampled(Vec<Sampled>),
    /// The same, from a span that asked for [guesses](Drafting::guesses) and got some.
    Guessed { sampled: Vec<Sampled>, guesses: Guesses },
    /// Their pooled rows, end to end.
    Pooled(Vec<f32>),
}

impl Answer {
    /// The tokens that were sampled, if any were.
    pub fn sampled(&self) -> &[Sampled] {
        match self {
            Answer::Sampled(sampled) | Answer::Guessed { sampled, .. } => sampled,
            Answer::Pooled(_) => &[],
        }
    }
}

/// The results of a step.
#[derive(Clone, Debug, Default)]
pub struct StepOutput {
    /// One for each span on shard 0 of the last stage, and none on the other ranks.
    pub spans: Vec<SpanOutput>,
    /// When the segments ran, if the step is `timed` and the device can tell.
    pub timeline: Vec<(SegmentId, Range<Instant>)>,
}
