//! Adds a vision tower to a finished graph, op by op.

use std::mem::{replace, take};

use jumar_devices::{Curve, Norm, Op, PictureOp, Purpose, Role, Rope, Rows, Split, Subgraph, Value, ValueId, WeightId};

use super::{Blueprint, Builder, Draft, Scope};

/// The weights of a layer norm.
#[derive(Clone, Copy)]
pub(crate) struct LayerNorm {
    norm: Norm,
    bias: WeightId,
}

/// Gives `model` the subgraph that `describe` writes, whose norms add `epsilon`.
pub(crate) fn add_tower(mut model: Blueprint, rope: Rope, epsilon: f32, describe: impl FnOnce(Builder)) -> Blueprint {
    let own_nodes = take(&mut model.graph.nodes);
    let named = model.stored.iter().map(|tensor| tensor.name.clone()).collect();
    let mut draft = Draft { blueprint: model, named, epsilon, prefetch_point: None, prefetch_next: false };
    describe(Builder { draft: &mut draft, scope: Scope::default() });
    let graph = &mut draft.blueprint.graph;
    let nodes = replace(&mut graph.nodes, own_nodes);
    graph.subgraphs.push(Subgraph { purpose: Purpose::Tower, nodes, inputs: Vec::new(), results: Vec::new(), rope });
    draft.blueprint
}

impl Builder<'_> {
    /// So many numbers for each patch, of which a token has `per_token`.
    pub fn patches(&mut self, per_token: usize, numbers: usize) -> ValueId {
        let out =
            self.graph().add_value(Value::floats("pixels", Rows::TOKENS.over(per_token).times(per_token), numbers));
        self.push(Op::Picture(PictureOp::Patches { out }));
        out
    }

    /// For each patch of `like`, its place in the module's table of so many `cells`.
    pub fn locate(&mut self, module: &'static str, like: ValueId, cells: usize) -> ValueId {
        let table = self.matrix(module, Role::Vision, [cells, self.width(like)], Split::Whole);
        self.picture_op("located", like, |out| PictureOp::Locate { table, out })
    }

    /// Declares a layer norm over so many numbers.
    pub fn layer_norm(&mut self, module: &'static str, width: usize) -> LayerNorm {
        let norm = Norm { gain: self.gain(module, width), epsilon: self.draft.epsilon };
        LayerNorm { norm, bias: self.shift(module, width) }
    }

    pub fn normed(&mut self, x: ValueId, LayerNorm { norm, bias }: LayerNorm) -> ValueId {
        self.picture_op("normed", x, |out| PictureOp::LayerNorm { x, norm, bias, out })
    }

    /// The same, with each token's patches side by side in one row.
    pub fn normed_and_joined(&mut self, x: ValueId, norm: LayerNorm) -> ValueId {
        let out = self.normed(x, norm);
        let joined = &mut self.graph().values[out.index()];
        joined.width *= replace(&mut joined.rows.times, 1);
        out
    }

    pub fn gelu(&mut self, x: ValueId, curve: Curve) -> ValueId {
        self.picture_op("gelu", x, |out| PictureOp::Gelu { x, curve, out })
    }

    /// Leaves `x` for the later parts.
    pub fn keep(&mut self, x: ValueId) {
        self.push(Op::Picture(PictureOp::Keep { x }));
    }

    /// Begins a part, with the rows that were kept as `kept`.
    pub fn recall(&mut self, kept: ValueId) -> ValueId {
        self.picture_op("hidden", kept, |out| PictureOp::Recall { out })
    }

    pub fn write_keys(&mut self, k: ValueId, v: ValueId) {
        self.push(Op::Picture(PictureOp::WriteKeys { k, v }));
    }

    pub fn attend_to_patches(&mut self, q: ValueId) -> ValueId {
        self.picture_op("attended", q, |out| PictureOp::Attend { q, out })
    }

    pub fn shelve(&mut self, x: ValueId, level: usize) {
        self.push(Op::Picture(PictureOp::Shelve { x, level }));
    }

    /// An op whose result has the shape of `like`.
    fn picture_op(&mut self, name: &'static str, like: ValueId, op: impl FnOnce(ValueId) -> PictureOp) -> ValueId {
        let out = self.floats(name, like, self.width(like));
        self.push(Op::Picture(op(out)));
        out
    }
}
