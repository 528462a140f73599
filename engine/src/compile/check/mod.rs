//! Proves a finished plan sound, from the plan alone. It shares no code with the passes.
//!
//! A sound plan gives the same result in every order that its events allow, step after step, and cannot hang.

mod hand_overs;
mod hazards;
mod timeline;

use std::ops::Range;

use jumar_devices::{Capabilities, Carried, Extent, Group, Node, Op, Plan, Program, Resource, RowBase, Rows, Stream};

pub use self::hand_overs::check_hand_overs;
use self::timeline::Timeline;
use crate::{Error, Result};

/// Why a plan is unsound.
pub type Flaw = String;

/// Checks a plan that is laid out for `extent`. If it `has_cuts`, a device may
/// [cut a recording](Op::cuts_recordings) of it, and no side stream may be at work there.
pub fn check(plan: &Plan, capabilities: &Capabilities, extent: Extent, has_cuts: bool) -> Result<(), Flaw> {
    check_form(plan)?;
    let timeline = Timeline::of(plan)?;
    hazards::check(plan, &timeline, capabilities, extent)?;
    timeline.check_forks_and_joins(plan, has_cuts)
}

/// Checks, of a plan that has passed [`check`], that each carried value starts its carry and fits it, and that no other
/// value reaches into one.
pub fn check_carries(
    plan: &Plan,
    capabilities: &Capabilities,
    extent: Extent,
    carries: &[Range<usize>],
) -> Result<(), Flaw> {
    let results = plan.results.iter().filter_map(|result| result.carried());
    let bound: Vec<Carried> = plan.inputs.iter().copied().chain(results).collect();
    for (index, (value, &start)) in plan.values.iter().zip(&plan.offsets).enumerate() {
        let end = start + value.bytes(extent, capabilities.float_bytes) + capabilities.guard_bytes;
        let mut homes = bound.iter().filter(|carried| carried.value.index() == index).peekable();
        if homes.peek().is_none() && carries.iter().any(|carry| start < carry.end && carry.start < end) {
            return Err(format!("`{}` at {start}..{end} reaches into a carry", value.name));
        }
        let fits = |carry: &Range<usize>| carry.start == start && end <= carry.end;
        if let Some(home) = homes.find(|home| !carries.get(home.carry.index()).is_some_and(fits)) {
            return Err(format!("`{}` at {start}..{end} does not lie in carry {}", value.name, home.carry.0));
        }
    }
    Ok(())
}

/// Checks that all these ranks, which are of one stage, run the same collectives on the same shapes, in the same order.
pub fn check_collectives(programs: &[&Program]) -> Result<()> {
    let disagree = |rank: usize, what: String| {
        Error::Startup(format!("ranks 0 and {rank} disagree on {what}. This is a bug in Jumar; please report it"))
    };
    for (rank, program) in programs.iter().enumerate().skip(1) {
        if (program.plans.len(), program.max_extent) != (programs[0].plans.len(), programs[0].max_extent) {
            return Err(disagree(rank, "their plans or the size of a step".into()));
        }
        for (first, plan) in programs[0].plans.iter().zip(&program.plans) {
            let expected = collectives(first);
            let found = collectives(plan);
            if let Some(at) = (0..expected.len().max(found.len())).find(|&at| expected.get(at) != found.get(at)) {
                let name = &plan.name;
                let expected = expected.get(at);
                let found = found.get(at);
                return Err(disagree(rank, format!("collective {at} of `{name}`: {expected:?} against {found:?}")));
            }
        }
    }
    Ok(())
}

/// All that the peers of each collective can notice of it.
fn collectives(plan: &Plan) -> Vec<impl PartialEq + std::fmt::Debug + use<>> {
    let signature = |node: &Node| match node.op {
        Op::Collective { kind, group, x, .. } => {
            let x = plan.value(x);
            Some((Some(kind), group, x.rows, x.width, x.element))
        }
        Op::Send { x } | Op::Receive { out: x } => {
            let x = plan.value(x);
            Some((None, node.op.group()?, x.rows, x.width, x.element))
        }
        _ => None,
    };
    plan.nodes.iter().filter_map(signature).collect()
}

/// What the other checks rely on: ids are in range, and each op is in one segment, on a stream that may run it.
fn check_form(plan: &Plan) -> Result<(), Flaw> {
    let mut next = 0;
    for (index, segment) in plan.segments.iter().enumerate() {
        if segment.nodes.start != next || !(next..=plan.nodes.len()).contains(&segment.nodes.end) {
            return Err(format!("segment {index} does not go on from op {next}"));
        }
        next = segment.nodes.end;
        for node in segment.nodes.clone() {
            check_node(plan, node, segment.stream)?;
        }
    }
    if next < plan.nodes.len() {
        return Err(format!("{} is in no segment", name_op(plan, next)));
    }
    if plan.offsets.len() != plan.values.len() {
        return Err("its values and offsets do not match".into());
    }
    for result in &plan.results {
        let has_its_rows = |rows: Rows| rows == Rows::OUTPUTS || result.carried().is_some() && rows.over == 1;
        if plan.values.get(result.value().index()).is_none_or(|value| !has_its_rows(value.rows)) {
            return Err(format!("its result {result:?} is no value with a row for each output"));
        }
    }
    if let Some(input) = plan.inputs.iter().find(|input| input.value.index() >= plan.values.len()) {
        return Err(format!("its input {input:?} does not exist"));
    }
    match plan.values.iter().find(|value| !plan.row_multiple.is_multiple_of(value.rows.over)) {
        Some(value) => {
            Err(format!("rows padded to a multiple of {} can't be sliced for `{}`", plan.row_multiple, value.name))
        }
        None => Ok(()),
    }
}

fn check_node(plan: &Plan, node: usize, stream: Stream) -> Result<(), Flaw> {
    let op = &plan.nodes[node].op;
    let unknown = |resource| matches!(resource, Resource::Value(value) if value.index() >= plan.values.len());
    if op.accesses().into_iter().any(|(resource, _)| unknown(resource)) {
        return Err(format!("{} names a value that does not exist", name_op(plan, node)));
    }
    let allowed = match op {
        Op::Prefetch { .. } => stream == Stream::Prefetch,
        _ if op.group().is_some() => stream == Stream::Main,
        _ => stream != Stream::Prefetch,
    };
    match *op {
        _ if !allowed => Err(format!("{} may not run on the {stream} stream", name_op(plan, node))),
        Op::Collective { group: Group::Replicas, x, .. } if plan.value(x).rows.base == RowBase::Outputs => {
            Err(format!("{} exchanges rows whose number differs between replicas", name_op(plan, node)))
        }
        _ => Ok(()),
    }
}

fn name_op(plan: &Plan, node: usize) -> String {
    let Node { op, layer, .. } = &plan.nodes[node];
    match layer {
        Some(layer) => format!("{} (op {node}, layer {layer})", op.name()),
        None => format!("{} (op {node})", op.name()),
    }
}
