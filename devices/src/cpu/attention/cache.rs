//! The paged KV cache, in `f16`.
//!
//! Its order is `[block][layer][KV head][strip]`, so a block is one stretch of memory, untouched until it is used. A
//! strip holds a few tokens: first their keys as `[column][token]`, so that a vector's lanes are tokens, and then
//! their values as `[token][column]`.

use half::f16;

use super::tile::{OVERREAD, STRIP};
use crate::cpu::kernels;
use crate::cpu::memory::Mapping;
use crate::simd::Level;
use crate::{BlockId, Geometry, Result};

/// The keys and values of every layer.
pub(in crate::cpu) struct Cache {
    memory: Mapping,
    blocks: usize,
    block_size: usize,
    layers: usize,
    kv_heads: usize,
    head_dim: usize,
    /// Tokens in a strip: [`STRIP`], unless that does not divide a block.
    strip: usize,
}

/// One KV head of one layer.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Head {
    pub(in crate::cpu) layer: usize,
    pub(in crate::cpu) index: usize,
}

impl Cache {
    pub(in crate::cpu) fn new(geometry: &Geometry, block_size: usize, blocks: usize) -> Result<Self> {
        let Geometry { layers, kv_heads, head_dim, .. } = *geometry;
        let bytes = blocks.saturating_mul(block_size).saturating_mul(geometry.cache_bytes_per_token());
        let memory = Mapping::huge(bytes.saturating_add(OVERREAD * size_of::<f16>()))?;
        let strip = STRIP.min(1 << block_size.trailing_zeros());
        Ok(Self { memory, blocks, block_size, layers, kv_heads, head_dim, strip })
    }

    /// Stores one head of a token's key and value.
    ///
    /// If either does not fit an `f16`, the key becomes NaN. That reaches the logits of exactly the rows that attend to
    /// this token, now or through the prefix cache, and fails their requests. The value becomes zero, because earlier
    /// rows of the same step still multiply it by a weight of zero.
    ///
    /// # Safety
    /// Nothing else uses this head of this slot meanwhile.
    pub(in crate::cpu) unsafe fn write(&self, level: Level, head: Head, slot: usize, key: &[f32], value: &[f32]) {
        assert!(key.len() == self.head_dim && value.len() == self.head_dim);
        let (strip, token) = self.locate(head, slot / self.block_size, slot % self.block_size);
        let mut narrowed = [f16::ZERO; 64];
        let mut fits = true;
        for (first, key) in (0..).step_by(narrowed.len()).zip(key.chunks(narrowed.len())) {
            let narrowed = &mut narrowed[..key.len()];
            fits &= kernels::narrow(level, key, narrowed);
            for (column, &number) in (first..).zip(&*narrowed) {
                // SAFETY: this is the token's own lane of the strip's keys.
                unsafe { strip.add(column * self.strip + token).write(number) };
            }
        }
        // SAFETY: this is the token's own row of the strip's values.
        let row = unsafe { std::slice::from_raw_parts_mut(strip.add(self.value_offset(token)), self.head_dim) };
        fits &= kernels::narrow(level, value, row);
        if !fits {
            row.fill(f16::ZERO);
            // SAFETY: this is the token's own lane of the first column of keys.
            unsafe { strip.add(token).write(f16::NAN) };
        }
    }

    /// The strip of [`STRIP`] tokens that starts at `position` of a sequence, if the cache keeps it in that form.
    /// [`OVERREAD`] more numbers can be read after it.
    pub(super) fn strip(&self, head: Head, table: &[BlockId], position: usize) -> Option<*const f16> {
        (self.strip == STRIP).then(|| self.find(head, table, position).0.cast_const())
    }

    /// Copies up to [`STRIP`] tokens into the form of a whole strip.
    ///
    /// # Safety
    /// Nothing writes them meanwhile.
    pub(super) unsafe fn gather(
        &self,
        head: Head,
        table: &[BlockId],
        positions: std::ops::Range<usize>,
        to: &mut [f16],
    ) {
        let (keys, values) = to.split_at_mut(STRIP * self.head_dim);
        for (lane, position) in positions.enumerate() {
            let (strip, token) = self.find(head, table, position);
            for column in 0..self.head_dim {
                // SAFETY: these are the token's own key and value within its strip.
                unsafe {
                    keys[column * STRIP + lane] = *strip.add(column * self.strip + token);
                    values[lane * self.head_dim + column] = *strip.add(self.value_offset(token) + column);
                }
            }
        }
    }

    fn value_offset(&self, token: usize) -> usize {
        (self.strip + token) * self.head_dim
    }

    fn find(&self, head: Head, table: &[BlockId], position: usize) -> (*mut f16, usize) {
        self.locate(head, table[position / self.block_size].index(), position % self.block_size)
    }

    /// The strip that holds a token of a block, and the token's place in it.
    fn locate(&self, head: Head, block: usize, token: usize) -> (*mut f16, usize) {
        assert!(block < self.blocks, "block {block} is outside the pool of {}", self.blocks);
        assert!(head.layer < self.layers && head.index < self.kv_heads);
        let within = token & (self.strip - 1);
        let before =
            ((block * self.layers + head.layer) * self.kv_heads + head.index) * self.block_size + token - within;
        (self.memory.as_ptr().cast::<f16>().wrapping_add(before * 2 * self.head_dim), within)
    }
}
