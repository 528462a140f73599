//! Tells the quantiser what only the graph shows: which projections need a finer form, and where columns can be
//! rescaled.

use std::collections::HashMap;
use std::iter::zip;
use std::slice::from_ref;
use std::sync::Arc;

use jumar_devices::quantize::{Feeder, Form, Junction, Quantizer, Scheme};
use jumar_devices::{Access, Graph, Op, Resource, Role, Tensor, ValueId, Weight, WeightSource};

use crate::views::Views;

/// The quantiser of `graph`'s tensors, which `source` holds as floats and without the `views`.
pub(crate) fn quantizer(source: Arc<dyn WeightSource>, scheme: Scheme, graph: &Graph, views: &Views) -> Quantizer {
    let quantizer = Quantizer::new(source, scheme);
    match scheme {
        Scheme::W8A8 => quantizer,
        Scheme::W4A8 => {
            let dataflow = Dataflow::new(graph, views);
            quantizer.refined(dataflow.forms()).balanced(dataflow.junctions())
        }
    }
}

struct Dataflow<'a> {
    graph: &'a Graph,
    views: &'a Views,
    /// The ops that read each value.
    readers: HashMap<ValueId, Vec<&'a Op>>,
}

impl<'a> Dataflow<'a> {
    fn new(graph: &'a Graph, views: &'a Views) -> Self {
        let mut readers = HashMap::<_, Vec<_>>::new();
        for node in &graph.nodes {
            for (resource, access) in node.op.accesses() {
                if let (Resource::Value(value), Access::Read | Access::Update) = (resource, access) {
                    readers.entry(value).or_default().push(&node.op);
                }
            }
        }
        Self { graph, views, readers }
    }

    /// In SmolLM2, keys and values are a sixteenth of the layers' weights and cause a quarter of their loss. The down
    /// projections cause a third, and the last MLP alone a fifth. But all routed experts must have one form, or
    /// transformers cannot load them.
    fn forms(&self) -> HashMap<Arc<str>, Form> {
        let last_layer = self.graph.layers().checked_sub(1);
        let mut forms = HashMap::new();
        let mut give = |parts: &[Tensor], form| forms.extend(self.stored(parts).into_iter().map(|it| (it.name, form)));
        for node in &self.graph.nodes {
            let (weight, outs) = match &node.op {
                Op::Matmul { weight, outs, .. } => (self.graph.weight(*weight), outs.as_slice()),
                Op::GroupedMatmul { weight, out, .. } => (self.graph.weight(*weight), from_ref(out)),
                _ => continue,
            };
            // An attention's projections have an output each.
            for (part, _) in zip(&weight.parts, outs).filter(|&(_, &out)| self.is_cached(out)) {
                give(from_ref(part), Form::FIVE_BITS);
            }
            let Some(down) = self.down_after(outs[0]) else { continue };
            if down.role() == Role::Expert {
                if !(weight.columns() | down.columns()).is_multiple_of(64) {
                    give(&weight.parts, Form::SHORT_GROUPS);
                    give(&down.parts, Form::SHORT_GROUPS);
                }
            } else if node.layer == last_layer {
                give(&weight.parts, Form::EIGHT_BITS);
                give(&down.parts, Form::EIGHT_BITS);
            } else {
                give(&down.parts, Form::SHORT_GROUPS);
            }
        }
        forms
    }

    /// Whether a value becomes keys or values, perhaps after a norm.
    fn is_cached(&self, value: ValueId) -> bool {
        self.readers_of(value).iter().any(|op| match **op {
            Op::KvWrite { .. } => true,
            Op::RmsNorm { out, .. } => self.is_cached(out),
            _ => false,
        })
    }

    /// If `both` is what an MLP's gate and up projections give, its down projection.
    fn down_after(&self, both: ValueId) -> Option<&'a Weight> {
        let &[&Op::SwiGlu { out: gated, .. }] = self.readers_of(both) else { return None };
        let [down] = self.readers_of(gated) else { return None };
        Some(self.graph.weight(down.factors()?.weight))
    }

    /// The head is left as it is: its input is also a model's embedding, and a tied table cannot be rescaled.
    fn junctions(&self) -> Vec<Junction> {
        let ops = self.graph.nodes.iter().filter(|node| node.layer.is_some()).map(|node| &node.op);
        ops.flat_map(|op| [self.after_norm(op).into_iter().collect(), self.within_mlp(op).unwrap_or_default()])
            .flatten()
            .collect()
    }

    /// A norm's gain scales the columns of the matrices after it.
    fn after_norm(&self, op: &Op) -> Option<Junction> {
        let &Op::RmsNorm { norm, out, .. } = op else { return None };
        let gain = &self.graph.weight(norm.gain).parts[0];
        if gain.shape[0] != self.graph.value(out).width {
            return None;
        }
        let mut readers = self.matrices_on(out)?;
        // Views of one tensor follow one another.
        readers.dedup();
        Some(Junction { feeders: vec![self.feeder(gain)], readers })
    }

    /// Each row of an up projection scales one column of its down projection. Every expert has a junction of its own.
    fn within_mlp(&self, op: &Op) -> Option<Vec<Junction>> {
        let (gate_up, bias, both) = match *op {
            Op::Matmul { weight, bias, ref outs, .. } => (weight, bias, outs[0]),
            Op::GroupedMatmul { weight, out, .. } => (weight, None, out),
            _ => return None,
        };
        let down = self.down_after(both)?;
        let junction = |matrix| {
            let up = |weight| match self.graph.weight(weight).matrix(matrix) {
                [_, up] if self.views.stored(up) == up => Some(self.feeder(up)),
                _ => None,
            };
            let feeders = [gate_up].into_iter().chain(bias).map(up).collect::<Option<_>>()?;
            Some(Junction { feeders, readers: self.stored(down.matrix(matrix)) })
        };
        (0..down.matrices).map(junction).collect()
    }

    /// The matrices that multiply a value, unless anything else reads it too.
    fn matrices_on(&self, value: ValueId) -> Option<Vec<Tensor>> {
        let of_op = |op: &&Op| match op {
            Op::Dispatch { out, .. } => self.matrices_on(*out),
            _ => Some(self.stored(&self.graph.weight(op.factors()?.weight).parts)),
        };
        let matrices = self.readers_of(value).iter().map(of_op).collect::<Option<Vec<_>>>()?.concat();
        matrices.iter().any(|matrix| matrix.role != Role::Router).then_some(matrices)
    }

    fn readers_of(&self, value: ValueId) -> &[&'a Op] {
        self.readers.get(&value).map_or(&[], Vec::as_slice)
    }

    fn stored(&self, parts: &[Tensor]) -> Vec<Tensor> {
        parts.iter().map(|part| self.views.stored(part).clone()).collect()
    }

    fn feeder(&self, tensor: &Tensor) -> Feeder {
        Feeder { name: tensor.name.clone(), less: if self.views.adds_one(&tensor.name) { 1.0 } else { 0.0 } }
    }
}
