//! Writes a [`Graph`] op by op. It declares values and weights and works out their shapes, so that a layer only has
//! to say what is computed.
//!
//! A [`Builder`] is a scope. `net.at("self_attn")` gives a narrower one, in which the module `q_proj` is the
//! checkpoint's `self_attn.q_proj`.

mod linear;
mod ops;
mod pictures;
mod weights;

use std::collections::HashSet;
use std::sync::Arc;

use jumar_devices::{Graph, GraphResult, Node, Op, Tensor, ValueId};

pub(crate) use self::linear::Linear;
pub(crate) use self::pictures::add_tower;
use crate::config::{Config, Gains};
use crate::views::Views;

/// A graph, and how its weights come of a checkpoint's tensors.
pub(crate) struct Blueprint {
    pub graph: Graph,
    /// The checkpoint's tensors that it needs, each once and whole.
    pub stored: Vec<Tensor>,
    /// Those of the graph's tensors that are not among them as they are.
    pub views: Views,
}

/// What `describe` writes, with the values, weights, stores and carries of `base` before its own. It returns the
/// graph's results.
pub(crate) fn build_over(
    base: Graph,
    config: &Config,
    describe: impl FnOnce(Builder) -> Vec<GraphResult>,
) -> Blueprint {
    let Graph { values, weights, stores, carries, .. } = base;
    let graph = Graph { values, weights, stores, carries, ..Graph::new(config.rope.clone(), config.dtype) };
    let mut draft = Draft {
        blueprint: Blueprint { graph, stored: Vec::new(), views: Views::default() },
        named: HashSet::new(),
        epsilon: config.epsilon,
        prefetch_point: None,
        prefetch_next: false,
    };
    let results = describe(Builder { draft: &mut draft, scope: Scope { gains: config.gains, ..Scope::default() } });
    draft.blueprint.graph.results = results;
    draft.blueprint
}

pub(crate) struct Builder<'a> {
    draft: &'a mut Draft,
    scope: Scope,
}

/// What all scopes share.
struct Draft {
    blueprint: Blueprint,
    /// The names of the blueprint's stored tensors.
    named: HashSet<Arc<str>>,
    epsilon: f32,
    /// Where in the nodes the next prefetch goes.
    prefetch_point: Option<usize>,
    prefetch_next: bool,
}

#[derive(Clone, Default)]
struct Scope {
    /// What the names of its tensors start with.
    prefix: String,
    layer: Option<usize>,
    forked: bool,
    routed: bool,
    prefetched: bool,
    gains: Gains,
}

/// Narrower scopes.
impl Builder<'_> {
    /// The scope of a submodule.
    pub fn at(&mut self, module: &str) -> Builder<'_> {
        self.within(|scope| scope.prefix += &format!("{module}."))
    }

    /// The scope of one of a list of layers.
    pub fn layer(&mut self, list: &str, index: usize) -> Builder<'_> {
        self.within(|scope| {
            scope.prefix += &format!("{list}.{index}.");
            scope.layer = Some(index);
        })
    }

    /// Its ops may run on the alternate stream, beside those that follow.
    pub fn forked(&mut self) -> Builder<'_> {
        self.within(|scope| scope.forked = true)
    }

    /// Its ops choose or run experts, for the tokens of all the replicas that share them.
    pub fn routed(&mut self) -> Builder<'_> {
        self.within(|scope| scope.routed = true)
    }

    /// The weights of its matmuls are worth warming from the latest [`Self::prefetch_point`] on.
    pub fn prefetched(&mut self) -> Builder<'_> {
        self.within(|scope| scope.prefetched = true)
    }

    /// Its norms are stored in that way, whatever the family's others are.
    pub fn with_gains(&mut self, gains: Gains) -> Builder<'_> {
        self.within(|scope| scope.gains = gains)
    }

    fn within(&mut self, change: impl FnOnce(&mut Scope)) -> Builder<'_> {
        let mut scope = self.scope.clone();
        change(&mut scope);
        Builder { draft: self.draft, scope }
    }
}

/// The graph so far.
impl Builder<'_> {
    pub fn width(&self, value: ValueId) -> usize {
        self.draft.blueprint.graph.value(value).width
    }

    /// How many ops it has.
    pub fn ops(&self) -> usize {
        self.draft.blueprint.graph.nodes.len()
    }

    fn graph(&mut self) -> &mut Graph {
        &mut self.draft.blueprint.graph
    }

    fn push(&mut self, op: Op) {
        let Scope { layer, forked, routed, .. } = self.scope;
        self.graph().nodes.push(Node { op, layer, forked, routed });
    }
}
