//! Names the settings that do nothing with this model on this device, so that none is ignored in silence.
//!
//! Each of them bears only on speed or memory. A setting that would change results is refused where it is read.

use jumar_devices::{Capabilities, MemoryKind, Op, Processor, Program, Stream};

use crate::{ActivationType, CacheType, ExecutionMode, Settings, Switch, WeightLayout};

/// Logs a warning for each idle setting.
pub(crate) fn warn(settings: &Settings, device: &Capabilities, program: &Program) {
    for note in notes(settings, device, program) {
        tracing::warn!("{note}");
    }
}

fn notes(settings: &Settings, device: &Capabilities, program: &Program) -> Vec<String> {
    let mut review = Review { settings, device, program, defaults: Settings::default(), notes: Vec::new() };
    review.device();
    review.cache();
    review.steps();
    review.side_streams();
    review.ranks();
    review.notes
}

/// Holds the settings that differ from their defaults against the plans that came of them.
struct Review<'a> {
    settings: &'a Settings,
    device: &'a Capabilities,
    program: &'a Program,
    defaults: Settings,
    notes: Vec<String>,
}

impl Review<'_> {
    fn note(&mut self, is_idle: bool, flag: &str, reason: &str) {
        if is_idle {
            self.notes.push(format!("{flag} has no effect here: {reason}"));
        }
    }

    fn device(&mut self) {
        let device = &self.settings.device;
        if self.device.processor == Processor::Cpu {
            let is_narrow = matches!(device.activation_type, ActivationType::Float16 | ActivationType::BFloat16);
            self.note(is_narrow, "--dtype", "the CPU computes in float32");
            self.note(device.weight_layout != WeightLayout::Auto, "--weight-layout", "the CPU has a layout of its own");
            self.note(device.hccl_aiv == Switch::On, "--hccl-aiv on", "the model runs on the CPU");
            self.note(device.sampling != Switch::Auto, "--device-sampling", "the model runs on the CPU");
            self.note(device.decode_mask == Switch::On, "--decode-mask on", "the model runs on the CPU");
            self.note(device.cann_library.is_some(), "--cann-library", "the model runs on the CPU");
        } else {
            self.note(device.threads.is_some(), "--threads", "the model runs on an NPU");
            let reason = "an NPU's cache has the 16-bit type of its activations";
            self.note(self.settings.cache.dtype != CacheType::Auto, "--kv-cache-dtype", reason);
            self.note(std::env::var_os("JUMAR_SIMD").is_some(), "JUMAR_SIMD", "the model runs on an NPU");
        }
    }

    fn cache(&mut self) {
        let cache = &self.settings.cache;
        let has_share = cache.memory_utilization != self.defaults.cache.memory_utilization;
        let has_state = self.program.has_state();
        self.note(cache.snapshots.is_some() && !has_state, "--state-snapshots", "the model has no recurrent state");
        // A number of blocks leaves the slots to be sized by the memory.
        if cache.blocks.map_or(cache.bytes.is_some(), |_| !has_state) {
            self.note(has_share, "--gpu-memory-utilization", "the size of the KV cache is given");
        } else if self.device.memory == MemoryKind::Shared {
            self.note(has_share, "--gpu-memory-utilization", "on the CPU, --kv-cache-memory-bytes sizes the KV cache");
        }
        let has_both = cache.blocks.is_some() && cache.bytes.is_some();
        self.note(has_both, "--kv-cache-memory-bytes", "--num-gpu-blocks-override wins over it");
    }

    fn steps(&mut self) {
        let Settings { execution, scheduling, .. } = self.settings;
        let most = self.program.max_spans;
        let is_cut =
            scheduling.max_sequences > most && scheduling.max_sequences != self.defaults.scheduling.max_sequences;
        self.note(is_cut, &format!("--max-num-seqs above {most}"), "a step has no more tokens than that");
        let rows = self.program.max_extent.rows;
        let is_above = scheduling.max_chunk_tokens.is_some_and(|tokens| tokens >= rows);
        self.note(is_above, "--long-prefill-token-threshold", &format!("a step has at most {rows} tokens anyway"));

        let is_forced_eager = execution.mode != ExecutionMode::Eager && !self.device.records(self.program.spread.ranks);
        self.note(is_forced_eager, "--execution-mode", "with context parallelism, this NPU runs every step eagerly");

        let Some(buckets) = &execution.batch_buckets else { return };
        if execution.mode == ExecutionMode::Eager || is_forced_eager {
            self.note(true, "--batch-buckets", "eager execution records no step");
        } else if !self.device.fixed_shapes {
            self.note(buckets.len() > 1, "--batch-buckets below the largest", "the CPU pads no step to a bucket");
        }
        let is_cut = buckets.iter().any(|&bucket| bucket > most);
        self.note(is_cut, &format!("--batch-buckets above {most}"), "a step has no more sequences than that");
    }

    fn side_streams(&mut self) {
        let execution = &self.settings.execution;
        let is_unforked = execution.multi_stream == Switch::On && !self.uses(Stream::Alternate);
        self.note(is_unforked, "--multi-stream on", "the model has no norms of Q and K to run side by side");

        if self.uses(Stream::Prefetch) {
            return;
        }
        let reason = match execution.prefetch {
            _ if self.device.cache_bytes == 0 => "this device cannot prefetch",
            Switch::On => "every step has more tokens than --prefetch-max-tokens",
            Switch::Auto | Switch::Off => "no step prefetches; see --prefetch",
        };
        self.note(execution.prefetch == Switch::On, "--prefetch on", reason);
        self.note(execution.prefetch_bytes.is_some(), "--prefetch-bytes", reason);
        let has_limit = execution.prefetch_max_tokens != self.defaults.execution.prefetch_max_tokens;
        self.note(has_limit, "--prefetch-max-tokens", reason);
    }

    fn ranks(&mut self) {
        let parallel = &self.settings.parallel;
        let has_threshold = parallel.flashcomm_threshold != self.defaults.parallel.flashcomm_threshold;
        let shards = parallel.tensor_parallel * parallel.prefill_context_parallel;
        if shards == 1 {
            let reason = "it needs a --tensor-parallel-size above 1";
            self.note(parallel.flashcomm == Switch::On, "--flashcomm on", reason);
            self.note(has_threshold, "--flashcomm-threshold", reason);
            self.note(self.settings.device.hccl_aiv == Switch::On, "--hccl-aiv on", reason);
        } else if parallel.flashcomm != Switch::Auto {
            self.note(has_threshold, "--flashcomm-threshold", "only --flashcomm auto has a threshold");
        }

        let mut nodes = self.program.plans.iter().flat_map(|plan| &plan.nodes);
        if !nodes.any(|node| matches!(node.op, Op::Route { .. })) {
            self.note(parallel.expert_parallel, "--enable-expert-parallel", "the model has no experts");
        } else if shards * parallel.data_parallel == 1 {
            self.note(parallel.expert_parallel, "--enable-expert-parallel", "there is only one rank");
        }
    }

    fn uses(&self, stream: Stream) -> bool {
        self.program.plans.iter().flat_map(|plan| &plan.segments).any(|segment| segment.stream == stream)
    }
}
