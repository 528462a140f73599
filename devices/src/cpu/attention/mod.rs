//! Causal attention over the paged cache.
//!
//! Positions are cut into tiles at fixed multiples of [`TILE`]. Each tile gives a row a partial softmax that depends
//! on nothing else, and the partials are merged in order. So prefill and decode, any chunking, any block size and any
//! number of workers give the same bits. The query heads of a KV head are rows of the same matmul, which reads it once.

mod arithmetic;
mod cache;
mod division;
mod format;
mod partial;
mod patches;
mod strip;
mod tile;

use std::cell::RefCell;

pub(super) use self::cache::Cache;
use self::cache::Head;
pub(super) use self::division::Division;
use self::division::Piece;
pub(super) use self::format::Cell;
use self::partial::Partial;
pub(super) use self::partial::merge_ranks;
pub(super) use self::patches::PatchKeys;
use self::strip::{SCALES, STRIP, Strip};
use self::tile::{Block, OVERREAD_BYTES, ROWS, Strips, TILE, block_rows};
use super::arena::Values;
use super::workers::Pool;
use crate::simd::Level;
use crate::{BlockId, Heads, Step, StoreId, ValueId};

/// One layer's attention in one step.
pub(super) struct Attention<'a> {
    pub(super) level: Level,
    pub(super) heads: Heads,
    pub(super) cache: &'a Cache,
    pub(super) division: &'a Division,
    pub(super) step: &'a Step,
    pub(super) values: Values<'a>,
    pub(super) store: StoreId,
    pub(super) q: ValueId,
    pub(super) out: ValueId,
}

/// A worker's buffers. A query row is one query head of one token, and tokens come one after another.
#[derive(Default)]
struct Scratch {
    queries: Vec<f32>,
    query_scales: Vec<f32>,
    totals: Vec<f32>,
    partials: Vec<f32>,
    /// A tile, where blocks do not hold whole strips.
    gathered: Vec<u8>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Attention<'_> {
    /// # Safety
    /// Nothing else uses `out`, or writes `q` or the cache, meanwhile.
    pub(super) unsafe fn run(&self, pool: &Pool) {
        let heads = self.heads.kv;
        let splits = &self.division.splits;
        // SAFETY: the caller's promise, and each task has rows and heads of its own.
        self.division.share_out(pool, &|piece, kv_head| unsafe {
            SCRATCH.with_borrow_mut(|scratch| self.attend(piece, kv_head, scratch));
        });
        // SAFETY: as above.
        pool.each(splits.len() * heads, &|task| unsafe {
            SCRATCH.with_borrow_mut(|scratch| self.join(&splits[task / heads], task % heads, &mut scratch.totals));
        });
        let padding = self.step.tokens.len()..self.values.height(self.out);
        // SAFETY: the caller's promise.
        unsafe { self.values.rows_mut(self.out, padding) }.fill(0.0f32);
    }

    /// # Safety
    /// As for [`Self::run`], and no other worker has this piece and head.
    unsafe fn attend(&self, piece: &Piece, kv_head: usize, scratch: &mut Scratch) {
        let Scratch { queries, query_scales, totals, partials, gathered } = scratch;
        let layout = self.layout();
        let rows = piece.rows.len() * self.group();
        let head = self.cache.head(self.store, kv_head);
        let table = self.step.table(&self.step.spans[piece.span]);
        let spread = self.division.spread;
        let end = spread.held(piece.position + piece.rows.len());
        self.load_queries(piece, kv_head, queries, query_scales);
        self.clear(totals, rows);
        partials.resize(ROWS * layout.len(), 0.0);
        let mut kept = piece.parts.clone().next().map(|part| self.division.kept(part, kv_head));
        if let Some(kept) = &mut kept {
            kept.clear();
        }

        let mut next = self.strips(head, table, piece.tiles.start, end);
        for tile in piece.tiles.clone() {
            // SAFETY: nothing writes the cache.
            let strips = next.unwrap_or_else(|| unsafe { self.gather(head, table, tile, end, gathered) });
            // After the last tile comes the next head's first, which this worker is likely to read next.
            next = if tile + 1 < piece.tiles.end {
                self.strips(head, table, tile + 1, end)
            } else {
                let next_head = self.cache.head(self.store, (kv_head + 1) % self.heads.kv);
                self.strips(next_head, table, piece.tiles.start, end)
            };
            let mut ahead = next.as_ref();
            let mut first = self.first_row_in(piece, tile);
            while first < rows {
                let count = block_rows(self.level, rows - first);
                let visible: [usize; ROWS] = std::array::from_fn(|row| {
                    TILE.min(spread.held(piece.position + (first + row) / self.group() + 1) - tile * TILE)
                });
                let queries = &queries[first * layout.head_dim..];
                let visible = &visible[..count];
                let scales = &query_scales[first..];
                let block = Block { layout, queries, scales, visible, strips: &strips, next: ahead.take() };
                // SAFETY: the strips are the cache's, which nothing writes, or were gathered with room to overread.
                unsafe { block.attend(self.cache.format(), partials) };
                let partials = &partials[..count * layout.len()];
                match &mut kept {
                    Some(kept) => kept.extend_from_slice(partials),
                    None => self.merge(&mut totals[first * layout.len()..], partials),
                }
                first += count;
            }
        }
        if kept.is_none() {
            // SAFETY: passed on from the caller.
            unsafe { self.finish(piece, kv_head, totals) };
        }
    }

