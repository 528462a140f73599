//! The grid of ranks that the settings ask for, and this host's part of it.

use jumar_devices::{Graph, Heads, Topology};

use crate::{Cluster, Error, ParallelSettings, Result};

/// Well above the largest pod of NPUs. It turns a mistyped size into a message instead of a million threads.
pub(super) const MOST_RANKS: usize = 4096;

/// The grid, with each KV head's positions spread over as many of the ranks that hold it as context parallelism allows.
pub(crate) fn topology_for(graph: &Graph, parallel: &ParallelSettings) -> Result<Topology> {
    let grid = topology(parallel)?;
    let ParallelSettings { tensor_parallel, decode_context_parallel: asked, .. } = *parallel;
    let kv_heads = Heads::distinct(&graph.stores).iter().map(|heads| heads.kv).max().unwrap_or(grid.shards);
    let copies = |shards: usize| (shards / kv_heads).max(1);
    if !copies(tensor_parallel).is_multiple_of(asked) {
        return Err(Error::Startup(format!(
            "--decode-context-parallel-size {asked} must divide the number of ranks that hold the same KV head, which \
             is {} for {kv_heads} KV heads and --tensor-parallel-size {tensor_parallel}",
            copies(tensor_parallel)
        )));
    }
    // The ranks that slice a prompt's rows add no copies.
    let spread = asked * (copies(grid.shards) / copies(tensor_parallel));
    if let Some(heads) = Heads::distinct(&graph.stores).iter().find(|it| !(grid.shards / it.kv).is_multiple_of(spread))
    {
        return Err(Error::Startup(format!(
            "context parallelism cannot spread {} KV heads as it does {kv_heads}, and the model and its draft have both",
            heads.kv
        )));
    }
    Ok(Topology { spread, ..grid })
}

/// Takes a host that serves its own replicas out of its cluster, if the model has no experts for the hosts to share.
/// They would otherwise wait for one another at the start, and stop together, for nothing.
pub(crate) fn leave_idle_cluster(graph: &Graph, parallel: &mut ParallelSettings) -> Result<()> {
    let local_replicas = topology(parallel)?.local_replicas.len();
    let has_experts = graph.nodes.iter().any(|node| node.routed);
    if parallel.cluster.take_if(|cluster| cluster.serves_own && !has_experts).is_some() {
        tracing::warn!(
            "The flags of the link between hosts have no effect here: the model has no experts to share, so \
             --data-parallel-rank makes this server independent"
        );
        parallel.data_parallel = local_replicas;
    }
    Ok(())
}

/// The grid, as far as the settings alone decide it.
pub(crate) fn topology(parallel: &ParallelSettings) -> Result<Topology> {
    let row_slices = parallel.prefill_context_parallel;
    let shards = parallel.tensor_parallel.saturating_mul(row_slices);
    let stages = parallel.pipeline_parallel;
    let replicas = parallel.data_parallel;
    if !(1..=MOST_RANKS).contains(&shards.saturating_mul(stages).saturating_mul(replicas)) {
        return Err(Error::Startup(format!(
            "--tensor-parallel-size {}, --prefill-context-parallel-size {row_slices}, --pipeline-parallel-size \
             {stages} and --data-parallel-size {replicas} must make 1 to {MOST_RANKS} ranks",
            parallel.tensor_parallel
        )));
    }
    let grid = Topology {
        shards,
        row_slices,
        stages,
        replicas,
        expert_parallel: parallel.expert_parallel,
        ..Topology::SINGLE
    };
    match &parallel.cluster {
        Some(cluster) => part_of(grid, cluster),
        None => Ok(grid.on_one_host()),
    }
}

fn part_of(grid: Topology, cluster: &Cluster) -> Result<Topology> {
    let Topology { stages, replicas, .. } = grid;
    let local_replicas = cluster.first_replica..cluster.first_replica.saturating_add(cluster.local_replicas);
    if local_replicas.is_empty() || local_replicas.end > replicas {
        return Err(Error::Startup(format!(
            "--data-parallel-start-rank {} and --data-parallel-size-local {} must name at least one of the \
             {replicas} replicas of --data-parallel-size, and no others",
            local_replicas.start,
            local_replicas.len()
        )));
    }
    let local_stages = cluster.stages.clone().unwrap_or(0..stages);
    let count = local_stages.len();
    if local_stages.end > stages || !stages.is_multiple_of(count) || !local_stages.start.is_multiple_of(count) {
        return Err(Error::Startup(format!("the stages {local_stages:?} are none of equal shares of all {stages}")));
    }
    if count < stages && (local_replicas.len() > 1 || cluster.serves_own) {
        return Err(Error::Startup(
            "a host with only some stages can have only one replica, and cannot take its own requests".to_owned(),
        ));
    }
    Ok(Topology { local_replicas, local_stages, ..grid })
}
