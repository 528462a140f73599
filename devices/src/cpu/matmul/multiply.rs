//! Cuts a product into tiles that suit the caches, and finishes each tile's outputs.
//!
//! A short run of panels stays in L2 while the input passes by, a tile of rows at a time. The last few tiles each prefetch
//! a share of the next run, so that memory streams all through their arithmetic. Any before them prefetch for themselves,
//! from L2.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use super::kernel::{MAX_STREAMS, Tile};
use super::{CACHE_LINE, Matrix, Part};
use crate::cpu::simd::{Vector, dispatch, prefetch};

/// The weights that all tiles take turns on. This run and the next must fit L2. On Zen 3, 32 KiB is 8% slower.
const RUN_BYTES: usize = 144 << 10;

/// How far a lone tile prefetches ahead of its own reads, over all its streams.
const PREFETCH_DISTANCE: usize = 4 << 10;

/// The same for a tile whose weights are in L2.
const NEAR_DISTANCE: usize = 1 << 10;

/// Tiles that share the prefetch of the next run. So many take longer to multiply than a run takes to read.
const FETCHING_TILES: usize = 6;

/// Outputs of one call of a kernel.
const TILE_OUTPUTS: usize = 2048;

/// Which panels to multiply by.
#[derive(Clone, Debug)]
pub struct Product<'a> {
    /// The expert, or else zero.
    pub matrix: usize,
    /// The part of that matrix.
    pub part: usize,
    /// Panels of that part.
    pub panels: Range<usize>,
    /// What becomes of the sums.
    pub epilogue: Epilogue<'a>,
}

/// What happens to sums on their way out.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue<'a> {
    /// Nothing.
    None,
    /// Adds a number for each of the part's outputs.
    Bias(&'a [f32]),
    /// `silu(this part's sums) * the next part's`.
    SwiGlu,
}

#[repr(align(64))]
struct Sums([MaybeUninit<f32>; TILE_OUTPUTS]);

/// One tile's place in the product.
struct Place {
    rows: Range<usize>,
    panels: Range<usize>,
    /// Which tile it is, and how many there are.
    index: usize,
    tiles: usize,
}

impl Matrix {
    /// Multiplies every prepared row of `inputs` by some panels. Output `column` of the part goes to
    /// `out[row * stride + column]`.
    ///
    /// # Safety
    /// Those places are valid for the panels' outputs, and nobody else uses them meanwhile.
    pub unsafe fn multiply(&self, product: &Product, inputs: &[u8], out: *mut f32, stride: usize) {
        let part = self.part(product.matrix, product.part);
        let up = matches!(product.epilogue, Epilogue::SwiGlu).then(|| self.part(product.matrix, product.part + 1));
        let width = part.layout.width;
        assert!(product.panels.end <= part.outputs().div_ceil(width) && inputs.len().is_multiple_of(self.input_bytes));
        assert!(up.is_none_or(|up| up.outputs() == part.outputs()));

        let (mut sums, mut up_sums) = (Sums([MaybeUninit::uninit(); _]), Sums([MaybeUninit::uninit(); _]));
        let rows = inputs.len() / self.input_bytes;
        let tile_rows = part.kernel.height(rows).min(up.unwrap_or(part).kernel.height(rows));
        self.for_each_tile(part, product.panels.clone(), rows, tile_rows, |place| {
            let columns = place.panels.start * width..part.outputs().min(place.panels.end * width);
            // The outputs are far apart and seldom in any near cache.
            for row in place.rows.clone() {
                columns.clone().step_by(CACHE_LINE / 4).for_each(|at| prefetch(out.wrapping_add(row * stride + at)));
            }
            let sums = self.sum(part, place, inputs, &mut sums);
            let up_sums = up.map_or(sums, |up| self.sum(up, place, inputs, &mut up_sums));
            let finish = Finish { epilogue: product.epilogue, sums, up_sums, columns, rows: place.rows.clone() };
            dispatch!(self.level, finish_tile(&finish, out, stride));
        });
    }

