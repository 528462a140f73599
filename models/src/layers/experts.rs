//! A mixture of experts: a router sends each token to a few of many gated MLPs. Every rank has the whole router.

use jumar_devices::{Axis, Role, Split, ValueId};

use crate::builder::{Builder, Linear};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub count: usize,
    /// How many each token goes to.
    pub chosen: usize,
    pub width: usize,
    /// Whether the weights of the chosen experts are made to sum to one.
    pub renormalise: bool,
}

impl Experts {
    pub fn build(&self, mut net: Builder, x: ValueId) -> ValueId {
        let mut net = net.routed();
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
