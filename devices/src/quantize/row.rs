//! Rounds one row of floats to integers and scales.
//!
//! No products are fused here, and no sum is split over lanes: either would round differently from one CPU to the next.

use std::iter::{repeat_n, zip};

use half::bf16;

use super::feedback::Feedback;
use crate::simd::{MAX_LANES, ROUND, Vector};
use crate::{DType, Encoding, Slab};

/// The steps of 4 bits that a group's peak may stand for. Most are negative, which puts the lone -8 to use.
/// Twice as many gain nothing on SmolLM2.
const STEPS: [f32; 8] = [-7.0, -7.4, -7.7, -8.0, -8.3, -8.6, -9.0, 7.0];

/// Without calibration, the error of a weight counts as this plus the square of its share of the peak. Plain least
/// squares clips the large weights, and costs more perplexity than no search at all.
const BASE_IMPORTANCE: f32 = 0.3;

/// One row on its way from floats to integers.
pub(super) struct Row<'a> {
    bits: u8,
    group: usize,
    /// What each column is multiplied by.
    factors: Option<&'a [f32]>,
    /// Given if the matrix is calibrated.
    feedback: Option<&'a Feedback>,
    numbers: Vec<f32>,
    /// Room for two groups.
    scratch: [Vec<f32>; 2],
    pub integers: Vec<u8>,
    pub scales: Vec<f32>,
}

impl<'a> Row<'a> {
    pub fn new(
        bits: u8,
        [columns, group]: [usize; 2],
        factors: Option<&'a [f32]>,
        feedback: Option<&'a Feedback>,
    ) -> Self {
        Self {
            bits,
            group,
            factors,
            feedback,
            numbers: vec![0.0; columns],
            scratch: [(); 2].map(|()| vec![0.0; group]),
            integers: vec![0; columns],
            scales: vec![0.0; columns / group],
        }
    }
}

/// Fills in `row` from the row of `floats` at `index`, divided by `divisor`.
#[inline(always)]
pub(super) fn quantize_row<V: Vector>(floats: &Slab, index: usize, divisor: f32, row: &mut Row) {
    widen::<V>(floats, index, &mut row.numbers);
    for (number, factor) in zip(&mut row.numbers, row.factors.unwrap_or_default()) {
        *number *= factor;
    }
    // The usual groups are constants, so that their short loops unroll.
    match row.group {
        64 => quantize_groups::<V>(64, divisor, row),
        32 => quantize_groups::<V>(32, divisor, row),
        group => quantize_groups::<V>(group, divisor, row),
    }
}

#[inline(always)]
fn quantize_groups<V: Vector>(group: usize, divisor: f32, row: &mut Row) {
    let most = f32::from(i8::MAX >> (8 - row.bits));
    for (numbers, scale) in row.numbers.chunks_exact(group).zip(&mut row.scales) {
        *scale = peak(numbers);
    }
    for (index, (numbers, scale)) in row.numbers.chunks_exact(group).zip(&mut row.scales).enumerate() {
        *scale = match *scale {
            peak if !peak.is_finite() => f32::NAN,
            peak if peak.abs() < 1e-30 => 0.0,
            // A little more, so that rounding the scale down clips nothing.
            peak if row.bits == 8 => peak.abs() / 126.5,
            peak => {
                let [shares, guessed] = row.scratch.each_mut().map(|room| &mut room[..group]);
                weigh::<V>(numbers, peak, shares, guessed);
                let importances = row.feedback.map_or(&*guessed, |known| &known.importances[index * group..][..group]);
                peak * best_scale::<V>(shares, importances, most)
            }
        };
    }
    for scale in &mut row.scales {
        *scale = bf16::from_f32(*scale / divisor).to_f32();
    }
    let scales = row.scales.iter().map(|scale| scale * divisor);
    if let Some(feedback) = row.feedback {
        feedback.round(&mut row.numbers, scales.flat_map(|scale| repeat_n(scale, group)), most);
    } else {
        for (numbers, scale) in row.numbers.chunks_exact_mut(group).zip(scales) {
            let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
            for number in numbers {
                *number *= inverse;
            }
        }
    }
    for (integer, number) in row.integers.iter_mut().zip(&row.numbers) {
        *integer = (number.clamp(-most - 1.0, most) + ROUND).to_bits() as u8;
    }
}

#[inline(always)]
fn widen<V: Vector>(floats: &Slab, index: usize, out: &mut [f32]) {
    let row_bytes = floats.columns * floats.encoding.bits() / 8;
    let bytes = &floats.data[index * row_bytes..][..row_bytes];
    match floats.encoding {
        Encoding::Float(DType::BF16) => {
            for (out, &bits) in out.iter_mut().zip(bytes.as_chunks().0) {
                *out = f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16);
            }
        }
        Encoding::Float(DType::F16) => {
            for (out, bytes) in out.chunks_mut(V::LANES).zip(bytes.chunks(2 * V::LANES)) {
                let mut halves = [half::f16::ZERO; MAX_LANES];
                for (half, &bits) in halves.iter_mut().zip(bytes.as_chunks().0) {
                    *half = half::f16::from_le_bytes(bits);
                }
                // SAFETY: no vector is longer than `halves`.
                unsafe { V::read_f16(halves.as_ptr()) }.store_clipped(out);
            }
        }
        _ => out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bits)| *out = f32::from_le_bytes(bits)),
    }
}

/// The number of the largest magnitude, with its sign. A NaN counts as the largest.
#[inline(always)]
fn peak(numbers: &[f32]) -> f32 {
    f32::from_bits(numbers.iter().fold(0, |peak, number| number.to_bits().rotate_left(1).max(peak)).rotate_right(1))
}

/// Writes each number's share of the peak, and a guess at what its error costs.
#[inline(always)]
fn weigh<V: Vector>(numbers: &[f32], peak: f32, shares: &mut [f32], importances: &mut [f32]) {
    let inverse = V::splat(1.0 / peak);
    for at in (0..numbers.len()).step_by(V::LANES) {
        let share = V::load_padded(&numbers[at..], 0.0) * inverse;
        share.store_clipped(&mut shares[at..]);
        (share * share + V::splat(BASE_IMPORTANCE)).store_clipped(&mut importances[at..]);
    }
}

/// Tries the [`STEPS`], one in each lane, and returns the least-squares scale of the best, as a share of the peak.
#[inline(always)]
fn best_scale<V: Vector>(shares: &[f32], importances: &[f32], most: f32) -> f32 {
    let stretch = V::splat((most + 1.0) / 8.0);
    let [least, most] = [V::splat(-most - 1.0), V::splat(most)];
    let mut best_fit = 0.0;
    let mut best_scale = 0.0;
    for steps in STEPS.chunks(V::LANES) {
        let steps = V::load_padded(steps, steps[0]) * stretch;
        let mut products = V::zero();
        let mut squares = V::zero();
        for (&share, &importance) in zip(shares, importances) {
            let share = V::splat(share);
            let integer = (share * steps).max(least).min(most) + V::splat(ROUND) - V::splat(ROUND);
            let weighted = integer * V::splat(importance);
            products = products + weighted * share;
            squares = squares + weighted * integer;
        }
        let scales = products / squares;
        let fits = scales * products;
        let fit = fits.reduce_max();
        if fit > best_fit {
            (best_fit, best_scale) = (fit, scales.to_array()[V::splat(fit).above(fits).trailing_ones() as usize]);
        }
    }
    best_scale
}
