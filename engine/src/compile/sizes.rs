//! Which layouts of ranks a model can be split over.

use jumar_devices::{Graph, Op, Topology};

use crate::{Error, Result};

/// Refuses a layout that does not fit the model, and names those that do.
pub fn check(graph: &Graph, topology: &Topology) -> Result<()> {
    let Topology { shards, replicas, .. } = *topology;
    if shards == 0 || replicas == 0 {
        return Err(Error::Startup("the tensor-parallel and data-parallel sizes must be at least 1".into()));
    }

    let (query_heads, kv_heads) = (graph.geometry.query_heads, graph.geometry.kv_heads);
    let narrowest_mlp = fewest(graph, |op| match op {
        Op::SwiGlu { out, .. } => Some(graph.value(*out).width),
        _ => None,
    });
    let divides_heads = |size: usize| {
        query_heads.is_multiple_of(size) && (kv_heads.is_multiple_of(size) || size.is_multiple_of(kv_heads))
    };
    let works = |size: usize| divides_heads(size) && size <= narrowest_mlp;
    if !works(shards) {
        let fault = match divides_heads(shards) {
            true => format!("is more than the {narrowest_mlp} columns of the model's narrowest MLP"),
            false => format!("does not divide the model's {query_heads} attention heads and {kv_heads} KV heads"),
        };
        let sizes: Vec<String> = (1..=query_heads).filter(|&size| works(size)).map(|size| size.to_string()).collect();
        return Err(Error::Startup(format!(
            "a tensor-parallel size of {shards} {fault}; the sizes that work are {}",
            sizes.join(", ")
        )));
    }

    let experts = fewest(graph, |op| match op {
        Op::Dispatch { held, .. } => Some(held.len()),
        _ => None,
    });
    if topology.expert_parallel && shards.saturating_mul(replicas) > experts {
        return Err(Error::Startup(format!(
            "expert parallelism gives each rank at least one expert, but the model has {experts} for {shards} x \
             {replicas} ranks; keep the tensor-parallel size times the data-parallel size to {experts} or less, or \
             turn expert parallelism off"
        )));
    }
    Ok(())
}

fn fewest(graph: &Graph, count: impl Fn(&Op) -> Option<usize>) -> usize {
    graph.nodes.iter().filter_map(|node| count(&node.op)).min().unwrap_or(usize::MAX)
}
