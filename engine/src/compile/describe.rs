//! Plans as text, with what they need of each device.

use jumar_actors::Route;
use jumar_devices::{
    Access, Capabilities, Graph, Group, Node, Op, Plan, Program, Rank, Role, RowBase, Topology, ValueId, Weight,
    WeightId,
};

use super::dataflow::operands;
use super::{Compiler, check_collectives};
use crate::{Result, Settings};

/// The devices to plan for, which need not be at hand, and what a model's graph does not say.
#[derive(Clone, Debug)]
pub struct Target {
    /// The name of the kind of device.
    pub device: String,
    /// What it can do.
    pub capabilities: Capabilities,
    /// The bytes of memory that one rank has.
    pub memory: usize,
    /// The model's own limit on a sequence's tokens.
    pub context: usize,
    /// The bits of each number in the layers' projections, if they are quantised.
    pub quantized_bits: Option<usize>,
}

/// Compiles and checks every rank's plans. Describes the routes, a layer of each plan, and each rank's memory.
///
/// A model that does not fit is no error: the last line says what is short.
pub fn describe(graph: &Graph, target: &Target, topology: &Topology, settings: &Settings) -> Result<String> {
    let compiler = Compiler::new(graph, &target.capabilities, topology, settings)?;
    // Replicas that share nothing are all alike.
    let replicas = if topology.replicas_share_experts() { topology.replicas } else { 1 };
    let ranks: Vec<Rank> = Topology { local_replicas: 0..replicas, ..topology.clone() }.local_ranks().collect();
    let programs = ranks.iter().map(|&rank| compiler.compile(rank)).collect::<Result<Vec<_>>>()?;
    check_collectives(&programs)?;

    let (program, routes) = (&programs[0], compiler.routes());
    let experts = if topology.expert_parallel { ", expert parallel" } else { "" };
    let mut lines = vec![
        format!(
            "{} layers on {} with {}: tensor parallel {}, data parallel {}{experts}",
            graph.geometry.layers,
            target.device,
            size(target.memory),
            topology.shards,
            topology.replicas
        ),
        format!("A step has up to {} tokens (T) of {} sequences", program.max_extent.rows, program.max_spans),
    ];
    for (index, plan) in program.plans.iter().enumerate() {
        let own: Vec<&Route> =
            routes.decode.iter().chain(&routes.prefill).filter(|r| r.plan.index() == index).collect();
        lines.extend([String::new(), format!("Plan {index}: {}", plan.name)]);
        lines.extend(summary(plan, &own));
        lines.extend(middle_layer(program, plan));
    }
    lines.push(String::new());
    lines.extend(memory(&ranks, &programs, target, settings));
    Ok(lines.join("\n") + "\n")
}

fn summary(plan: &Plan, routes: &[&Route]) -> Vec<String> {
    let (ops, segments, events) = (plan.nodes.len(), plan.segments.len(), plan.events);
    let mut lines =
        vec![format!("  ops {ops}, segments {segments}, events {events}, arena {}", size(plan.arena_bytes))];
    for (recorded, verb) in [(true, "recorded"), (false, "walked")] {
        let rows = routes.iter().filter(|route| route.recorded == recorded).map(|route| route.max_rows.to_string());
        let rows = rows.collect::<Vec<_>>().join(", ");
        lines.extend((!rows.is_empty()).then(|| format!("  {verb} for up to {rows} rows")));
    }

    let mut collectives: Vec<(String, usize)> = Vec::new();
    for node in plan.nodes.iter().filter(|node| matches!(node.op, Op::Collective { .. })) {
        let name = op_name(&node.op);
        match collectives.iter_mut().find(|(known, _)| *known == name) {
            Some((_, count)) => *count += 1,
            None => collectives.push((name, 1)),
        }
    }
    lines.extend(collectives.iter().map(|(name, count)| format!("  collectives in a step: {count} x {name}")));
    lines
}

/// The first and last layers have the embedding and the head for neighbours, so one between them is shown.
fn middle_layer(program: &Program, plan: &Plan) -> Vec<String> {
    let layer = program.geometry.layers.saturating_sub(1) / 2;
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
    let (mut inputs, mut results) = (Vec::new(), Vec::new());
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
        Op::Collective { group: Group::Replicas, .. } => format!("{} over replicas", op.name()),
        _ => op.name().into(),
    }
}