    fn for_each_tile(
        &self,
        part: &Part,
        panels: Range<usize>,
        rows: usize,
        tile_rows: usize,
        mut visit: impl FnMut(&Place),
    ) {
        let tiles = rows.div_ceil(tile_rows);
        let most = TILE_OUTPUTS / (rows.clamp(1, tile_rows) * part.layout.width) / MAX_STREAMS * MAX_STREAMS;
        let cached = (RUN_BYTES / part.layout.panel_bytes).max(1).next_multiple_of(part.kernel.largest.1);
        let run = if tiles == 1 { most } else { cached.min(most) };
        // Tiles differ by at most a row, so that none is left with too few to be efficient.
        let (height, taller) = (rows / tiles.max(1), rows % tiles.max(1));
        let first_row = |tile: usize| tile * height + tile.min(taller);
        for first in panels.clone().step_by(run) {
            for index in 0..tiles {
                let (rows, panels) = (first_row(index)..first_row(index + 1), first..panels.end.min(first + run));
                visit(&Place { rows, panels, index, tiles });
            }
        }
    }

    /// Runs the kernel, and returns `[panels, rows, width]`.
    fn sum<'a>(&self, part: &Part, place: &Place, inputs: &[u8], sums: &'a mut Sums) -> &'a [f32] {
        let (panel_bytes, panels) = (part.layout.panel_bytes, place.panels.len());
        let panel = |index: usize| self.memory.as_ptr().wrapping_add(part.bytes.start + index * panel_bytes);
        let fetching = place.tiles.min(FETCHING_TILES);
        let (ahead, ahead_per_panel, lead) = match (place.index + fetching).checked_sub(place.tiles) {
            _ if place.tiles == 1 => (panel(place.panels.start), panel_bytes, PREFETCH_DISTANCE),
            None => (panel(place.panels.start), panel_bytes, NEAR_DISTANCE),
            Some(turn) => {
                let share = panel_bytes.div_ceil(fetching);
                (panel(place.panels.end).wrapping_add(turn * panels * share), share, 0)
            }
        };
        let per_panel = place.rows.len() * part.layout.width;
        let sums = &mut sums.0[..panels.next_multiple_of(MAX_STREAMS) * per_panel];
        let tile = Tile {
            layout: &part.layout,
            weights: panel(place.panels.start),
            panels,
            x: inputs[place.rows.start * self.input_bytes + part.input..].as_ptr(),
            x_stride: self.input_bytes,
            out: sums.as_mut_ptr().cast(),
            ahead,
            ahead_per_panel,
            lead,
        };
        // SAFETY: the kernel is the layout's own and the CPU has its level; `multiply` checked the panels and rows;
        // and the kernel writes the sums of every panel.
        unsafe {
            part.kernel.tiles[place.rows.len() - 1](&tile);
            sums[..panels * per_panel].assume_init_ref()
        }
    }
}

/// A tile's sums and where they go.
struct Finish<'a> {
    epilogue: Epilogue<'a>,
    sums: &'a [f32],
    up_sums: &'a [f32],
    rows: Range<usize>,
    columns: Range<usize>,
}

#[inline(always)]
fn finish_tile<V: Vector>(finish: &Finish, out: *mut f32, stride: usize) {
    // Each arm is compiled apart, so that no loop asks again.
    match finish.epilogue {
        Epilogue::None => finish.write::<V>(Epilogue::None, out, stride),
        Epilogue::Bias(bias) => finish.write::<V>(Epilogue::Bias(bias), out, stride),
        Epilogue::SwiGlu => finish.write::<V>(Epilogue::SwiGlu, out, stride),
    }
}

impl Finish<'_> {
    #[inline(always)]
    fn write<V: Vector>(&self, epilogue: Epilogue, out: *mut f32, stride: usize) {
        let width = 2 * V::LANES;
        let per_panel = self.rows.len() * width;
        let panels = self.sums.chunks_exact(per_panel).zip(self.up_sums.chunks_exact(per_panel));
        for (column, (sums, up_sums)) in self.columns.clone().step_by(width).zip(panels) {
            let outputs = width.min(self.columns.end - column);
            for (row, (sums, up_sums)) in
                self.rows.clone().zip(sums.chunks_exact(width).zip(up_sums.chunks_exact(width)))
            {
                // SAFETY: the caller of `multiply` vouches for these outputs.
                let out = unsafe { slice::from_raw_parts_mut(out.wrapping_add(row * stride + column), outputs) };
                for at in [0, V::LANES] {
                    let Some(out) = out.get_mut(at..) else { break };
                    let sum = V::load(&sums[at..]);
                    let value = match epilogue {
                        Epilogue::None => sum,
                        Epilogue::Bias(bias) => sum + V::load_padded(&bias[column + at..], 0.0),
                        Epilogue::SwiGlu => sum.silu() * V::load(&up_sums[at..]),
                    };
                    value.store_clipped(out);
                }
            }
        }
    }
}
