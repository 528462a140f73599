//! ATB's KV write and attention as they are on 310P: fp16, with each block of the cache in FRACTAL_NZ.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{AtbParams, AtbTensor};
use crate::aclnn::descriptor::sizes;
use crate::aclnn::kv_cache::{blocks_read, blocks_written};
use crate::aclnn::{Call, Memory, Operand, Planned};
use crate::error::Result;
use crate::math::attention::Heads;
use crate::math::dtype::DType::{self, F16, I32};
use crate::math::matrix::{Matrix, Storage, TILE_BYTES, TILE_ROWS};
use crate::runtime::Access::{self, Read, Write};
use crate::settings::Family;

/// fp16 values in a row of an NZ tile.
const TILE: usize = TILE_BYTES / 2;
const MAX_SEQUENCES: usize = 8192;
/// The tiling of the SPEC mode has room for fewer.
const MAX_CHUNKED_SEQUENCES: usize = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    KvWrite,
    /// Paged, with one query for each sequence and no mask.
    Decode,
    /// Paged, with any number of queries for each sequence and a row of the mask for each query.
    Chunked,
    /// Not paged, with one square mask for all sequences.
    Prefill,
}

impl AtbParams {
    pub(super) fn operation(&self, family: Family) -> Result<Operation> {
        check!(family.is_310p(), "ATB is emulated for 310P only");
        check!(self.plain, "a parameter that is not emulated differs from its default");
        let Self { heads, kv_heads, mask_type, calc_type, cache_config, .. } = *self;
        let operation = match (self.operation, mask_type, calc_type, cache_config) {
            (0, _, _, 0 | 2) => return Ok(Operation::KvWrite),
            (1, 0, 0, _) => Operation::Decode,
            (1, 3, 1, _) => Operation::Chunked,
            (2, 1, 3, 0) if matches!(self.triangular_mask, 0 | 1) => Operation::Prefill,
            _ => {
                let modes = format!("maskType {mask_type}, calcType {calc_type} and kvCacheCfg {cache_config}");
                return Err(error!(BAD_ARGUMENT, "{modes} are not emulated together"));
            }
        };
        let grouped = heads > 0 && (kv_heads == 0 || (kv_heads > 0 && heads % kv_heads == 0));
        check!(grouped, "headNum {heads} cannot share kvHeadNum {kv_heads}");
        Ok(operation)
    }

    fn heads(&self, query: &Operand) -> Result<Heads> {
        let [_, heads, size] = query.shape()?;
        check!(heads == self.heads as usize, "headNum is {}, but query is {:?}", self.heads, query.dims);
        check!(size.is_multiple_of(TILE) && size <= 256, "the head size {size} must be a multiple of 16, up to 256");
        let kv = if self.kv_heads == 0 { heads } else { self.kv_heads as usize };
        Ok(Heads { query: heads, kv, size, scale: self.scale })
    }
}

fn exactly<'a, const N: usize>(name: &str, tensors: &'a [AtbTensor]) -> Result<&'a [AtbTensor; N]> {
    tensors.try_into().map_err(|_| error!(BAD_ARGUMENT, "there are {} {name}; it takes {N}", tensors.len()))
}

fn nd(call: &mut Call, name: &'static str, tensor: &AtbTensor, dtype: DType, access: Access) -> Result<Operand> {
    let operand = call.bind(name, tensor.layout().map_err(|error| error.within(name))?, &[dtype], access)?;
    check!(!operand.nz, "{name} must be ND");
    Ok(operand)
}

/// A stack of fp16 matrices in FRACTAL_NZ: a cache's blocks, or one mask.
struct Tiled {
    operand: Operand,
    count: usize,
    rows: usize,
    columns: usize,
}

impl Tiled {
    fn take(call: &mut Call, name: &'static str, tensor: &AtbTensor, access: Access) -> Result<Self> {
        let operand = call.bind(name, tensor.layout().map_err(|error| error.within(name))?, &[F16], access)?;
        let [count, strips, rows, tile] = operand.shape()?;
        let tiled = operand.nz && tile == TILE && rows.is_multiple_of(TILE_ROWS);
        check!(
            tiled,
            "{name} is {:?}; it must be FRACTAL_NZ [count, columns / 16, a multiple of 16, 16]",
            operand.dims
        );
        Ok(Self { operand, count, rows, columns: strips * TILE })
    }

    fn caches(call: &mut Call, [keys, values]: [&AtbTensor; 2], width: usize, access: Access) -> Result<[Self; 2]> {
        let caches = [Self::take(call, "keyCache", keys, access)?, Self::take(call, "valueCache", values, access)?];
        let [keys, values] = caches.each_ref().map(|cache| &cache.operand.dims);
        check!(keys == values && caches[0].columns == width, "caches {keys:?} and {values:?} must be {width} wide");
        Ok(caches)
    }

