//! Writes a [`Graph`] op by op. It declares values and weights and works out their shapes, so that a layer only has
//! to say what is computed.
//!
//! A [`Builder`] is a scope. `net.at("self_attn")` gives a narrower one, in which the module `q_proj` is the
//! checkpoint's `self_attn.q_proj`.

use jumar_devices::{
    Axis, Element, Graph, GraphResult, Heads, Node, Norm, Op, Role, Rows, Split, Store, Tensor, Value, ValueId, Weight,
    WeightId,
};

use crate::config::Config;

/// The graph that `describe` writes, and whose results it returns.
pub(crate) fn build(config: &Config, describe: impl FnOnce(Builder) -> Vec<GraphResult>) -> Graph {
    let graph = Graph::new(config.rope.clone(), config.dtype);
    let mut draft = Draft { graph, epsilon: config.epsilon, prefetch_point: None, prefetch_next: false };
    let results = describe(Builder { draft: &mut draft, scope: Scope::default() });
    Graph { results, ..draft.graph }
}

/// A linear module of the checkpoint, and how ranks share it.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    module: &'static str,
    outputs: usize,
    split: Split,
}

impl Linear {
    /// Its outputs are `axis`, and each rank computes its share of them.
    pub fn onto(module: &'static str, axis: Axis) -> Self {
        Self { module, outputs: axis.length(), split: Split::Rows(axis) }
    }

    /// Its inputs are `axis`. Each rank reads its share of them, and the ranks add up what they get.
    pub fn out_of(module: &'static str, axis: Axis, outputs: usize) -> Self {
        Self { module, outputs, split: Split::Columns(axis) }
    }

    fn bias_split(self) -> Split {
        match self.split {
            Split::Rows(_) => self.split,
            Split::Whole | Split::Columns(_) => Split::Whole,
        }
    }
}

/// Where [`Builder::route`] sent a step's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    places: ValueId,
    counts: ValueId,
    weights: ValueId,
}

pub(crate) struct Builder<'a> {
    draft: &'a mut Draft,
    scope: Scope,
}

/// What all scopes share.
struct Draft {
    graph: Graph,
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

    fn within(&mut self, change: impl FnOnce(&mut Scope)) -> Builder<'_> {
        let mut scope = self.scope.clone();
        change(&mut scope);
        Builder { draft: self.draft, scope }
    }
}

