//! Follows every byte of the arena, and every store, through two steps.
//!
//! Two ops that touch the same bytes, one of them to write, must be ordered by events. And a read must find what
//! this step wrote for it, not another value that was given the same place.

use std::collections::BTreeMap;
use std::ops::Range;

use jumar_devices::{Access, Capabilities, Extent, Plan, Resource, StoreId, Stream};

use super::timeline::{Moment, Timeline, What};
use super::{Flaw, name_op};

pub fn check(plan: &Plan, timeline: &Timeline, capabilities: &Capabilities, extent: Extent) -> Result<(), Flaw> {
    let mut shadow = Shadow::new(plan, capabilities, extent)?;
    for moment in &timeline.0 {
        match moment.what {
            What::Begin => {
                for input in &plan.inputs {
                    shadow
                        .touch(Touch { moment, node: None, resource: Resource::Value(input.value) }, Access::Write)?;
                }
            }
            What::Segment(index) => {
                for node in plan.segments[index].nodes.clone() {
                    for (resource, access) in plan.nodes[node].op.accesses() {
                        shadow.touch(Touch { moment, node: Some(node), resource }, access)?;
                    }
                }
            }
            What::End => {
                for result in &plan.results {
                    shadow
                        .touch(Touch { moment, node: None, resource: Resource::Value(result.value()) }, Access::Read)?;
                }
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Touch<'a> {
    moment: &'a Moment,
    /// None for the arrival of the inputs, and for the reading of the results.
    node: Option<usize>,
    resource: Resource,
}

/// A run of bytes within which no value starts or ends, or a store.
#[derive(Clone, Default)]
struct Cell<'a> {
    write: Option<Touch<'a>>,
    /// Each stream's latest read since then.
    reads: [Option<Touch<'a>>; Stream::ALL.len()],
}

struct Shadow<'a> {
    plan: &'a Plan,
    arena: Vec<Cell<'a>>,
    /// Each value's part of `arena`.
    places: Vec<Range<usize>>,
    stores: BTreeMap<StoreId, Cell<'a>>,
}

impl<'a> Shadow<'a> {
    fn new(plan: &'a Plan, capabilities: &Capabilities, extent: Extent) -> Result<Self, Flaw> {
        let mut bytes = Vec::with_capacity(plan.values.len());
        for (value, &start) in plan.values.iter().zip(&plan.offsets) {
            let end = start + value.bytes(extent, capabilities.float_bytes) + capabilities.guard_bytes;
            if start % capabilities.alignment != 0 || end > plan.arena_bytes {
                return Err(format!("`{}` at {start}..{end} is misaligned, or outside the arena", value.name));
            }
            bytes.push(start..end);
        }
        let mut edges: Vec<usize> = bytes.iter().flat_map(|place| [place.start, place.end]).collect();
        edges.sort_unstable();
        edges.dedup();
        let cell = |byte: usize| edges.partition_point(|&edge| edge < byte);
        let places = bytes.iter().map(|place| cell(place.start)..cell(place.end)).collect();
        Ok(Self { plan, arena: vec![Cell::default(); edges.len()], places, stores: BTreeMap::new() })
    }

    fn touch(&mut self, touch: Touch<'a>, access: Access) -> Result<(), Flaw> {
        let plan = self.plan;
        let (cells, reads) = match touch.resource {
            Resource::Value(value) => (&mut self.arena[self.places[value.index()].clone()], access != Access::Write),
            // A store is updated with nothing written before; attention must still find this step's tokens in it.
            Resource::Store(store) => {
                (std::slice::from_mut(self.stores.entry(store).or_default()), access == Access::Read)
            }
        };
        for cell in cells {
            let rivals = if access == Access::Read { &[][..] } else { &cell.reads[..] };
            for earlier in cell.write.iter().chain(rivals.iter().flatten()) {
                if !earlier.moment.precedes(touch.moment) {
                    return Err(format!("nothing orders {} and {}", earlier.name(plan), touch.name(plan)));
                }
                let same_op = (earlier.node, earlier.moment.step) == (touch.node, touch.moment.step);
                if same_op && earlier.resource != touch.resource {
                    return Err(format!("{} overlaps {}", earlier.name(plan), touch.name(plan)));
                }
            }
            match cell.write.filter(|write| write.moment.step == touch.moment.step) {
                Some(write) if reads && write.resource != touch.resource => {
                    return Err(format!("{} finds what was left by {}", touch.name(plan), write.name(plan)));
                }
                None if reads => return Err(format!("{} reads what nothing has written", touch.name(plan))),
                _ if access == Access::Read => cell.reads[touch.moment.stream as usize] = Some(touch),
                _ => *cell = Cell { write: Some(touch), ..Cell::default() },
            }
        }
        Ok(())
    }
}

impl Touch<'_> {
    fn name(&self, plan: &Plan) -> String {
        let op = match self.node {
            Some(node) => name_op(plan, node),
            None if self.moment.what == What::Begin => "the arrival of the inputs".into(),
            None => "the reading of the results".into(),
        };
        let step = if self.moment.step == 0 { "" } else { " of the next step" };
        let buffer = match self.resource {
            Resource::Value(value) => format!("`{}` at {}", plan.value(value).name, plan.offsets[value.index()]),
            Resource::Store(store) => format!("store {}", store.0),
        };
        format!("{op}{step} on the {} stream with {buffer}", self.moment.stream)
    }
}
