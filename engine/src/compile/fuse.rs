//! Replaces runs of neighbouring ops with the one op that does their work.

use jumar_devices::{Fusions, Node, Op, ValueId, Weight, WeightId};

use super::dataflow::Dataflow;
use super::streams::stream;

/// Applies `fusions`. Ops of different streams stay apart.
pub fn fuse(flow: &mut Dataflow, weights: &[Weight], fusions: Fusions) {
    let matcher = Matcher { last_uses: flow.last_uses(), weights, fusions };
    let nodes = std::mem::take(&mut flow.nodes);
    let mut renamed: Vec<ValueId> = (0..flow.values.len()).map(ValueId::new).collect();
    let mut next = 0;
    while next < nodes.len() {
        let Fused { mut op, replaces, in_place } =
            matcher.fusion_at(&nodes, next).unwrap_or_else(|| Fused::new(nodes[next].op.clone(), 1));
        if let Some((result, input)) = in_place {
            renamed[result.index()] = input;
        }
        for (value, _) in op.operands_mut() {
            *value = renamed[value.index()];
        }
        next += replaces;
        flow.nodes.push(Node { op, ..nodes[next - 1] });
    }
}

struct Fused {
    op: Op,
    /// How many nodes it stands for.
    replaces: usize,
    /// A result that is now left in one of the inputs, and that input.
    in_place: Option<(ValueId, ValueId)>,
}

impl Fused {
    fn new(op: Op, replaces: usize) -> Self {
        Self { op, replaces, in_place: None }
    }
}

struct Matcher<'a> {
    last_uses: Vec<usize>,
    weights: &'a [Weight],
    fusions: Fusions,
}

impl Matcher<'_> {
    fn fusion_at(&self, nodes: &[Node], at: usize) -> Option<Fused> {
        let fused = self.pattern_at(nodes, at)?;
        nodes[at..at + fused.replaces].iter().all(|node| stream(node) == stream(&nodes[at])).then_some(fused)
    }

    fn pattern_at(&self, nodes: &[Node], at: usize) -> Option<Fused> {
        let Fusions { add_norm, norm_rope_kv_write, matmul_swiglu } = self.fusions;
        // A value that a fusion overwrites, or never writes, must have no reader after it.
        let ends_within = |value: ValueId, ops: usize| self.last_uses[value.index()] < at + ops;
        let gate_and_up = |weight: WeightId| self.weights[weight.index()].matrix(0).len() == 2;

        match (&nodes.get(at)?.op, &nodes.get(at + 1)?.op) {
            (&Op::Add { a, b, out: sum }, &Op::RmsNorm { x, norm, out }) if add_norm && x == sum => {
                Some(Fused::new(Op::AddRmsNorm { a, b, norm, sum, out }, 2))
            }
            (&Op::Rope { q, k, .. }, &Op::KvWrite { k: written, v, store })
                if norm_rope_kv_write && written == k && ends_within(k, 2) =>
            {
                Some(Fused::new(Op::NormRopeKvWrite { q, k, v, norms: None, store }, 2))
            }
            (
                &Op::RmsNorm { x: q, norm: q_norm, out: normed_q },
                &Op::RmsNorm { x: k, norm: k_norm, out: normed_k },
            ) if ends_within(q, 1) && ends_within(k, 2) => match self.pattern_at(nodes, at + 2)?.op {
                Op::NormRopeKvWrite { q: turned_q, k: turned_k, v, norms: None, store }
                    if (turned_q, turned_k) == (normed_q, normed_k) =>
                {
                    let op = Op::NormRopeKvWrite { q, k, v, norms: Some([q_norm, k_norm]), store };
                    Some(Fused { op, replaces: 4, in_place: Some((normed_q, q)) })
                }
                _ => None,
            },
            (&Op::Matmul { x, weight, bias: None, ref outs }, &Op::SwiGlu { x: both, out })
                if matmul_swiglu && *outs == [both] && gate_and_up(weight) && ends_within(both, 2) =>
            {
                Some(Fused::new(Op::MatmulSwiGlu { x, weight, out }, 2))
            }
            (&Op::GroupedMatmul { x, counts, weight, out: product }, &Op::SwiGlu { x: both, out })
                if matmul_swiglu && product == both && gate_and_up(weight) && ends_within(both, 2) =>
            {
                Some(Fused::new(Op::GroupedMatmulSwiGlu { x, counts, weight, out }, 2))
            }
            _ => None,
        }
    }
}
