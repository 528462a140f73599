//! FlashComm: each all-reduce becomes a reduce-scatter over the tokens and, later, an all-gather.
//!
//! The same bytes cross the links, but the adds and norms between the two halves run on one shard's tokens instead
//! of on all of them, and the residual stream stays sliced from layer to layer.
//!
//! Under prefill context parallelism, a slice belongs to all the shards that have an MLP between them. The rows then
//! stay sliced through the MLPs too, and are gathered only for the ops that mix them.

use std::collections::BTreeMap;

use jumar_devices::{Access, Collective, Group, Node, Op, PictureOp, RowBase, Rows, ValueId, Weight};

use super::dataflow::{Dataflow, operands};
use super::shares::Shares;

/// Slices the values that can stay sliced, and gathers each where an op needs all its rows.
pub fn slice_tokens(flow: &mut Dataflow, shares: Shares, weights: &[Weight]) {
    let topology = shares.topology;
    let slicers = if topology.row_slices > 1 { topology.row_group() } else { Group::Shards };
    let slice = Rows::TOKENS.over(topology.size(slicers));
    let mut gathered: BTreeMap<ValueId, ValueId> = BTreeMap::new();
    for mut node in std::mem::take(&mut flow.nodes) {
        let sliced = |value: ValueId| flow.value(value).rows == slice;
        match node.op {
            Op::Collective { kind: Collective::AllReduce, group: group @ Group::Shards, x, out }
                if flow.value(x).rows == Rows::TOKENS =>
            {
                node.op = Op::Collective { kind: Collective::ReduceScatter, group, x, out };
                flow.value_mut(out).rows = slice;
                // One sum over all shards keeps the order, and so the bits, of the all-reduce that decodes use.
                if slicers != group {
                    let own = flow.derive(out, |value| value.rows = Rows::TOKENS.over(topology.shards));
                    flow.push(Op::Collective { kind: Collective::ReduceScatter, group, x, out: own }, node.layer);
                    node.op =
                        Op::Collective { kind: Collective::AllGather, group: topology.column_group(), x: own, out };
                }
            }
            Op::Picture(PictureOp::Show { x, level, out, .. }) if sliced(x) => {
                node.op = Op::Picture(PictureOp::Show { x, level, slice: shares.rank.within(slicers), out });
                flow.value_mut(out).rows = slice;
            }
            _ if topology.row_slices > 1 && keeps_to_a_slice(&node, flow, shares, weights) => {
                for (value, access) in operands(&node.op) {
                    let rows = &mut flow.value_mut(value).rows;
                    if access == Access::Write && rows.base == RowBase::Tokens {
                        *rows = rows.over(slice.over);
                    }
                }
            }
            Op::Add { a, b, out } if sliced(a) && sliced(b) => flow.value_mut(out).rows = slice,
            Op::RmsNorm { x, out, .. } if sliced(x) => flow.value_mut(out).rows = slice,
            // These are given all the rows.
            Op::Embed { .. }
            | Op::RmsNorm { .. }
            | Op::Add { .. }
            | Op::Join { .. }
            | Op::Matmul { .. }
            | Op::Adapt { .. }
            | Op::Rope { .. }
            | Op::KvWrite { .. }
            | Op::Attention { .. }
            | Op::Convolve { .. }
            | Op::DeltaRule { .. }
            | Op::Gate { .. }
            | Op::SwiGlu { .. }
            | Op::Select { .. }
            | Op::Route { .. }
            | Op::Dispatch { .. }
            | Op::GroupedMatmul { .. }
            | Op::Combine { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Prefetch { .. }
            | Op::Picture(_)
            | Op::AddRmsNorm { .. }
            | Op::NormRopeKvWrite { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmulSwiGlu { .. } => {
                for (value, access) in node.op.operands_mut() {
                    let x = *value;
                    if access == Access::Read && flow.value(x).rows == slice {
                        *value = *gathered.entry(x).or_insert_with(|| gather(flow, slicers, x, node.layer));
                    }
                }
            }
        }
        flow.nodes.push(node);
    }
    for mut result in std::mem::take(&mut flow.results) {
        let x = result.value();
        if flow.value(x).rows == slice {
            *result.value_mut() = *gathered.entry(x).or_insert_with(|| gather(flow, slicers, x, None));
        }
        flow.results.push(result);
    }
}

/// Whether all that a node reads is sliced already, and only the shards of that slice take part in it.
fn keeps_to_a_slice(node: &Node, flow: &Dataflow, shares: Shares, weights: &[Weight]) -> bool {
    let group = match node.op {
        Op::Collective { group, .. } => Some(group),
        _ if node.routed && shares.topology.expert_parallel => Some(Group::Shards),
        _ => node.op.factors().and_then(|it| weights[it.weight.index()].split().axis()).map(|axis| shares.group(axis)),
    };
    let is_sliced = |rows: Rows| rows.over > 1 || rows.base == RowBase::One;
    node.op.inputs().is_empty()
        && group.is_none_or(|group| group == shares.topology.column_group())
        && operands(&node.op)
            .into_iter()
            .all(|(value, access)| access == Access::Write || is_sliced(flow.value(value).rows))
}

fn gather(flow: &mut Dataflow, group: Group, x: ValueId, layer: Option<usize>) -> ValueId {
    let out = flow.derive(x, |value| value.rows = Rows::TOKENS);
    flow.push(Op::Collective { kind: Collective::AllGather, group, x, out }, layer);
    out
}
