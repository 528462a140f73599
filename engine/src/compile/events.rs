//! Derives records and waits from the dataflow.
//!
//! A stream is cut only where it must wait for another or be waited for, and a wait that earlier ones already imply
//! is left out. The main stream ends by waiting for whatever it has not yet waited for.

use std::collections::BTreeMap;

use jumar_devices::{Access, EventId, Resource, Segment, Stream};

use super::dataflow::Dataflow;

/// For each stream, one more than the index of its latest node that is known to have finished; zero for none.
pub type Clock = [usize; Stream::ALL.len()];

/// A dataflow's nodes, cut into segments.
pub struct Order {
    /// Indices of the dataflow's nodes, segment after segment.
    pub nodes: Vec<usize>,
    pub segments: Vec<Segment>,
    pub events: usize,
    /// What has finished when each of the dataflow's nodes starts.
    pub clocks: Vec<Clock>,
}

/// Orders the nodes, each of which runs on its entry of `streams`.
pub fn order(flow: &Dataflow, streams: &[Stream]) -> Order {
    let mut waiter = Waiter { streams, now: Default::default(), clocks: Vec::with_capacity(streams.len()) };
    let mut histories: BTreeMap<Resource, History> = BTreeMap::new();
    let mut waits = Vec::with_capacity(streams.len());
    for (index, (node, &stream)) in flow.nodes.iter().zip(streams).enumerate() {
        let accesses = node.op.accesses();
        let mut needed = Clock::default();
        if accesses.is_empty() {
            // A hint touches nothing, and is due where it stands.
            needed[Stream::Main as usize] = waiter.now[Stream::Main as usize][Stream::Main as usize];
        }
        for (resource, access) in accesses {
            let history = histories.entry(resource).or_default();
            merge(&mut needed, if access == Access::Read { history.writes } else { history.all });
            history.all[stream as usize] = index + 1;
            if access != Access::Read {
                history.writes[stream as usize] = index + 1;
            }
        }
        waits.push(waiter.catch_up(stream, needed));
        waiter.clocks.push(waiter.now[stream as usize]);
        waiter.now[stream as usize][stream as usize] = index + 1;
    }
    let joins = waiter.catch_up(Stream::Main, std::array::from_fn(|stream| waiter.now[stream][stream]));
    cut(streams, &waits, &joins, waiter.clocks)
}

/// The latest nodes of each stream that have touched one resource.
#[derive(Default)]
struct History {
    writes: Clock,
    all: Clock,
}

struct Waiter<'a> {
    streams: &'a [Stream],
    /// What each stream knows to have finished.
    now: [Clock; Stream::ALL.len()],
    clocks: Vec<Clock>,
}

impl Waiter<'_> {
    /// The nodes of other streams that `stream` must wait for, to know that all of `needed` has finished.
    fn catch_up(&mut self, stream: Stream, mut needed: Clock) -> Vec<usize> {
        needed[stream as usize] = 0;
        // Latest first, since waiting for it may settle the others.
        needed.sort_unstable_by(|a, b| b.cmp(a));
        let now = &mut self.now[stream as usize];
        let mut awaited = Vec::new();
        for node in needed.into_iter().filter_map(|end| end.checked_sub(1)) {
            let other = self.streams[node] as usize;
            if now[other] <= node {
                merge(now, self.clocks[node]);
                now[other] = node + 1;
                awaited.push(node);
            }
        }
        awaited
    }
}

fn merge(clock: &mut Clock, other: Clock) {
    *clock = std::array::from_fn(|stream| clock[stream].max(other[stream]));
}

/// Lists segments by their first node. What a segment waits for ends before that node, so it is listed earlier.
fn cut(streams: &[Stream], waits: &[Vec<usize>], joins: &[usize], clocks: Vec<Clock>) -> Order {
    let mut awaited: Vec<usize> = waits.iter().flatten().chain(joins).copied().collect();
    awaited.sort_unstable();
    awaited.dedup();
    let event_after = |node: &usize| awaited.binary_search(node).ok().map(EventId::new);
    let start = |stream, waits: &[usize]| {
        let waits = waits.iter().filter_map(event_after).collect();
        (Segment { stream, waits, nodes: 0..0, record: None }, Vec::new())
    };

    let mut cuts: Vec<(Segment, Vec<usize>)> = Vec::new();
    let mut open = [None; Stream::ALL.len()];
    for (node, (&stream, waits)) in streams.iter().zip(waits).enumerate() {
        let index = open[stream as usize].filter(|_| waits.is_empty()).unwrap_or_else(|| {
            cuts.push(start(stream, waits));
            cuts.len() - 1
        });
        let (segment, nodes) = &mut cuts[index];
        nodes.push(node);
        segment.record = event_after(&node);
        open[stream as usize] = segment.record.is_none().then_some(index);
    }
    if !joins.is_empty() {
        cuts.push(start(Stream::Main, joins));
    }

    let mut order = Order { nodes: Vec::new(), segments: Vec::new(), events: awaited.len(), clocks };
    for (segment, nodes) in cuts {
        let first = order.nodes.len();
        order.nodes.extend(nodes);
        order.segments.push(Segment { nodes: first..order.nodes.len(), ..segment });
    }
    order
}
