//! A step as attention sees it: its own sequences, then sequences of padding, so that the lengths sum to the rows.

use std::sync::Arc;

use crate::{Shape, Step};

/// The lengths of one step.
#[derive(Clone, Debug)]
pub struct Batch {
    /// Its plan and rows.
    pub shape: Shape,
    /// Each sequence's rows.
    pub queries: Vec<i32>,
    /// Each sequence's length, these rows included.
    pub contexts: Vec<i32>,
    /// How many of the sequences are the step's own.
    pub spans: usize,
}

/// The lengths of consecutive sequences, as the fused attention takes them.
#[derive(Clone, Debug)]
pub struct Lengths {
    /// Running totals of the rows.
    pub query_ends: Arc<[i64]>,
    /// Each sequence's own length.
    pub contexts: Arc<[i64]>,
}

impl Batch {
    /// In a decode step every padding row is a sequence, since a graph fixes their number. Otherwise they make one.
    pub fn new(step: &Step, shape: Shape) -> Self {
        let padding = shape.rows - step.tokens.len();
        let (count, rows) = if shape.decode { (padding, 1) } else { (padding.min(1), padding) };
        let padded = |lengths: &mut dyn Iterator<Item = usize>| {
            lengths.chain(std::iter::repeat_n(rows, count)).map(|length| length as i32).collect()
        };
        Self {
            shape,
            queries: padded(&mut step.spans.iter().map(|span| span.rows.len())),
            contexts: padded(&mut step.spans.iter().map(|span| span.end())),
            spans: step.spans.len(),
        }
    }

    /// Sequences, padding included.
    pub fn sequences(&self) -> usize {
        self.queries.len()
    }

    /// Whether no sequence has tokens from an earlier step.
    pub fn is_uncached(&self) -> bool {
        self.queries == self.contexts
    }

    /// The lengths of some of the sequences.
    pub fn lengths(&self, sequences: std::ops::Range<usize>) -> Lengths {
        let mut end = 0;
        let query_ends = self.queries[sequences.clone()].iter().map(|&rows| {
            end += i64::from(rows);
            end
        });
        Lengths {
            query_ends: query_ends.collect(),
            contexts: self.contexts[sequences].iter().map(|&length| length.into()).collect(),
        }
    }

    /// Every row's position.
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        self.queries.iter().zip(&self.contexts).flat_map(|(&rows, &end)| (end - rows) as usize..end as usize)
    }
}
