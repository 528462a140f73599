//! Gives the side streams their work.

use jumar_devices::{Node, Op, Role, Stream, Weight, WeightId};

use super::dataflow::Dataflow;

/// After each QKV projection, asks for the weights that follow the attention, in the order of their use.
///
/// Those are the MLP's, or the router's. Which experts will run is not known in time, so the next layer's QKV
/// weight takes their place. All of a layer's hints stand together, and so share one budget and one event: the
/// same on which the alternate stream forks.
pub fn add_prefetches(flow: &mut Dataflow, weights: &[Weight]) {
    let nodes = std::mem::take(&mut flow.nodes);
    for (index, node) in nodes.iter().enumerate() {
        flow.nodes.push(node.clone());
        if projects_qkv(&node.op) {
            for weight in wanted_after_attention(&nodes[index + 1..], node.layer, weights) {
                flow.push(Op::Prefetch { weight }, node.layer);
            }
        }
    }
}

fn wanted_after_attention(rest: &[Node], layer: Option<usize>, weights: &[Weight]) -> Vec<WeightId> {
    let own_layer = rest.iter().take_while(|node| node.layer == layer);
    // The first is the attention's own output projection.
    let mut wanted: Vec<WeightId> = own_layer.filter_map(|node| projection(&node.op)).skip(1).collect();
    if wanted.iter().any(|weight| weights[weight.index()].role() == Role::Router) {
        wanted.extend(rest.iter().find(|node| projects_qkv(&node.op)).and_then(|node| projection(&node.op)));
    }
    wanted
}

fn projects_qkv(op: &Op) -> bool {
    matches!(op, Op::Matmul { outs, .. } if outs.len() == 3)
}

fn projection(op: &Op) -> Option<WeightId> {
    match *op {
        Op::Matmul { weight, .. } | Op::MatmulSwiGlu { weight, .. } => Some(weight),
        _ => None,
    }
}

/// The stream of each node. With `fork`, the norm of the queries goes to the alternate stream.
pub fn place(flow: &Dataflow, fork: bool) -> Vec<Stream> {
    let mut queries = vec![false; flow.values.len()];
    for node in &flow.nodes {
        if let Op::Attention { q, .. } = node.op {
            queries[q.index()] = true;
        }
    }
    let stream = |node: &Node| match node.op {
        Op::RmsNorm { out, .. } if fork && queries[out.index()] => Stream::Alternate,
        Op::Prefetch { .. } => Stream::Prefetch,
        _ => Stream::Main,
    };
    flow.nodes.iter().map(stream).collect()
}
