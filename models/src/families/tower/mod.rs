//! The vision tower of Qwen3-VL and Qwen3.5: a transformer over a picture's patches, and a merger that makes a token
//! of each square of them. With deepstack, further mergers read some of its layers, for the text model's first layers.

mod config;

use std::ops::Range;

use jumar_devices::{Axis, Coordinate, Curve, Graph, Node, Op, PartCost, PictureOp, Rope, RowBase, Tower, ValueId};

pub(crate) use self::config::{TowerConventions, VISION};
use crate::builder::{Blueprint, Builder, Linear, add_tower};

const EPSILON: f32 = 1e-6;

#[derive(Clone, Debug)]
pub(crate) struct VisionTower {
    /// Without its costs, which follow from the graph.
    shape: Tower,
    depth: usize,
    mlp_width: usize,
    curve: Curve,
    /// The rows of its table of places.
    cells: usize,
    rope: Rope,
    /// The layer that each of the further mergers reads.
    deepstack: Vec<usize>,
    /// The coordinate by which each pair of the text model's rope turns.
    text_axes: Vec<Coordinate>,
}

impl VisionTower {
    /// `text`, able to see pictures.
    pub fn graft(&self, text: Blueprint) -> Blueprint {
        let mut model = add_tower(text, self.rope.clone(), EPSILON, |mut net| self.build(net.at("model.visual")));
        let graph = &mut model.graph;
        let nodes = &graph.subgraphs.last().expect("it was just added").nodes;
        let cost = |part: Range<usize>| {
            let attends =
                nodes[part.clone()].iter().any(|node| matches!(node.op, Op::Picture(PictureOp::Attend { .. })));
            let pairs = if attends { self.shape.patches_per_token().pow(2) } else { 0 };
            PartCost { own: products(graph, &nodes[part]), per_token: 2 * pairs * self.shape.width }
        };
        let costs = Tower::parts(nodes).map(cost).collect();
        let tower = Tower { costs, row_cost: products(graph, &graph.nodes), ..self.shape.clone() };
        graph.show_pictures(tower, self.text_axes.clone());
        model
    }

    fn build(&self, mut net: Builder) {
        let width = self.shape.width;
        let pixels = net.patches(self.shape.patches_per_token(), self.shape.patch_numbers());
        let embedded = net.linear("patch_embed", pixels, &[Linear::whole("patch_embed.proj", width).in_tower()], true);
        let located = net.locate("pos_embed", embedded, self.cells);
        let mut hidden = net.add(embedded, located);

        for index in 0..self.depth {
            net.keep(hidden);
            hidden = self.layer(net.layer("blocks", index), hidden);
            if let Some(level) = self.deepstack.iter().position(|&layer| layer == index) {
                let joined_width = self.shape.patches_per_token() * width;
                self.merger(net.at(&format!("deepstack_merger_list.{level}")), hidden, joined_width, 1 + level);
            }
        }
        self.merger(net.at("merger"), hidden, width, 0);
    }

    /// Two parts, as every patch must have its key before any attends. The second norms the kept rows again, which
    /// costs less than keeping the queries.
    fn layer(&self, mut net: Builder, kept: ValueId) -> ValueId {
        let Tower { width, heads, .. } = self.shape;
        let axis = heads.query_axis();
        let [q, k, v] = Linear::parts("attn.qkv", 1, [("q", axis), ("k", axis), ("v", axis)]).map(Linear::in_tower);
        let norm = net.layer_norm("norm1", width);

        let hidden = net.recall(kept);
        let x = net.normed(hidden, norm);
        let [k, v] = net.linears("kv", x, [("k", &[k]), ("v", &[v])], true);
        net.write_keys(k, v);

        let hidden = net.recall(kept);
        let x = net.normed(hidden, norm);
        let q = net.linear("q", x, &[q], true);
        let attended = net.attend_to_patches(q);
        let mixed = net.linear("o", attended, &[Linear::out_of("attn.proj", axis, width).in_tower()], true);
        let hidden = net.add(hidden, mixed);

        let norm = net.layer_norm("norm2", width);
        let x = net.normed(hidden, norm);
        let transformed = mlp(&mut net.at("mlp"), x, [self.mlp_width, width], self.curve);
        net.add(hidden, transformed)
    }

    /// It norms each patch, or else each token's patches together.
    fn merger(&self, mut net: Builder, hidden: ValueId, norm_width: usize, level: usize) {
        let norm = net.layer_norm("norm", norm_width);
        let joined = net.normed_and_joined(hidden, norm);
        let widths = [net.width(joined), self.shape.level_width];
        let rows = mlp(&mut net, joined, widths, Curve::Erf);
        net.shelve(rows, level);
    }
}

fn mlp(net: &mut Builder, x: ValueId, [inner, outputs]: [usize; 2], curve: Curve) -> ValueId {
    let inner = Axis::MlpColumns(inner);
    let raised = net.linear("fc1", x, &[Linear::onto("linear_fc1", inner).in_tower()], true);
    let bent = net.gelu(raised, curve);
    net.linear("fc2", bent, &[Linear::out_of("linear_fc2", inner, outputs).in_tower()], true)
}

/// The multiply-adds of one token in the matmuls of `nodes`, but for those that only outputs need.
fn products(graph: &Graph, nodes: &[Node]) -> usize {
    let factors = nodes.iter().filter_map(|node| node.op.factors());
    let sizes = factors.map(|factors| (graph.value(factors.x).rows, graph.weight(factors.weight)));
    let for_tokens = sizes.filter(|(rows, _)| rows.base == RowBase::Tokens);
    for_tokens.map(|(rows, weight)| rows.times * weight.rows() * weight.columns()).sum()
}
