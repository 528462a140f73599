//! Picks the rows that need results as early as possible.
//!
//! After the last op that reads the step's inputs, no row depends on another, and nothing more is stored. So the last
//! layer's output projection and MLP need only the rows that are wanted: in a long prompt, one. A result that has
//! a row for every token holds the choice back until it is written.

use std::collections::BTreeMap;

use jumar_devices::{Access, Group, Node, Op, RowBase, ValueId};

use super::dataflow::{Dataflow, operands};

/// Moves the last `Select` up to that op, with a copy for each value that crosses that point.
pub fn sink_select(flow: &mut Dataflow) {
    let Some(select) = flow.nodes.iter().rposition(|node| matches!(node.op, Op::Select { .. })) else { return };
    let by_token = |value: &ValueId| flow.value(*value).rows.base == RowBase::Tokens;
    let whole: Vec<ValueId> = flow.results.iter().map(|result| result.value()).filter(by_token).collect();
    let writes_whole = |op: &Op| operands(op).any(|(value, access)| access != Access::Read && whole.contains(&value));
    let needs_all_rows = |node: &Node| !node.op.inputs().is_empty() || writes_whole(&node.op);
    let Some(reader) = flow.nodes[..select].iter().rposition(needs_all_rows) else { return };
    if flow.nodes[select + 1..].iter().any(needs_all_rows) {
        return;
    }
    // Replicas agree on their padded rows, but not on how many of them need results.
    let joins_replicas = |op: &Op| matches!(op, Op::Collective { group: Group::Replicas, .. });
    if flow.nodes[reader..select].iter().any(|node| joins_replicas(&node.op)) {
        return;
    }

    let mut selected: BTreeMap<ValueId, ValueId> = BTreeMap::new();
    for mut node in flow.nodes.split_off(reader + 1) {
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
        if let Op::Select { x, out } = node.op {
            selected.insert(out, x);
        } else {
            flow.nodes.push(node);
        }
    }
    for value in flow.results.iter_mut().map(|result| result.value_mut()).filter(|value| !whole.contains(value)) {
        *value = selected.get(value).copied().unwrap_or(*value);
    }
}
