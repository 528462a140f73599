//! The CPU back end.
//!
//! A rank is a pool of workers with its own weights, arena and stores. The commands of a step become a schedule
//! of phases, which the rank's first worker goes through, sharing each op with the others. Activations are `f32`.
//!
//! No bit of a sequence's logits depends on its company, its chunking, the plan's fusions and streams, the block size
//! or the number of workers: work is only ever divided between outputs, never within a sum.

mod adapters;
mod arena;
mod attention;
mod auto_cache;
mod crew;
mod device;
mod exchange;
mod executor;
mod footprint;
mod kernels;
mod lines;
pub mod matmul;
pub mod memory;
mod mover;
mod ops;
mod placement;
mod post;
mod recurrent;
mod schedule;
mod shelf;
#[cfg(test)]
mod tests;
mod warm;
mod weights;
mod workers;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

pub use self::auto_cache::automatic_cache;
use self::crew::Crew;
use self::device::CpuDevice;
use self::exchange::{Meeting, Seat};
use self::footprint::CpuFootprint;
use self::post::{Post, Postbox};
use crate::host::cpus;
use crate::simd::Level;
use crate::{
    Backend, CacheType, Capabilities, Device, Error, Fusions, Group, MemoryKind, Parcel, Processor, Rank, Rendezvous,
    Result, Topology,
};

/// Above the CPUs of any host, and below where starting threads would exhaust one.
const MAX_THREADS: usize = 4096;

/// How to use the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Workers for all local ranks together; each rank gets at least one. By default, the cores that the affinity
    /// mask and the cgroup's quota allow.
    pub threads: Option<usize>,
    /// True pins every worker to a core, and false leaves them all to the kernel. By default, several ranks on
    /// several NUMA nodes each keep to their node.
    pub bind: Option<bool>,
    /// The type of the KV cache.
    pub cache: CacheType,
}

/// The host's cores and memory, shared among its ranks.
pub struct Cpu {
    level: Level,
    cache: CacheType,
    topology: Topology,
    capabilities: Capabilities,
    /// For each local rank, the CPUs of each of its workers. None stands for any.
    places: Vec<Vec<Vec<usize>>>,
    /// Where the ranks of each group meet, by the group and the first of them.
    meetings: BTreeMap<(Group, Rank), Arc<Meeting>>,
    post: Arc<Post>,
}

impl Cpu {
    /// Uses the best instructions of this CPU, or those that `JUMAR_SIMD` names: see [`Level::chosen`].
    pub fn new(options: Options, topology: &Topology) -> Result<Self> {
        Self::at_level(Level::chosen()?, options, topology)
    }

    /// Uses the given instructions.
    pub fn at_level(level: Level, options: Options, topology: &Topology) -> Result<Self> {
        if !level.is_available() {
            return Err(Error::Unsupported(format!("this CPU cannot run {level}")));
        }
        let threads = options.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Unsupported(format!("--threads is {threads}, and must be from 1 to {MAX_THREADS}")));
        }
        let groups = topology.local_ranks().flat_map(|rank| groups_of(topology, rank));
        Ok(Self {
            level,
            cache: options.cache,
            topology: topology.clone(),
            capabilities: capabilities(options.cache),
            places: placement::place(&cpus::nodes(), topology.local_ranks().count(), threads, options.bind),
            meetings: groups.map(|(group, first)| ((group, first), Meeting::new(topology.size(group)))).collect(),
            post: Arc::default(),
        })
    }
}

/// The groups in which `rank` runs collectives, each with its first member. Stages hand over by the [`Post`].
fn groups_of(topology: &Topology, rank: Rank) -> impl Iterator<Item = (Group, Rank)> {
    let groups = topology.groups(rank).filter(|group| !matches!(group, Group::Upstream | Group::Downstream));
    groups.filter_map(move |group| Some((group, topology.members(rank, group).next()?)))
}

/// What any CPU back end on this host can do.
pub fn capabilities(cache: CacheType) -> Capabilities {
    Capabilities {
        processor: Processor::Cpu,
        memory: MemoryKind::Shared,
        footprint: CpuFootprint::with(cache),
        needs_self_check: false,
        // A large model on a few busy cores can take minutes over one step.
        step_timeout: Duration::from_mins(30),
        float_bytes: size_of::<f32>(),
        alignment: arena::ALIGNMENT,
        guard_bytes: 0,
        fusions: Fusions::ALL,
        cache_bytes: cpus::cache_bytes(),
        side_streams_pay: false,
        fixed_shapes: false,
        piece_budget: None,
        records_spread: true,
        chains_steps: true,
        sees_pictures: true,
        block_size: 32,
        block_numbers: None,
        // Enough for each expert of a large MoE to see some tens of rows for every time that it is read.
        step_tokens: 1024,
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let threads: usize = self.places.iter().map(Vec::len).sum();
        format!("CPU, {threads} thread{}, {}", if threads == 1 { "" } else { "s" }, self.level)
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        let index = self.topology.local_index(rank);
        let postbox = Postbox::new(self.post.clone(), &self.topology, rank, rendezvous)?;
        let seat = |(group, first)| {
            (group, Seat { meeting: self.meetings[&(group, first)].clone(), index: rank.within(group) })
        };
        let seats = groups_of(&self.topology, rank).map(seat).collect();
        let crew = Crew::new(self.level, self.places[index].clone(), seats, postbox);
        Ok(Box::new(CpuDevice::new(crew, self.places.len(), self.cache)))
    }

    fn deliver(&self, parcel: Parcel) {
        self.post.deliver(parcel);
    }

    fn abort(&self) {
        for rank in self.topology.local_ranks() {
            self.post.dismiss(rank);
        }
        for meeting in self.meetings.values() {
            meeting.abandon();
        }
    }
}
