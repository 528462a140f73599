//! Adds a drafter to a model's finished graph, and its weights to the model's.
//!
//! The model's own ops and weights stay exactly as they are without a drafter, so nothing that it computes can change.

use std::sync::Arc;

use jumar_devices::{Carried, Drafter, Encoding, Graph, GraphResult, Purpose, Result, Slab, Subgraph, Tensor};
use jumar_devices::{Rescaling, TokenId, WeightId, WeightSource};

use crate::builder::{Blueprint, build_over};
use crate::families::{Head, Taps};

/// What the names of a drafter's tensors start with in the joint graph, as a draft model has the same as the model.
const PREFIX: &str = "draft:";

/// A head's ops over the model's values, weights and stores, and how they divide.
pub(super) struct HeadGraph {
    pub blueprint: Blueprint,
    /// How many of its first ops belong in the model's pass.
    tapping_ops: usize,
    /// The node of the model's before which they go.
    place: usize,
    /// What those leave, and what the rest take.
    tapped: Carried,
    hidden: Carried,
}

impl HeadGraph {
    pub fn new(head: &dyn Head, model: &Graph) -> Self {
        let taps = Taps::of(model).expect("a model that generates is a decoder");
        let mut base = model.clone();
        let carry = base.new_carry();
        let mut joint = None;
        let blueprint = build_over(base, head.config(), |mut net| {
            let tapped = head.tap(&mut net, &taps);
            let hidden = net.input("tapped", net.width(tapped));
            joint = Some((net.ops(), Carried { value: tapped, carry }, Carried { value: hidden, carry }));
            let guess = head.guess(&mut net, &taps, hidden);
            vec![GraphResult::Logits(guess.logits), GraphResult::Carried(Carried { value: guess.feedback, carry })]
        });
        let (tapping_ops, tapped, hidden) = joint.expect("the head was built");
        let (_, place) = taps.streams[head.deepest_tap(taps.layers())];
        Self { blueprint, tapping_ops, place, tapped, hidden }
    }

    /// `tokens` are those that its logits stand for.
    pub fn graft(self, mut model: Graph, tokens: Option<Arc<[TokenId]>>) -> Graph {
        let mut head = self.blueprint.graph;
        model.nodes.splice(self.place..self.place, head.nodes.drain(..self.tapping_ops));
        model.results.push(GraphResult::Carried(self.tapped));
        head.inputs.push(self.hidden);
        graft(model, head, tokens)
    }
}

/// `model` with the ops of `draft` as subgraphs. `draft` was built over its values, weights and stores.
pub(super) fn graft(mut model: Graph, draft: Graph, tokens: Option<Arc<[TokenId]>>) -> Graph {
    let drafter =
        Drafter { reads_hidden: !draft.inputs.is_empty(), first_weight: WeightId::new(model.weights.len()), tokens };
    let Graph { values, mut weights, stores, carries, nodes, inputs, results, rope, .. } = draft;
    for tensor in weights[model.weights.len()..].iter_mut().flat_map(|weight| &mut weight.parts) {
        tensor.name = format!("{PREFIX}{}", tensor.name).into();
    }
    let guessing = Subgraph { purpose: Purpose::Draft, nodes, inputs, results, rope };
    let following = guessing.filling_stores(Purpose::Follow);
    model.subgraphs.extend([guessing, following]);
    Graph { values, weights, stores, carries, drafter: Some(drafter), ..model }
}

/// A drafter's tensor under the name that its own files give it. None for one of the model's.
pub(super) fn of_drafter(tensor: &Tensor) -> Option<Tensor> {
    Some(Tensor { name: tensor.name.strip_prefix(PREFIX)?.into(), ..tensor.clone() })
}

/// The weights of a joint graph.
pub(super) struct JointWeights {
    pub model: Arc<dyn WeightSource>,
    pub drafter: Arc<dyn WeightSource>,
}

impl JointWeights {
    fn ask<T>(&self, tensor: &Tensor, question: impl Fn(&dyn WeightSource, &Tensor) -> T) -> T {
        match of_drafter(tensor) {
            Some(own) => question(&*self.drafter, &own),
            None => question(&*self.model, tensor),
        }
    }
}

impl WeightSource for JointWeights {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        self.ask(tensor, |source, tensor| source.encoding(tensor))
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        self.ask(tensor, |source, tensor| source.read(tensor))
    }

    fn page_in(&self, tensor: &Tensor) {
        self.ask(tensor, |source, tensor| source.page_in(tensor));
    }

    fn rescaling(&self, tensor: &Tensor) -> Result<Rescaling> {
        self.ask(tensor, |source, tensor| source.rescaling(tensor))
    }
}
