//! Runs a product, tile by tile.

use std::cell::RefCell;
use std::ops::Range;

use super::epilogue::{Epilogue, Finish, finish_tile};
use super::stretch::{Scratch, Stretch};
use super::tiling::{Tiling, pieces};
use super::{Matrix, Part};
use crate::cpu::lines::CACHE_LINE;
use crate::simd::{dispatch, prefetch};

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

thread_local!(static SCRATCH: RefCell<[Scratch; 2]> = RefCell::default());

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

        let rows = inputs.len() / self.input_bytes;
        if rows == 0 {
            return;
        }
        let tiling = Tiling::new(part, up, rows);
        SCRATCH.with_borrow_mut(|[scratch, up_scratch]| {
            for first in product.panels.clone().step_by(tiling.run) {
                let panels = first..product.panels.end.min(first + tiling.run);
                let columns = first * width..part.outputs().min(panels.end * width);
                let blocks = |part: &Part| pieces(part.layout.blocks, tiling.stretches);
                for (blocks, up_blocks) in blocks(part).zip(blocks(up.unwrap_or(part))) {
                    let is_last = blocks.later == 0;
                    let mut stretch = Stretch::new(self, part, tiling, panels.clone(), blocks.range, scratch);
                    let mut up =
                        up.map(|up| Stretch::new(self, up, tiling, panels.clone(), up_blocks.range, up_scratch));
                    for tile in pieces(rows, tiling.tiles) {
                        if is_last {
                            prefetch_outputs(out, stride, tile.range.clone(), columns.clone());
                        }
                        let sums = stretch.sum(&tile, inputs);
                        let up_sums = up.as_mut().map_or(sums, |up| up.sum(&tile, inputs));
                        if is_last {
                            let epilogue = product.epilogue;
                            let rows = tile.range;
                            let columns = columns.clone();
                            let finish = Finish { epilogue, sums, up_sums, rows, columns };
                            dispatch!(self.level, finish_tile(&finish, out, stride));
                        }
                    }
                }
            }
        });
    }
}

/// They are far apart, and seldom in any near cache.
fn prefetch_outputs(out: *const f32, stride: usize, rows: Range<usize>, columns: Range<usize>) {
    for row in rows {
        columns.clone().step_by(CACHE_LINE / 4).for_each(|at| prefetch(out.wrapping_add(row * stride + at)));
    }
}
