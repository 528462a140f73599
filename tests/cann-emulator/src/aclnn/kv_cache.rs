//! Writing to the paged KV cache on A2, A3 and 950.

use super::prelude::*;

second_phase!(aclnnScatterPaKvCache);

/// Plans storing each token's keys and values at its slot. Slots are distinct, and not negative.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnScatterPaKvCacheGetWorkspaceSize(
    key: Handle,
    key_cache: Handle,
    slots: Handle,
    value: Handle,
    value_cache: Handle,
    compress_lens: Handle,
    compress_offsets: Handle,
    seq_lens: Handle,
    cache_mode: Text,
    scatter_mode: Text,
    strides: Handle,
    offsets: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnScatterPaKvCacheGetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        call.absent(&[
            ("compressLens", compress_lens),
            ("compressSeqOffset", compress_offsets),
            ("seqLens", seq_lens),
        ])?;
        check!(cache_mode.get().is_none_or(|mode| mode == "Norm"), "only cacheMode \"Norm\" is emulated");
        check!(scatter_mode.get().is_none_or(|mode| mode == "None"), "only scatterMode \"None\" is emulated");
        check!(optional_integers("strides", strides)?.is_none_or(|given| given == [1, 1]), "strides must be [1, 1]");
        check!(optional_integers("offsets", offsets)?.is_none_or(|given| given == [0, 0]), "offsets must be [0, 0]");
        let key = call.input("key", key, FLOATS)?.contiguous()?;
        let value = call.input("value", value, &[key.dtype])?.contiguous()?.shaped(&key.dims)?;
        let key_cache = call.output("keyCacheRef", key_cache, &[key.dtype])?.contiguous()?;
        let [tokens, heads, head_size] = key.shape()?;
        let [blocks, block_size, ..] = key_cache.shape::<4>()?;
        let key_cache = key_cache.shaped(&[blocks, block_size, heads, head_size])?;
        let value_cache = call.output_like("valueCacheRef", value_cache, &key_cache)?.contiguous()?;
        let slots = call.input("slotMapping", slots, INDICES)?.shaped(&[tokens])?;
        let pools = [key_cache.clone(), value_cache.clone()];
        let written = blocks_written(slots.clone(), block_size);
        let planned = call.kernel(move |memory| {
            let row_bytes = heads * head_size * key.dtype.size();
            let mut taken = std::collections::BTreeSet::new();
            for (token, slot) in memory.integers(&slots).into_iter().enumerate() {
                let slot = slots.index_below(slot, blocks * block_size)?;
                require!(taken.insert(slot), CORE_FAULT, "slotMapping holds {slot} twice");
                for (rows, cache) in [(&key, &key_cache), (&value, &value_cache)] {
                    memory.write(cache, slot * row_bytes, &memory.raw(rows)[token * row_bytes..][..row_bytes]);
                }
            }
            Ok(())
        });
        planned?.within_rows(&pools, written)
    })
}

/// The blocks in which `slots` lie.
pub(crate) fn blocks_written(slots: Operand, block_size: usize) -> impl Fn(&Memory) -> Vec<i64> {
    move |memory| memory.integers(&slots).into_iter().map(|slot| slot.div_euclid(block_size as i64)).collect()
}

/// The blocks that hold sequences of these `lengths`.
pub(crate) fn blocks_read(memory: &Memory, table: &Operand, block_size: usize, lengths: &[usize]) -> Vec<i64> {
    let blocks = memory.integers(table);
    let rows = blocks.chunks(table.width().max(1)).zip(lengths);
    rows.flat_map(|(row, length)| row.iter().copied().take(length.div_ceil(block_size))).collect()
}
