//! The weights that a product's tiles take turns on, and the prefetch that keeps them coming.
//!
//! The last few tiles of a stretch each prefetch a share of the next, so that memory streams all through their
//! arithmetic. Any before them prefetch for themselves, from L2.

use std::ops::Range;

use super::kernel::{Ahead, Panels, Tile};
use super::layout::Kind;
use super::tiling::{Piece, Tiling};
use super::{Matrix, Part, compact};
#[cfg(any(test, target_arch = "x86_64"))]
use super::{step::Step, steps::Lanes};
use crate::cpu::lines::aligned;
use crate::simd::prefetch;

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
    panels: Range<usize>,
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
        if let Some(widening) = part.kernel.widening.filter(|_| tiling.widens) {
            let numbers = blocks.len() * layout.block * layout.width;
            let copy = aligned(&mut scratch.widened, weights.count * numbers);
            for (index, to) in copy.chunks_exact_mut(numbers).enumerate() {
                let from = weights.first.wrapping_add(index * weights.stride);
                // SAFETY: the stretch lies within the matrix, and has the kernel's kind.
                unsafe { (widening.copy)(from.sub(layout.block_at(blocks.start)), from, to) };
            }
            let bytes = numbers * size_of::<f32>();
            weights = Panels { first: copy.as_ptr().cast(), count: weights.count, stride: bytes, bytes };
        }
        if layout.kind == Kind::Compact {
            panels.clone().for_each(|panel| prefetch(part.strays(panel).as_ptr()));
        }
        let sums = aligned(&mut scratch.sums, tiling.sums(tiling.tiles - 1).end);
        Self { part, tiling, panels, blocks, input_bytes: matrix.input_bytes, weights, next, sums }
    }

    /// Adds this stretch to a tile's sums, which are `[panels, rows, width]`.
    pub fn sum(&mut self, tile: &Piece, inputs: &[u8]) -> &[f32] {
        let Part { layout, kernel, input, .. } = self.part;
        let kernel = kernel.widening.filter(|_| self.tiling.widens).map_or(kernel, |widening| widening.kernel);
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
        let sums = &mut sums[..self.weights.count * rows.len() * layout.width];
        if layout.kind == Kind::Compact && self.blocks.end == layout.blocks {
            for (panel, sums) in self.panels.clone().zip(sums.chunks_exact_mut(rows.len() * layout.width)) {
                let strays = self.part.strays(panel);
                for (row, sums) in rows.clone().zip(sums.chunks_exact_mut(layout.width)) {
                    compact::mend(strays, &inputs[row * self.input_bytes + input..], sums);
                }
            }
        }
        sums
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

/// Copies some turns of a panel as f32.
///
/// # Safety
/// They start at `from`, within a matrix's `panel` of the step's kind, and have as many numbers as `to`.
#[cfg(any(test, target_arch = "x86_64"))]
#[inline(always)]
pub(super) unsafe fn widen<V: Lanes, S: Step<Vector = V, Weights = [V; 2]>>(
    panel: *const u8,
    from: *const u8,
    to: &mut [f32],
) {
    let width = 2 * V::LANES;
    let column_bytes = width * S::KIND.weight_bits() / 8;
    for (turn, to) in to.chunks_exact_mut(4 * width).enumerate() {
        let at = |column: usize| from.wrapping_add((4 * turn + column) * column_bytes);
        let table = panel.cast();
        // SAFETY: as the caller vouches.
        let columns = unsafe {
            [
                S::decode::<0>(at(0), table),
                S::decode::<1>(at(1), table),
                S::decode::<2>(at(2), table),
                S::decode::<3>(at(3), table),
            ]
        };
        for (index, half) in columns.as_flattened().iter().enumerate() {
            half.store(&mut to[index * V::LANES..]);
        }
    }
}