fn matrix(op: &Op) -> Option<WeightId> {
    match *op {
        Op::Matmul { weight, .. }
        | Op::MatmulSwiGlu { weight, .. }
        | Op::GroupedMatmul { weight, .. }
        | Op::GroupedMatmulSwiGlu { weight, .. }
        | Op::Prefetch { weight } => Some(weight),
        _ => None,
    }
}

fn placed(plan: &Plan, id: ValueId) -> String {
    let value = plan.value(id);
    let base = match value.rows.base {
        RowBase::Tokens => "T",
        RowBase::Outputs => "outputs",
        RowBase::One => "1",
    };
    let factor = |sign: char, by: usize| if by == 1 { String::new() } else { format!("{sign}{by}") };
    let (over, times) = (factor('/', value.rows.over), factor('*', value.rows.times));
    format!("{}[{base}{over}{times} x {}]@{:#x}", value.name, value.width, plan.offsets[id.index()])
}

/// A row for each rank, and a verdict from the one with the least room.
fn memory(ranks: &[Rank], programs: &[Program], target: &Target, settings: &Settings) -> Vec<String> {
    let cache = &settings.cache;
    let usable = (target.memory as f64 * cache.memory_utilization) as usize;
    let block_size = cache.block_size.unwrap_or(target.capabilities.block_size).max(1);
    let block_bytes = programs[0].geometry.cache_bytes_per_token().saturating_mul(block_size).max(1);
    let asked_blocks = cache.blocks.or(cache.bytes.map(|bytes| bytes / block_bytes));

    let row = |cells: [&str; 6]| cells.map(|cell| format!("{cell:>11}")).concat();
    let mut lines = vec![
        format!("Memory of each rank, of which {} may be used (operator workspaces come on top):", size(usable)),
        row(["replica", "rank", "weights", "arena", "KV cache", "KV tokens"]),
    ];
    let mut fullest = 0;
    for (rank, program) in ranks.iter().zip(programs) {
        let weights: usize = program.weights.iter().map(|weight| weight_bytes(weight, program, target)).sum();
        let fixed = weights + program.arena_bytes();
        let blocks = asked_blocks.unwrap_or(usable.saturating_sub(fixed) / block_bytes);
        lines.push(row([
            &rank.replica.to_string(),
            &rank.shard.to_string(),
            &size(weights),
            &size(program.arena_bytes()),
            &size(blocks.saturating_mul(block_bytes)),
            &blocks.saturating_mul(block_size).to_string(),
        ]));
        fullest = fullest.max(fixed);
    }

    let blocks = asked_blocks.unwrap_or(usable.saturating_sub(fullest) / block_bytes);
    let tokens = blocks.saturating_mul(block_size);
    // A context that the user did not set shrinks to fit the pool.
    let least_blocks = cache.max_model_len.map_or(1, |length| length.div_ceil(block_size));
    let pool = blocks.max(least_blocks).saturating_mul(block_bytes);
    let context = cache.max_model_len.unwrap_or(target.context.min(tokens));
    lines.push(if fullest.saturating_add(pool) > usable {
        format!(
            "It does not fit: a rank is {} short, as it needs {} for weights and arena and {} for the KV cache. Use \
             more devices, a quantised checkpoint, a shorter context or fewer tokens in a step.",
            size(fullest.saturating_add(pool) - usable),
            size(fullest),
            size(pool)
        )
    } else if blocks < least_blocks {
        format!("It does not fit: the KV pool is {} blocks short of one sequence. Enlarge it.", least_blocks - blocks)
    } else {
        format!("It fits: each replica caches {tokens} tokens, and a sequence may have {context}.")
    });
    lines
}

/// An estimate, without the scales of quantised weights.
fn weight_bytes(weight: &Weight, program: &Program, target: &Target) -> usize {
    let float_bits = 8 * program.geometry.dtype.bytes().min(target.capabilities.float_bytes);
    let quantized = target.quantized_bits.filter(|_| matches!(weight.role(), Role::Linear | Role::Expert));
    weight.elements() * quantized.unwrap_or(float_bits) / 8
}

fn size(bytes: usize) -> String {
    let (shift, unit) =
        [(30, "GiB"), (20, "MiB")].into_iter().find(|(shift, _)| bytes >> shift > 0).unwrap_or((10, "KiB"));
    format!("{:.1} {unit}", bytes as f64 / f64::from(1 << shift))
}
