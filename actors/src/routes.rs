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
pub struct BucketRoute {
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
    pub decode: Vec<BucketRoute>,
    /// For all other steps, by rising `max_rows`.
    pub prefill: Vec<BucketRoute>,
    /// The device's [`fixed_shapes`](jumar_devices::Capabilities::fixed_shapes).
    pub fixed_shapes: bool,
}

/// How one step is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        let shape = if route.recorded && self.fixed_shapes {
            bucket
        } else {
            Shape { rows: demand.rows.next_multiple_of(route.row_multiple), ..bucket }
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

impl BucketRoute {
    fn bucket(&self, decode: bool) -> Shape {
        Shape { plan: self.plan, rows: self.max_rows, decode }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Buckets of 4 and 8 rows, recorded, and one of 16 that is walked. Rows come in pairs.
    fn routes(fixed_shapes: bool) -> Routes {
        let route =
            |plan, max_rows| BucketRoute { max_rows, plan: PlanId(plan), row_multiple: 2, recorded: max_rows < 16 };
        let buckets = |plan| [4, 8, 16].map(|max_rows| route(plan, max_rows)).into();
        Routes { decode: buckets(0), prefill: buckets(1), fixed_shapes }
    }

    #[test]
    fn only_a_replay_on_a_device_with_fixed_shapes_is_padded_to_its_bucket() {
        let launch = |fixed_shapes, rows| {
            let Launch { shape, replay } = routes(fixed_shapes).launch(Demand { rows, decode: true });
            (shape.rows, replay.map(|recording| recording.rows))
        };
        assert_eq!([4, 5, 9].map(|rows| launch(true, rows)), [(4, Some(4)), (8, Some(8)), (10, None)]);
        assert_eq!([4, 5, 9].map(|rows| launch(false, rows)), [(4, Some(4)), (6, Some(8)), (10, None)]);
    }

    #[test]
    fn a_prompt_on_any_replica_takes_all_to_the_prefill_plan() {
        let demand = Demand { rows: 7, decode: true }.max(Demand { rows: 2, decode: false });
        assert_eq!(routes(true).launch(demand).shape, Shape { plan: PlanId(1), rows: 8, decode: false });
    }

    #[test]
    fn the_largest_bucket_is_recorded_first_and_a_failure_costs_only_its_own() {
        let mut routes = routes(true);
        routes.forget(Shape { plan: PlanId(0), rows: 8, decode: true });
        let recordings: Vec<_> = routes.recordings().iter().map(|shape| (shape.rows, shape.decode)).collect();
        assert_eq!(recordings, [(8, false), (4, false), (4, true)]);
    }
}