    fn read(&self, memory: &Memory, index: usize, row: usize, values: &mut [f32]) {
        let bytes = &memory.raw(&self.operand)[index * self.rows * self.columns * 2..];
        Matrix { bytes, dtype: F16, rows: self.rows, columns: self.columns, storage: Storage::Nz }.read(row, 0, values);
    }
}

/// Each sequence's rows, from lengths on the host, which a capture freezes.
fn sequences(name: &str, lengths: &AtbTensor, rows: usize) -> Result<Vec<Range<usize>>> {
    let layout = lengths.layout()?;
    check!(layout.dtype == I32 && layout.dims.len() == 1, "{name} must be one dimension of int32");
    let lengths = sizes(name, &I32.integers(lengths.host_bytes()?))?;
    check!(
        lengths.iter().sum::<usize>() == rows && !lengths.contains(&0),
        "{name} {lengths:?} must be each sequence's own length, above 0, and sum to {rows}"
    );
    Ok(lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end)).collect())
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::KvWrite => "ReshapeAndCacheOperation",
            Self::Decode | Self::Chunked => "PagedAttentionOperation",
            Self::Prefill => "SelfAttentionOperation",
        }
    }

    pub fn plan(
        self,
        call: &mut Call,
        params: &AtbParams,
        inputs: &[AtbTensor],
        outputs: &[AtbTensor],
    ) -> Result<Planned> {
        if self == Self::KvWrite {
            return kv_write(call, exactly("inputs", inputs)?, exactly("outputs", outputs)?);
        }
        let [out] = exactly("outputs", outputs)?;
        call.needs_scratch(0);
        match self {
            Self::Chunked => {
                let [common @ .., mask, lengths] = exactly::<7>("inputs", inputs)?;
                paged(call, params, common, Some([mask, lengths]), out)
            }
            Self::Decode => paged(call, params, exactly("inputs", inputs)?, None, out),
            _ => prefill(call, params, exactly("inputs", inputs)?, out),
        }
    }
}

fn kv_write(call: &mut Call, inputs: &[AtbTensor; 5], outputs: &[AtbTensor; 2]) -> Result<Planned> {
    let [key, value, key_cache, value_cache, slots] = inputs;
    let key = nd(call, "key", key, F16, Read)?;
    let value = nd(call, "value", value, F16, Read)?.shaped(&key.dims)?;
    let [tokens, heads, head_size] = key.shape()?;
    let caches = Tiled::caches(call, [key_cache, value_cache], heads * head_size, Write)?;
    for (output, cache) in outputs.iter().zip(&caches) {
        let output = output.layout()?;
        let cache = &cache.operand;
        check!(
            (output.data, &output.dims, output.nz) == (cache.data, &cache.dims, true),
            "the outputs must be the caches"
        );
    }
    let slots = nd(call, "slotMapping", slots, I32, Read)?.shaped(&[tokens])?;
    let pools = caches.each_ref().map(|cache| cache.operand.clone());
    let written = blocks_written(slots.clone(), caches[0].rows);
    let planned = call.kernel(move |memory| {
        let Tiled { count, rows, columns, .. } = &caches[0];
        let mut taken = BTreeSet::new();
        for (token, slot) in memory.integers(&slots).into_iter().enumerate().filter(|&(_, slot)| slot >= 0) {
            let slot = slots.index_below(slot, count * rows)?;
            require!(taken.insert(slot), CORE_FAULT, "slotMapping holds {slot} twice");
            for (source, cache) in [&key, &value].into_iter().zip(&caches) {
                let row = &memory.raw(source)[token * columns * 2..][..columns * 2];
                for (strip, piece) in row.chunks(TILE_BYTES).enumerate() {
                    let tile_row = (slot / rows * columns / TILE + strip) * rows + slot % rows;
                    memory.write(&cache.operand, tile_row * TILE_BYTES, piece);
                }
            }
        }
        Ok(())
    });
    planned?.within_rows(&pools, written)
}

