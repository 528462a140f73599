//! Shares out a device's memory: what the weights take, and from the rest the KV pool and the context.

use indicatif::HumanBytes;
use jumar_devices::{Backend, Capabilities, Encoding, Footprint, Memory, MemoryKind, Program, Tensor, Weight};

use crate::{CacheSettings, Error, Result, Settings};

/// The pool's default share of a host's free memory. Other programs and the page cache need the rest.
const HOST_SHARE: f64 = 0.4;
/// Its share at the most, when a context length that the user set needs more.
const HOST_LIMIT: f64 = 0.9;

/// What the engine settled on at its start.
#[derive(Clone, Debug)]
pub(crate) struct Capacity {
    /// The device, in a few words.
    pub(crate) device: String,
    /// The most tokens of a prompt and its reply.
    pub(crate) max_model_len: usize,
    pub(crate) block_size: usize,
    /// In each replica's pool.
    pub(crate) blocks: usize,
    pub(crate) replicas: usize,
    /// The model's own limit.
    context: usize,
}

impl Capacity {
    pub(super) fn new(
        backend: &dyn Backend,
        settings: &Settings,
        block_size: usize,
        blocks: usize,
        context: usize,
    ) -> Result<Self> {
        let max_model_len = max_model_len(settings, block_size, blocks, context)?;
        let replicas = settings.parallel.data_parallel;
        Ok(Self { device: backend.describe(), max_model_len, block_size, blocks, replicas, context })
    }

    pub(super) fn log(&self, weights: HumanBytes, program: &Program, settings: &Settings, footprint: &dyn Footprint) {
        let Self { device, max_model_len, block_size, blocks, replicas, context } = self;
        let shards = settings.parallel.tensor_parallel;
        let tokens = blocks * block_size;
        let (ranks, each) = match shards * replicas {
            1 => (String::new(), ""),
            _ => (format!("; tensor parallel {shards}, data parallel {replicas}"), " per rank"),
        };
        tracing::info!("Device: {device}{ranks}");
        tracing::info!(
            "Memory{each}: weights {weights}, activations up to {}, KV pool {} ({blocks} blocks of {block_size} tokens)",
            bytes(program.arena_bytes()),
            bytes(tokens * footprint.token_bytes(&program.stores)),
        );
        if settings.cache.max_model_len.is_none() && max_model_len < context {
            tracing::warn!(
                "The context is cut from the model's {context} tokens to {max_model_len}, to fit the KV pool"
            );
        }
    }
}

/// Refuses cache settings that cannot work, before the model is loaded.
pub(super) fn check(settings: &Settings, context: usize) -> Result<()> {
    let CacheSettings { max_model_len, block_size, memory_utilization, .. } = settings.cache;
    let fault = match max_model_len {
        Some(length) if length > context => format!(
            "--max-model-len {length} is more than the model's context of {context} tokens; lower it, or extend the \
             model's rope with --hf-overrides"
        ),
        Some(length @ 0..2) => format!("--max-model-len {length} leaves no room for a prompt and a reply"),
        _ if block_size.is_some_and(|size| !(1..=1 << 16).contains(&size)) => {
            "--block-size must be between 1 and 65536".to_owned()
        }
        _ if !(memory_utilization > 0.0 && memory_utilization <= 1.0) => {
            format!("--gpu-memory-utilization {memory_utilization} must be above 0 and at most 1")
        }
        _ => return Ok(()),
    };
    Err(Error::Startup(fault))
}

/// About what a weight takes on a device, given how each of its parts is encoded.
pub(crate) fn weight_bytes(
    weight: &Weight,
    device: &Capabilities,
    encoding: impl Fn(&Tensor) -> Result<Encoding>,
) -> Result<usize> {
    weight.parts.iter().map(|part| Ok(part.rows.len() * device.footprint.row_bytes(part, encoding(part)?))).sum()
}

/// Refuses a model that cannot fit, before it is loaded.
pub(crate) fn check_fit(weights: usize, program: &Program, memory: Memory, device: &Capabilities) -> Result<()> {
    let (needed, way_out) = match device.memory {
        MemoryKind::Shared => {
            (weights, "load it in fewer bits with --quantization w8a8 or w4a8, or take a smaller model")
        }
        MemoryKind::Dedicated => (
            weights + program.arena_bytes(),
            "raise --tensor-parallel-size, lower --max-num-batched-tokens, or use --quantization w8a8",
        ),
    };
    if needed <= memory.free {
        return Ok(());
    }
    Err(Error::Startup(format!(
        "the model needs {} of memory, but only {} is free; {way_out}",
        bytes(needed),
        bytes(memory.free)
    )))
}

/// How many blocks this rank's pool can have, once its weights and its arena are in place.
pub(crate) fn blocks(
    settings: &Settings,
    program: &Program,
    block_size: usize,
    context: usize,
    memory: Memory,
    device: &Capabilities,
) -> Result<usize> {
    let cache = &settings.cache;
    let block_bytes = device.footprint.token_bytes(&program.stores) * block_size;
    let share = |share: f64, bytes: usize| (share * bytes as f64) as usize;
    // Devices number the slots in 32 bits, with some to spare for padding rows.
    let addressable = (1 << 30) / block_size;
    if let Some(blocks) = cache.blocks.or(cache.bytes.map(|bytes| bytes / block_bytes)) {
        let flag = if cache.blocks.is_some() { "--num-gpu-blocks-override" } else { "--kv-cache-memory-bytes" };
        if blocks.saturating_mul(block_bytes) > memory.free {
            return Err(Error::Startup(format!(
                "{flag} asks for a KV pool of {}, but only {} of memory is free beside the model; lower it",
                bytes(blocks.saturating_mul(block_bytes)),
                bytes(memory.free)
            )));
        }
        return Ok(blocks.min(addressable));
    }
    if device.memory == MemoryKind::Dedicated {
        let allowed = share(cache.memory_utilization, memory.total).saturating_sub(memory.total - memory.free);
        return Ok((allowed / block_bytes).min(addressable));
    }
    let one_sequence = cache.max_model_len.unwrap_or(context).div_ceil(block_size);
    let required = if cache.max_model_len.is_some() { one_sequence } else { 0 };
    let usual = share(HOST_SHARE, memory.free) / block_bytes;
    let affordable = usual.max(required).min(share(HOST_LIMIT, memory.free) / block_bytes);
    // Twice what a full batch can hold leaves as much again for cached prefixes.
    Ok(affordable.min(one_sequence.saturating_mul(2 * program.max_spans)).min(addressable))
}

/// A context length that the user set must fit the pool. Otherwise the model's own shrinks to fit.
pub(crate) fn max_model_len(settings: &Settings, block_size: usize, blocks: usize, context: usize) -> Result<usize> {
    let tokens = blocks * block_size;
    let length = settings.cache.max_model_len.unwrap_or(context.min(tokens));
    if length > tokens || tokens < 2 {
        return Err(Error::Startup(format!(
            "the KV pool holds {tokens} tokens ({blocks} blocks of {block_size}), too few for a sequence of {}; \
             lower --max-model-len, or make room with --gpu-memory-utilization, --kv-cache-memory-bytes, \
             --num-gpu-blocks-override, --quantization or --tensor-parallel-size",
            settings.cache.max_model_len.unwrap_or(context)
        )));
    }
    Ok(length)
}

pub(crate) fn bytes(count: usize) -> HumanBytes {
    HumanBytes(count as u64)
}
