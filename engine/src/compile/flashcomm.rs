//! FlashComm: each all-reduce becomes a reduce-scatter over the tokens and, later, an all-gather.
//!
//! The same bytes cross the links, but the adds and norms between the two halves run on one shard's tokens instead
//! of on all of them, and the residual stream stays sliced from layer to layer.

use std::collections::BTreeMap;

use jumar_devices::{Access, Collective, Group, Op, Rows, ValueId};

use super::dataflow::Dataflow;

/// Slices the values that can stay sliced, and gathers each where an op needs all its rows.
pub fn slice_tokens(flow: &mut Dataflow, shards: usize) {
    let slice = Rows::TOKENS.over(shards);
    let mut gathered: BTreeMap<ValueId, ValueId> = BTreeMap::new();
    for mut node in std::mem::take(&mut flow.nodes) {
        let sliced = |value: ValueId| flow.value(value).rows == slice;
        match node.op {
            Op::Collective { kind: Collective::AllReduce, group, x, out } if flow.value(x).rows == Rows::TOKENS => {
                node.op = Op::Collective { kind: Collective::ReduceScatter, group, x, out };
                flow.value_mut(out).rows = slice;
            }
            Op::Add { a, b, out } if sliced(a) && sliced(b) => flow.value_mut(out).rows = slice,
            Op::RmsNorm { x, out, .. } if sliced(x) => flow.value_mut(out).rows = slice,
            // These are given all the rows.
            Op::Embed { .. }
            | Op::RmsNorm { .. }
            | Op::Add { .. }
            | Op::Join { .. }
            | Op::Matmul { .. }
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
            | Op::AddRmsNorm { .. }
            | Op::NormRopeKvWrite { .. }
            | Op::MatmulSwiGlu { .. }
            | Op::GroupedMatmulSwiGlu { .. } => {
                for (value, access) in node.op.operands_mut() {
                    let x = *value;
                    if access == Access::Read && flow.value(x).rows == slice {
                        *value = *gathered.entry(x).or_insert_with(|| gather(flow, x, node.layer));
                    }
                }
            }
        }
        flow.nodes.push(node);
    }
    for mut result in std::mem::take(&mut flow.results) {
        let x = result.value();
        if flow.value(x).rows == slice {
            *result.value_mut() = *gathered.entry(x).or_insert_with(|| gather(flow, x, None));
        }
        flow.results.push(result);
    }
}

fn gather(flow: &mut Dataflow, x: ValueId, layer: Option<usize>) -> ValueId {
    let out = flow.derive(x, |value| value.rows = Rows::TOKENS);
    flow.push(Op::Collective { kind: Collective::AllGather, group: Group::Shards, x, out }, layer);
    out
}
