//! Writes a [`Graph`] op by op. It declares values and weights and works out their shapes, so that an architecture
//! only has to say what is computed.

use jumar_devices::{Element, Geometry, Graph, Node, Norm, Op, Role, Rows, Tensor, Value, ValueId, Weight, WeightId};

/// A linear module of the checkpoint, and its outputs.
type Part = (&'static str, usize);

/// Where [`Builder::route`] sent a step's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    places: ValueId,
    counts: ValueId,
    weights: ValueId,
}

pub(crate) struct Builder {
    graph: Graph,
    epsilon: f32,
    layer: Option<usize>,
}

impl Builder {
    pub fn new(geometry: Geometry, epsilon: f32) -> Self {
        Self { graph: Graph::new(geometry), epsilon, layer: None }
    }

    /// Puts the ops that follow into `layer`, and looks for their modules there.
    pub fn enter(&mut self, layer: Option<usize>) {
        self.layer = layer;
    }

    pub fn finish(self, logits: ValueId) -> Graph {
        Graph { logits, ..self.graph }
    }

    pub fn matrix(&mut self, module: &'static str, role: Role, shape: [usize; 2]) -> WeightId {
        self.weight(last_word(module), vec![self.tensor(module, "weight", role, shape)], 1)
    }

    pub fn embed(&mut self, table: WeightId) -> ValueId {
        let out = self.graph.add_value(Value::floats("hidden", Rows::TOKENS, self.graph.weight(table).columns()));
        self.push(Op::Embed { table, first_token: 0, out });
        out
    }

    /// Norms every run of `width` columns.
    pub fn norm(&mut self, module: &'static str, x: ValueId, width: usize) -> ValueId {
        let norm = Norm { gain: self.matrix(module, Role::Vector, [width, 1]), epsilon: self.epsilon };
        let out = self.floats(last_word(module), x, self.width(x));
        self.push(Op::RmsNorm { x, norm, out });
        out
    }

    pub fn add(&mut self, a: ValueId, b: ValueId) -> ValueId {
        let out = self.floats("hidden", a, self.width(a));
        self.push(Op::Add { a, b, out });
        out
    }

    pub fn matmul(&mut self, name: &'static str, x: ValueId, weight: WeightId, bias: Option<WeightId>) -> ValueId {
        let out = self.floats(name, x, self.graph.weight(weight).rows());
        self.push(Op::Matmul { x, weight, bias, outs: vec![out] });
        out
    }

    /// Modules that share an input, with their outputs side by side.
    pub fn linear(&mut self, name: &'static str, x: ValueId, parts: &[Part], bias: bool) -> ValueId {
        let (weight, bias) = self.stack(name, x, parts, bias);
        self.matmul(name, x, weight, bias)
    }

