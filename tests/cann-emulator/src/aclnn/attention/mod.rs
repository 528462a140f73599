//! Fused attention in the TND layout, paged or not: V3 and V4 on A2 and A3, V5 on 950.
//!
//! Its lengths are host arrays, so a graph replays with those of the capture until its task group is updated.

mod limits;

use std::ops::Range;

use self::limits::Version;
use super::descriptor::{only, sizes};
use super::prelude::*;
use crate::math::attention::Heads;

second_phase!(aclnnFusedInferAttentionScoreV3, aclnnFusedInferAttentionScoreV4, aclnnFusedInferAttentionScoreV5);

const MAX_SEQUENCES: usize = 4096;
const MASK_SIDE: usize = 2048;
/// The workspace grows with the longest context, so that one sized for the lengths of a capture is too small later.
const SCRATCH_PER_KEY: usize = 16;

/// The arguments that the versions share and the emulator uses.
struct Arguments {
    version: Version,
    query: Handle,
    key: Handle,
    value: Handle,
    mask: Handle,
    query_lengths: Handle,
    kv_lengths: Handle,
    block_table: Handle,
    heads: i64,
    scale: f64,
    layout: Text,
    kv_heads: i64,
    sparse_mode: i64,
    inner_precise: i64,
    block_size: i64,
    out: Handle,
    /// `softmaxLse`, if its flag is set.
    totals: Option<Handle>,
}

struct Attention {
    heads: Heads,
    query: Operand,
    key: Operand,
    value: Operand,
    /// Present if attention is causal.
    mask: Option<Operand>,
    /// The block table and the block size.
    pages: Option<(Operand, usize)>,
    /// Each sequence's query rows, and its keys: positions if paged, and rows otherwise.
    sequences: Vec<(Range<usize>, Range<usize>)>,
    out: Operand,
    totals: Option<Operand>,
}

/// The ranges between running totals, which must end at `total`.
fn ranges(name: &str, totals: &[usize], total: usize) -> Result<Vec<Range<usize>>> {
    require!(
        totals.is_sorted() && totals.last() == Some(&total),
        TILING,
        "{name} {totals:?} must be running totals that end at {total}"
    );
    Ok([0].iter().chain(totals).zip(totals).map(|(&start, &end)| start..end).collect())
}

impl Arguments {
    fn heads(&self, query: &Operand) -> Result<Heads> {
        let [_, heads, size] = query.shape()?;
        let kv = if self.kv_heads == 0 { self.heads } else { self.kv_heads };
        check!(self.heads == heads as i64, "numHeads is {}, but query is {:?}", self.heads, query.dims);
        check!(kv > 0 && self.heads % kv == 0 && self.heads / kv <= 64, "{heads} heads cannot share {kv} KV heads");
        Ok(Heads { query: heads, kv: kv as usize, size, scale: self.scale as f32 })
    }

