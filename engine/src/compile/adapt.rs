//! Puts the adapters behind each matmul whose weight they may change.
//!
//! It runs after the graph is sharded. So where a matmul gives only one term of a sum, the rank adds its own term of
//! the change before the collective, and adapters need no exchange of their own.

use jumar_devices::{AdapterRoom, Node, Op, Weight};

use super::dataflow::Dataflow;

pub fn adapt(flow: &mut Dataflow, weights: &[Weight], room: &AdapterRoom) {
    for node in std::mem::take(&mut flow.nodes) {
        let adapted = match node.op {
            Op::Matmul { x, weight, ref outs, .. } if room.covers(&weights[weight.index()]) => {
                Some(Node { op: Op::Adapt { x, weight, outs: outs.clone() }, ..node })
            }
            _ => None,
        };
        flow.nodes.push(node);
        flow.nodes.extend(adapted);
    }
}
