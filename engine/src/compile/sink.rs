//! Picks the rows that need logits as early as possible.
//!
//! After the last attention no row depends on another, and nothing more is cached. So the last layer's output
//! projection and MLP need only the rows that will be sampled: in a long prompt, one.

use std::collections::BTreeMap;

use jumar_devices::{Access, Group, Op, RowBase, ValueId};

use super::dataflow::Dataflow;

/// Moves the `Select` up to the last attention, with a copy for each value that crosses that point.
pub fn sink_select(flow: &mut Dataflow) {
    let last = |wanted: fn(&Op) -> bool| flow.nodes.iter().rposition(|node| wanted(&node.op));
    let (Some(attention), Some(select)) =
        (last(|op| matches!(op, Op::Attention { .. })), last(|op| matches!(op, Op::Select { .. })))
    else {
        return;
    };
    // Replicas agree on their padded rows, but not on how many of them need logits.
    let joins_replicas = |op: &Op| matches!(op, Op::Collective { group: Group::Replicas, .. });
    if select < attention || flow.nodes[attention..select].iter().any(|node| joins_replicas(&node.op)) {
        return;
    }

    let mut selected: BTreeMap<ValueId, ValueId> = BTreeMap::new();
    for mut node in flow.nodes.split_off(attention + 1) {
        for (value, access) in node.op.operands_mut() {
            let x = *value;
            if flow.value(x).rows.base == RowBase::Tokens && !selected.contains_key(&x) {
                let out = flow.derive(x, |value| value.rows.base = RowBase::Outputs);
                if access != Access::Write {
                    flow.push(Op::Select { x, out }, node.layer);
                }
                selected.insert(x, out);
            }
            *value = selected.get(&x).copied().unwrap_or(x);
        }
        match node.op {
            Op::Select { x, out } => _ = selected.insert(out, x),
            _ => flow.nodes.push(node),
        }
    }
}
