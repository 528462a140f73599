//! Shares out a device's memory: what the weights take, and from the rest the KV pool, the slots of recurrent state and
//! the context.

mod capacity;
mod pictures;
mod states;
mod tier;

use indicatif::HumanBytes;
use jumar_actors::blocks::Slots;
use jumar_devices::{Capabilities, Encoding, Footprint, Memory, MemoryKind, Program, Tensor, Weight};
use serde::{Deserialize, Serialize};

pub(crate) use self::capacity::{Capacity, layout};
pub(crate) use self::pictures::{NO_ROOM_FOR_TOWER, affords_tower, shelf_bytes};
pub(crate) use self::states::StateDemand;
pub(crate) use self::tier::{check_tiers, describe_tier, tier_size};
use crate::{CacheSettings, Error, Result, Settings, Switch};

/// The pool's default share of a host's free memory. Other programs and the page cache need the rest.
const HOST_SHARE: f64 = 0.4;
/// Its share at the most, when a context length that the user set needs more.
const HOST_LIMIT: f64 = 0.9;

/// What a replica keeps of its sequences.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Pools {
    pub(crate) blocks: usize,
    pub(crate) slots: Slots,
    /// Rows of the shelf.
    pub(crate) pictures: usize,
}

impl Pools {
    /// What two ranks both have room for. A stage without recurrent state or a shelf sets no bound on them.
    pub(crate) fn common(self, other: Self) -> Self {
        let fewer =
            |a: Slots, b: Slots| Slots { working: a.working.min(b.working), snapshots: a.snapshots.min(b.snapshots) };
        let slots = [self.slots, other.slots].into_iter().filter(|slots| slots.working > 0).reduce(fewer);
        Self {
            blocks: self.blocks.min(other.blocks),
            slots: slots.unwrap_or_default(),
            pictures: [self.pictures, other.pictures].into_iter().filter(|&rows| rows > 0).min().unwrap_or(0),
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

/// The tokens of a block of the pool, for a program with all layers. As in vLLM, the setting counts one rank's.
pub(crate) fn block_size(settings: &Settings, device: &Capabilities, whole: &Program) -> usize {
    settings.cache.block_size.unwrap_or(device.block_size_for(&whole.stores)) * whole.spread.ranks
}

/// About what a weight takes on a device, given how each of its parts is encoded.
pub(crate) fn weight_bytes(
    weight: &Weight,
    device: &Capabilities,
    encoding: impl Fn(&Tensor) -> Result<Encoding>,
) -> Result<usize> {
    let encodings = weight.parts.iter().map(encoding).collect::<Result<Vec<_>>>()?;
    Ok(device.footprint.weight_bytes(weight, &encodings))
}

/// Refuses a model that cannot fit, before it is loaded.
pub(crate) fn check_fit(weights: usize, program: &Program, memory: Memory, device: &Capabilities) -> Result<()> {
    let (needed, way_out) = match device.memory {
        MemoryKind::Shared => {
            (weights, "load it in fewer bits with --quantization w8a8 or w4a8, or take a smaller model")
        }
        MemoryKind::Dedicated => (
            weights + program.arena_bytes() + device.footprint.scratch_bytes(program),
            "raise --tensor-parallel-size or --pipeline-parallel-size, lower --max-num-batched-tokens, or use --quantization w8a8",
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

/// What sampling takes on a stage's first rank. The other ranks' pools are no larger than that one's.
pub(crate) fn sampler_bytes(settings: &Settings, program: &Program, footprint: &dyn Footprint) -> usize {
    if settings.device.sampling == Switch::Off { 0 } else { footprint.sampler_bytes(program) }
}

/// What a rank's pools will have, once `weights` of that size have been loaded into `memory` as it is now.
pub(crate) fn estimate(
    settings: &Settings,
    program: &Program,
    (weights, context): (usize, usize),
    block_size: usize,
    memory: Memory,
    device: &Capabilities,
) -> Result<Pools> {
    check_fit(weights, program, memory, device)?;
    let scratch = device.footprint.scratch_bytes(program) + sampler_bytes(settings, program, device.footprint);
    let taken = weights + program.arena_bytes() + scratch;
    pools(settings, program, block_size, context, Memory { free: memory.free.saturating_sub(taken), ..memory }, device)
}

/// What this rank's pools can have, once its weights and its arena are in place.
pub(crate) fn pools(
    settings: &Settings,
    program: &Program,
    block_size: usize,
    context: usize,
    memory: Memory,
    device: &Capabilities,
) -> Result<Pools> {
    let cache = &settings.cache;
    let block_bytes = device.footprint.cache_bytes(program, block_size);
    let states = StateDemand::new(settings, program, device.footprint);
    let one_sequence = cache.max_model_len.unwrap_or(context).div_ceil(block_size);
    let required_blocks = cache.blocks.or(cache.max_model_len.map(|_| one_sequence)).unwrap_or(0);
    let required = required_blocks.saturating_mul(block_bytes);

    let share = |share: f64, bytes: usize| (share * bytes as f64) as usize;
    let mut budget = match (cache.bytes.filter(|_| cache.blocks.is_none()), device.memory) {
        (Some(bytes), _) => bytes,
        (None, MemoryKind::Dedicated) => {
            share(cache.memory_utilization, memory.total).saturating_sub(memory.total - memory.free)
        }
        (None, MemoryKind::Shared) => {
            let least = required.saturating_add(states.least_bytes());
            share(HOST_SHARE, memory.free).max(least).min(share(HOST_LIMIT, memory.free))
        }
    };
    states.check_fit(budget)?;
    // The shelf comes out of the budget if that is all of a device's memory, and else out of what the budget leaves.
    let is_all = device.memory == MemoryKind::Dedicated && cache.bytes.is_none_or(|_| cache.blocks.is_some());
    let spare = if is_all {
        budget.saturating_sub(required.saturating_add(states.least_bytes()))
    } else {
        memory.free.saturating_sub(budget.max(required))
    };
    let pictures = pictures::room(program, cache.max_model_len.unwrap_or(context), spare, device);
    if is_all {
        budget -= shelf_bytes(program, pictures, device.footprint);
    }
    let slots = states.slots(budget, required);
    let state_bytes = slots.total() * states.slot_bytes;
    // Blocks take no memory on a stage without attention, so the other stages decide how many there are.
    let affordable = (budget - state_bytes).checked_div(block_bytes).unwrap_or(usize::MAX);
    let mut blocks = cache.blocks.unwrap_or(affordable);

    if cache.blocks.is_some() || cache.bytes.is_some() {
        let flag = if cache.blocks.is_some() { "--num-gpu-blocks-override" } else { "--kv-cache-memory-bytes" };
        let asked = blocks.saturating_mul(block_bytes).saturating_add(state_bytes);
        if asked > memory.free {
            return Err(Error::Startup(format!(
                "{flag} asks for a KV pool of {}, but only {} of memory is free beside the model; lower it",
                bytes(asked),
                bytes(memory.free)
            )));
        }
    } else if device.memory == MemoryKind::Shared {
        // Twice what a full batch can hold leaves as much again for cached prefixes.
        blocks = blocks.min(one_sequence.saturating_mul(2 * program.max_spans));
    }
    // Devices number the tokens of the pool in 32 bits, with some to spare for padding rows.
    Ok(Pools { blocks: blocks.min((1 << 30) / block_size), slots, pictures })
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
