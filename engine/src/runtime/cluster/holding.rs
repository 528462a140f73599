//! What each host runs: some whole replicas, or some stages of one.

use std::ops::Range;

use jumar_devices::{Rank, Topology};

/// A run of the stages of all replicas, which are numbered replica after replica.
pub(in crate::runtime) type Holding = Range<usize>;

/// The number of a rank's stage in a [`Holding`].
pub(in crate::runtime) fn number(topology: &Topology, rank: Rank) -> usize {
    rank.replica * topology.stages + rank.stage
}

/// That of this host.
pub(super) fn local(topology: &Topology) -> Holding {
    let first = number(topology, topology.local_ranks().next().expect("a host has a rank"));
    first..first + topology.local_replicas.len() * topology.local_stages.len()
}

/// Some of those numbers, in rising order, as people know them.
pub(super) fn name(topology: &Topology, numbers: impl IntoIterator<Item = usize>) -> String {
    let stages = topology.stages;
    let of_one_replica = |numbers: &[usize]| {
        let replica = format!("replica {}", numbers[0] / stages);
        let own: Vec<String> = numbers.iter().map(|number| (number % stages).to_string()).collect();
        if own.len() == stages { replica } else { format!("stage {} of {replica}", own.join(", ")) }
    };
    let numbers = Vec::from_iter(numbers);
    numbers.chunk_by(|a, b| a / stages == b / stages).map(of_one_replica).collect::<Vec<_>>().join(", ")
}
