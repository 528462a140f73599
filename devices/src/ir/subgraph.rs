//! The other graphs of a model, and the values that pass between graphs.

use std::fmt;
use std::sync::Arc;

use crate::{CarryId, GraphResult, Node, Op, Rope, TokenId, ValueId, WeightId};

/// Ops that run as a pass of their own, over the values, weights and stores of a [`Graph`](crate::Graph). Such a pass
/// is no larger than a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Subgraph {
    /// When it runs.
    pub purpose: Purpose,
    /// The ops, in an order in which they can run.
    pub nodes: Vec<Node>,
    /// What is there before the first op.
    pub inputs: Vec<Carried>,
    /// What is read after the last op.
    pub results: Vec<GraphResult>,
    /// The rotation of its queries and keys.
    pub rope: Rope,
}

impl Subgraph {
    /// Its ops as far as they fill its paged stores, with no results.
    pub fn filling_stores(&self, purpose: Purpose) -> Self {
        let last = self.nodes.iter().rposition(|node| matches!(node.op, Op::KvWrite { .. }));
        let nodes = self.nodes[..last.map_or(0, |last| last + 1)].to_vec();
        Self { purpose, nodes, results: Vec::new(), ..self.clone() }
    }
}

/// Which of a model's graphs a plan runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The model itself, over a step's tokens.
    Step,
    /// The [`Drafter`], for the logits of one guess.
    Draft,
    /// The same only as far as it fills its stores, so that it keeps up with sequences that want no guess.
    Follow,
    /// The [`Tower`](crate::Tower), over some patches of a picture, which [`Rows::TOKENS`](crate::Rows::TOKENS) counts.
    Tower,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Purpose::Step => "step",
            Purpose::Draft => "draft",
            Purpose::Follow => "follow",
            Purpose::Tower => "vision tower",
        })
    }
}

/// A value that lives in a *carry*: bytes at the front of the arena, which outlive a plan and a step.
///
/// All values that are bound to one carry start at its first byte, in every plan. So what one plan leaves there, or
/// what the host puts there, is another plan's input without a copy. Every rank has all of its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carried {
    /// The value.
    pub value: ValueId,
    /// Where it lives.
    pub carry: CarryId,
}

/// How the graphs for [`Purpose::Draft`] and [`Purpose::Follow`] guess a sequence's next tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drafter {
    /// It is a head, whose row for a position joins the model's hidden row there with the *next* token. The model
    /// leaves those rows in a carry, and each guess leaves its own there for the guess after it. Otherwise it is a
    /// model of its own, which reads the tokens alone.
    pub reads_hidden: bool,
    /// Its own weights are those from this one on.
    pub first_weight: WeightId,
    /// The token that each of its logits stands for, if it has fewer than the model.
    pub tokens: Option<Arc<[TokenId]>>,
}

impl Drafter {
    /// The token that the logit in `column` stands for.
    pub fn token(&self, column: TokenId) -> TokenId {
        self.tokens.as_ref().map_or(column, |tokens| tokens[column as usize])
    }
}
