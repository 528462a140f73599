//! Proves that what each stage sends is what the next one receives.
//!
//! Stages form a line, and each receives before it sends. So if the lists match, no stage can wait for ever.

use jumar_devices::{Node, Op, Plan, Program, Purpose, Value};

use crate::{Error, Result};

/// Checks one shard of each stage of a replica, in order.
pub fn check_hand_overs(stages: &[&Program]) -> Result<()> {
    let unsound = |stage: usize, flaw: String| {
        Error::Startup(format!("stage {stage} is unsound: {flaw}. This is a bug in Jumar; please report it"))
    };
    // By plan, what the stage before sends.
    let mut arriving: Vec<Vec<&Value>> = vec![Vec::new(); step_plans(stages[0]).count()];
    for (stage, program) in stages.iter().enumerate() {
        if (step_plans(program).count(), program.max_extent) != (arriving.len(), stages[0].max_extent) {
            return Err(unsound(stage, "it differs from the first in its plans or the size of a step".into()));
        }
        for (plan, arriving) in step_plans(program).zip(&mut arriving) {
            *arriving = follow(plan, arriving, stage + 1 == stages.len())
                .map_err(|flaw| unsound(stage, format!("its plan `{}` {flaw}", plan.name)))?;
        }
    }
    Ok(())
}

fn step_plans(program: &Program) -> impl Iterator<Item = &Plan> {
    program.plans.iter().filter(|plan| plan.purpose == Purpose::Step)
}

/// What a plan sends, if it deals rightly with what is `arriving`.
fn follow<'a>(plan: &'a Plan, arriving: &[&Value], is_last: bool) -> Result<Vec<&'a Value>, String> {
    let mut received = Vec::new();
    let mut sent = Vec::new();
    for Node { op, .. } in &plan.nodes {
        match *op {
            Op::Receive { .. } if !sent.is_empty() => return Err("receives after it has sent".into()),
            Op::Receive { out } => received.push(plan.value(out)),
            Op::Send { x } => sent.push(plan.value(x)),
            _ => {}
        }
    }
    if received != arriving {
        return Err(format!("receives {received:?}, but is sent {arriving:?}"));
    }
    if is_last != sent.is_empty() {
        return Err(if is_last { "sends to nobody" } else { "sends nothing to the next stage" }.into());
    }
    if !is_last && !plan.results.is_empty() {
        return Err("has results that nobody reads".into());
    }
    Ok(sent)
}
