//! How much the prefix cache's second tier holds.

use jumar_actors::blocks::TierSize;
use jumar_devices::{Footprint, Store, host};

use super::bytes;
use crate::{Error, Result, Settings};

/// About what the tier spends on knowing a page. A model without attention has blocks that take nothing else.
const ENTRY_BYTES: usize = 256;

/// Each replica's tier, for a whole model with these stores.
pub(crate) fn tier_size(
    settings: &Settings,
    stores: &[Store],
    block_size: usize,
    device: &dyn Footprint,
) -> Option<TierSize> {
    let block_bytes = block_size * device.token_bytes(stores) + ENTRY_BYTES;
    Some(TierSize { bytes: settings.cache.host_bytes?, block_bytes, slot_bytes: device.slot_bytes(stores) })
}

/// In words, beside a pool of `blocks` on the devices.
pub(crate) fn describe_tier(size: TierSize, block_size: usize, blocks: usize) -> String {
    let pages = size.bytes / size.block_bytes;
    let mut text =
        format!("{} of host memory for each replica, which holds {} tokens", bytes(size.bytes), pages * block_size);
    if size.slot_bytes > 0 {
        text += &format!(", less {} for each snapshot", size.slot_bytes.div_ceil(size.block_bytes) * block_size);
    }
    if pages <= blocks {
        text += ". That gains little, since it copies the KV pool and is no larger; raise --kv-offloading-size";
    }
    text
}

/// Refuses tiers that this host could never fill. They take their memory only as they grow, so nothing else would tell.
pub(crate) fn check_tiers(settings: &Settings, local_replicas: usize) -> Result<()> {
    let Some(asked) = settings.cache.host_bytes.map(|each| each.saturating_mul(local_replicas)) else { return Ok(()) };
    let memory = host::memory()?;
    let claim = format!("--kv-offloading-size asks for {} on this host", bytes(asked));
    if asked > memory.total {
        return Err(Error::Startup(format!("{claim}, which has {} of memory; lower it", bytes(memory.total))));
    }
    if asked > memory.free {
        tracing::warn!("{claim}, and only {} is free now", bytes(memory.free));
    }
    Ok(())
}
