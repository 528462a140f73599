//! Heads that guess a model's next tokens. The row of a head for one position joins what the model made of that
//! position with the token after it, and predicts the token after that.

mod eagle3;
mod mtp;

use std::fmt::Debug;

use jumar_devices::{Graph, LogitRows, Norm, Op, ValueId, WeightId};

pub(crate) use self::eagle3::Eagle3;
pub(crate) use self::mtp::Mtp;
use crate::builder::Builder;
use crate::config::Config;

pub(crate) trait Head: Debug + Send + Sync {
    fn config(&self) -> &Config;

    /// The model's last layer whose input it reads. The number of layers stands for the last one's output.
    fn deepest_tap(&self, layers: usize) -> usize;

    /// The model's rows as the head takes them. These ops become part of the model's own pass.
    fn tap(&self, net: &mut Builder, model: &Taps) -> ValueId;

    /// One guess. `hidden` is what [`Self::tap`] gave, or what the guess before fed back.
    fn guess(&self, net: &mut Builder, model: &Taps, hidden: ValueId) -> Guess;
}

/// Each has a row for every output.
pub(crate) struct Guess {
    pub logits: LogitRows,
    /// Takes the place of the model's rows in the next guess.
    pub feedback: ValueId,
}

/// What a head can use of a model's graph.
pub(crate) struct Taps {
    /// The residual stream as it enters each layer and as it leaves the last, with the node that first reads it there.
    pub streams: Vec<(ValueId, usize)>,
    pub table: WeightId,
    pub final_norm: Norm,
    pub head: WeightId,
    pub vocabulary: usize,
}

impl Taps {
    /// Of a decoder that ends in logits: each layer begins with a norm, and the last rows are selected and normed.
    pub fn of(graph: &Graph) -> Option<Self> {
        let logits = graph.results.iter().find_map(|result| result.logits())?;
        let mut streams = Vec::new();
        let mut table = None;
        let mut final_norm = None;
        let mut head = None;
        for (index, node) in graph.nodes.iter().enumerate() {
            match node.op {
                Op::Embed { table: embedding, .. } => table = table.or(Some(embedding)),
                Op::RmsNorm { x, .. } if node.layer == Some(streams.len()) => streams.push((x, index)),
                Op::Select { x, .. } => streams.push((x, index)),
                Op::RmsNorm { norm, .. } => final_norm = Some(norm),
                Op::Matmul { weight, ref outs, .. } if *outs == [logits.value] => head = Some(weight),
                _ => {}
            }
        }
        Some(Self { streams, table: table?, final_norm: final_norm?, head: head?, vocabulary: logits.vocabulary })
    }

    pub fn layers(&self) -> usize {
        self.streams.len() - 1
    }

    /// Every row after the model's final norm.
    fn output(&self, net: &mut Builder) -> ValueId {
        net.norm_by("final_norm", self.streams[self.layers()].0, self.final_norm)
    }

    /// Logits by the model's own head.
    fn logits(&self, net: &mut Builder, x: ValueId) -> LogitRows {
        LogitRows { value: net.matmul("logits", x, self.head, None), vocabulary: self.vocabulary }
    }
}
