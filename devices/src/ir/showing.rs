//! Lets a text model's graph show pictures, and takes that away again.

use std::collections::BTreeSet;

use crate::{Access, Coordinate, Graph, Node, Op, PictureOp, Purpose, Tower, ValueId, WeightId};

impl Graph {
    /// Shows level 0 of `tower` after the embedding, and each further level after the next layer. The rope's pairs
    /// turn by `axes`. The tower's own subgraph is not added here.
    pub fn show_pictures(&mut self, tower: Tower, axes: Vec<Coordinate>) {
        for level in 0..tower.levels {
            let layer = level.checked_sub(1);
            let last = match layer {
                None => self.nodes.iter().position(|node| matches!(node.op, Op::Embed { .. })),
                Some(_) => self.nodes.iter().rposition(|node| node.layer == layer),
            };
            // A model may have been cut down to fewer layers.
            let Some(last) = last else { break };
            let mut written = self.nodes[last].op.operands_mut().into_iter();
            let x = *written.rfind(|(_, access)| *access == Access::Write).expect("it writes the residual stream").0;
            let out = self.add_value(self.value(x).clone());
            self.replace_after(last, x, out);
            self.nodes.insert(last + 1, Node::new(Op::Picture(PictureOp::Show { x, level, slice: 0, out }), layer));
        }
        self.rope.axes = axes;
        self.tower = Some(tower);
    }

    /// The weights that only the tower uses.
    pub fn tower_weights(&self) -> BTreeSet<WeightId> {
        let tower = self.subgraphs.iter().filter(|subgraph| subgraph.purpose == Purpose::Tower);
        let weights = |node: &Node| node.op.clone().weights_mut().into_iter().map(|id| *id).collect::<Vec<_>>();
        tower.flat_map(|subgraph| &subgraph.nodes).flat_map(weights).collect()
    }

    /// The same model for text alone.
    pub fn without_tower(&self) -> Self {
        let dropped = self.tower_weights();
        let mut text = Self { tower: None, ..self.clone() };
        text.rope.axes.clear();
        text.subgraphs.retain(|subgraph| subgraph.purpose != Purpose::Tower);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if let Op::Picture(PictureOp::Show { x, out, .. }) = node.op {
                text.replace_after(index, out, x);
                text.nodes.remove(index);
            }
        }
        for id in dropped.iter().rev() {
            text.weights.remove(id.index());
        }
        let other_nodes = text.subgraphs.iter_mut().flat_map(|subgraph| &mut subgraph.nodes);
        let named = text.nodes.iter_mut().chain(other_nodes).flat_map(|node| node.op.weights_mut());
        for id in named.chain(text.drafter.as_mut().map(|drafter| &mut drafter.first_weight)) {
            *id = WeightId::new(id.index() - dropped.range(..*id).count());
        }
        text
    }

    /// Makes all that comes after a node take `new` for `old`.
    fn replace_after(&mut self, node: usize, old: ValueId, new: ValueId) {
        let operands = self.nodes[node + 1..].iter_mut().flat_map(|node| node.op.operands_mut()).map(|(id, _)| id);
        for id in operands.chain(self.results.iter_mut().map(|result| result.value_mut())).filter(|id| **id == old) {
            *id = new;
        }
    }
}
