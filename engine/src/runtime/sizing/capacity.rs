//! What the sizing came to, and how the log tells of it.

use jumar_actors::blocks::{Slots, TierSize};
use jumar_devices::{Backend, Footprint, Program};

use super::{Pools, StateDemand, bytes, max_model_len, shelf_bytes};
use crate::{ParallelSettings, Result, Settings};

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
    /// Of each replica.
    pub(crate) slots: Slots,
    /// The rows of each replica's shelf; zero if it sees no pictures.
    pub(crate) picture_room: usize,
    /// Of each replica, if the prefix cache has a second one.
    pub(crate) tier: Option<TierSize>,
    /// Those to which this host's requests can go.
    pub(crate) replicas: usize,
    /// The model's own limit.
    context: usize,
}

impl Capacity {
    pub(in crate::runtime) fn new(
        backend: &dyn Backend,
        settings: &Settings,
        block_size: usize,
        Pools { blocks, slots, pictures: picture_room }: Pools,
        context: usize,
        replicas: usize,
    ) -> Result<Self> {
        let max_model_len = max_model_len(settings, block_size, blocks, context)?;
        Ok(Self {
            device: backend.describe(),
            tier: None,
            max_model_len,
            block_size,
            blocks,
            slots,
            picture_room,
            replicas,
            context,
        })
    }

    /// Logs the devices, and what was asked for and cannot be had. `whole` is a program with all layers.
    pub(in crate::runtime) fn log(&self, whole: &Program, settings: &Settings, footprint: &dyn Footprint) {
        let Self { device, max_model_len, slots, context, .. } = self;
        if layout(&settings.parallel) == layout(&ParallelSettings::default()) {
            tracing::info!("Device: {device}");
        } else {
            tracing::info!("Device: {device}; {}", layout(&settings.parallel));
        }
        let states = StateDemand::new(settings, whole, footprint);
        for shortfall in states.shortfalls(*slots) {
            tracing::warn!("{shortfall}");
        }
        if settings.cache.max_model_len.is_none() && max_model_len < context {
            tracing::warn!(
                "The context is cut from the model's {context} tokens to {max_model_len}, to fit the KV pool"
            );
        }
    }

    /// Logs the memory of the ranks that run `program`, who are known by `whose`.
    pub(in crate::runtime) fn log_memory(
        &self,
        whose: &str,
        weights: usize,
        program: &Program,
        settings: &Settings,
        footprint: &dyn Footprint,
    ) {
        let Self { block_size, blocks, slots, .. } = self;
        tracing::info!(
            "Memory{whose}: weights {}, activations up to {}, KV pool {} ({blocks} blocks of {block_size} tokens)",
            bytes(weights),
            bytes(program.arena_bytes()),
            bytes(footprint.cache_bytes(program, blocks * block_size)),
        );
        if let Some(tower) = &program.tower {
            let room = self.picture_room;
            tracing::info!("Pictures{whose}: up to {} for {room} tokens", bytes(shelf_bytes(program, room, footprint)));
            if room < tower.room.min(self.max_model_len) {
                tracing::warn!("To fit the memory, a picture has at most {room} tokens, and not {}", tower.room);
            }
        }
        if let Some(description) = StateDemand::new(settings, program, footprint).describe(*slots) {
            tracing::info!("Recurrent state{whose}: {description}");
        }
    }
}

/// The sizes of the grid of ranks, in words.
pub(crate) fn layout(parallel: &ParallelSettings) -> String {
    let others = [
        ("decode context", parallel.decode_context_parallel),
        ("prefill context", parallel.prefill_context_parallel),
        ("pipeline", parallel.pipeline_parallel),
    ];
    let others = others.into_iter().filter(|&(_, size)| size > 1);
    let others: String = others.map(|(kind, size)| format!(", {kind} parallel {size}")).collect();
    format!("tensor parallel {}{others}, data parallel {}", parallel.tensor_parallel, parallel.data_parallel)
}
