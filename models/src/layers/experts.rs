//! A mixture of experts: a router sends each token to a few of many gated MLPs. Every rank has the whole router.

use jumar_devices::{Activation, Axis, Role, Split, ValueId};

use super::Mlp;
use crate::Result;
use crate::builder::{Builder, Linear};
use crate::config::{MAX_EXPERTS, MAX_WIDTH};
use crate::json::Fields;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    count: usize,
    /// How many each token goes to.
    chosen: usize,
    width: usize,
    /// Whether the weights of the chosen experts are made to sum to one.
    renormalise: bool,
    /// One more, which every token goes to.
    shared: Option<Mlp>,
}

impl Experts {
    pub fn read(json: Fields, renormalise: bool) -> Result<Self> {
        let count = json.required_size("num_experts", MAX_EXPERTS)?;
        let chosen = json.required_size("num_experts_per_tok", count)?;
        let width = json.required_size("moe_intermediate_size", MAX_WIDTH)?;
        Ok(Self { count, chosen, width, renormalise, shared: None })
    }

    /// With the shared expert that the config describes. One of no width adds nothing.
    pub fn with_shared(self, json: Fields) -> Result<Self> {
        const WIDTH: &str = "shared_expert_intermediate_size";
        if json.get(WIDTH).is_some_and(|width| width == 0) {
            return Ok(self);
        }
        let width = json.size(WIDTH, MAX_WIDTH)?.unwrap_or(512);
        Ok(Self { shared: Some(Mlp { width, bias: false }), ..self })
    }

    pub fn build(&self, mut net: Builder, x: ValueId) -> ValueId {
        let Some(shared) = self.shared else { return self.routed(net.routed(), x) };
        // It needs no routing, so it runs beside the experts that do.
        let shared = Self::shared(net.forked(), x, shared);
        let routed = self.routed(net.routed(), x);
        net.add(routed, shared)
    }

    fn shared(mut net: Builder, x: ValueId, mlp: Mlp) -> ValueId {
        let weight = net.matrix("shared_expert_gate", Role::Router, [1, net.width(x)], Split::Whole);
        let gate = net.matmul("shared_gate", x, weight, None);
        let answer = mlp.build(net.at("shared_expert"), x);
        net.gate(answer, gate, Activation::Sigmoid)
    }

    fn routed(&self, mut net: Builder, x: ValueId) -> ValueId {
        let hidden = net.width(x);
        let router = net.matrix("gate", Role::Router, [self.count, hidden], Split::Whole);
        let scores = net.prefetched().matmul("router", x, router, None);
        // Which experts will run is not known in time, so the next layer's first weight is warmed in their place.
        net.prefetch_next();
        let (copies, routing) = net.route(x, scores, self.chosen, self.renormalise);

        let mut experts = net.at("experts");
        let inner = Axis::Experts { count: self.count, width: self.width };
        let gate_up = [Linear::onto("gate_proj", inner), Linear::onto("up_proj", inner)];
        let both = experts.expert_linear("experts_gate_up", copies, routing, &gate_up);
        let gated = experts.swiglu(both);
        let answers =
            experts.expert_linear("experts_down", gated, routing, &[Linear::out_of("down_proj", inner, hidden)]);
        experts.combine(answers, routing)
    }
}