/// Weights and ops.
impl Builder<'_> {
    /// Says that the ops which follow read few weights, so that later weights can be warmed meanwhile.
    pub fn prefetch_point(&mut self) {
        self.draft.prefetch_point = Some(self.draft.graph.nodes.len());
    }

    /// Treats the next matmul of any layer as [`Self::prefetched`].
    pub fn prefetch_next(&mut self) {
        self.draft.prefetch_next = true;
    }

    pub fn matrix(&mut self, module: &'static str, role: Role, shape: [usize; 2], split: Split) -> WeightId {
        let tensor = self.tensor(&format!("{module}.weight"), role, shape, split);
        self.weight(module, vec![tensor], 1)
    }

    pub fn embed(&mut self, table: WeightId) -> ValueId {
        let graph = &mut self.draft.graph;
        let out = graph.add_value(Value::floats("hidden", Rows::TOKENS, graph.weight(table).columns()));
        self.push(Op::Embed { table, first_token: 0, out });
        out
    }

    /// Norms each row.
    pub fn norm(&mut self, module: &'static str, x: ValueId) -> ValueId {
        self.norm_heads(module, x, self.width(x))
    }

    /// Norms every run of `width` columns.
    pub fn norm_heads(&mut self, module: &'static str, x: ValueId, width: usize) -> ValueId {
        let gain = self.matrix(module, Role::Vector, [width, 1], Split::Whole);
        let out = self.floats(module, x, self.width(x));
        self.push(Op::RmsNorm { x, norm: Norm { gain, epsilon: self.draft.epsilon }, out });
        out
    }

    pub fn add(&mut self, a: ValueId, b: ValueId) -> ValueId {
        let out = self.floats("hidden", a, self.width(a));
        self.push(Op::Add { a, b, out });
        out
    }

    pub fn matmul(&mut self, name: &'static str, x: ValueId, weight: WeightId, bias: Option<WeightId>) -> ValueId {
        let out = self.floats(name, x, self.draft.graph.weight(weight).rows());
        self.push_matmul(x, weight, bias, vec![out]);
        out
    }

    /// Modules that share an input, with their outputs side by side.
    pub fn linear(&mut self, name: &'static str, x: ValueId, parts: &[Linear], bias: bool) -> ValueId {
        let (weight, bias) = self.stack(name, x, parts, bias);
        self.matmul(name, x, weight, bias)
    }

    /// Modules that share an input, each with an output of its own.
    pub fn linears<const N: usize>(
        &mut self,
        name: &'static str,
        x: ValueId,
        parts: [Linear; N],
        bias: bool,
        outputs: [&'static str; N],
    ) -> [ValueId; N] {
        let (weight, bias) = self.stack(name, x, &parts, bias);
        let outs = std::array::from_fn(|part| self.floats(outputs[part], x, parts[part].outputs));
        self.push_matmul(x, weight, bias, outs.to_vec());
        outs
    }

    pub fn rope(&mut self, q: ValueId, k: ValueId, head_width: usize) {
        self.push(Op::Rope { q, k, head_width });
    }

    /// Keeps `k` and `v` in a paged store of their own, and attends over it.
    pub fn attend(&mut self, heads: Heads, q: ValueId, k: ValueId, v: ValueId) -> ValueId {
        let store = self.draft.graph.add_store(Store::Paged(heads));
        let out = self.floats("attended", q, self.width(q));
        self.push(Op::KvWrite { k, v, store });
        self.push(Op::Attention { q, store, out });
        out
    }

    pub fn swiglu(&mut self, x: ValueId) -> ValueId {
        let out = self.floats("gated", x, self.width(x) / 2);
        self.push(Op::SwiGlu { x, out });
        out
    }

    /// Copies each row of `x` for the `chosen` experts with its highest `scores`, sorted by expert.
    pub fn route(&mut self, x: ValueId, scores: ValueId, chosen: usize, renormalise: bool) -> (ValueId, Routing) {
        let count = self.width(scores);
        let width = self.width(x);
        let mut declare = |name, rows, width, element| self.draft.graph.add_value(Value { name, rows, width, element });
        let experts = declare("experts", Rows::TOKENS, chosen, Element::Index);
        let weights = declare("expert_weights", Rows::TOKENS, chosen, Element::Float);
        let out = declare("dispatched", Rows::TOKENS.times(chosen), width, Element::Float);
        let places = declare("places", Rows::TOKENS, chosen, Element::Index);
        let counts = declare("counts", Rows::ONE, count, Element::Count);
        self.push(Op::Route { logits: scores, renormalise, experts, weights });
        self.push(Op::Dispatch { x, experts, held: 0..count, out, places, counts });
        (out, Routing { places, counts, weights })
    }

    /// Like [`Self::linear`], each row with the modules of its expert. This scope lists the experts by number.
    pub fn expert_linear(&mut self, name: &'static str, x: ValueId, routing: Routing, parts: &[Linear]) -> ValueId {
        let experts = self.width(routing.counts);
        let mut tensors = Vec::new();
        for expert in 0..experts {
            for &Linear { module, outputs, split } in parts {
                let shape = [outputs, self.width(x)];
                tensors.push(self.tensor(&format!("{expert}.{module}.weight"), Role::Expert, shape, split));
            }
        }
        let weight = self.weight(name, tensors, experts);
        let out = self.floats(name, x, self.draft.graph.weight(weight).rows());
        self.push(Op::GroupedMatmul { x, counts: routing.counts, weight, out });
        out
    }

    pub fn combine(&mut self, x: ValueId, routing: Routing) -> ValueId {
        let out = self.floats("combined", routing.places, self.width(x));
        self.push(Op::Combine { x, places: routing.places, weights: routing.weights, out });
        out
    }

    /// The rows whose results are wanted.
    pub fn select(&mut self, x: ValueId) -> ValueId {
        let selected = Value::floats("selected", Rows::OUTPUTS, self.width(x));
        let out = self.draft.graph.add_value(selected);
        self.push(Op::Select { x, out });
        out
    }

    pub fn width(&self, value: ValueId) -> usize {
        self.draft.graph.value(value).width
    }

    /// The modules' weights as one matrix, and their biases as one vector.
    fn stack(&mut self, name: &'static str, x: ValueId, parts: &[Linear], bias: bool) -> (WeightId, Option<WeightId>) {
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        for part in parts {
            let Linear { module, outputs, split } = *part;
            weights.push(self.tensor(&format!("{module}.weight"), Role::Linear, [outputs, self.width(x)], split));
            biases.push(self.tensor(&format!("{module}.bias"), Role::Vector, [outputs, 1], part.bias_split()));
        }
        (self.weight(name, weights, 1), bias.then(|| self.weight("bias", biases, 1)))
    }

    fn tensor(&self, name: &str, role: Role, shape: [usize; 2], split: Split) -> Tensor {
        Tensor { split, ..Tensor::whole(format!("{}{name}", self.scope.prefix), role, shape) }
    }

    fn weight(&mut self, name: &'static str, parts: Vec<Tensor>, matrices: usize) -> WeightId {
        self.draft.graph.add_weight(Weight { name, parts, matrices })
    }

    /// A new value with the rows of `like`.
    fn floats(&mut self, name: &'static str, like: ValueId, width: usize) -> ValueId {
        let graph = &mut self.draft.graph;
        graph.add_value(Value::floats(name, graph.value(like).rows, width))
    }

    fn push_matmul(&mut self, x: ValueId, weight: WeightId, bias: Option<WeightId>, outs: Vec<ValueId>) {
        let Draft { graph, prefetch_point, prefetch_next, .. } = self.draft;
        let is_next = std::mem::take(prefetch_next) && self.scope.layer.is_some();
        if (self.scope.prefetched || is_next)
            && let Some(point) = prefetch_point
        {
            let layer = graph.nodes[*point - 1].layer;
            graph.nodes.insert(*point, Node::new(Op::Prefetch { weight }, layer));
            *point += 1;
        }
        self.push(Op::Matmul { x, weight, bias, outs });
    }

    fn push(&mut self, op: Op) {
        let Scope { layer, forked, routed, .. } = self.scope;
        self.draft.graph.nodes.push(Node { op, layer, forked, routed });
    }
}
