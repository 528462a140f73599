//! Which layouts of ranks a model can be split over.

use jumar_devices::{Axis, Graph, Topology, Weight, WeightId};

use crate::{Error, Result};

/// Refuses a layout that does not fit the model, and names those that do.
pub fn check(graph: &Graph, topology: &Topology) -> Result<()> {
    let Topology { shards, replicas, .. } = *topology;
    if shards == 0 || replicas == 0 {
        return Err(Error::Startup("the tensor-parallel and data-parallel sizes must be at least 1".into()));
    }

    let of_tower = graph.tower_weights();
    let others = graph.weights.iter().enumerate().filter(|(index, _)| !of_tower.contains(&WeightId::new(*index)));
    let axes = axes(others.map(|(_, weight)| weight));
    if let Some(fault) = fault(&axes, shards) {
        let most = axes.iter().filter_map(|&axis| heads(axis)).map(|(count, _)| count).max().unwrap_or(1);
        let sizes = (1..=most).filter(|&size| self::fault(&axes, size).is_none());
        let sizes: Vec<String> = sizes.map(|size| size.to_string()).collect();
        let sliced = if topology.row_slices > 1 { ", counting the prefill-context-parallel ranks," } else { "" };
        return Err(Error::Startup(format!(
            "a tensor-parallel size of {shards}{sliced} {fault}; the sizes that work are {}",
            sizes.join(", ")
        )));
    }

    for axis in axes {
        if let Axis::Experts { count, .. } = axis
            && topology.expert_parallel
            && shards.saturating_mul(replicas) > count
        {
            return Err(Error::Startup(format!(
                "expert parallelism gives each rank at least one expert, but the model has {count} for {shards} x \
                 {replicas} ranks; keep the tensor-parallel size times the data-parallel size to {count} or less, or \
                 turn expert parallelism off"
            )));
        }
    }
    Ok(())
}

/// Whether so many shards can share the graph's vision tower.
pub fn splits_tower(graph: &Graph, shards: usize) -> bool {
    fault(&axes(graph.tower_weights().into_iter().map(|id| graph.weight(id))), shards).is_none()
}

/// The axes that the weights follow, each listed once.
fn axes<'a>(weights: impl Iterator<Item = &'a Weight>) -> Vec<Axis> {
    let mut axes = Vec::new();
    for axis in weights.flat_map(|weight| weight.matrix(0)).filter_map(|part| part.split.axis()) {
        if !axes.contains(&axis) {
            axes.push(axis);
        }
    }
    axes
}

/// Why so many shards cannot share the axes, if they cannot.
fn fault(axes: &[Axis], shards: usize) -> Option<String> {
    let mut divides_heads = true;
    let mut narrowest_mlp = usize::MAX;
    for &axis in axes {
        match axis {
            Axis::Heads { count, .. } | Axis::KeyHeads { count, .. } => divides_heads &= count.is_multiple_of(shards),
            Axis::KvHeads { count, .. } => {
                divides_heads &= count.is_multiple_of(shards) || shards.is_multiple_of(count)
            }
            Axis::MlpColumns(width) | Axis::Experts { width, .. } => narrowest_mlp = narrowest_mlp.min(width),
            Axis::Vocabulary(_) => {}
        }
    }
    if !divides_heads {
        let heads = axes.iter().filter_map(|&axis| heads(axis)).map(|(count, kind)| format!("{count} {kind}"));
        let mut heads: Vec<String> = heads.collect();
        heads.dedup();
        return Some(format!("does not divide the model's {}", heads.join(" and ")));
    }
    (shards > narrowest_mlp).then(|| format!("is more than the {narrowest_mlp} columns of the model's narrowest MLP"))
}

/// How many heads an axis has, and what they are called.
fn heads(axis: Axis) -> Option<(usize, &'static str)> {
    match axis {
        Axis::Heads { count, .. } => Some((count, "attention heads")),
        Axis::KvHeads { count, .. } => Some((count, "KV heads")),
        Axis::KeyHeads { count, .. } => Some((count, "linear-attention key heads")),
        Axis::MlpColumns(_) | Axis::Experts { .. } | Axis::Vocabulary(_) => None,
    }
}
