//! The grid of ranks that the settings ask for, and this host's part of it.

use jumar_devices::Topology;

use crate::{Cluster, Error, ParallelSettings, Result};

/// Well above the largest pod of NPUs. It turns a mistyped size into a message instead of a million threads.
pub(super) const MOST_RANKS: usize = 4096;

pub(crate) fn topology(parallel: &ParallelSettings) -> Result<Topology> {
    let shards = parallel.tensor_parallel;
    let stages = parallel.pipeline_parallel;
    let replicas = parallel.data_parallel;
    if !(1..=MOST_RANKS).contains(&shards.saturating_mul(stages).saturating_mul(replicas)) {
        return Err(Error::Startup(format!(
            "--tensor-parallel-size {shards}, --pipeline-parallel-size {stages} and --data-parallel-size {replicas} \
             must make 1 to {MOST_RANKS} ranks"
        )));
    }
    let grid = Topology { shards, stages, replicas, expert_parallel: parallel.expert_parallel, ..Topology::SINGLE };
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
