//! The keys and values of pictures' patches, and attention over them.
//!
//! On x86 they are 16-bit integers, which it multiplies twice as fast as floats. They keep more of a key or a value than
//! the bfloat16 of training did. Tiles are counted from a picture's first patch, so no bit depends on its place.

mod kernel;

use std::cell::RefCell;
use std::iter::zip;
use std::ops::Range;

use self::kernel::{BLOCK, Group, Scales, group};
use super::arithmetic::run_in;
use super::format::{Cell, Format, Side};
use crate::cpu::arena::Values;
use crate::cpu::lines::zeroed;
use crate::cpu::shelf::Table;
use crate::cpu::workers::Pool;
use crate::simd::Level;
use crate::{CacheType, Heads, Result, ValueId};

/// A value with a smaller scale counts as zeros of this scale, whose logarithm cannot push its patch out of the softmax.
const LEAST_VALUE_SCALE: f32 = 1e-12;

thread_local!(static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default());

/// Each table has all patches of one head after another.
pub(in crate::cpu) struct PatchKeys {
    format: Format,
    heads: Heads,
    patches: usize,
    keys: Table,
    /// Where numbers come in pairs, two patches share a row.
    values: Table,
    scales: Table,
}

impl PatchKeys {
    /// For so many `patches`, an even number.
    pub(in crate::cpu) fn new(level: Level, heads: Heads, patches: usize) -> Result<Self> {
        assert!(heads.width.is_multiple_of(BLOCK));
        let format = Self::format(level);
        let rows = heads.kv * patches;
        Ok(Self {
            format,
            heads,
            patches,
            keys: Table::new(rows, heads.width / format.depth())?,
            values: Table::new(rows / format.depth(), heads.width)?,
            scales: Table::new(rows, size_of::<Scales>() / size_of::<f32>())?,
        })
    }

    /// What one patch takes.
    pub(in crate::cpu) fn patch_bytes(level: Level, heads: Heads) -> usize {
        heads.kv * (2 * heads.width / Self::format(level).depth() * size_of::<f32>() + size_of::<Scales>())
    }

    fn format(level: Level) -> Format {
        Format { level, cell: Cell::choose(CacheType::Auto, level, true) }
    }

    /// Stores one head of a patch. If a number is not finite, so is the result of every patch of its picture.
    ///
    /// # Safety
    /// Nothing else uses this head of this patch meanwhile.
    pub(in crate::cpu) unsafe fn write(&self, head: usize, patch: usize, key: &[f32], value: &[f32]) {
        assert!(
            head < self.heads.kv && patch < self.patches && key.len() == self.heads.width && value.len() == key.len()
        );
        let row = head * self.patches + patch;
        let depth = self.format.depth();
        SCRATCH.with_borrow_mut(|[scaled_key, scaled_value, _]| {
            key.clone_into(scaled_key);
            value.clone_into(scaled_value);
            let key_scale = self.format.shrink(Side::Key, scaled_key);
            let mut value_scale = self.format.shrink(Side::Value, scaled_value);
            if value_scale < LEAST_VALUE_SCALE {
                value_scale = LEAST_VALUE_SCALE;
                scaled_value.fill(0.0);
            }
            let scales = Scales { key: key_scale, log_value: value_scale.ln(), inverse_value: value_scale.recip() };
            let keys = self.keys.locate(row..row + 1);
            let values = self.values.locate(row / depth..row / depth + 1);
            // SAFETY: these are the patch's own places. Of a row of values, it has one half of each word.
            unsafe {
                self.scales.locate(row..row + 1).cast::<Scales>().write(scales);
                if depth == 1 {
                    (*keys).copy_from_slice(scaled_key);
                    (*values).copy_from_slice(scaled_value);
                    return;
                }
                let write = |words: *mut [f32], half: usize, cell: &[u8]| {
                    words.cast::<u8>().add(2 * half).copy_from(cell.as_ptr(), cell.len());
                };
                self.format.round(scaled_key, |column, cell| write(keys, column, cell));
                self.format.round(scaled_value, |column, cell| write(values, 2 * column + row % 2, cell));
            }
        });
    }

    /// Attends with every row of `q` to a picture's `patches`. They start at a multiple of [`BLOCK`], and the patches up
    /// to the next such multiple are no other picture's.
    ///
    /// # Safety
    /// Nothing else uses `out`, or writes `q` or the keys, meanwhile.
    pub(in crate::cpu) unsafe fn attend(
        &self,
        pool: &Pool,
        patches: Range<usize>,
        values: Values,
        [q, out]: [ValueId; 2],
    ) {
        assert!(patches.start.is_multiple_of(BLOCK) && patches.end <= self.patches);
        let Heads { kv: heads, width, .. } = self.heads;
        let size = group(self.format.level.lanes());
        let groups = values.height(q).div_ceil(size);
        // Head by head, so that all workers read the same keys.
        pool.each(heads * groups, &|task| {
            let head = task / groups;
            let first = task % groups * size;
            let rows = first..values.height(q).min(first + size);
            let numbers = |row: usize| (row * heads + head) * width..(row * heads + head + 1) * width;
            SCRATCH.with_borrow_mut(|[query, queries, mixes]| {
                let queries = self.transpose(rows.clone().map(|row| values.part(q, numbers(row))), query, queries);
                let mixes = zeroed(mixes, width * size);
                // SAFETY: the kernel checks its own bounds, and the level is this CPU's.
                unsafe { run_in(self.format, &self.group(head, &patches, queries), mixes) };
                for (lane, row) in rows.enumerate() {
                    // SAFETY: these are the columns of this head in a row of this group.
                    let out: &mut [f32] = unsafe { values.part_mut(out, numbers(row)) };
                    for (out, column) in zip(out, mixes.chunks_exact(size)) {
                        *out = column[lane];
                    }
                }
            });
        });
    }

    /// Makes [`Group::queries`] in `buffer`.
    fn transpose<'a, 'b>(
        &self,
        rows: impl Iterator<Item = &'a [f32]>,
        query: &mut Vec<f32>,
        buffer: &'b mut Vec<f32>,
    ) -> &'b [f32] {
        let size = group(self.format.level.lanes());
        let depth = self.format.depth();
        let queries = zeroed(buffer, (self.heads.width / depth + 1) * size);
        for (lane, row) in rows.enumerate() {
            row.clone_into(query);
            let scale = self.format.prepare_query(query) / (self.heads.width as f32).sqrt();
            for (words, &word) in zip(queries.chunks_exact_mut(size), query.iter().step_by(depth).chain([&scale])) {
                words[lane] = word;
            }
        }
        queries
    }

    fn group<'a>(&'a self, head: usize, patches: &Range<usize>, queries: &'a [f32]) -> Group<'a> {
        let first = head * self.patches + patches.start;
        let padded = first..first + patches.len().next_multiple_of(BLOCK);
        let depth = self.format.depth();
        // SAFETY: `Scales` is floats alone.
        let (_, scales, _) = unsafe { self.scales.rows(first..first + patches.len()).align_to() };
        let values = self.values.rows(padded.start / depth..padded.end / depth);
        Group { width: self.heads.width, queries, keys: self.keys.rows(padded), values, scales }
    }
}
