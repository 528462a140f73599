//! Adds ops, with the values and the stores that they write.

use jumar_devices::{
    Activation, Decay, DeltaHeads, Element, Heads, Node, Norm, Op, Role, Rows, State, Store, Value, ValueId, WeightId,
};

use super::{Builder, Draft, Linear};

/// Where [`Builder::route`] sent a step's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    places: ValueId,
    counts: ValueId,
    weights: ValueId,
}

impl Builder<'_> {
    /// Says that the ops which follow read few weights, so that later weights can be warmed meanwhile.
    pub fn prefetch_point(&mut self) {
        self.draft.prefetch_point = Some(self.draft.blueprint.graph.nodes.len());
    }

    /// Treats the next matmul of any layer as [`Self::prefetched`].
    pub fn prefetch_next(&mut self) {
        self.draft.prefetch_next = true;
    }

    pub fn embed(&mut self, table: WeightId) -> ValueId {
        let graph = self.graph();
        let out = graph.add_value(Value::floats("hidden", Rows::TOKENS, graph.weight(table).columns()));
        self.push(Op::Embed { table, first_token: 0, out });
        out
    }

    /// A value with a row for each token, which no op of this graph writes.
    pub fn input(&mut self, name: &'static str, width: usize) -> ValueId {
        self.graph().add_value(Value::floats(name, Rows::TOKENS, width))
    }

    /// Norms each row.
    pub fn norm(&mut self, module: &'static str, x: ValueId) -> ValueId {
        self.norm_heads(module, x, self.width(x))
    }

    /// Norms every run of `width` columns.
    pub fn norm_heads(&mut self, module: &'static str, x: ValueId, width: usize) -> ValueId {
        let gain = self.gain(module, width);
        self.norm_by(module, x, Norm { gain, epsilon: self.draft.epsilon })
    }

    /// Applies a norm that has been declared.
    pub fn norm_by(&mut self, name: &'static str, x: ValueId, norm: Norm) -> ValueId {
        let out = self.floats(name, x, self.width(x));
        self.push(Op::RmsNorm { x, norm, out });
        out
    }

    /// The columns of both, side by side.
    pub fn join(&mut self, a: ValueId, b: ValueId) -> ValueId {
        let out = self.floats("joined", a, self.width(a) + self.width(b));
        self.push(Op::Join { a, b, out });
        out
    }

    pub fn add(&mut self, a: ValueId, b: ValueId) -> ValueId {
        let out = self.floats("hidden", a, self.width(a));
        self.push(Op::Add { a, b, out });
        out
    }

    pub fn matmul(&mut self, name: &'static str, x: ValueId, weight: WeightId, bias: Option<WeightId>) -> ValueId {
        let outputs = self.graph().weight(weight).rows();
        let out = self.floats(name, x, outputs);
        self.push_matmul(x, weight, bias, vec![out]);
        out
    }

    /// Modules that share an input, with their outputs side by side.
    pub fn linear(&mut self, name: &'static str, x: ValueId, parts: &[Linear], bias: bool) -> ValueId {
        let (weight, bias) = self.stack(name, parts, self.width(x), bias);
        self.matmul(name, x, weight, bias)
    }

    /// Modules that share an input. Each of the named `outputs` is those of its modules, side by side.
    pub fn linears<const N: usize>(
        &mut self,
        name: &'static str,
        x: ValueId,
        outputs: [(&'static str, &[Linear]); N],
        bias: bool,
    ) -> [ValueId; N] {
        let parts = outputs.map(|(_, parts)| parts).concat();
        let (weight, bias) = self.stack(name, &parts, self.width(x), bias);
        let outs = outputs.map(|(name, parts)| self.floats(name, x, parts.iter().map(|part| part.outputs).sum()));
        self.push_matmul(x, weight, bias, outs.to_vec());
        outs
    }

    pub fn rope(&mut self, q: ValueId, k: ValueId, head_width: usize) {
        self.push(Op::Rope { q, k, head_width });
    }

    /// Keeps `k` and `v` in a paged store of their own, and attends over it.
    pub fn attend(&mut self, heads: Heads, q: ValueId, k: ValueId, v: ValueId) -> ValueId {
        let store = self.graph().add_store(Store::Paged(heads));
        let out = self.floats("attended", q, self.width(q));
        self.push(Op::KvWrite { k, v, store });
        self.push(Op::Attention { q, store, out });
        out
    }

    /// Mixes each of the heads' channels over the latest `count` tokens, which a store of its own keeps. The outputs
    /// of `parts` are the channels, and their weights the taps.
    pub fn convolve(&mut self, heads: DeltaHeads, x: ValueId, parts: &[Linear], count: usize) -> ValueId {
        let parts: Vec<Linear> = parts.iter().map(|&part| Linear { role: Role::Vector, ..part }).collect();
        let (taps, _) = self.stack("taps", &parts, count, false);
        let store = self.graph().add_store(Store::PerSequence(State::Convolution { heads, taps: count }));
        let out = self.floats("convolved", x, self.width(x));
        self.push(Op::Convolve { x, taps, store, out });
        out
    }

    /// Writes each token's values to a store of their own under its keys, and reads it with its queries.
    pub fn delta_rule(&mut self, heads: DeltaHeads, qkv: ValueId, a: ValueId, b: ValueId, decay: Decay) -> ValueId {
        let store = self.graph().add_store(Store::PerSequence(State::Delta(heads)));
        let out = self.floats("recalled", qkv, heads.value * heads.value_width);
        self.push(Op::DeltaRule { qkv, a, b, decay, store, out });
        out
    }

    pub fn gate(&mut self, x: ValueId, gate: ValueId, activation: Activation) -> ValueId {
        let out = self.floats("gated", x, self.width(x));
        self.push(Op::Gate { x, gate, activation, out });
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
        let mut declare = |name, rows, width, element| self.graph().add_value(Value { name, rows, width, element });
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
        let weight = self.expert_stack(name, parts, self.width(x), self.width(routing.counts));
        let outputs = self.graph().weight(weight).rows();
        let out = self.floats(name, x, outputs);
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
        let out = self.graph().add_value(selected);
        self.push(Op::Select { x, out });
        out
    }

    /// A new value with the rows of `like`.
    pub(super) fn floats(&mut self, name: &'static str, like: ValueId, width: usize) -> ValueId {
        let graph = self.graph();
        graph.add_value(Value::floats(name, graph.value(like).rows, width))
    }

    fn push_matmul(&mut self, x: ValueId, weight: WeightId, bias: Option<WeightId>, outs: Vec<ValueId>) {
        let Draft { blueprint, prefetch_point, prefetch_next, .. } = self.draft;
        let graph = &mut blueprint.graph;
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
}