    /// Modules that share an input, each with an output of its own.
    pub fn split_linear<const N: usize>(
        &mut self,
        name: &'static str,
        x: ValueId,
        parts: [Part; N],
        bias: bool,
        outputs: [&'static str; N],
    ) -> [ValueId; N] {
        let (weight, bias) = self.stack(name, x, &parts, bias);
        let outs = std::array::from_fn(|part| self.floats(outputs[part], x, parts[part].1));
        self.push(Op::Matmul { x, weight, bias, outs: outs.to_vec() });
        outs
    }

    pub fn rope(&mut self, q: ValueId, k: ValueId) {
        self.push(Op::Rope { q, k });
    }

    /// Adds `k` and `v` to the layer's cache and attends over it.
    pub fn attend(&mut self, layer: usize, q: ValueId, k: ValueId, v: ValueId) -> ValueId {
        let out = self.floats("attended", q, self.width(q));
        self.push(Op::KvWrite { k, v, layer });
        self.push(Op::Attention { q, layer, out });
        out
    }

    pub fn swiglu(&mut self, x: ValueId) -> ValueId {
        let out = self.floats("gated", x, self.width(x) / 2);
        self.push(Op::SwiGlu { x, out });
        out
    }

    /// Copies each row of `x` for the `chosen` experts with its highest `scores`, sorted by expert.
    pub fn route(&mut self, x: ValueId, scores: ValueId, chosen: usize, renormalise: bool) -> (ValueId, Routing) {
        let (count, width) = (self.width(scores), self.width(x));
        let mut declare = |name, rows, width, element| self.graph.add_value(Value { name, rows, width, element });
        let experts = declare("experts", Rows::TOKENS, chosen, Element::Index);
        let weights = declare("expert_weights", Rows::TOKENS, chosen, Element::Float);
        let out = declare("dispatched", Rows::TOKENS.times(chosen), width, Element::Float);
        let places = declare("places", Rows::TOKENS, chosen, Element::Index);
        let counts = declare("counts", Rows::ONE, count, Element::Count);
        self.push(Op::Route { logits: scores, renormalise, experts, weights });
        self.push(Op::Dispatch { x, experts, held: 0..count, out, places, counts });
        (out, Routing { places, counts, weights })
    }

    /// Like [`Self::linear`], each row with the modules of the expert that it was routed to.
    pub fn expert_linear(&mut self, name: &'static str, x: ValueId, routing: Routing, parts: &[Part]) -> ValueId {
        let (experts, inputs) = (self.width(routing.counts), self.width(x));
        let tensor = |expert, &(module, rows): &Part| {
            self.tensor(&format!("mlp.experts.{expert}.{module}"), "weight", Role::Expert, [rows, inputs])
        };
        let tensors = (0..experts).flat_map(|expert| parts.iter().map(move |part| tensor(expert, part))).collect();
        let weight = self.weight(name, tensors, experts);
        let out = self.floats(name, x, self.graph.weight(weight).rows());
        self.push(Op::GroupedMatmul { x, counts: routing.counts, weight, out });
        out
    }

    pub fn combine(&mut self, x: ValueId, routing: Routing) -> ValueId {
        let out = self.floats("combined", routing.places, self.width(x));
        self.push(Op::Combine { x, places: routing.places, weights: routing.weights, out });
        out
    }

    pub fn select(&mut self, x: ValueId) -> ValueId {
        let out = self.graph.add_value(Value::floats("selected", Rows::OUTPUTS, self.width(x)));
        self.push(Op::Select { x, out });
        out
    }

    fn stack(&mut self, name: &'static str, x: ValueId, parts: &[Part], bias: bool) -> (WeightId, Option<WeightId>) {
        let inputs = self.width(x);
        let mut stack = |name, parameter, role, columns| {
            let tensors = parts.iter().map(|&(module, rows)| self.tensor(module, parameter, role, [rows, columns]));
            self.weight(name, tensors.collect(), 1)
        };
        (stack(name, "weight", Role::Linear, inputs), bias.then(|| stack("bias", "bias", Role::Vector, 1)))
    }

    fn tensor(&self, module: &str, parameter: &str, role: Role, shape: [usize; 2]) -> Tensor {
        let name = match self.layer {
            Some(layer) => format!("model.layers.{layer}.{module}.{parameter}"),
            None => format!("{module}.{parameter}"),
        };
        Tensor::whole(name, role, shape)
    }

    fn weight(&mut self, name: &'static str, parts: Vec<Tensor>, matrices: usize) -> WeightId {
        self.graph.add_weight(Weight { name, parts, matrices })
    }

    /// A new value with the rows of `like`.
    fn floats(&mut self, name: &'static str, like: ValueId, width: usize) -> ValueId {
        self.graph.add_value(Value::floats(name, self.graph.value(like).rows, width))
    }

    fn width(&self, value: ValueId) -> usize {
        self.graph.value(value).width
    }

    fn push(&mut self, op: Op) {
        self.graph.nodes.push(Node { op, layer: self.layer });
    }
}

fn last_word(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}
