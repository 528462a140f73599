//! The arithmetic behind the operators, on host slices. Everything is computed in f32 and rounded once, when stored.

pub mod attention;
pub mod dtype;
pub mod matrix;
mod products;

use std::cmp::Ordering;

#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    // Independent sums, so that the loop vectorises.
    const LANES: usize = 32;
    let (left, left_rest) = left.as_chunks::<LANES>();
    let (right, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    let folded: [f32; 8] = std::array::from_fn(|at| sums[at] + sums[at + 8] + sums[at + 16] + sums[at + 24]);
    folded.iter().sum::<f32>() + left_rest.iter().zip(right_rest).map(|(a, b)| a * b).sum::<f32>()
}

#[inline(always)]
pub fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

pub fn softmax(row: &mut [f32]) {
    softmax_and_log_sum(row);
}

/// Also gives the log-sum-exp of what the row held.
pub fn softmax_and_log_sum(row: &mut [f32]) -> f32 {
    let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for value in row.iter_mut() {
        *value = (*value - max).exp();
    }
    let total = row.iter().map(|&value| f64::from(value)).sum::<f64>() as f32;
    for value in row.iter_mut() {
        *value /= total;
    }
    max + total.ln()
}

pub fn log_softmax(row: &mut [f32]) {
    let max = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_total = row.iter().map(|&value| f64::from((value - max).exp())).sum::<f64>().ln() as f32;
    for value in row.iter_mut() {
        *value = *value - max - log_total;
    }
}

/// A key that puts positions in an arbitrary order, another for each `salt`.
pub fn scramble(salt: usize, at: usize) -> u64 {
    fastrand::Rng::with_seed((salt as u64).rotate_left(32) ^ at as u64).u64(..)
}

/// [`top_by`] where ties go to the first.
pub fn top(row: &[f32], k: usize, largest: bool) -> Vec<usize> {
    top_by(row, k, largest, |at| at as u64)
}

/// The positions of the `k` extreme values, in order. NaN counts as largest, so poison surfaces.
pub fn top_by<T: Copy + Into<f64>>(row: &[T], k: usize, largest: bool, tie: impl Fn(usize) -> u64) -> Vec<usize> {
    let order = |a: &usize, b: &usize| -> Ordering {
        let (x, y): (f64, f64) = (row[*a].into(), row[*b].into());
        let rising = x.partial_cmp(&y).unwrap_or_else(|| x.is_nan().cmp(&y.is_nan()));
        (if largest { rising.reverse() } else { rising }).then_with(|| tie(*a).cmp(&tie(*b)))
    };
    let mut positions: Vec<usize> = (0..row.len()).collect();
    if k < positions.len() {
        positions.select_nth_unstable_by(k, order);
        positions.truncate(k);
    }
    positions.sort_unstable_by(order);
    positions
}

/// Scales a row to lie within ±`limit`, and returns the scale that undoes it.
pub fn rescale(row: &mut [f32], limit: f32) -> f32 {
    let largest =
        row.iter().fold(0.0, |max: f32, value| if value.is_nan() || value.abs() > max { value.abs() } else { max });
    let inverse = if largest > 0.0 { limit / largest } else { 0.0 };
    row.iter_mut().for_each(|value| *value *= inverse);
    largest / limit
}

/// [`rescale`] to whole numbers within ±127.
pub fn quantize(row: &mut [f32]) -> f32 {
    let scale = rescale(row, 127.0);
    row.iter_mut().for_each(|value| *value = value.round_ties_even());
    scale
}
