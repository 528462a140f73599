//! `out += (x · downᵀ) · up`, a tile of rows at a time.
//!
//! The first product has few outputs, so its lanes run along the inputs. In the second a lane is an output. Either way
//! each number is summed in one fixed order, whichever rows share its tile.

use std::iter::zip;

use crate::simd::{Level, MAX_LANES, Vector, dispatch, prefetch};
use crate::{Change, DType, Tensor};

/// A tile has so many rows by [`WIDTH`] vectors of sums. With the operands they fill sixteen registers.
const HEIGHT: usize = 3;
const WIDTH: usize = 4;

/// How far ahead in each row of `up` its numbers are asked for: four cache lines.
const AHEAD: usize = 128;

/// A change, as far as it meets a rank's share of its tensor.
#[derive(Clone, Copy)]
pub(super) struct Factors<'a> {
    pub dtype: DType,
    pub change: &'a Change,
    pub tensor: &'a Tensor,
}

/// A row of a matmul's input, and its outputs for the tensor.
pub(super) struct Row<'a> {
    pub x: &'a [f32],
    pub out: &'a mut [f32],
}

/// The first product, with the tile's rows side by side.
type Low = [[f32; HEIGHT]; Change::MAX_RANK];

pub(super) fn add_change(level: Level, factors: Factors, rows: &mut [Row]) {
    let Tensor { rows: outputs, columns: inputs, .. } = factors.tensor;
    assert!(rows.iter().all(|row| row.x.len() == inputs.len() && row.out.len() == outputs.len()));
    dispatch!(level, add_to_tiles(factors, rows));
}

#[inline(always)]
fn add_to_tiles<V: Vector>(factors: Factors, rows: &mut [Row]) {
    let low = &mut [[0.0; HEIGHT]; Change::MAX_RANK];
    for tile in rows.chunks_mut(HEIGHT) {
        match (factors.dtype == DType::F16, tile.len()) {
            (false, 1) => add_to_tile::<V, false, 1>(factors, tile, low),
            (false, 2) => add_to_tile::<V, false, 2>(factors, tile, low),
            (false, _) => add_to_tile::<V, false, HEIGHT>(factors, tile, low),
            (true, 1) => add_to_tile::<V, true, 1>(factors, tile, low),
            (true, 2) => add_to_tile::<V, true, 2>(factors, tile, low),
            (true, _) => add_to_tile::<V, true, HEIGHT>(factors, tile, low),
        }
    }
}

#[inline(always)]
fn add_to_tile<V: Vector, const F16: bool, const ROWS: usize>(factors: Factors, tile: &mut [Row], low: &mut Low) {
    let tile: &mut [Row; ROWS] = tile.try_into().expect("the caller counted the rows");
    shrink::<V, F16, ROWS>(factors, tile, low);
    expand::<V, F16, ROWS>(factors, tile, &low[..factors.change.rank]);
}

/// `low = x · downᵀ`.
#[inline(always)]
fn shrink<V: Vector, const F16: bool, const ROWS: usize>(factors: Factors, tile: &[Row; ROWS], low: &mut Low) {
    let Factors { change, tensor, .. } = factors;
    let inputs = tensor.columns.len();
    let whole = inputs / V::LANES * V::LANES;
    let next_rows = WIDTH * tensor.shape[1];
    for first in (0..change.rank).step_by(WIDTH) {
        // Past the last row that one is repeated, and its sums are not read.
        let down: [&[u16]; WIDTH] =
            std::array::from_fn(|at| change.down_row(tensor, (first + at).min(change.rank - 1)));
        let mut sums = [[V::zero(); ROWS]; WIDTH];
        let mut x = [V::zero(); ROWS];
        for at in (0..whole).step_by(V::LANES) {
            for (x, row) in zip(&mut x, tile) {
                // SAFETY: `add_change` has checked that the row has `inputs` numbers.
                *x = unsafe { V::read(row.x.as_ptr().add(at)) };
            }
            for (sums, down) in zip(&mut sums, down) {
                prefetch(down.as_ptr().wrapping_add(next_rows + at));
                // SAFETY: so has a row of `down`.
                multiply_add(sums, &x, unsafe { widen::<V, F16>(down.as_ptr().add(at)) });
            }
        }
        if whole < inputs {
            for (x, row) in zip(&mut x, tile) {
                *x = V::load_padded(&row.x[whole..], 0.0);
            }
            for (sums, down) in zip(&mut sums, down) {
                multiply_add(sums, &x, widen_padded::<V, F16>(&down[whole..]));
            }
        }
        for (low, sums) in zip(&mut low[first..], sums) {
            for (low, sum) in zip(low, sums) {
                *low = sum.sum();
            }
        }
    }
}