    /// With `any_length`, this only sizes the workspace, and the lengths' values are ignored.
    fn plan(&self, call: &mut Call, any_length: bool) -> Result<Planned> {
        let layout = self.layout.get();
        check!(layout.as_deref() == Some("TND"), "inputLayout is {layout:?}; only \"TND\" is emulated");
        check!((0..=3).contains(&self.inner_precise), "innerPrecise is {}", self.inner_precise);
        let query = call.input("query", self.query, HALVES)?.contiguous()?;
        let heads = self.heads(&query)?;
        self.check_limits(call.release, &query, heads)?;
        // The source rewrites only the descriptors of caches in 4 bits.
        call.leave_descriptors();
        let key = call.input("key", only("key", self.key)?, &[query.dtype])?.contiguous()?;
        let value = call.input("value", only("value", self.value)?, &[query.dtype])?.contiguous()?.shaped(&key.dims)?;
        let out = call.output_like("attentionOut", self.out, &query)?.contiguous()?;
        let log_sums =
            |handle| call.output("softmaxLse", handle, &[F32])?.contiguous()?.shaped(&[query.dims[0], heads.query, 1]);
        let log_sums = self.totals.map(log_sums).transpose()?;
        let mask = call.optional("attenMask", self.mask, &[I8, U8, Bool], &[MASK_SIDE; 2])?;
        let mask = mask.map(Operand::contiguous).transpose()?;
        let paired = self.sparse_mode == if mask.is_some() { 3 } else { 0 };
        require!(paired, TILING, "TND takes sparseMode 3 with a mask, or 0 without one");

        let lengths = |name, handle| sizes(name, &integers(name, handle)?);
        let totals = lengths("actualSeqLengths", self.query_lengths)?;
        let kv_lengths = lengths("actualSeqLengthsKv", self.kv_lengths)?;
        let batch = totals.len();
        require!((1..=MAX_SEQUENCES).contains(&batch), TILING, "{batch} sequences are outside 1..={MAX_SEQUENCES}");
        require!(kv_lengths.len() == batch, TILING, "there are {batch} query lengths but {} of KV", kv_lengths.len());
        let pages = self.pages(call, &key, heads, batch)?;
        let capacity = pages.as_ref().map_or(key.dims[0], |(table, block_size)| table.width() * block_size);
        if any_length {
            call.needs_scratch(SCRATCH_PER_KEY * capacity);
            return call.kernel(|_| Ok(()));
        }

        let keys = match pages {
            Some(_) => kv_lengths.iter().map(|&length| 0..length).collect(),
            None => ranges("actualSeqLengthsKv", &kv_lengths, capacity)?,
        };
        let longest = keys.iter().map(Range::len).max().unwrap_or(0);
        require!(
            longest <= capacity,
            TILING,
            "a KV length of {longest} is more than blockTable's row holds, {capacity}"
        );
        let sequences: Vec<_> = ranges("actualSeqLengths", &totals, query.dims[0])?.into_iter().zip(keys).collect();
        for (queries, keys) in sequences.iter().map(|(queries, keys)| (queries.len(), keys.len())) {
            // A sequence without keys is padding.
            let covered = mask.is_none() || keys == 0 || queries <= keys;
            require!(covered, TILING, "{queries} queries have {keys} keys; a KV length includes the new tokens");
        }
        call.needs_scratch(SCRATCH_PER_KEY * longest);
        let pools = [key.clone(), value.clone()];
        let attention =
            Attention { heads, query, key, value, mask, pages: pages.clone(), sequences, out, totals: log_sums };
        let planned = call.kernel(move |memory| attention.run(memory))?;
        let Some((table, block_size)) = pages else { return Ok(planned) };
        planned.within_rows(&pools, move |memory| super::kv_cache::blocks_read(memory, &table, block_size, &kv_lengths))
    }

    fn pages(&self, call: &mut Call, key: &Operand, heads: Heads, batch: usize) -> Result<Option<(Operand, usize)>> {
        let [first, ..] = key.shape::<3>()?;
        if self.block_table == Handle::NULL {
            return key.clone().shaped(&[first, heads.kv, heads.size]).map(|_| None);
        }
        let size = self.block_size as usize;
        require!(heads.kv_width() <= 65535, TILING, "a token's keys have more than 65535 elements");
        key.clone().shaped(&[first, size, heads.kv_width()])?;
        let table = call.input("blockTable", self.block_table, &[I32])?;
        let [rows, _] = table.shape()?;
        require!(rows == batch, TILING, "blockTable has {rows} rows for {batch} sequences");
        Ok(Some((table, size)))
    }
}

impl Attention {
    /// The kernel assumes what the mask holds. Reading all of it in every layer would be slow, so this samples rows.
    fn check_mask(bytes: &[u8]) -> Result {
        for row in [0, 1, 127, 1024, MASK_SIDE - 1] {
            let (visible, hidden) = bytes[row * MASK_SIDE..][..MASK_SIDE].split_at(row + 1);
            let causal = visible.iter().all(|&byte| byte == 0) && hidden.iter().all(|&byte| byte == 1);
            require!(
                causal,
                CORE_FAULT,
                "attenMask must hold 1 above the diagonal and 0 elsewhere; row {row} does not"
            );
        }
        Ok(())
    }

    fn run(&self, memory: &Memory) -> Result {
        self.mask.iter().try_for_each(|mask| Self::check_mask(memory.raw(mask)))?;
        let mut result = memory.floats(&self.query);
        let blocks = self.pages.as_ref().map(|(table, _)| memory.integers(table)).unwrap_or_default();
        let mut totals = Vec::new();
        let width = self.heads.query_width();
        let row_bytes = self.heads.kv_width() * self.key.dtype.size();
        for (sequence, (queries, keys)) in self.sequences.iter().enumerate() {
            let mut pieces = Vec::new();
            match &self.pages {
                None => pieces.push(keys.clone()),
                Some((table, size)) => {
                    for (&block, start) in blocks[sequence * table.width()..].iter().zip(keys.clone().step_by(*size)) {
                        let first = table.index_below(block, self.key.dims[0])? * size;
                        pieces.push(first..first + (keys.end - start).min(*size));
                    }
                }
            }
            let [key_rows, value_rows] = [&self.key, &self.value].map(|cache| {
                let bytes = |rows: &Range<usize>| &memory.raw(cache)[rows.start * row_bytes..rows.end * row_bytes];
                cache.dtype.floats(&pieces.iter().map(bytes).collect::<Vec<_>>().concat())
            });
            let rows = &mut result[queries.start * width..queries.end * width];
            let found = self.heads.attend(rows, &key_rows, &value_rows, |row, biases| {
                if self.mask.is_some() {
                    biases.truncate((keys.len() + row + 1).saturating_sub(queries.len()));
                }
            });
            totals.extend(found);
        }
        memory.put_floats(&self.out, &result);
        if let Some(out) = &self.totals {
            memory.put_floats(out, &totals);
        }
        Ok(())
    }
}