    /// Merges the partials that the parts of a split have kept.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    unsafe fn join(&self, split: &Piece, kv_head: usize, totals: &mut Vec<f32>) {
        self.clear(totals, split.rows.len() * self.group());
        let mut tile = 0;
        for part in split.parts.clone() {
            let kept = self.division.kept(part, kv_head);
            let mut partials = &kept[..];
            while !partials.is_empty() {
                let totals = &mut totals[self.first_row_in(split, tile) * self.layout().len()..];
                let (now, later) = partials.split_at(totals.len());
                self.merge(totals, now);
                partials = later;
                tile += 1;
            }
        }
        // SAFETY: passed on from the caller.
        unsafe { self.finish(split, kv_head, totals) };
    }

    /// The query rows before this one lie before the tile, and attend to none of it.
    fn first_row_in(&self, piece: &Piece, tile: usize) -> usize {
        self.division.spread.position(tile * TILE).saturating_sub(piece.position) * self.group()
    }

    fn load_queries(&self, piece: &Piece, kv_head: usize, queries: &mut Vec<f32>, scales: &mut Vec<f32>) {
        let scale = (self.heads.width as f32).sqrt().recip();
        let width = self.group() * self.heads.width;
        queries.clear();
        for row in piece.rows.clone() {
            queries.extend(self.values.row::<f32>(self.q, row)[kv_head * width..][..width].iter().map(|x| x * scale));
        }
        scales.clear();
        scales.extend(queries.chunks_exact_mut(self.heads.width).map(|query| self.cache.format().prepare_query(query)));
        scales.resize(scales.len() + ROWS, 0.0);
        queries.resize(queries.len() + ROWS * self.heads.width, 0.0);
    }

    /// A tile of a sequence of `end` tokens, if the cache holds whole strips.
    fn strips(&self, head: Head, table: &[BlockId], tile: usize, end: usize) -> Option<Strips> {
        let mut strips = [std::ptr::null(); _];
        let last = end.checked_sub(1)? / STRIP * STRIP;
        for (index, strip) in strips.iter_mut().enumerate() {
            *strip = self.cache.strip(head, table, last.min(tile * TILE + index * STRIP))?;
        }
        Some(strips)
    }

    /// Copies a tile into whole strips.
    ///
    /// # Safety
    /// Nothing writes the cache meanwhile.
    unsafe fn gather(&self, head: Head, table: &[BlockId], tile: usize, end: usize, buffer: &mut Vec<u8>) -> Strips {
        let strip_len = Strip { format: self.cache.format(), tokens: STRIP, width: self.heads.width }.bytes();
        buffer.resize(TILE / STRIP * strip_len + OVERREAD_BYTES + SCALES, 0);
        let aligned = buffer.as_ptr().addr().wrapping_neg() % SCALES;
        let to = &mut buffer[aligned..];
        for (first, strip) in (tile * TILE..end).step_by(STRIP).zip(to.chunks_exact_mut(strip_len)).take(TILE / STRIP) {
            // SAFETY: passed on from the caller.
            unsafe { self.cache.gather(head, table, first..end.min(first + STRIP), strip) };
        }
        std::array::from_fn(|strip| to[strip * strip_len..].as_ptr())
    }

    fn clear(&self, totals: &mut Vec<f32>, rows: usize) {
        let layout = self.layout();
        totals.resize(rows * layout.len(), 0.0);
        for total in totals.chunks_exact_mut(layout.len()) {
            layout.clear(total);
        }
    }

    fn merge(&self, totals: &mut [f32], partials: &[f32]) {
        let layout = self.layout();
        for (total, partial) in totals.chunks_exact_mut(layout.len()).zip(partials.chunks_exact(layout.len())) {
            layout.merge(self.level, total, partial);
        }
    }

    /// # Safety
    /// As for [`Self::attend`].
    unsafe fn finish(&self, piece: &Piece, kv_head: usize, totals: &[f32]) {
        let layout = self.layout();
        let head_width = self.values.width(self.out) / self.heads.query;
        let width = self.group() * head_width;
        for (row, totals) in piece.rows.clone().zip(totals.chunks_exact(self.group() * layout.len())) {
            let first = row * self.values.width(self.out) + kv_head * width;
            // SAFETY: these are the columns of this KV head in a row of this piece.
            let out = unsafe { self.values.part_mut(self.out, first..first + width) };
            for (out, total) in out.chunks_exact_mut(head_width).zip(totals.chunks_exact(layout.len())) {
                layout.finish(total, out);
            }
        }
    }

    fn layout(&self) -> Partial {
        Partial { head_dim: self.heads.width }
    }

    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.heads.group()
    }
}
