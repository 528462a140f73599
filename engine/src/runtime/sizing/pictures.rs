//! How much of a device's memory pictures may have. They take only what text can spare.

use jumar_devices::{Capabilities, Footprint, Grid, Memory, MemoryKind, Program};

use super::{block_size, estimate, max_model_len};
use crate::Settings;

/// The shelf takes at most one part in so many of what is left when one sequence has its room.
const PARTS: usize = 4;
/// A shelf is of no use if it cannot take a picture of so many tokens, which is 512 by 512 pixels.
const LEAST_TOKENS: usize = 256;
/// What CANN takes for itself is known only after loading, and is less than one part in so many of an NPU.
const UNKNOWN_PARTS: usize = 32;

pub(crate) const NO_ROOM_FOR_TOWER: &str = "The vision tower is left out, as the memory has no room for it; to see \
    pictures, lower --max-model-len, or make room with --gpu-memory-utilization, --quantization or \
    --tensor-parallel-size";

/// The rows that the shelf is to have, out of so many `spare` bytes, if a sequence has at most `length` tokens.
pub(super) fn room(program: &Program, length: usize, spare: usize, device: &Capabilities) -> usize {
    let Some(tower) = &program.tower else { return 0 };
    // Beside the largest picture, smaller ones can fill a step.
    let wanted = (tower.room.min(length) + program.max_extent.rows).next_multiple_of(Grid::ALIGNMENT);
    let affordable = spare / PARTS / device.footprint.shelf_bytes(tower);
    wanted.min(affordable / Grid::ALIGNMENT * Grid::ALIGNMENT)
}

/// What a shelf of so many rows takes.
pub(crate) fn shelf_bytes(program: &Program, room: usize, device: &dyn Footprint) -> usize {
    program.tower.as_ref().map_or(0, |tower| room * device.shelf_bytes(tower))
}

/// Whether a rank's `weights`, its tower's included, leave room for the settings and for pictures in `memory`.
pub(crate) fn affords_tower(
    settings: &Settings,
    program: &Program,
    (weights, context): (usize, usize),
    mut memory: Memory,
    device: &Capabilities,
) -> bool {
    let Some(tower) = &program.tower else { return true };
    if device.memory == MemoryKind::Dedicated {
        memory.free = memory.free.saturating_sub(memory.total / UNKNOWN_PARTS);
    }
    let block_size = block_size(settings, device, program);
    let least = LEAST_TOKENS.min(tower.room).min(settings.cache.max_model_len.unwrap_or(context));
    estimate(settings, program, (weights, context), block_size, memory, device).is_ok_and(|pools| {
        pools.pictures >= least && max_model_len(settings, block_size, pools.blocks, context).is_ok()
    })
}
