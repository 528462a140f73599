//! Plans as text.

use indicatif::HumanBytes;
use jumar_actors::{BucketRoute, Routes};
use jumar_devices::{Access, Carried, Group, Node, Op, Plan, Program, Role, RowBase, ValueId, WeightId};

use super::dataflow::operands;

/// Lines on each of a rank's plans: which steps it runs, its collectives, and one of its layers.
pub fn describe(program: &Program, routes: &Routes) -> Vec<String> {
    let tokens = program.max_extent.rows;
    let sequences = program.max_spans;
    let mut lines = vec![format!("A step has up to {tokens} tokens (T) of {sequences} sequences")];
    for (index, plan) in program.plans.iter().enumerate() {
        let own: Vec<&BucketRoute> =
            routes.decode.iter().chain(&routes.prefill).filter(|r| r.plan.index() == index).collect();
        lines.extend([String::new(), format!("Plan {index}: {}", plan.name)]);
        lines.extend(summary(plan, &own));
        lines.extend(carried(plan));
        lines.extend(middle_layer(program, plan));
    }
    lines
}

fn summary(plan: &Plan, routes: &[&BucketRoute]) -> Vec<String> {
    let ops = plan.nodes.len();
    let segments = plan.segments.len();
    let events = plan.events;
    let mut lines = vec![format!(
        "  ops {ops}, segments {segments}, events {events}, arena {}",
        HumanBytes(plan.arena_bytes as u64)
    )];
    for (recorded, verb) in [(true, "recorded"), (false, "walked")] {
        let rows = routes.iter().filter(|route| route.recorded == recorded).map(|route| route.max_rows.to_string());
        let rows = rows.collect::<Vec<_>>().join(", ");
        lines.extend((!rows.is_empty()).then(|| format!("  {verb} for up to {rows} rows")));
    }

    let mut collectives: Vec<(String, usize)> = Vec::new();
    for node in plan.nodes.iter().filter(|node| node.op.group().is_some()) {
        let name = op_name(&node.op);
        match collectives.iter_mut().find(|(known, _)| *known == name) {
            Some((_, count)) => *count += 1,
            None => collectives.push((name, 1)),
        }
    }
    lines.extend(collectives.iter().map(|(name, count)| format!("  collectives in a step: {count} x {name}")));
    lines
}

fn carried(plan: &Plan) -> Vec<String> {
    let inputs = plan.inputs.iter().map(|&input| ("takes", "from", input));
    let results = plan.results.iter().filter_map(|result| Some(("leaves", "in", result.carried()?)));
    let line =
        |(verb, side, Carried { value, carry })| format!("  {verb} {} {side} carry {}", placed(plan, value), carry.0);
    inputs.chain(results).map(line).collect()
}

/// The first and last layers have the embedding and the head for neighbours, so one between them is shown.
fn middle_layer(program: &Program, plan: &Plan) -> Vec<String> {
    let first = plan.nodes.iter().find_map(|node| node.layer).unwrap_or(0);
    let layer = first.midpoint(Node::layers(&plan.nodes).saturating_sub(1));
    let shown = |node: &Node| node.layer == Some(layer);
    let mut lines = vec![format!("  layer {layer}, each result as name[rows x columns]@offset in the arena:")];
    for segment in &plan.segments {
        let nodes = &plan.nodes[segment.nodes.clone()];
        let waits = segment.waits.iter().filter(|_| nodes.first().is_some_and(shown));
        let record = segment.record.filter(|_| nodes.last().is_some_and(shown));
        let entries = waits
            .map(|event| format!("wait e{}", event.0))
            .chain(nodes.iter().filter(|node| shown(node)).map(|node| op_line(program, plan, &node.op)))
            .chain(record.map(|event| format!("record e{}", event.0)));
        lines.extend(entries.map(|entry| format!("    {:<9}  {entry}", segment.stream)));
    }
    lines
}

fn op_line(program: &Program, plan: &Plan, op: &Op) -> String {
    let mut inputs = Vec::new();
    let mut results = Vec::new();
    for (value, access) in operands(op) {
        match access {
            Access::Write => results.push(placed(plan, value)),
            Access::Read | Access::Update => inputs.push(plan.value(value).name.to_string()),
        }
    }
    inputs.extend(matrix(op).map(|id| {
        let weight = &program.weights[id.index()];
        let experts = if weight.role() == Role::Expert { format!("{} x ", weight.matrices) } else { String::new() };
        format!("{}<{experts}{} x {}>", weight.name, weight.rows(), weight.columns())
    }));
    let arrow = if results.is_empty() { "" } else { " -> " };
    format!("{}({}){arrow}{}", op_name(op), inputs.join(", "), results.join(", "))
}

fn op_name(op: &Op) -> String {
    match op {
        Op::Collective { group: Group::Shards, .. } => format!("{} over shards", op.name()),
        Op::Collective { group: Group::Among { count, .. }, .. } => format!("{} over {count} shards", op.name()),
        Op::Collective { group: Group::Replicas, .. } => format!("{} over replicas", op.name()),
        _ => op.name().into(),
    }
}

fn matrix(op: &Op) -> Option<WeightId> {
    if let Op::Prefetch { weight } | Op::Adapt { weight, .. } = *op {
        return Some(weight);
    }
    op.factors().map(|factors| factors.weight)
}

fn placed(plan: &Plan, id: ValueId) -> String {
    let value = plan.value(id);
    let base = match value.rows.base {
        RowBase::Tokens => "T",
        RowBase::Outputs => "outputs",
        RowBase::One => "1",
    };
    let factor = |sign: char, by: usize| if by == 1 { String::new() } else { format!("{sign}{by}") };
    let over = factor('/', value.rows.over);
    let times = factor('*', value.rows.times);
    format!("{}[{base}{over}{times} x {}]@{:#x}", value.name, value.width, plan.offsets[id.index()])
}
