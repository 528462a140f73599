//! Lays out the carries at the front of the arena, each as large as the largest value that is bound to it.

use std::ops::Range;

use jumar_devices::{Capabilities, Carried, Extent, Graph, GraphResult};

/// The bytes of each carry, for steps of up to `extent`.
pub fn place(graph: &Graph, capabilities: &Capabilities, extent: Extent) -> Vec<Range<usize>> {
    let Capabilities { float_bytes, guard_bytes, alignment, .. } = *capabilities;
    let mut sizes = vec![0; graph.carries];
    for part in graph.parts() {
        for Carried { value, carry } in bound(&part.inputs, &part.results) {
            let bytes = graph.value(value).bytes(extent, float_bytes) + guard_bytes;
            sizes[carry.index()] = bytes.next_multiple_of(alignment).max(sizes[carry.index()]);
        }
    }
    let mut end = 0;
    let next = |size: usize| {
        end += size;
        end - size..end
    };
    sizes.into_iter().map(next).collect()
}

/// The values of a graph that live in carries.
pub fn bound<'a>(inputs: &'a [Carried], results: &'a [GraphResult]) -> impl Iterator<Item = Carried> + 'a {
    inputs.iter().copied().chain(results.iter().filter_map(|result| result.carried()))
}
