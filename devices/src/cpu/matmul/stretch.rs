//! The weights that a product's tiles take turns on, and the prefetch that keeps them coming.
//!
//! The last few tiles of a stretch each prefetch a share of the next, so that memory streams all through their
//! arithmetic. Any before them prefetch for themselves, from L2.

use std::ops::Range;

use super::kernel::{Ahead, Panels, Tile};
use super::layout::Kind;
use super::steps::{Bf16, F16, Lanes, Widen};
use super::tiling::{Piece, Tiling};
use super::{CACHE_LINE, Matrix, Part};
use crate::simd::dispatch;

/// How far a lone tile prefetches ahead of its own reads, over all its streams.
const PREFETCH_DISTANCE: usize = 4 << 10;

/// The same for a tile whose weights are in L2.
const NEAR_DISTANCE: usize = 1 << 10;

/// Tiles that share the prefetch of the next stretch. So many take longer to multiply than a stretch takes to read.
const FETCHING_TILES: usize = 6;

/// A worker's buffers for one part.
#[derive(Default)]
pub(super) struct Scratch {
    sums: Vec<f32>,
    widened: Vec<f32>,
}

/// Some blocks of a run of one part's panels, for one tile after another to multiply by.
pub(super) struct Stretch<'a> {
    part: &'a Part,
    tiling: Tiling,
    blocks: Range<usize>,
    input_bytes: usize,
    /// The matrix's own weights, or their widened copy.
    weights: Panels,
    /// The stretch that comes next.
    next: Panels,
    sums: &'a mut [f32],
}

impl<'a> Stretch<'a> {
    pub fn new(
        matrix: &'a Matrix,
        part: &'a Part,
        tiling: Tiling,
        panels: Range<usize>,
        blocks: Range<usize>,
        scratch: &'a mut Scratch,
    ) -> Self {
        let layout = &part.layout;
        let start = matrix.memory.as_ptr().wrapping_add(part.bytes.start);
        let from = |panel: usize, block: usize| Panels {
            first: start.wrapping_add(panel * layout.panel_bytes + layout.block_at(block)),
            count: panels.len(),
            stride: layout.panel_bytes,
            bytes: layout.panel_bytes * blocks.len() / layout.blocks,
        };
        let next = if blocks.end == layout.blocks { from(panels.end, 0) } else { from(panels.start, blocks.end) };
        let mut weights = from(panels.start, blocks.start);
        if tiling.widens {
            let copy = aligned(&mut scratch.widened, weights.count * weights.bytes / 2);
            // SAFETY: the stretch lies within the matrix, and only kernels for 16-bit floats have a widened form.
            weights = unsafe { dispatch!(matrix.level, widen(layout.kind, weights, copy)) };
        }
        let sums = aligned(&mut scratch.sums, tiling.sums(tiling.tiles - 1).end);
        Self { part, tiling, blocks, input_bytes: matrix.input_bytes, weights, next, sums }
    }

    /// Adds this stretch to a tile's sums, which are `[panels, rows, width]`.
    pub fn sum(&mut self, tile: &Piece, inputs: &[u8]) -> &[f32] {
        let Part { layout, kernel, input, .. } = self.part;
        let kernel = kernel.widened.filter(|_| self.tiling.widens).unwrap_or(kernel);
        let rows = &tile.range;
        let ahead = self.ahead(tile);
        let sums = &mut self.sums[self.tiling.sums(tile.later)];
        let x = &inputs[rows.start * self.input_bytes + input + self.blocks.start * layout.input_block_bytes()..];
        let tile = Tile {
            layout,
            blocks: self.blocks.clone(),
            weights: self.weights,
            x: x.as_ptr(),
            x_stride: self.input_bytes,
            out: sums.as_mut_ptr(),
            ahead,
        };
        // SAFETY: the kernel suits the weights and the CPU has its level, and `multiply` checked the panels and rows.
        unsafe { kernel.tiles[rows.len() - 1](&tile) };
        &sums[..self.weights.count * rows.len() * layout.width]
    }

    fn ahead(&self, tile: &Piece) -> Ahead {
        let fetching = self.tiling.tiles.min(FETCHING_TILES);
        match fetching.checked_sub(tile.later + 1) {
            _ if fetching == 1 => Ahead { panels: self.weights, lead: PREFETCH_DISTANCE },
            None => Ahead { panels: self.weights, lead: NEAR_DISTANCE },
            Some(turn) => {
                let next = self.next;
                let bytes = self.next.bytes.div_ceil(fetching);
                // Whole panels lie end to end, and come sooner if they are asked for in that order.
                let (skip, stride) =
                    if next.bytes == next.stride { (next.count * bytes, bytes) } else { (bytes, next.stride) };
                Ahead { panels: Panels { first: next.first.wrapping_add(turn * skip), stride, bytes, ..next }, lead: 0 }
            }
        }
    }
}

/// `length` numbers of `buffer` that start a cache line. They keep their values while `length` is the same.
fn aligned(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(length + CACHE_LINE / 4), 0.0);
    let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / 4;
    &mut buffer[start..][..length]
}

/// Copies panels as f32.
///
/// # Safety
/// They are a matrix's own, and of this `kind` of 16-bit float.
#[inline(always)]
unsafe fn widen<V: Lanes>(kind: Kind, from: Panels, to: &mut [f32]) -> Panels {
    for (panel, to) in to.chunks_exact_mut(from.bytes / 2).enumerate() {
        for (column, to) in to.chunks_exact_mut(2 * V::LANES).enumerate() {
            let at = from.first.wrapping_add(panel * from.stride + column * 4 * V::LANES);
            // SAFETY: as the caller vouches.
            let [left, right]: [V; 2] = unsafe { if kind == Kind::F16 { F16::widen(at) } else { Bf16::widen(at) } };
            left.store(to);
            right.store(&mut to[V::LANES..]);
        }
    }
    Panels { first: to.as_ptr().cast(), count: from.count, stride: 2 * from.bytes, bytes: 2 * from.bytes }
}