fn paged(
    call: &mut Call,
    params: &AtbParams,
    inputs: &[AtbTensor; 5],
    chunks: Option<[&AtbTensor; 2]>,
    out: &AtbTensor,
) -> Result<Planned> {
    let [query, key_cache, value_cache, table, lengths] = inputs;
    let query = nd(call, "query", query, F16, Read)?;
    let heads = params.heads(&query)?;
    let tokens = query.dims[0];
    let caches = Tiled::caches(call, [key_cache, value_cache], heads.kv_width(), Read)?;
    let block_size = caches[0].rows;
    check!(block_size * heads.size <= 128 * 128, "blocks of {block_size} with heads of {} exceed 16384", heads.size);
    let (mask, sequences) = match chunks {
        Some([mask, lengths]) => {
            (Some(Tiled::take(call, "mask", mask, Read)?), sequences("qSeqLens", lengths, tokens)?)
        }
        None => (None, (0..tokens).map(|row| row..row + 1).collect()),
    };
    // The kernel takes the mask's stride from the number of tokens, not from its shape.
    let rows = tokens.next_multiple_of(TILE_ROWS);
    check!(
        mask.as_ref().is_none_or(|mask| (mask.count, mask.rows) == (1, rows)),
        "the mask must be [1, S / 16, {rows}, 16]"
    );
    let fits = mask.is_none() || (block_size <= 128 && heads.query <= 256);
    check!(fits, "the SPEC mode takes blocks up to 128 and up to 256 heads");
    let limit = if mask.is_some() { MAX_CHUNKED_SEQUENCES } else { MAX_SEQUENCES };
    check!(sequences.len() <= limit, "{} sequences are more than {limit}", sequences.len());
    let table = nd(call, "blockTables", table, I32, Read)?;
    let table = table.clone().shaped(&[sequences.len(), table.width()])?;
    let lengths = nd(call, "contextLens", lengths, I32, Read)?.shaped(&[sequences.len()])?;
    let out = nd(call, "the output", out, F16, Write)?.shaped(&query.dims)?;
    let pools = caches.each_ref().map(|cache| cache.operand.clone());
    let named = [table.clone(), lengths.clone()];
    let read = move |memory: &Memory| {
        let [table, lengths] = &named;
        let lengths = memory.integers(lengths).into_iter().map(|length| length.max(0) as usize);
        blocks_read(memory, table, block_size, &Vec::from_iter(lengths))
    };
    let planned = call.kernel(move |memory| {
        let mut result = memory.floats(&query);
        let blocks = memory.integers(&table);
        let longest = (table.width() * block_size).min(mask.as_ref().map_or(usize::MAX, |mask| mask.columns));
        for ((queries, length), blocks) in
            sequences.iter().zip(memory.integers(&lengths)).zip(blocks.chunks(table.width()))
        {
            let fits = (0..=longest as i64).contains(&length);
            require!(fits, CORE_FAULT, "contextLens holds {length}; the block table and the mask cover {longest}");
            let mut rows = [(); 2].map(|()| vec![0.0; length as usize * heads.kv_width()]);
            for (cache, rows) in caches.iter().zip(&mut rows) {
                for (position, row) in rows.chunks_mut(heads.kv_width()).enumerate() {
                    let block = table.index_below(blocks[position / block_size], cache.count)?;
                    cache.read(memory, block, position % block_size, row);
                }
            }
            let result = &mut result[queries.start * heads.query_width()..queries.end * heads.query_width()];
            heads.attend(result, &rows[0], &rows[1], |row, biases| {
                if let Some(mask) = &mask {
                    mask.read(memory, 0, queries.start + row, biases);
                }
            });
        }
        memory.put_floats(&out, &result);
        Ok(())
    });
    planned?.within_rows(&pools, read)
}

fn prefill(call: &mut Call, params: &AtbParams, inputs: &[AtbTensor; 5], out: &AtbTensor) -> Result<Planned> {
    let [query, key, value, mask, lengths] = inputs;
    let query = nd(call, "query", query, F16, Read)?;
    let heads = params.heads(&query)?;
    let tokens = query.dims[0];
    let key = nd(call, "key", key, F16, Read)?.shaped(&[tokens, heads.kv, heads.size])?;
    let value = nd(call, "value", value, F16, Read)?.shaped(&key.dims)?;
    let mask = Tiled::take(call, "mask", mask, Read)?;
    let sequences = sequences("seqLen", lengths, tokens)?;
    let longest = sequences.iter().map(Range::len).max().unwrap_or(0);
    check!(
        mask.count == 1 && mask.rows == mask.columns && mask.rows >= longest,
        "the mask is {:?}; it must be [1, S / 16, S, 16] with S at least {longest}",
        mask.operand.dims
    );
    let out = nd(call, "the output", out, F16, Write)?.shaped(&query.dims)?;
    call.kernel(move |memory| {
        let [mut result, keys, values] = [&query, &key, &value].map(|operand| memory.floats(operand));
        for rows in &sequences {
            let of = |width: usize| rows.start * width..rows.end * width;
            let keys = &keys[of(heads.kv_width())];
            let values = &values[of(heads.kv_width())];
            heads.attend(&mut result[of(heads.query_width())], keys, values, |row, biases| {
                mask.read(memory, 0, row, biases)
            });
        }
        memory.put_floats(&out, &result);
        Ok(())
    })
}
