//! Which plan runs a step, and whether a recording of it is replayed.

use jumar_devices::{PlanId, Shape, Step};
use serde::{Deserialize, Serialize};

/// What a step needs of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    /// Token rows.
    pub rows: usize,
    /// Every span has one row.
    pub decode: bool,
}

impl Demand {
    /// The demand of an empty step.
    pub const NONE: Self = Self { rows: 0, decode: true };

    /// The demand of `step`.
    pub fn of(step: &Step) -> Self {
        Self { rows: step.tokens.len(), decode: step.tokens.len() == step.spans.len() }
    }

    /// What serves both, for replicas that must run the same shape.
    pub fn max(self, other: Self) -> Self {
        Self { rows: self.rows.max(other.rows), decode: self.decode && other.decode }
    }
}

/// How to run the steps of one kind that have up to `max_rows` rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The bucket's size; a multiple of `row_multiple`.
    pub max_rows: usize,
    /// The plan.
    pub plan: PlanId,
    /// The plan's [`row_multiple`](jumar_devices::Plan::row_multiple).
    pub row_multiple: usize,
    /// The plan is recorded for `max_rows` at start-up and replayed. Otherwise it is walked in every step.
    pub recorded: bool,
}

/// A route for every step that the scheduler can build. All ranks have the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routes {
    /// For decode steps, by rising `max_rows`.
    pub decode: Vec<Route>,
    /// For all other steps, by rising `max_rows`.
    pub prefill: Vec<Route>,
    /// The device's [`fixed_shapes`](jumar_devices::Capabilities::fixed_shapes).
    pub fixed_shapes: bool,
}

/// How one step is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Its plan and padded size.
    pub shape: Shape,
    /// The recording to replay, if there is one.
    pub replay: Option<Shape>,
}

impl Routes {
    /// The way to run a step with this demand.
    pub fn launch(&self, demand: Demand) -> Launch {
        let routes = if demand.decode { &self.decode } else { &self.prefill };
        let route = routes.iter().find(|route| demand.rows <= route.max_rows).expect("the routes cover every step");
        let bucket = route.bucket(demand.decode);
        let shape = match route.recorded && self.fixed_shapes {
            true => bucket,
            false => Shape { rows: demand.rows.next_multiple_of(route.row_multiple), ..bucket },
        };
        Launch { shape, replay: route.recorded.then_some(bucket) }
    }

    /// The shapes to record, largest first, so that the others fit in the workspaces that it needed.
    pub fn recordings(&self) -> Vec<Shape> {
        let prefill = self.prefill.iter().rev().map(|route| (route, false));
        let decode = self.decode.iter().rev().map(|route| (route, true));
        prefill.chain(decode).filter(|(route, _)| route.recorded).map(|(route, decode)| route.bucket(decode)).collect()
    }

    /// Walks the steps of a bucket whose recording failed.
    pub fn forget(&mut self, recording: Shape) {
        let routes = if recording.decode { &mut self.decode } else { &mut self.prefill };
        for route in routes.iter_mut().filter(|route| route.max_rows == recording.rows) {
            route.recorded = false;
        }
    }
}

impl Route {
    fn bucket(&self, decode: bool) -> Shape {
        Shape { plan: self.plan, rows: self.max_rows, decode }
    }
}