/// `out += low · up`.
#[inline(always)]
fn expand<V: Vector, const F16: bool, const ROWS: usize>(
    factors: Factors,
    tile: &mut [Row; ROWS],
    low: &[[f32; HEIGHT]],
) {
    let Factors { change, tensor, .. } = factors;
    let outputs = tensor.rows.len();
    let whole = outputs / (WIDTH * V::LANES) * (WIDTH * V::LANES);
    let stride = tensor.shape[0];
    let up = &change.up[tensor.rows.start..(low.len() - 1) * stride + tensor.rows.end];
    for first in (0..whole).step_by(WIDTH * V::LANES) {
        let mut sums = [[V::zero(); ROWS]; WIDTH];
        for (index, low) in low.iter().enumerate() {
            let low = splat::<V, ROWS>(low);
            let up = up.as_ptr().wrapping_add(index * stride + first);
            prefetch(up.wrapping_add(AHEAD));
            for (vector, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the slice has `outputs` numbers from the start of each of its rows.
                multiply_add(sums, &low, unsafe { widen::<V, F16>(up.add(vector * V::LANES)) });
            }
        }
        for (vector, sums) in sums.into_iter().enumerate() {
            for (row, sum) in zip(&mut *tile, sums) {
                let out = &mut row.out[first + vector * V::LANES..];
                (V::load(out) + sum).store(out);
            }
        }
    }
    for first in (whole..outputs).step_by(V::LANES) {
        let mut sums = [V::zero(); ROWS];
        for (index, low) in low.iter().enumerate() {
            let up = widen_padded::<V, F16>(&change.up_row(tensor, index)[first..]);
            multiply_add(&mut sums, &splat(low), up);
        }
        for (row, sum) in zip(&mut *tile, sums) {
            let out = &mut row.out[first..];
            (V::load_padded(out, 0.0) + sum).store_clipped(out);
        }
    }
}

#[inline(always)]
fn multiply_add<V: Vector, const ROWS: usize>(sums: &mut [V; ROWS], rows: &[V; ROWS], weights: V) {
    for (sum, row) in zip(sums, rows) {
        *sum = row.mul_add(weights, *sum);
    }
}

#[inline(always)]
fn splat<V: Vector, const ROWS: usize>(numbers: &[f32; HEIGHT]) -> [V; ROWS] {
    let mut vectors = [V::zero(); ROWS];
    for (vector, &number) in zip(&mut vectors, numbers) {
        *vector = V::splat(number);
    }
    vectors
}

/// # Safety
/// `bits` is valid for reading a vector's worth.
#[inline(always)]
unsafe fn widen<V: Vector, const F16: bool>(bits: *const u16) -> V {
    // SAFETY: passed on from the caller, and both types are a `u16`.
    unsafe { if F16 { V::read_f16(bits.cast()) } else { V::read_bf16(bits.cast()) } }
}

/// With zeros in the lanes for which `bits` is too short.
#[inline(always)]
fn widen_padded<V: Vector, const F16: bool>(bits: &[u16]) -> V {
    let mut lanes = [0; MAX_LANES];
    let count = bits.len().min(V::LANES);
    lanes[..count].copy_from_slice(&bits[..count]);
    // SAFETY: no vector is longer than `lanes`.
    unsafe { widen::<V, F16>(lanes.as_ptr()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Role;

    /// Small whole numbers, whose sums are exact in any order.
    #[test]
    fn every_level_and_type_is_exact_on_a_share_with_ragged_edges() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let mut numbers = |count: usize| Vec::from_iter((0..count).map(|_| f32::from(rng.i8(-4..=4))));
        let tensor = Tensor { rows: 3..78, columns: 5..42, ..Tensor::whole("w", Role::Linear, [80, 50]) };
        let (inputs, outputs) = (tensor.columns.len(), tensor.rows.len());
        for (dtype, rank, height) in [(DType::BF16, 1, 1), (DType::BF16, 6, 5), (DType::F16, 9, 4), (DType::F16, 4, 2)]
        {
            let [down, up, x, before] = [rank * 50, rank * 80, height * inputs, height * outputs].map(&mut numbers);
            let mut wanted = before.clone();
            for (x, out) in zip(x.chunks(inputs), wanted.chunks_mut(outputs)) {
                for (down, up) in zip(down.chunks(50), up.chunks(80)) {
                    let low: f32 = zip(x, &down[5..]).map(|(x, down)| x * down).sum();
                    zip(&mut *out, &up[3..]).for_each(|(out, up)| *out += low * up);
                }
            }
            let change = &Change::new(dtype, rank, &down, &up);
            for level in Level::available() {
                let mut found = before.clone();
                let rows = zip(x.chunks(inputs), found.chunks_mut(outputs)).map(|(x, out)| Row { x, out });
                add_change(level, Factors { dtype, change, tensor: &tensor }, &mut Vec::from_iter(rows));
                assert_eq!(found, wanted, "{level}, {dtype:?}, rank {rank}");
            }
        }
    }
}
