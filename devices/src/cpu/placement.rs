//! Which CPUs each rank and each of its workers run on.

use crate::host::cpus;

/// The CPUs of every worker of each of `ranks`, as [`Options`](super::Options) describes. None stands for any.
pub(super) fn place(nodes: &[Vec<usize>], ranks: usize, threads: usize, bind: Option<bool>) -> Vec<Vec<Vec<usize>>> {
    let workers = |(rank, cpus): (usize, Vec<usize>)| {
        let place = |worker: usize| match bind {
            Some(true) if !cpus.is_empty() => vec![cpus[worker % cpus.len()]],
            None if nodes.len() > 1 && ranks > 1 => nodes
                .iter()
                .filter(|node| cpus.contains(&node[0]) || node.contains(&cpus[0]))
                .flatten()
                .copied()
                .collect(),
            _ => Vec::new(),
        };
        (0..(threads / ranks + usize::from(rank < threads % ranks)).max(1)).map(place).collect()
    };
    share_out(nodes, ranks).into_iter().enumerate().map(workers).collect()
}

/// The CPUs of each of `ranks`: whole nodes if there are enough, or else equal parts of a node.
fn share_out(nodes: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    if nodes.is_empty() || nodes.len() >= ranks {
        let share = |rank: usize| nodes[rank * nodes.len() / ranks..(rank + 1) * nodes.len() / ranks].concat();
        return (0..ranks).map(share).collect();
    }
    let mut shares = Vec::new();
    for (node, cpus) in nodes.iter().enumerate() {
        let tenants = (node + 1) * ranks / nodes.len() - node * ranks / nodes.len();
        let share = |tenant: usize| cpus.iter().copied().skip(tenant % cpus.len()).step_by(tenants).collect();
        shares.extend((0..tenants).map(share));
    }
    shares
}

/// Keeps the calling thread on `place`, unless that is empty. A refusal costs only speed.
pub(super) fn bind(place: &[usize]) {
    if !place.is_empty()
        && let Err(error) = cpus::bind(place)
    {
        tracing::warn!("cannot bind a worker to CPUs {place:?}: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rank_straddles_nodes_that_it_shares() {
        let nodes = [vec![0, 1, 4, 5], vec![2, 3, 6, 7]];
        assert_eq!(share_out(&nodes, 1), [nodes.concat()]);
        assert_eq!(share_out(&nodes, 2), nodes);
        assert_eq!(share_out(&nodes, 4), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        assert_eq!(share_out(&[vec![0, 1]], 3), [[0], [1], [0]]);
    }

    #[test]
    fn workers_are_bound_only_when_asked_or_when_ranks_can_keep_to_nodes() {
        let nodes = [vec![0, 1], vec![2, 3]];
        let anywhere = Vec::<usize>::new;
        assert_eq!(place(&nodes, 1, 2, None), [[anywhere(), anywhere()]]);
        assert_eq!(place(&nodes, 4, 2, None), [[[0, 1]], [[0, 1]], [[2, 3]], [[2, 3]]]);
        assert_eq!(place(&nodes, 2, 4, Some(true)), [[[0], [1]], [[2], [3]]]);
        assert_eq!(place(&nodes, 2, 3, Some(false)), [vec![anywhere(); 2], vec![anywhere()]]);
        assert_eq!(place(&[], 1, 1, Some(true)), [[anywhere()]]);
    }
}
