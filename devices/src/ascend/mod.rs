//! Huawei Ascend NPUs (A2, A3, 950 and 310P), driven through CANN's C interface.
//!
//! CANN is found and loaded at run time, so one binary runs with and without it. A rank is two threads: the one that
//! opened the device queues the model's work, and a watcher has each step sampled and waits for its end. `docs/ascend.md` says
//! what has been checked, none of it on hardware.

mod adapters;
mod angles;
mod atb;
mod attention;
mod batch;
mod blocks;
mod cache;
mod cann;
mod device;
mod driver;
mod family;
mod features;
mod feed;
mod footprint;
mod guesswork;
mod inputs;
mod math;
mod model;
mod mover;
mod needs;
mod numa;
mod ops;
mod pictures;
mod pooled;
mod recurrent;
mod sampling;
mod settling;
mod survey;
mod suspects;
mod watcher;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use family::memory_of;
pub use survey::{Survey, survey};

use self::atb::Shim;
use self::cann::{Claims, Install};
use self::device::Npu;
use self::family::{AttentionKind, Family};
use self::features::Feature;
use self::suspects::Suspects;
use crate::{Backend, Capabilities, DType, Device, Error, Rank, Rendezvous, Result, Topology};

/// How long a call that may block waits for the device: set-up work, and never a step.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(300);

/// The user's choices. A `None` leaves the choice to the back end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// A CANN folder, or one library with all its symbols.
    pub library: Option<PathBuf>,
    /// Whether matmul weights are stored in the NZ layout. By default the int8 ones are, and all on the 310P.
    pub nz: Option<bool>,
    /// The type of the activations. By default the model's, where the family has it.
    pub dtype: Option<DType>,
    /// Whether each rank's threads and pinned memory are kept on its NPU's NUMA node.
    pub bind: Option<bool>,
    /// Whether the tensor-parallel ranks' collectives run on the vector cores. By default they do where the family
    /// gains by it, unless `HCCL_OP_EXPANSION_MODE` is set.
    pub hccl_aiv: Option<bool>,
    /// Whether the device samples, and not the host. By default it does if CANN has the operators.
    pub sampling: Option<bool>,
    /// Whether a step may be queued before the tokens of the one before are known.
    pub chained: bool,
    /// Whether attention is given a mask in decode steps too, where it hides nothing and costs time.
    pub decode_mask: bool,
}

/// The NPUs of this host.
pub struct Ascend {
    shared: Arc<Shared>,
    soc: String,
    capabilities: Capabilities,
}

/// What all ranks know.
struct Shared {
    install: &'static Install,
    family: &'static Family,
    shim: Option<&'static Shim>,
    options: Options,
    topology: Topology,
    hccl_aiv: bool,
    /// The device samples.
    samples: bool,
    /// By replica, for its last stage.
    suspects: Vec<Arc<Suspects>>,
    claims: Arc<Claims>,
    aborted: AtomicBool,
}

/// The capabilities of the chip that CANN calls `soc`, such as `Ascend910B3`, for planning without a device.
pub fn capabilities_for(soc: &str) -> Result<Capabilities> {
    Ok(Family::of(soc)?.capabilities(1))
}

impl Shared {
    /// What a rank knows of the blocks that may hold numbers which are not finite.
    fn suspects(&self, rank: Rank) -> Arc<Suspects> {
        let sees_results = rank.stage + 1 == self.topology.stages;
        if sees_results { self.suspects[rank.replica].clone() } else { Arc::new(Suspects::All) }
    }
}

impl Ascend {
    /// Loads CANN and checks it and the NPUs against the options and the topology.
    ///
    /// [`Error::Unavailable`] means that this host has no NPU to use. Any other error means that it has one.
    pub fn new(options: Options, topology: &Topology) -> Result<Self> {
        let install = Install::open(options.library.as_deref())?;
        if install.emulator.is_some() && options.library.is_none() {
            return Err(Error::Unavailable("the CANN emulator runs only when --cann-library names it".into()));
        }
        let devices = visible_devices(install)?;
        let soc = install.api.soc_name().unwrap_or_default();
        let family = Family::of(&soc)?.within(install);
        check_choices(family, &options, topology, devices)?;

        // Every host must come to the same number, whichever stages it has.
        let groups = topology.all_ranks().map(|rank| topology.groups(rank).count()).max().unwrap_or(0);
        Feature::Dense.require(install, family)?;
        if groups > 0 {
            Feature::Collectives.require(install, family)?;
        }
        install.require_environment()?;
        let shim = (family.attention == AttentionKind::Atb).then(|| Shim::load(install)).transpose()?;

        let mut capabilities = family.capabilities(groups);
        if family.cache_bytes > 0 {
            capabilities.cache_bytes = install.api.cache_bytes(0).unwrap_or(family.cache_bytes);
        }
        capabilities.chains_steps = options.chained;
        if options.sampling == Some(true) {
            Feature::Sampling.require(install, family)?;
        }
        let shared = Shared {
            install,
            family,
            shim,
            hccl_aiv: topology.shards > 1 && hccl_aiv(install, family, &options)?,
            samples: options.sampling.unwrap_or_else(|| Feature::Sampling.missing(install, family).is_empty()),
            suspects: (0..topology.replicas).map(|_| Arc::new(Suspects::Listed(Default::default()))).collect(),
            options,
            topology: topology.clone(),
            claims: Claims::shared(),
            aborted: false.into(),
        };
        Ok(Self { shared: Arc::new(shared), soc, capabilities })
    }
}

