//! How an engine runs its model. The defaults suit one device; a `None` leaves the choice to the engine.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use crate::{AdapterSettings, Secret};

/// The settings of the devices, the plans and the scheduler.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// Where the model runs.
    pub device: DeviceSettings,
    /// How a step is run.
    pub execution: ExecutionSettings,
    /// The KV cache.
    pub cache: CacheSettings,
    /// What goes into a step.
    pub scheduling: SchedulingSettings,
    /// How the model is spread over devices and hosts.
    pub parallel: ParallelSettings,
    /// The room for LoRA adapters. By default there is none, unless the builder is [given one](crate::EngineBuilder::adapter).
    pub adapters: Option<AdapterSettings>,
    /// How prompts pass to and from other engines, if they do.
    pub transfer: Option<crate::TransferSettings>,
}

impl Settings {
    /// Whether any part of the cache ever leaves the devices.
    pub(crate) fn moves_pages(&self) -> bool {
        self.cache.host_bytes.is_some() || self.transfer.is_some()
    }
}

/// A feature that the engine can decide on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Switch {
    /// On where it gains.
    #[default]
    Auto,
    /// Always.
    On,
    /// Never.
    Off,
}

/// A kind of device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NPU if there is one, else the CPU. Naming a CANN library, or setting `ASCEND_RT_VISIBLE_DEVICES`, demands an NPU.
    #[default]
    Auto,
    /// The host's cores.
    Cpu,
    /// Ascend NPUs, through CANN.
    Ascend,
}

/// How an NPU stores its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightLayout {
    /// NZ where the device or the weight's type needs it.
    #[default]
    Auto,
    /// Row-major.
    Nd,
    /// The cube unit's tiles.
    Nz,
}

/// The type of the activations. An NPU computes in 16 bits, and the CPU always in 32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActivationType {
    /// The checkpoint's, where the device has it.
    #[default]
    Auto,
    /// IEEE half precision.
    Float16,
    /// bfloat16.
    BFloat16,
    /// IEEE single precision, which an NPU refuses.
    Float32,
}

/// The type of the keys and values in the CPU's KV cache. An NPU's has the type of its activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// 16 bits: integers on x86 if the model's weights are integers, and else floats.
    #[default]
    Auto,
    /// IEEE half precision.
    Float16,
    /// 16-bit integers, which x86 multiplies faster than floats.
    Int16,
    /// 8-bit integers, which halve the cache.
    Int8,
}

/// Where the model runs.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DeviceSettings {
    /// The kind of device.
    pub kind: DeviceKind,
    /// CPU workers over all ranks. By default, the cores that the affinity mask and the cgroup allow.
    pub threads: Option<usize>,
    /// A CANN folder, or one library with all its symbols. By default, the usual places are searched.
    pub cann_library: Option<PathBuf>,
    /// How an NPU stores its weights.
    pub weight_layout: WeightLayout,
    /// The type of an NPU's activations.
    pub activation_type: ActivationType,
    /// Keeps each rank's thread and memory on one NUMA node.
    pub cpu_binding: Switch,
    /// Runs the collectives of an NPU's tensor-parallel group on its vector cores, which HCCL calls the AIV mode.
    pub hccl_aiv: Switch,
    /// An NPU samples by itself. Otherwise every row of logits is copied to the host.
    pub sampling: Switch,
    /// An NPU's attention is given a mask in decode steps too, where it hides nothing and costs time.
    pub decode_mask: Switch,
}

/// Which steps are fused and recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecutionMode {
    /// None: an unfused plan is handed over segment by segment.
    Eager,
    /// Decode steps.
    DecodeOnly,
    /// All steps.
    #[default]
    Full,
}

/// How a step is run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExecutionSettings {
    /// Which steps are fused and recorded.
    pub mode: ExecutionMode,
    /// The batch sizes for which decode steps are recorded.
    pub batch_buckets: Option<Vec<usize>>,
    /// Norms Q and K on two streams.
    pub multi_stream: Switch,
    /// Warms the next weights on a stream of their own in decode steps.
    pub prefetch: Switch,
    /// The most bytes that are warm at once. By default, a share of the device's cache.
    pub prefetch_bytes: Option<usize>,
    /// Steps with more tokens do not prefetch.
    pub prefetch_max_tokens: usize,
    /// A step that takes longer stops the engine. By default 2 minutes on an NPU and 30 on a CPU.
    pub step_timeout: Option<Duration>,
    /// Where to write a Chrome trace of the first steps.
    pub trace: Option<PathBuf>,
}

