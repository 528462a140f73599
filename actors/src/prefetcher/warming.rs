//! Chooses the weights that a step brings into the device's cache ahead of their use.

use std::sync::Arc;

use jumar_devices::{Op, Plan, Program, SegmentId, Shape};

use super::Budget;
use crate::stream::Warming;

/// What each plan warms, worked out at start-up.
pub(super) struct Warmings {
    by_plan: Vec<Arc<[Warming]>>,
    max_rows: usize,
}

impl Warmings {
    pub fn new(program: &Program, sizes: &[usize], budget: Budget) -> Self {
        let by_plan = program.plans.iter().map(|plan| share_budget(plan, sizes, budget.cache_bytes)).collect();
        Self { by_plan, max_rows: budget.max_rows }
    }

    /// What a step of this shape warms, sorted by segment.
    pub fn of(&self, shape: Shape) -> Arc<[Warming]> {
        if shape.rows > self.max_rows { Arc::new([]) } else { self.by_plan[shape.plan.index()].clone() }
    }
}

/// Gives each segment's budget to its hints in order, passing over weights that the step has warmed already.
fn share_budget(plan: &Plan, sizes: &[usize], cache_bytes: usize) -> Arc<[Warming]> {
    let mut warmings = Vec::new();
    let mut warm = vec![false; sizes.len()];
    for segment in (0..plan.segments.len()).map(SegmentId::new) {
        let mut left = cache_bytes;
        for node in plan.nodes_of(segment) {
            if let Op::Prefetch { weight } = node.op
                && left > 0
                && !std::mem::replace(&mut warm[weight.index()], true)
            {
                let bytes = sizes[weight.index()].min(left);
                left -= bytes;
                warmings.push(Warming { segment, weight, bytes });
            }
        }
    }
    warmings.into()
}
