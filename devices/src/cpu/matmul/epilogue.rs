//! Turns a tile's sums into outputs.

use std::ops::Range;
use std::slice;

use crate::simd::Vector;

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

/// A tile's sums and where they go.
pub(super) struct Finish<'a> {
    pub epilogue: Epilogue<'a>,
    /// `[panels, rows, width]`.
    pub sums: &'a [f32],
    pub up_sums: &'a [f32],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

#[inline(always)]
pub(super) fn finish_tile<V: Vector>(finish: &Finish, out: *mut f32, stride: usize) {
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
