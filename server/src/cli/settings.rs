//! The flags behind [`jumar::Settings`].

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};
use jumar::{
    ActivationType, CacheType, DeviceKind, ExecutionMode, SchedulingPolicy, Secret, Settings, Switch, WeightLayout,
};

use super::parallel::ParallelArgs;
use super::values::{self, CountOrAuto, SWITCH, count, name_of, one_of, set, size, timeout};

const DEVICES: &[(&str, DeviceKind)] = &[
    ("auto", DeviceKind::Auto),
    ("cpu", DeviceKind::Cpu),
    ("ascend", DeviceKind::Ascend),
    ("npu", DeviceKind::Ascend),
];
const DTYPES: &[(&str, ActivationType)] = &[
    ("auto", ActivationType::Auto),
    ("bfloat16", ActivationType::BFloat16),
    ("float16", ActivationType::Float16),
    ("half", ActivationType::Float16),
    ("float32", ActivationType::Float32),
    ("float", ActivationType::Float32),
];
const CACHE_TYPES: &[(&str, CacheType)] = &[
    ("auto", CacheType::Auto),
    ("float16", CacheType::Float16),
    ("int16", CacheType::Int16),
    ("int8", CacheType::Int8),
    ("int8_per_token_head", CacheType::Int8),
];
/// The names of a [`WeightLayout`].
pub const LAYOUTS: &[(&str, WeightLayout)] =
    &[("auto", WeightLayout::Auto), ("nd", WeightLayout::Nd), ("nz", WeightLayout::Nz)];
const POLICIES: &[(&str, SchedulingPolicy)] =
    &[("auto", SchedulingPolicy::Auto), ("fcfs", SchedulingPolicy::Fcfs), ("priority", SchedulingPolicy::Priority)];
/// The names of an [`ExecutionMode`].
pub const MODES: &[(&str, ExecutionMode)] =
    &[("eager", ExecutionMode::Eager), ("decode-only", ExecutionMode::DecodeOnly), ("full", ExecutionMode::Full)];