/// Exports a first phase. The later versions' arguments are V3's with two runs inserted.
macro_rules! first_phase {
    (
        $(#[$doc:meta])* $name:ident, $version:ident, any_length: $any_length:literal,
        [$($tensor:ident),*], [$($mode:ident),*]
    ) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(
            query: Handle,
            key: Handle,
            value: Handle,
            pse_shift: Handle,
            mask: Handle,
            query_lengths: Handle,
            kv_lengths: Handle,
            deq_scale1: Handle,
            quant_scale1: Handle,
            deq_scale2: Handle,
            quant_scale2: Handle,
            quant_offset2: Handle,
            antiquant_scale: Handle,
            antiquant_offset: Handle,
            block_table: Handle,
            query_padding_size: Handle,
            kv_padding_size: Handle,
            key_antiquant_scale: Handle,
            key_antiquant_offset: Handle,
            value_antiquant_scale: Handle,
            value_antiquant_offset: Handle,
            key_shared_prefix: Handle,
            value_shared_prefix: Handle,
            shared_prefix_lengths: Handle,
            query_rope: Handle,
            key_rope: Handle,
            key_rope_antiquant_scale: Handle,
            $($tensor: Handle,)*
            heads: i64,
            scale: f64,
            _pre_tokens: i64,
            _next_tokens: i64,
            layout: Text,
            kv_heads: i64,
            sparse_mode: i64,
            inner_precise: i64,
            block_size: i64,
            antiquant_mode: i64,
            softmax_lse_flag: bool,
            key_antiquant_mode: i64,
            value_antiquant_mode: i64,
            $($mode: i64,)*
            out: Handle,
            softmax_lse: Handle,
            size: Out<u64>,
            executor: Out<Handle>,
        ) -> Status {
            plan(stringify!($name), size, executor, |call| {
                call.absent(&named![
                    pse_shift, deq_scale1, quant_scale1, deq_scale2, quant_scale2, quant_offset2, antiquant_scale,
                    antiquant_offset, query_padding_size, kv_padding_size, key_antiquant_scale, key_antiquant_offset,
                    value_antiquant_scale, value_antiquant_offset, key_shared_prefix, value_shared_prefix,
                    shared_prefix_lengths, query_rope, key_rope, key_rope_antiquant_scale $(, $tensor)*
                ])?;
                for (name, mode) in named![antiquant_mode, key_antiquant_mode, value_antiquant_mode $(, $mode)*] {
                    check!(mode == 0, "{name} is {mode}; only 0 is emulated");
                }
                let arguments = Arguments {
                    query, key, value, mask, query_lengths, kv_lengths, block_table, heads, scale, layout, kv_heads,
                    sparse_mode, inner_precise, block_size, out, version: Version::$version,
                    totals: softmax_lse_flag.then_some(softmax_lse),
                };
                arguments.plan(call, $any_length)
            })
        }
    };
}

first_phase! {
    /// Plans attention on A2 or A3.
    aclnnFusedInferAttentionScoreV3GetWorkspaceSize, V3, any_length: false, [], []
}
first_phase! {
    /// The workspace that V3 needs for any lengths that the block table can hold. The executor cannot run.
    aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize, V3, any_length: true, [], []
}
first_phase! {
    /// Plans attention on A2 or A3.
    aclnnFusedInferAttentionScoreV4GetWorkspaceSize, V4, any_length: false,
    [dequant_scale_query, learnable_sink], [query_quant_mode]
}
first_phase! {
    /// The workspace that V4 needs for any lengths that the block table can hold. The executor cannot run.
    aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize, V4, any_length: true,
    [dequant_scale_query, learnable_sink], [query_quant_mode]
}
first_phase! {
    /// Plans attention on 950.
    aclnnFusedInferAttentionScoreV5GetWorkspaceSize, V5, any_length: false,
    [dequant_scale_query, learnable_sink, query_start, kv_start], [query_quant_mode, pse_type]
}
first_phase! {
    /// The workspace that V5 needs for any lengths that the block table can hold. The executor cannot run.
    aclnnFusedInferAttentionScoreV5GetMaxWorkspaceSize, V5, any_length: true,
    [dequant_scale_query, learnable_sink, query_start, kv_start], [query_quant_mode, pse_type]
}
