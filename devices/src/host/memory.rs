//! The memory that the machine, and the cgroup that we run in, leave to us.

use std::path::Path;

use super::read;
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

/// The number after `key` at the start of a line.
fn field(text: &str, key: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| if words.next()? == key { words.next()?.parse().ok() } else { None })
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
}