/// Where and how the model runs. A flag that is not given leaves its setting as it is.
#[derive(Args, Debug)]
pub struct SettingsArgs {
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    scheduling: SchedulingArgs,
    #[command(flatten)]
    execution: ExecutionArgs,
    #[command(flatten)]
    parallel: ParallelArgs,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Device")]
struct DeviceArgs {
    /// Where the model runs; auto takes an NPU if there is one
    #[arg(long, value_name = "KIND", value_parser = one_of(DEVICES), default_value = "auto")]
    device: DeviceKind,
    /// CPU workers over all ranks [default: the cores that affinity and the cgroup allow]
    #[arg(long, value_name = "N", value_parser = count)]
    threads: Option<usize>,
    /// A CANN folder, or one library with all its symbols [default: search the usual places]
    #[arg(long, value_name = "PATH")]
    cann_library: Option<PathBuf>,
    /// How an NPU stores its weights
    #[arg(long, value_name = "LAYOUT", value_parser = one_of(LAYOUTS))]
    weight_layout: Option<WeightLayout>,
    /// The type of the activations; an NPU has no float32, and the CPU has nothing else
    #[arg(long, value_name = "TYPE", value_parser = one_of(DTYPES), default_value = "auto")]
    dtype: ActivationType,
    /// Keep each rank's thread and memory on one NUMA node
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    cpu_binding: Option<Switch>,
    /// Run an NPU's tensor-parallel collectives on its vector cores; off leaves the mode to HCCL
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    hccl_aiv: Option<Switch>,
    /// Sample on the NPU, and not on the host; auto does so if it passes the self-check
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    device_sampling: Option<Switch>,
    /// Give an NPU's attention a mask in decode steps too, which is slower; auto does not
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    decode_mask: Option<Switch>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "KV cache")]
struct CacheArgs {
    /// The most tokens of a prompt and its reply [default: the model's limit, cut to what the cache holds]
    #[arg(long, value_name = "TOKENS", value_parser = values::count_or_auto)]
    max_model_len: Option<CountOrAuto>,
    /// Tokens in a block [default: the device's choice]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    block_size: Option<usize>,
    /// The type of the CPU's cache: auto, float16, int16, or int8, which halves it [default: auto]
    #[arg(long, value_name = "TYPE")]
    kv_cache_dtype: Option<String>,
    /// The share of an NPU's memory to fill, weights included [default: 0.9]
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", value_parser = values::share)]
    gpu_memory_utilization: Option<f64>,
    /// The size of the cache on each rank, such as 8G [default: from the free memory]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    kv_cache_memory_bytes: Option<usize>,
    /// The size of each replica's cache in blocks
    #[arg(long, value_name = "N", value_parser = count)]
    num_gpu_blocks_override: Option<usize>,
    /// Do not reuse the blocks of earlier prompts
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// The most snapshots of recurrent state in each replica's prefix cache [default: from the free memory]
    #[arg(long, value_name = "N", value_parser = size)]
    state_snapshots: Option<usize>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Scheduling")]
struct SchedulingArgs {
    /// The most sequences in a step [default: 256]
    #[arg(long, value_name = "N", value_parser = count)]
    max_num_seqs: Option<usize>,
    /// The most tokens in a step [default: the device's choice, cut by the time that its prefill takes]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    max_num_batched_tokens: Option<usize>,
    /// The most tokens of one prompt in a step, while there are other requests [default: 0, which sets no limit]
    #[arg(long, value_name = "TOKENS", value_parser = size)]
    long_prefill_token_threshold: Option<usize>,
    /// With auto, priority orders the queue; with priority, it also preempts; fcfs ignores it [default: auto]
    #[arg(long, value_name = "POLICY", value_parser = one_of(POLICIES))]
    scheduling_policy: Option<SchedulingPolicy>,
    /// Do not build the next step while this one runs
    #[arg(long)]
    no_async_scheduling: bool,
    /// Refuse requests with 429 if more than this many sequences would wait [default: 16384]
    #[arg(long, value_name = "N", value_parser = count)]
    max_num_queued_reqs: Option<usize>,
    /// Pause a request whose client has left this many tokens unread, and end it if the client stalls [default: 65536]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    max_buffered_tokens: Option<usize>,
    /// Fail a request whose grammar takes more processor time than this over one token [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    mask_timeout: Option<Duration>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Execution")]
struct ExecutionArgs {
    /// Which steps are fused and recorded [default: full]
    #[arg(long, value_name = "MODE", value_parser = one_of(MODES))]
    execution_mode: Option<ExecutionMode>,
    /// The same as --execution-mode eager
    #[arg(long)]
    enforce_eager: bool,
    /// The batch sizes for which decode steps are recorded
    #[arg(long, alias = "cudagraph-capture-sizes", value_name = "N", value_parser = count, num_args = 1.., value_delimiter = ',', action = ArgAction::Set)]
    batch_buckets: Option<Vec<usize>>,
    /// Use a second stream to norm K, and for a shared expert
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    multi_stream: Option<Switch>,
    /// Warm the next weights on a stream of their own in decode steps
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    prefetch: Option<Switch>,
    /// The most bytes that are warm at once [default: a share of the device's cache]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    prefetch_bytes: Option<usize>,
    /// Steps with more tokens do not prefetch [default: 500]
    #[arg(long, value_name = "TOKENS", value_parser = size)]
    prefetch_max_tokens: Option<usize>,
    /// Stop if a step takes longer [default: 120 on an NPU, 1800 on a CPU]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    step_timeout: Option<Duration>,
    /// Write a Chrome trace of the first steps, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl SettingsArgs {
    /// What `--data-parallel-rank` says.
    pub fn router_rank(&self) -> Option<usize> {
        self.parallel.hosts.data_parallel_rank
    }

