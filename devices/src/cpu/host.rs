//! What the machine, and the cgroup that we run in, leave to us: memory, cores and NUMA nodes.

use std::path::{Path, PathBuf};

use crate::{Error, Memory, Result};

/// The memory that can still be used without swapping or being killed.
pub fn memory() -> Result<Memory> {
    memory_under(Path::new("/")).ok_or_else(|| {
        Error::Unavailable("cannot tell how much memory is free, as /proc/meminfo is unreadable. Mount /proc".into())
    })
}

/// The files of a version of cgroups: its limits, its usage, and the key of its page cache in `memory.stat`.
struct Controller {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const CGROUP_V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_inactive_file", "total_active_file"],
};

const CGROUP_V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: ["inactive_file", "active_file"],
};

fn memory_under(root: &Path) -> Option<Memory> {
    let machine = read(root.join("proc/meminfo"));
    let total = field(&machine, "MemTotal:")? << 10;
    let free = field(&machine, "MemAvailable:").or_else(|| field(&machine, "MemFree:"))? << 10;
    let mut memory = Memory { free, total };

    for line in read(root.join("proc/self/cgroup")).lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (CGROUP_V2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (CGROUP_V1, group),
            _ => continue,
        };
        // Any ancestor may set the limit, and a container sees its own group at the mount's root.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(controller.mount).join(group);
            let number = |file: &str| read(folder.join(file)).trim().parse::<usize>().ok();
            let Some(limit) = controller.limits.iter().filter_map(|file| number(file)).min() else { continue };
            let statistics = read(folder.join("memory.stat"));
            let reclaimable = controller.reclaimable.iter().filter_map(|key| field(&statistics, key)).sum();
            let used = number(controller.usage).unwrap_or(0).saturating_sub(reclaimable);
            memory = Memory { free: memory.free.min(limit.saturating_sub(used)), total: memory.total.min(limit) };
        }
    }
    Some(memory)
}

/// The size of the last-level cache, or a modest guess where the kernel does not say.
pub(super) fn cache_bytes() -> usize {
    let size = |index| read(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size").into());
    (0..8).filter_map(|index| size(index).trim().strip_suffix('K')?.parse::<usize>().ok()).max().unwrap_or(8192) << 10
}

/// The CPUs that this process may use, node by node. Within a node, second hyperthreads come last.
pub(super) fn nodes() -> Vec<Vec<usize>> {
    let status = read("/proc/self/status".into());
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).map(list).unwrap_or_default();
    let system = |file: String| list(&read(Path::new("/sys/devices/system").join(file)));
    let mut nodes: Vec<_> =
        system("node/online".into()).iter().map(|node| system(format!("node/node{node}/cpulist"))).collect();
    if nodes.is_empty() {
        nodes.push(allowed.clone());
    }
    for cpus in &mut nodes {
        cpus.retain(|cpu| allowed.contains(cpu));
        cpus.sort_by_cached_key(|&cpu| {
            system(format!("cpu/cpu{cpu}/topology/thread_siblings_list")).iter().position(|&sibling| sibling == cpu)
        });
    }
    nodes.retain(|cpus| !cpus.is_empty());
    nodes
}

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

/// Keeps the calling thread on `cpus`, if there are any. A refusal costs only speed.
pub(super) fn bind(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    if let Some(highest) = cpus.iter().max() {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask: Vec<libc::c_ulong> = vec![0; (highest + 1).next_multiple_of(1024) / BITS];
        cpus.iter().for_each(|cpu| mask[cpu / BITS] |= 1 << (cpu % BITS));
        // SAFETY: the kernel reads as many bytes of the mask as it is told there are.
        if unsafe { libc::sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr().cast()) } != 0 {
            tracing::warn!("cannot bind a worker to CPUs {cpus:?}: {}", std::io::Error::last_os_error());
        }
    }
}

/// A file that is absent reads as empty.
fn read(path: PathBuf) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number after `key` at the start of a line.
fn field(text: &str, key: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| if words.next()? == key { words.next()?.parse().ok() } else { None })
}

/// The numbers of a list such as `0-3,8`.
fn list(text: &str) -> Vec<usize> {
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(run).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_with(files: &[(&str, &str)]) -> Memory {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemTotal: 16 kB\nMemFree: 1 kB\nMemAvailable: 8 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        memory_under(root.path()).unwrap()
    }

    #[test]
    fn the_tightest_cgroup_bounds_memory_and_its_page_cache_counts_as_free() {
        assert_eq!(memory_with(&[]), Memory { free: 8192, total: 16384 });
        let version_2 = memory_with(&[
            ("proc/self/cgroup", "0::/pod/server\n"),
            ("sys/fs/cgroup/pod/server/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "3000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 600\nactive_file 400\n"),
        ]);
        assert_eq!(version_2, Memory { free: 3000, total: 5000 });
        let version_1_in_a_container = memory_with(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500\n"),
        ]);
        assert_eq!(version_1_in_a_container, Memory { free: 3000, total: 4000 });
    }

    #[test]
    fn no_rank_straddles_nodes_that_it_shares() {
        let nodes = [list("0-1,4-5\n"), list("2,3,6-7")];
        assert_eq!(share_out(&nodes, 1), [nodes.concat()]);
        assert_eq!(share_out(&nodes, 2), nodes);
        assert_eq!(share_out(&nodes, 4), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        assert_eq!(share_out(&[vec![0, 1]], 3), [[0], [1], [0]]);
    }

    #[test]
    fn workers_are_bound_only_when_asked_or_when_ranks_can_keep_to_nodes() {
        let (nodes, anywhere) = ([vec![0, 1], vec![2, 3]], Vec::<usize>::new);
        assert_eq!(place(&nodes, 1, 2, None), [[anywhere(), anywhere()]]);
        assert_eq!(place(&nodes, 4, 2, None), [[[0, 1]], [[0, 1]], [[2, 3]], [[2, 3]]]);
        assert_eq!(place(&nodes, 2, 4, Some(true)), [[[0], [1]], [[2], [3]]]);
        assert_eq!(place(&nodes, 2, 3, Some(false)), [vec![anywhere(); 2], vec![anywhere()]]);
        assert_eq!(place(&[], 1, 1, Some(true)), [[anywhere()]]);
    }
}
