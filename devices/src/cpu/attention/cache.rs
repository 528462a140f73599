//! The paged KV cache.
//!
//! Its order is `[block][store][KV head][strip]`, so a block is one stretch of memory, untouched until it is used.

use std::cell::RefCell;
use std::ops::Range;

use super::format::{Cell, Format, Side};
use super::strip::{STRIP, Strip};
use super::tile::OVERREAD_BYTES;
use crate::cpu::memory::Mapping;
use crate::simd::Level;
use crate::{BlockId, DType, Heads, Number, Result, Store, StoreId, StoreTypes};

thread_local!(static SCALED: RefCell<[Vec<f32>; 2]> = RefCell::default());

/// The keys and values of every paged store.
pub(in crate::cpu) struct Cache {
    memory: Mapping,
    format: Format,
    blocks: usize,
    block_size: usize,
    block_bytes: usize,
    /// For each store: its heads, and where the first of them starts within a block.
    stores: Vec<Option<(Heads, usize)>>,
}

/// One KV head of one store.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Head {
    /// Where it starts within a block.
    start: usize,
    /// It has [`STRIP`] tokens, unless that does not divide a block.
    strip: Strip,
}

impl Cache {
    pub(in crate::cpu) fn new(
        stores: &[Store],
        (level, cell): (Level, Cell),
        block_size: usize,
        blocks: usize,
    ) -> Result<Self> {
        let mut places = Vec::new();
        let mut block_bytes = 0;
        for store in stores {
            places.push(store.paged().map(|heads| (heads, block_bytes)));
            block_bytes += store.paged().map_or(0, |heads| block_size * Self::token_bytes(heads, cell));
        }
        let memory = Mapping::huge(blocks.saturating_mul(block_bytes).saturating_add(OVERREAD_BYTES))?;
        Ok(Self { memory, format: Format { level, cell }, blocks, block_size, block_bytes, stores: places })
    }

    /// What one token takes in one store.
    pub(in crate::cpu) fn token_bytes(heads: Heads, cell: Cell) -> usize {
        heads.kv * Strip { format: Format { level: Level::Portable, cell }, tokens: 1, width: heads.width }.bytes()
    }

    pub(super) fn format(&self) -> Format {
        self.format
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
        let tokens = STRIP.min(1 << self.block_size.trailing_zeros());
        let strip = Strip { format: self.format, tokens, width: heads.width };
        Head { start: first + index * (self.block_size / tokens) * strip.bytes(), strip }
    }

    /// Stores one head of a token's key and value.
    ///
    /// If either is not finite, the key's scale becomes NaN. That reaches the logits of exactly the rows that attend to
    /// this token, now or through the prefix cache, and fails their requests. The value becomes zero, because earlier
    /// rows of the same step still multiply it by a weight of zero.
    ///
    /// # Safety
    /// Nothing else uses this head of this slot meanwhile.
    pub(in crate::cpu) unsafe fn write(&self, head: Head, slot: usize, key: &[f32], value: &[f32]) {
        assert!(key.len() == head.strip.width && value.len() == head.strip.width);
        let (strip, token) = self.locate(head, slot / self.block_size, slot % self.block_size);
        SCALED.with_borrow_mut(|[scaled_key, scaled_value]| {
            key.clone_into(scaled_key);
            value.clone_into(scaled_value);
            let mut key_scale = self.format.shrink(Side::Key, scaled_key);
            let mut value_scale = self.format.shrink(Side::Value, scaled_value);
            if value_scale.is_nan() {
                key_scale = f32::NAN;
                value_scale = 0.0;
                scaled_value.fill(0.0);
            }
            for (side, numbers, scale) in [(Side::Key, scaled_key, key_scale), (Side::Value, scaled_value, value_scale)]
            {
                let line = head.strip.line(side, token);
                // SAFETY: these are the token's own places in its strip.
                let write = |at: usize, bytes: &[u8]| unsafe { strip.add(at).copy_from(bytes.as_ptr(), bytes.len()) };
                write(line.scale, &scale.to_ne_bytes());
                self.format.round(numbers, |column, cell| write(line.column(column), cell));
            }
        });
    }

