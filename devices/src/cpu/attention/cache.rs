//! The paged KV cache, in `f16`.
//!
//! Its order is `[block][store][KV head][strip]`, so a block is one stretch of memory, untouched until it is used. A
//! strip holds a few tokens: first their keys as `[column][token]`, so that a vector's lanes are tokens, and then
//! their values as `[token][column]`.

use half::f16;

use super::tile::{OVERREAD, STRIP};
use crate::cpu::footprint::CpuFootprint;
use crate::cpu::kernels;
use crate::cpu::memory::Mapping;
use crate::simd::Level;
use crate::{BlockId, Footprint, Heads, Result, Store, StoreId};

/// The keys and values of every paged store.
pub(in crate::cpu) struct Cache {
    memory: Mapping,
    blocks: usize,
    block_size: usize,
    /// The numbers in one block.
    block_len: usize,
    /// For each store: its heads, and where the first of them starts within a block.
    stores: Vec<Option<(Heads, usize)>>,
    /// Tokens in a strip: [`STRIP`], unless that does not divide a block.
    strip: usize,
}

/// One KV head of one store.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Head {
    /// Where it starts within a block.
    start: usize,
    width: usize,
}

impl Cache {
    pub(in crate::cpu) fn new(stores: &[Store], block_size: usize, blocks: usize) -> Result<Self> {
        let mut places = Vec::new();
        let mut block_len = 0;
        for &store in stores {
            places.push(store.paged().map(|heads| (heads, block_len)));
            block_len += block_size * CpuFootprint.token_bytes(&[store]) / size_of::<f16>();
        }
        let numbers = blocks.saturating_mul(block_len).saturating_add(OVERREAD);
        let memory = Mapping::huge(numbers.saturating_mul(size_of::<f16>()))?;
        let strip = STRIP.min(1 << block_size.trailing_zeros());
        Ok(Self { memory, blocks, block_size, block_len, stores: places, strip })
    }

    pub(in crate::cpu) fn heads(&self, store: StoreId) -> Heads {
        self.place(store).0
    }

    fn place(&self, store: StoreId) -> (Heads, usize) {
        self.stores[store.index()].expect("attention has a paged store")
    }

    pub(in crate::cpu) fn head(&self, store: StoreId, index: usize) -> Head {
        let (heads, first) = self.place(store);
        assert!(index < heads.kv);
        Head { start: first + index * self.block_size * 2 * heads.width, width: heads.width }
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
        assert!(key.len() == head.width && value.len() == head.width);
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
        let row = unsafe { std::slice::from_raw_parts_mut(strip.add(self.value_offset(head, token)), head.width) };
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
        let (keys, values) = to.split_at_mut(STRIP * head.width);
        for (lane, position) in positions.enumerate() {
            let (strip, token) = self.find(head, table, position);
            for column in 0..head.width {
                // SAFETY: these are the token's own key and value within its strip.
                unsafe {
                    keys[column * STRIP + lane] = *strip.add(column * self.strip + token);
                    values[lane * head.width + column] = *strip.add(self.value_offset(head, token) + column);
                }
            }
        }
    }

    fn value_offset(&self, head: Head, token: usize) -> usize {
        (self.strip + token) * head.width
    }

    fn find(&self, head: Head, table: &[BlockId], position: usize) -> (*mut f16, usize) {
        self.locate(head, table[position / self.block_size].index(), position % self.block_size)
    }

    /// The strip that holds a token of a block, and the token's place in it.
    fn locate(&self, head: Head, block: usize, token: usize) -> (*mut f16, usize) {
        assert!(block < self.blocks, "block {block} is outside the pool of {}", self.blocks);
        let within = token & (self.strip - 1);
        let start = block * self.block_len + head.start + (token - within) * 2 * head.width;
        (self.memory.as_ptr().cast::<f16>().wrapping_add(start), within)
    }
}