impl Default for ExecutionSettings {
    fn default() -> Self {
        Self {
            mode: ExecutionMode::default(),
            batch_buckets: None,
            multi_stream: Switch::Auto,
            prefetch: Switch::Auto,
            prefetch_bytes: None,
            prefetch_max_tokens: 500,
            step_timeout: None,
            trace: None,
        }
    }
}

/// The KV cache.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CacheSettings {
    /// The most tokens of a prompt and its reply. By default the model's own limit, cut to what the pool holds.
    pub max_model_len: Option<usize>,
    /// Tokens in a block.
    pub block_size: Option<usize>,
    /// The type of the keys and values.
    pub dtype: CacheType,
    /// Blocks in each replica's pool. It wins over `bytes`.
    pub blocks: Option<usize>,
    /// The size of the pool on each rank, with any recurrent state. It wins over `memory_utilization`.
    pub bytes: Option<usize>,
    /// The share of an NPU's memory that the engine may fill, weights included.
    pub memory_utilization: f64,
    /// Reuses the blocks of earlier prompts that began the same way.
    pub prefix_caching: bool,
    /// The most snapshots of recurrent state in each replica's prefix cache. By default they follow from the memory.
    pub snapshots: Option<usize>,
    /// The size of a second tier of the prefix cache in the host's memory, for each replica. By default there is none.
    pub host_bytes: Option<usize>,
}

impl Default for CacheSettings {
    fn default() -> Self {
        Self {
            max_model_len: None,
            block_size: None,
            dtype: CacheType::Auto,
            blocks: None,
            bytes: None,
            memory_utilization: 0.9,
            prefix_caching: true,
            snapshots: None,
            host_bytes: None,
        }
    }
}

/// What goes into a step, and how much may wait for one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SchedulingSettings {
    /// The most sequences in a step.
    pub max_sequences: usize,
    /// The most tokens in a step. By default the device chooses, and a step takes only as much of a prompt as it can
    /// compute in a short time, which is shorter still while streams run.
    pub max_step_tokens: Option<usize>,
    /// The most tokens of one prompt in a step, while there are other requests.
    pub max_chunk_tokens: Option<usize>,
    /// What a request's priority means.
    pub policy: SchedulingPolicy,
    /// Builds and queues the next step while this one runs.
    pub asynchronous: bool,
    /// Speculative decoding with drafts from the sequence itself.
    pub prompt_lookup: Option<PromptLookup>,
    /// Speculative decoding with drafts from a head or from a smaller model, in place of `prompt_lookup`.
    pub drafts: Option<Drafts>,
    /// A request is refused if it would bring the waiting sequences above this number.
    pub max_waiting: usize,
    /// A request is paused when its caller has left this many tokens unread, and fails if the caller then stalls. A
    /// token with log-probabilities counts as several.
    pub max_buffered_tokens: usize,
    /// A request fails if its grammar takes more processor time than this over one token.
    pub mask_timeout: Duration,
}

impl Default for SchedulingSettings {
    fn default() -> Self {
        Self {
            max_sequences: 256,
            max_step_tokens: None,
            max_chunk_tokens: None,
            policy: SchedulingPolicy::Auto,
            asynchronous: true,
            prompt_lookup: None,
            drafts: None,
            max_waiting: 16_384,
            max_buffered_tokens: 65_536,
            mask_timeout: Duration::from_secs(1),
        }
    }
}

impl SchedulingSettings {
    /// The most tokens in a draft, whatever makes it; zero without speculative decoding.
    pub fn draft_tokens(&self) -> usize {
        let guessed = self.drafts.as_ref().map(|drafts| drafts.draft_tokens);
        guessed.or(self.prompt_lookup.map(|lookup| lookup.draft_tokens)).unwrap_or(0)
    }
}

/// What a request's priority means. Requests of the same priority take turns under every policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SchedulingPolicy {
    /// The more urgent request is admitted first, and preempted last.
    #[default]
    Auto,
    /// Priority is ignored.
    Fcfs,
    /// The more urgent request also takes the place of a less urgent one that runs.
    Priority,
}

/// Speculative decoding that drafts what followed the sequence's last tokens when they stood there before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PromptLookup {
    /// The most tokens in a draft.
    pub draft_tokens: usize,
    /// The fewest last tokens that must match.
    pub min_match: usize,
    /// The most last tokens that are compared.
    pub max_match: usize,
}

