//! Makes one all-reduce of two whose results are only added up, as a shared expert's and the routed experts' are.
//!
//! Each rank adds its two terms first. A gate on the way scales every rank's term alike, so it can come first too.

use std::collections::BTreeMap;

use jumar_devices::{Access, Collective, Group, Op, ValueId};

use super::dataflow::{Dataflow, operands};

pub fn merge(flow: &mut Dataflow) {
    let uses = Uses::of(flow);
    // The results of the all-reduces that are dropped, each with the rank's own term, which takes its place.
    let mut terms: BTreeMap<ValueId, ValueId> = BTreeMap::new();
    let mut merged: BTreeMap<ValueId, Group> = BTreeMap::new();
    for node in &flow.nodes {
        if let Op::Add { a, b, out } = node.op
            && let (Some((a, group)), Some((b, other))) = (uses.sum_behind(a), uses.sum_behind(b))
            && group == other
        {
            terms.extend([a, b]);
            merged.insert(out, group);
        }
    }

    for mut node in std::mem::take(&mut flow.nodes) {
        if matches!(node.op, Op::Collective { out, .. } if terms.contains_key(&out)) {
            continue;
        }
        for (value, _) in node.op.operands_mut() {
            *value = terms.get(value).copied().unwrap_or(*value);
        }
        match node.op {
            Op::Add { a, b, out } if merged.contains_key(&out) => {
                let x = flow.derive(out, |value| value.name = "partial");
                flow.push(Op::Add { a, b, out: x }, node.layer);
                flow.push(Op::Collective { kind: Collective::AllReduce, group: merged[&out], x, out }, node.layer);
            }
            _ => flow.nodes.push(node),
        }
    }
}

/// For each value, the op that writes it and how often it is read.
struct Uses<'a> {
    writers: Vec<Option<&'a Op>>,
    reads: Vec<usize>,
}

impl<'a> Uses<'a> {
    fn of(flow: &'a Dataflow) -> Self {
        let mut uses = Self { writers: vec![None; flow.values.len()], reads: vec![0; flow.values.len()] };
        for node in &flow.nodes {
            for (value, access) in operands(&node.op) {
                match access {
                    Access::Write => uses.writers[value.index()] = Some(&node.op),
                    Access::Read | Access::Update => uses.reads[value.index()] += 1,
                }
            }
        }
        for result in &flow.results {
            uses.reads[result.value().index()] += 1;
        }
        uses
    }

    /// The result and the input of the all-reduce to which `value` is proportional, and its group, if nothing else
    /// needs that result.
    fn sum_behind(&self, value: ValueId) -> Option<((ValueId, ValueId), Group)> {
        match *self.writers[value.index()].filter(|_| self.reads[value.index()] == 1)? {
            Op::Collective { kind: Collective::AllReduce, group, x, out } => Some(((out, x), group)),
            Op::Gate { x, .. } => self.sum_behind(x),
            _ => None,
        }
    }
}
