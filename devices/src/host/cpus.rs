//! The host's CPUs: their NUMA nodes, their cache, and which of them a thread may run on.

use std::io;

use super::read;

/// The most CPUs that Linux can be built for.
const MAX_CPUS: usize = 8192;
const WORD_BITS: usize = libc::c_ulong::BITS as usize;

/// A set of CPUs as the kernel takes it, with a bit for each. The set of rustix ends at 1,024 CPUs.
type Mask = [libc::c_ulong; MAX_CPUS / WORD_BITS];

/// The CPUs of a list such as `0-3,8`, or none if the text is no such list.
pub(crate) fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for run in text.trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let first: usize = first.parse().ok()?;
        let last: usize = last.parse().ok()?;
        cpus.extend(first..=last.min(MAX_CPUS - 1));
    }
    Some(cpus)
}

/// The CPUs that the calling thread may use.
pub(crate) fn allowed() -> Vec<usize> {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes no more bytes than it is told there are. After a failure the mask is still empty.
    unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    (0..MAX_CPUS).filter(|cpu| mask[cpu / WORD_BITS] & (1 << (cpu % WORD_BITS)) != 0).collect()
}

/// Keeps the calling thread, and the threads that it starts later, on `cpus`.
pub(crate) fn bind(cpus: &[usize]) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for cpu in cpus {
        mask[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
    }
    // SAFETY: the kernel reads no more bytes than it is told there are.
    if unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// The [`allowed`] CPUs, node by node. Within a node, second hyperthreads come last.
pub(crate) fn nodes() -> Vec<Vec<usize>> {
    let allowed = allowed();
    let listed = |file: &str| parse_list(&read(format!("/sys/devices/system/{file}"))).unwrap_or_default();
    let mut nodes: Vec<_> =
        listed("node/online").iter().map(|node| listed(&format!("node/node{node}/cpulist"))).collect();
    if nodes.is_empty() {
        nodes.push(allowed.clone());
    }
    for cpus in &mut nodes {
        cpus.retain(|cpu| allowed.contains(cpu));
        cpus.sort_by_cached_key(|&cpu| {
            listed(&format!("cpu/cpu{cpu}/topology/thread_siblings_list")).iter().position(|&sibling| sibling == cpu)
        });
    }
    nodes.retain(|cpus| !cpus.is_empty());
    nodes
}

/// The size of the last-level cache, or a modest guess where the kernel does not say.
pub(crate) fn cache_bytes() -> usize {
    let kibibytes = |index| {
        let size = read(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size"));
        size.trim().strip_suffix('K')?.parse::<usize>().ok()
    };
    (0..8).filter_map(kibibytes).max().unwrap_or(8192) << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_runs_and_single_cpus() {
        assert_eq!(parse_list("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(parse_list("Affinity"), None);
        assert_eq!(parse_list(""), None);
    }
}
