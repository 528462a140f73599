//! Names for what an engine computes, by which two of them tell whether one can use the other's stores.

use std::collections::BTreeMap;

use jumar_devices::{Graph, ValueId, WeightSource};

use crate::Result;
use crate::runtime::cluster;

/// Each is the same text for engines that compute the same stores from the same prompt, however they split the model.
pub(in crate::runtime) struct ModelId {
    /// For any prompt. An engine without its vision tower has the same.
    pub text: String,
    /// What must also agree for a prompt with pictures.
    pub sight: String,
}

impl ModelId {
    pub fn of(graph: &Graph, weights: &dyn WeightSource) -> Result<Self> {
        let mut text = graph.without_tower();
        for subgraph in &mut text.subgraphs {
            subgraph.rope.axes.clear();
        }
        let sight = graph.tower.as_ref().map(|_| describe(graph, weights)).transpose()?;
        Ok(Self { text: describe(&text, weights)?, sight: sight.unwrap_or_default() })
    }
}

/// It leaves out the room for adapters, since a bundle's key names its own adapter, and the bound on a picture's size,
/// since that key names the pixels as they were resized.
fn describe(graph: &Graph, weights: &dyn WeightSource) -> Result<String> {
    // A tower that was taken out leaves gaps among the values, so they are numbered as they occur.
    let mut numbers = BTreeMap::new();
    let mut passes = Vec::new();
    for mut part in graph.parts() {
        for (value, _) in part.nodes.iter_mut().flat_map(|node| node.op.operands_mut()) {
            let next = ValueId::new(numbers.len());
            *value = *numbers.entry(*value).or_insert(next);
        }
        passes.push((part.purpose, part.nodes, part.rope));
    }
    let colours = graph.tower.as_ref().map(|tower| (tower.mean, tower.deviation));
    let all = (passes, &graph.weights, &graph.stores, graph.dtype, &graph.drafter, colours);
    Ok(cluster::digest(&format!(
        "{} {all:?} {}",
        env!("CARGO_PKG_VERSION"),
        cluster::weights_fingerprint(graph, weights)?
    )))
}