impl Default for PromptLookup {
    fn default() -> Self {
        Self { draft_tokens: 3, min_match: 2, max_match: 5 }
    }
}

/// Speculative decoding with drafts that a network guesses. They never change what is generated.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drafts {
    /// The network.
    pub source: DraftSource,
    /// The most tokens in a draft.
    pub draft_tokens: usize,
    /// A branch, tag or commit, if the source is a hub id.
    pub revision: Option<String>,
    /// `w8a8` or `w4a8` to quantise the network while it loads, `none` not to, or the name of the format that it is
    /// expected to have. By default it is quantised while it loads if the model is.
    pub quantization: Option<String>,
}

impl Drafts {
    /// Drafts of up to three tokens.
    pub fn new(source: DraftSource) -> Self {
        Self { source, draft_tokens: 3, revision: None, quantization: None }
    }
}

/// A network that guesses a model's next tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftSource {
    /// The head for multi-token prediction in the model's own checkpoint.
    Mtp,
    /// An EAGLE-3 head that was trained for the model: a folder or a hub id.
    Eagle3(PathBuf),
    /// A smaller model with the same tokens: a folder, a GGUF file or a hub id.
    Model(PathBuf),
    /// One of the last two, as its config says.
    Detect(PathBuf),
}

/// How the model is spread over devices and hosts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParallelSettings {
    /// Ranks over which each layer is split.
    pub tensor_parallel: usize,
    /// How many of those, which would hold copies of one KV head, share its positions instead.
    pub decode_context_parallel: usize,
    /// Slices into which a prompt's rows are cut. Each slice has as many ranks of its own as `tensor_parallel` says.
    pub prefill_context_parallel: usize,
    /// Stages into which each replica's layers are cut.
    pub pipeline_parallel: usize,
    /// How many layers each stage has. By default they are dealt evenly.
    pub stage_layers: Option<Vec<usize>>,
    /// Replicas, on all hosts together.
    pub data_parallel: usize,
    /// Deals whole experts to all ranks of all replicas.
    pub expert_parallel: bool,
    /// Turns each all-reduce into a reduce-scatter and an all-gather, with the norm between them.
    pub flashcomm: Switch,
    /// With [`Switch::Auto`], steps with more tokens than this use FlashComm.
    pub flashcomm_threshold: usize,
    /// The other hosts, if there are any.
    pub cluster: Option<Cluster>,
}

impl Default for ParallelSettings {
    fn default() -> Self {
        Self {
            tensor_parallel: 1,
            decode_context_parallel: 1,
            prefill_context_parallel: 1,
            pipeline_parallel: 1,
            stage_layers: None,
            data_parallel: 1,
            expert_parallel: false,
            flashcomm: Switch::Auto,
            flashcomm_threshold: 1000,
            cluster: None,
        }
    }
}

/// This host's place among several. The host with the first stage of replica 0 leads, and the others join it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cluster {
    /// The leader's host name or address. It listens there and nowhere else.
    pub address: String,
    /// The port of the control link.
    pub port: u16,
    /// This host's first replica.
    pub first_replica: usize,
    /// How many replicas this host runs.
    pub local_replicas: usize,
    /// This host's stages, if it has only a part of one replica. Every host must have equally many.
    pub stages: Option<Range<usize>>,
    /// Every host takes the requests for its own replicas, as behind a router. Otherwise the leader takes all.
    pub serves_own: bool,
    /// A secret that every host must know. Only a cluster on a loopback address may go without one.
    pub key: Option<Secret>,
    /// How long to wait for the other hosts to arrive.
    pub join_timeout: Duration,
    /// A host that is silent for this long is taken for dead.
    pub silence_timeout: Duration,
}

impl Cluster {
    /// The leader of a cluster at `address`, with one replica.
    pub fn new(address: impl Into<String>, port: u16) -> Self {
        Self {
            address: address.into(),
            port,
            first_replica: 0,
            local_replicas: 1,
            stages: None,
            serves_own: false,
            key: None,
            join_timeout: Duration::from_secs(600),
            silence_timeout: Duration::from_secs(30),
        }
    }

    /// Whether requests may be given to this host's engine.
    pub fn takes_requests(&self) -> bool {
        self.serves_own || self.first_replica == 0 && self.stages.as_ref().is_none_or(|stages| stages.start == 0)
    }
}
