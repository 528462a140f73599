//! Gives the side streams the work that the graph offers them.

use jumar_devices::{Node, Op, Stream};

use super::dataflow::Dataflow;

/// Drops the graph's prefetches unless they are wanted, and likewise its forks.
pub fn choose(flow: &mut Dataflow, fork: bool, prefetch: bool) {
    flow.nodes.retain(|node| prefetch || stream(node) != Stream::Prefetch);
    for node in &mut flow.nodes {
        node.forked &= fork;
    }
}

/// Where a node runs.
pub fn stream(node: &Node) -> Stream {
    if matches!(node.op, Op::Prefetch { .. }) {
        Stream::Prefetch
    } else if node.forked {
        Stream::Alternate
    } else {
        Stream::Main
    }
}