    /// The whole strip that starts at `position` of a sequence, if the cache keeps it in that form.
    /// [`OVERREAD_BYTES`] more can be read after it.
    pub(super) fn strip(&self, head: Head, table: &[BlockId], position: usize) -> Option<*const u8> {
        (head.strip.tokens == STRIP).then(|| self.find(head, table, position).0.cast_const())
    }

    /// Copies up to [`STRIP`] tokens into the form of a whole strip.
    ///
    /// # Safety
    /// Nothing writes them meanwhile.
    pub(super) unsafe fn gather(&self, head: Head, table: &[BlockId], positions: Range<usize>, to: &mut [u8]) {
        let whole = Strip { tokens: STRIP, ..head.strip };
        // What another store or format left here could be a NaN among the scales.
        to.fill(0);
        for (lane, position) in positions.enumerate() {
            let (strip, token) = self.find(head, table, position);
            let mut copy = |from: usize, at: usize, bytes: usize| {
                // SAFETY: these are the token's own places in its strip.
                to[at..][..bytes].copy_from_slice(unsafe { std::slice::from_raw_parts(strip.add(from), bytes) });
            };
            for side in [Side::Key, Side::Value] {
                let from = head.strip.line(side, token);
                let at = whole.line(side, lane);
                copy(from.scale, at.scale, size_of::<f32>());
                for column in 0..whole.width {
                    match self.format.cell {
                        Cell::I8 => copy(from.column(column), at.column(column), 1),
                        Cell::I16 | Cell::F16 => copy(from.column(column), at.column(column), 2),
                    }
                }
            }
        }
    }

    /// The types in this rank's pages.
    pub(in crate::cpu) fn types(&self) -> StoreTypes {
        let cell = match self.format.cell {
            Cell::F16 => Number::Float(DType::F16),
            cell @ (Cell::I16 | Cell::I8) => Number::Integer(cell.bytes()),
        };
        StoreTypes { cell, scaled: true, convolution: DType::F32 }
    }

    /// Calls `visit` with each number of a block's first tokens: where it is, where it stands in the page, and its bytes.
    #[inline(always)]
    pub(in crate::cpu) fn walk(&self, block: BlockId, tokens: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        assert!(tokens <= self.block_size);
        let record_bytes = self.block_bytes / self.block_size;
        for (store, &place) in self.stores.iter().enumerate() {
            let Some((heads, start)) = place else { continue };
            let line_bytes = self.types().line_bytes(heads.width);
            // Head by head, so that a strip is through while it is in the nearest cache.
            for (index, token) in (0..heads.kv).flat_map(|index| (0..tokens).map(move |token| (index, token))) {
                let head = self.head(StoreId::new(store), index);
                let (strip, lane) = self.locate(head, block.index(), token);
                for side in [Side::Key, Side::Value] {
                    let line = head.strip.line(side, lane);
                    let lines_before = side as usize * heads.kv + index;
                    let scale = token * record_bytes + start / self.block_size + lines_before * line_bytes;
                    visit(strip.wrapping_add(line.scale), scale, size_of::<f32>());
                    let first = scale + size_of::<f32>();
                    for column in 0..heads.width {
                        let cell = strip.wrapping_add(line.column(column));
                        match self.format.cell {
                            Cell::I8 => visit(cell, first + column, 1),
                            Cell::I16 | Cell::F16 => visit(cell, first + 2 * column, 2),
                        }
                    }
                }
            }
        }
    }

    fn find(&self, head: Head, table: &[BlockId], position: usize) -> (*mut u8, usize) {
        self.locate(head, table[position / self.block_size].index(), position % self.block_size)
    }

    /// The strip that holds a token of a block, and the token's place in it.
    fn locate(&self, head: Head, block: usize, token: usize) -> (*mut u8, usize) {
        assert!(block < self.blocks, "block {block} is outside the pool of {}", self.blocks);
        let strips_before = token >> head.strip.tokens.ilog2();
        let start = block * self.block_bytes + head.start + strips_before * head.strip.bytes();
        (self.memory.as_ptr().wrapping_add(start), token & (head.strip.tokens - 1))
    }
}