/// Whether the tensor-parallel group, which has most collectives and never spans hosts, runs on the vector cores.
fn hccl_aiv(install: &Install, family: &Family, options: &Options) -> Result<bool> {
    let feature = Feature::VectorCollectives;
    match options.hccl_aiv {
        Some(true) if family.hccl_aiv.is_none() => Err(Error::Unsupported(format!(
            "the Ascend {} cannot run collectives on its vector cores: use --hccl-aiv auto or off",
            family.name
        ))),
        Some(true) => feature.require(install, family).map(|()| true),
        Some(false) => Ok(false),
        None => Ok(family.hccl_aiv == Some(true)
            && std::env::var_os("HCCL_OP_EXPANSION_MODE").is_none()
            && feature.missing(install, family).is_empty()),
    }
}

fn visible_devices(install: &Install) -> Result<usize> {
    let advice = "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES, and that a container was given /dev/davinci*";
    match install.api.device_count() {
        Ok(0) => Err(Error::Unavailable(format!("CANN sees no NPU. {advice}"))),
        Ok(devices) => Ok(devices),
        Err(failure) => Err(Error::Unavailable(format!("CANN sees no NPU: {failure}. {advice}"))),
    }
}

fn check_choices(family: &Family, options: &Options, topology: &Topology, devices: usize) -> Result<()> {
    let name = family.name;
    let shards = topology.shards;
    let replicas = topology.local_replicas.len();
    let stages = topology.local_stages.len();
    let refusal = if stages > 1 && shards * stages * replicas > devices {
        format!(
            "{stages} stages of --tensor-parallel-size {shards} with {replicas} replica(s) on this host need {} NPUs, \
             and {devices} are visible. Lower a size, spread the stages over more hosts with --nnodes, or show more \
             devices with ASCEND_RT_VISIBLE_DEVICES",
            shards * stages * replicas
        )
    } else if shards * replicas > devices {
        let sizes: Vec<_> = (0..=devices.ilog2()).map(|power| (1usize << power).to_string()).collect();
        format!(
            "--tensor-parallel-size {shards} with {replicas} replica(s) on this host needs {} NPUs, and {devices} are \
             visible. The two sizes multiplied must be at most {devices}: with one replica, use a tensor-parallel size \
             of {}, or show more devices with ASCEND_RT_VISIBLE_DEVICES",
            shards * replicas,
            sizes.join(", ")
        )
    } else if options.dtype == Some(DType::F32) {
        "an NPU computes in 16 bits: use --dtype auto, float16 or bfloat16".to_owned()
    } else if options.dtype == Some(DType::BF16) && !family.bf16 {
        format!("the Ascend {name} has no bfloat16: use --dtype float16 or auto")
    } else if options.nz == Some(false) && family.always_tiled {
        format!("the Ascend {name} multiplies only by NZ weights: use --weight-layout auto or nz")
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(refusal))
}

impl Backend for Ascend {
    fn describe(&self) -> String {
        let Shared { install, family, topology, .. } = &*self.shared;
        let chips = format!("{} x {} ({})", topology.local_ranks().count(), self.soc, family.name);
        match (&install.emulator, install.version()) {
            (Some(emulator), _) => format!("{chips} on the CANN emulator {}, a test tool and no NPU", emulator.version),
            (None, Some(version)) => format!("{chips}, CANN {version}"),
            (None, None) => chips,
        }
    }

    fn is_emulated(&self) -> bool {
        self.shared.install.emulator.is_some()
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        Ok(Box::new(Npu::open(self.shared.clone(), rank, rendezvous)?))
    }

    fn abort(&self) {
        self.shared.aborted.store(true, Ordering::Release);
    }
}

/// `work` for each of a few items, the first on this thread and the others on threads of their own.
fn in_parallel<I: Send, O: Send>(mut items: impl Iterator<Item = I>, work: impl Fn(I) -> O + Sync) -> Vec<O> {
    let first = items.next();
    let work = &work;
    std::thread::scope(|scope| {
        let others: Vec<_> = items.map(|item| scope.spawn(move || work(item))).collect();
        let others =
            others.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        first.map(work).into_iter().chain(others).collect()
    })
}
