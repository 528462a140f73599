//! Places values in the arena.
//!
//! Two values may share bytes only if every use of one happens before the other is first written. Standing earlier
//! in the list is not enough, since streams overtake one another. Values of consecutive steps never meet: the side
//! streams start after the main stream and end before it, and the results are kept to the end. Values that are bound
//! to carries stand there, and all others behind the carries.

use std::cmp::Reverse;
use std::ops::Range;

use jumar_devices::{Capabilities, Carried, Extent, Stream};

use super::carries;
use super::dataflow::{Dataflow, operands};
use super::events::Clock;

/// Where each value starts, and where the highest ends.
pub struct Arena {
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

/// Lays the values out for a step of `extent`: the largest first, each in the lowest gap that its rivals leave.
pub fn assign(
    flow: &Dataflow,
    streams: &[Stream],
    clocks: &[Clock],
    capabilities: &Capabilities,
    extent: Extent,
    carries: &[Range<usize>],
) -> Arena {
    let Capabilities { float_bytes, guard_bytes, alignment, .. } = *capabilities;
    let size = |value: usize| (flow.values[value].bytes(extent, float_bytes) + guard_bytes).next_multiple_of(alignment);
    let rivals = rivals(&lifetimes(flow, streams, clocks));

    let mut largest_first: Vec<usize> = (0..flow.values.len()).collect();
    largest_first.sort_by_cached_key(|&value| Reverse(size(value)));
    let mut places: Vec<Range<usize>> = vec![0..0; flow.values.len()];
    for Carried { value, carry } in carries::bound(&flow.inputs, &flow.results) {
        places[value.index()] = carries[carry.index()].clone();
        largest_first.retain(|&other| other != value.index());
    }
    let carried_bytes = carries.last().map_or(0, |carry| carry.end);
    for value in largest_first {
        let mut taken: Vec<&Range<usize>> = rivals[value].iter().map(|&rival| &places[rival]).collect();
        taken.sort_unstable_by_key(|place| place.start);
        let size = size(value);
        let mut offset = carried_bytes;
        for place in taken {
            if offset + size <= place.start {
                break;
            }
            offset = offset.max(place.end);
        }
        places[value] = offset..offset + size;
    }
    Arena {
        offsets: places.iter().map(|place| place.start).collect(),
        bytes: places.iter().map(|place| place.end).fold(carried_bytes, usize::max),
    }
}

struct Lifetime {
    /// What has finished when the value is first written.
    start: Clock,
    /// What must have finished for it to be dead.
    end: Clock,
}

impl Lifetime {
    fn is_over_at(&self, clock: Clock) -> bool {
        self.end.iter().zip(clock).all(|(&end, now)| end <= now)
    }
}

/// The values are numbered in order of appearance, so their lifetimes come in the order in which they start.
fn lifetimes(flow: &Dataflow, streams: &[Stream], clocks: &[Clock]) -> Vec<Lifetime> {
    let mut lifetimes = Vec::with_capacity(flow.values.len());
    for (index, node) in flow.nodes.iter().enumerate() {
        for (value, _) in operands(&node.op) {
            if value.index() == lifetimes.len() {
                lifetimes.push(Lifetime { start: clocks[index], end: Clock::default() });
            }
            lifetimes[value.index()].end[streams[index] as usize] = index + 1;
        }
    }
    for result in &flow.results {
        lifetimes[result.value().index()].end[Stream::Main as usize] = usize::MAX;
    }
    lifetimes
}

/// For each value, those that may be alive at the same time. One sweep finds them, as few values live long.
fn rivals(lifetimes: &[Lifetime]) -> Vec<Vec<usize>> {
    // What has finished before this value and every later one starts.
    let mut horizons: Vec<Clock> = lifetimes.iter().map(|lifetime| lifetime.start).collect();
    for value in (1..horizons.len()).rev() {
        horizons[value - 1] = std::array::from_fn(|stream| horizons[value - 1][stream].min(horizons[value][stream]));
    }

    let mut rivals = vec![Vec::new(); lifetimes.len()];
    let mut alive: Vec<usize> = Vec::new();
    for (value, (lifetime, horizon)) in lifetimes.iter().zip(horizons).enumerate() {
        alive.retain(|&earlier| !lifetimes[earlier].is_over_at(horizon));
        for &earlier in alive.iter().filter(|&&earlier| !lifetimes[earlier].is_over_at(lifetime.start)) {
            rivals[earlier].push(value);
            rivals[value].push(earlier);
        }
        alive.push(value);
    }
    rivals
}