    /// Writes the flags over `settings`, and adds to `notes` what the user should know of them.
    pub fn apply(&self, settings: &mut Settings, key: Option<Secret>, notes: &mut Vec<String>) -> Result<(), String> {
        let Self { device, cache, scheduling, execution, parallel } = self;

        settings.device.kind = device.device;
        settings.device.threads = device.threads;
        settings.device.cann_library.clone_from(&device.cann_library);
        settings.device.activation_type = device.dtype;
        set(&mut settings.device.weight_layout, device.weight_layout);
        set(&mut settings.device.cpu_binding, device.cpu_binding);
        set(&mut settings.device.hccl_aiv, device.hccl_aiv);
        set(&mut settings.device.sampling, device.device_sampling);
        set(&mut settings.device.decode_mask, device.decode_mask);

        if let Some(name) = &cache.kv_cache_dtype {
            // vLLM has many more, and its launch lines must start.
            match CACHE_TYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
                Some(&(_, dtype)) => settings.cache.dtype = dtype,
                None => notes.push(format!(
                    "--kv-cache-dtype {name:?} has no effect: the cache keeps 16 bits. On the CPU, int8 halves it"
                )),
            }
        }
        settings.cache.max_model_len = cache.max_model_len.and_then(|length| length.0);
        settings.cache.block_size = cache.block_size;
        settings.cache.blocks = cache.num_gpu_blocks_override;
        settings.cache.prefix_caching = !cache.no_enable_prefix_caching;
        settings.cache.snapshots = cache.state_snapshots;
        set(&mut settings.cache.bytes, cache.kv_cache_memory_bytes.map(Some));
        set(&mut settings.cache.memory_utilization, cache.gpu_memory_utilization);

        settings.scheduling.max_step_tokens = scheduling.max_num_batched_tokens;
        settings.scheduling.max_chunk_tokens = scheduling.long_prefill_token_threshold.filter(|&tokens| tokens > 0);
        settings.scheduling.asynchronous = !scheduling.no_async_scheduling;
        set(&mut settings.scheduling.max_sequences, scheduling.max_num_seqs);
        set(&mut settings.scheduling.policy, scheduling.scheduling_policy);
        set(&mut settings.scheduling.mask_timeout, scheduling.mask_timeout);
        set(&mut settings.scheduling.max_waiting, scheduling.max_num_queued_reqs);
        set(&mut settings.scheduling.max_buffered_tokens, scheduling.max_buffered_tokens);

        let eager = execution.enforce_eager.then_some(ExecutionMode::Eager);
        if eager.is_some() && execution.execution_mode.is_some_and(|mode| mode != ExecutionMode::Eager) {
            return Err("--enforce-eager contradicts --execution-mode; leave one of them out".to_owned());
        }
        settings.execution.step_timeout = execution.step_timeout;
        settings.execution.trace.clone_from(&execution.trace);
        set(&mut settings.execution.mode, eager.or(execution.execution_mode));
        set(&mut settings.execution.batch_buckets, execution.batch_buckets.clone().map(Some));
        set(&mut settings.execution.multi_stream, execution.multi_stream);
        set(&mut settings.execution.prefetch, execution.prefetch);
        set(&mut settings.execution.prefetch_bytes, execution.prefetch_bytes.map(Some));
        set(&mut settings.execution.prefetch_max_tokens, execution.prefetch_max_tokens);

        parallel.apply(&mut settings.parallel, key, notes)
    }
}

/// The settings that shape speed, as they stand after every flag and variable.
pub fn summary(settings: &Settings) -> String {
    let Settings { device, execution, cache, scheduling, parallel, .. } = settings;
    let on = |on| if on { "on" } else { "off" };
    let or_auto = |count: Option<usize>| count.map_or_else(|| "auto".to_owned(), |count| count.to_string());
    [
        format!("device {}", name_of(DEVICES, &device.kind)),
        format!("tp {} x pp {} x dp {}", parallel.tensor_parallel, parallel.pipeline_parallel, parallel.data_parallel),
        format!("expert parallelism {}", on(parallel.expert_parallel)),
        format!("execution {}", name_of(MODES, &execution.mode)),
        format!("context {}", or_auto(cache.max_model_len)),
        format!("block size {}", or_auto(cache.block_size)),
        format!("NPU memory share {}", cache.memory_utilization),
        format!("sequences a step {}", scheduling.max_sequences),
        format!("tokens a step {}", or_auto(scheduling.max_step_tokens)),
        format!("scheduling policy {}", name_of(POLICIES, &scheduling.policy)),
        format!("prefix caching {}", on(cache.prefix_caching)),
        format!("async scheduling {}", on(scheduling.asynchronous)),
    ]
    .join(", ")
}
