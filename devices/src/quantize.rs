//! Quantises float weights while they are read, a slab at a time.
//!
//! Both schemes are symmetric, with scales that bf16 holds exactly, so compressed-tensors can store them. A number
//! depends only on its own group of the whole tensor: not on the rectangle that it is read in, nor on the CPU.

use std::sync::Arc;

use half::bf16;

use crate::simd::{Level, MAX_LANES, Vector, dispatch};
use crate::{DType, Encoding, Error, Grouping, InputScale, Result, Role, Slab, Tensor, WeightSource};

/// With 64, SmolLM2 loses half as much perplexity again.
const INT4_GROUP: usize = 32;

/// The width to quantise weights to. The device quantises the input to 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// 8 bits, with a scale for each row.
    W8A8,
    /// 4 bits, with a scale for each 32 columns.
    W4A8,
}

impl Scheme {
    /// Bits in a weight.
    pub fn bits(self) -> u8 {
        match self {
            Scheme::W8A8 => 8,
            Scheme::W4A8 => 4,
        }
    }
}

/// A source of quantised weights in front of any other. Vectors, routers and what is already quantised pass through.
pub struct Quantizer {
    source: Arc<dyn WeightSource>,
    scheme: Scheme,
    level: Level,
}

impl Quantizer {
    /// Quantises what `source` yields.
    pub fn new(source: Arc<dyn WeightSource>, scheme: Scheme) -> Self {
        Self { source, scheme, level: Level::current() }
    }

    /// The columns of the whole tensor that share a scale. They always divide it, as compressed-tensors demands.
    fn group(&self, tensor: &Tensor) -> usize {
        let columns = tensor.shape[1];
        let sizes: &[usize] = if self.scheme == Scheme::W4A8 { &[INT4_GROUP, 16, 8] } else { &[] };
        sizes.iter().copied().find(|&size| columns.is_multiple_of(size)).unwrap_or(columns)
    }

    /// How the rectangle is encoded, unless it passes through. One that starts within a group gets shorter groups,
    /// several of which repeat a scale.
    fn target(&self, tensor: &Tensor, stored: Encoding) -> Option<Encoding> {
        if matches!(tensor.role, Role::Vector | Role::Router) || !matches!(stored, Encoding::Float(_)) {
            return None;
        }
        let group = match self.group(tensor) {
            whole if whole == tensor.shape[1] => Grouping::Row,
            group => Grouping::Columns(1 << (group | tensor.columns.start).trailing_zeros()),
        };
        Some(Encoding::Integer { bits: self.scheme.bits(), group, zero_points: false, input: InputScale::Dynamic })
    }
}

impl WeightSource for Quantizer {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        let stored = self.source.encoding(tensor)?;
        Ok(self.target(tensor, stored).unwrap_or(stored))
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let Some(encoding) = self.target(tensor, self.source.encoding(tensor)?) else {
            return self.source.read(tensor);
        };
        let group = self.group(tensor);
        let wanted = &tensor.columns;
        let covering = wanted.start / group * group..wanted.end.next_multiple_of(group);
        let floats = self.source.read(&Tensor { columns: covering.clone(), ..tensor.clone() })?;

        let rows = floats.rows;
        let columns = wanted.len();
        let skipped = wanted.start - covering.start;
        let mut data = Vec::with_capacity(rows * columns);
        let mut scales = Vec::with_capacity(rows * encoding.groups(columns));
        let mut row = Row::new(covering.len(), group);
        for index in 0..rows {
            dispatch!(self.level, quantize_row(&floats, index, self.scheme, &mut row));
            if !row.scales.iter().all(|scale| scale.is_finite()) {
                return Err(Error::Checkpoint(format!(
                    "{} cannot be quantised: its row {} holds a NaN or an infinity. Download the checkpoint again",
                    tensor.name,
                    tensor.rows.start + index
                )));
            }
            data.extend_from_slice(&row.integers[skipped..][..columns]);
            if covering == *wanted {
                scales.extend_from_slice(&row.scales);
            } else {
                let starts = (skipped..skipped + columns).step_by(encoding.group_columns(columns).unwrap_or(1).max(1));
                scales.extend(starts.map(|column| row.scales[column / group]));
            }
        }
        Ok(Slab { scales, ..Slab::new(encoding, rows, columns, data) })
    }

    fn page_in(&self, tensor: &Tensor) {
        self.source.page_in(tensor);
    }
}

/// One row on its way from floats to integers.
struct Row {
    group: usize,
    numbers: Vec<f32>,
    integers: Vec<u8>,
    scales: Vec<f32>,
    /// Room for two groups.
    scratch: [Vec<f32>; 2],
}

impl Row {
    fn new(columns: usize, group: usize) -> Self {
        Self {
            group,
            numbers: vec![0.0; columns],
            integers: vec![0; columns],
            scales: vec![0.0; columns / group],
            scratch: [(); 2].map(|()| vec![0.0; group]),
        }
    }
}

/// Adding this rounds to an integer and leaves it in the lowest bits.
const ROUND: f32 = 12_582_912.0;

#[inline(always)]
fn quantize_row<V: Vector>(floats: &Slab, index: usize, scheme: Scheme, row: &mut Row) {
    widen::<V>(floats, index, &mut row.numbers);
    // The usual group is a constant, so that its short loops unroll.
    match (scheme, row.group) {
        (Scheme::W4A8, INT4_GROUP) => quantize_groups::<V>(Scheme::W4A8, INT4_GROUP, row),
        (_, group) => quantize_groups::<V>(scheme, group, row),
    }
}

#[inline(always)]
fn quantize_groups<V: Vector>(scheme: Scheme, group: usize, row: &mut Row) {
    for (numbers, scale) in row.numbers.chunks_exact(group).zip(&mut row.scales) {
        *scale = peak(numbers);
    }
    for (numbers, scale) in row.numbers.chunks_exact(group).zip(&mut row.scales) {
        *scale = match (scheme, *scale) {
            (_, peak) if !peak.is_finite() => f32::NAN,
            (_, peak) if peak.abs() < 1e-30 => 0.0,
            // A little more, so that rounding the scale down clips nothing.
            (Scheme::W8A8, peak) => peak.abs() / 126.5,
            (Scheme::W4A8, peak) => best_int4_scale::<V>(numbers, peak, &mut row.scratch),
        };
    }
    let most = f32::from(i8::MAX >> (8 - scheme.bits()));
    for (numbers, scale) in row.numbers.chunks_exact_mut(group).zip(&mut row.scales) {
        *scale = bf16::from_f32(*scale).to_f32();
        let inverse = if *scale == 0.0 { 0.0 } else { 1.0 / *scale };
        for number in numbers {
            *number *= inverse;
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

/// Tries a few integers for the peak to stand for, one in each lane, and returns the least-squares scale of the best.
/// It is negative if the peak is positive, which puts the lone -8 to use.
///
/// Large weights count for more. Plain least squares clips them, and costs more perplexity than no search at all.
#[inline(always)]
fn best_int4_scale<V: Vector>(numbers: &[f32], peak: f32, [shares, importances]: &mut [Vec<f32>; 2]) -> f32 {
    const CANDIDATES: [f32; 8] = [-7.0, -7.4, -7.7, -8.0, -8.3, -8.6, -9.0, 7.0];

    let shares = &mut shares[..numbers.len()];
    let importances = &mut importances[..numbers.len()];
    let inverse = V::splat(1.0 / peak);
    for at in (0..numbers.len()).step_by(V::LANES) {
        let share = V::load_padded(&numbers[at..], 0.0) * inverse;
        share.store_clipped(&mut shares[at..]);
        (share * share + V::splat(0.1)).store_clipped(&mut importances[at..]);
    }
    let mut best_fit = 0.0;
    let mut best_scale = 0.0;
    for candidates in CANDIDATES.chunks(V::LANES) {
        let steps = V::load_padded(candidates, CANDIDATES[0]);
        let mut products = V::zero();
        let mut squares = V::zero();
        // No fused products here: they would round differently from one CPU to the next.
        for (&share, &importance) in shares.iter().zip(&*importances) {
            let share = V::splat(share);
            let integer = (share * steps).max(V::splat(-8.0)).min(V::splat(7.0)) + V::splat(ROUND) - V::splat(ROUND);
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
    best_scale * peak
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::MemoryWeights;

    const SCHEMES: [Scheme; 2] = [Scheme::W8A8, Scheme::W4A8];

    fn quantizer(slab: Slab, scheme: Scheme) -> (Quantizer, Tensor) {
        let tensor = Tensor::whole("w", Role::Linear, [slab.rows, slab.columns]);
        let mut source = MemoryWeights::default();
        source.insert(tensor.name.clone(), slab);
        (Quantizer::new(Arc::new(source), scheme), tensor)
    }

    /// Bell-shaped, with a variance of one.
    fn normal(rows: usize, columns: usize, dtype: DType) -> Slab {
        let mut rng = fastrand::Rng::with_seed(1);
        let numbers: Vec<f32> = (0..rows * columns).map(|_| (0..12).map(|_| rng.f32() - 0.5).sum()).collect();
        Slab::from_f32(&numbers, columns, dtype)
    }

    #[test]
    fn the_error_is_small_and_the_same_at_every_level() {
        // Rounding to the nearest of sixteen steps without a search leaves 0.086.
        for (scheme, bound) in [(Scheme::W8A8, 0.008), (Scheme::W4A8, 0.084)] {
            for dtype in [DType::F32, DType::F16, DType::BF16] {
                let exact = normal(40, 256, dtype);
                let (mut quantizer, tensor) = quantizer(exact.clone(), scheme);
                let slab = quantizer.read(&tensor).unwrap();
                let squares: f32 = slab.to_f32().iter().zip(exact.to_f32()).map(|(a, b)| (a - b).powi(2)).sum();
                assert!((squares / slab.data.len() as f32).sqrt() < bound, "{scheme:?}: {squares}");
                assert!(slab.scales.iter().all(|&scale| bf16::from_f32(scale).to_f32() == scale));
                assert!(slab.data.iter().all(|byte| matches!(byte.cast_signed() >> (scheme.bits() - 1), 0 | -1)));
                for level in Level::available() {
                    quantizer.level = level;
                    assert_eq!(quantizer.read(&tensor).unwrap(), slab);
                }
            }
        }
    }

    #[test]
    fn any_rectangle_has_the_numbers_of_the_whole() {
        for (scheme, width) in SCHEMES.into_iter().flat_map(|scheme| [192, 176, 104, 101].map(|n| (scheme, n))) {
            let (quantizer, tensor) = quantizer(normal(5, width, DType::BF16), scheme);
            let whole = quantizer.read(&tensor).unwrap().to_f32();
            for columns in [0..width, 0..48, 32..96, 48..width, 50..100, 7..9] {
                for rows in [1..4, 5..5] {
                    let part = Tensor { rows: rows.clone(), columns: columns.clone(), ..tensor.clone() };
                    let expected: Vec<f32> =
                        rows.flat_map(|row| whole[row * width..][columns.clone()].to_vec()).collect();
                    let slab = quantizer.read(&part).unwrap();
                    assert_eq!(slab.encoding, quantizer.encoding(&part).unwrap());
                    assert_eq!(slab.to_f32(), expected, "{scheme:?} {part:?}");
                }
            }
        }
    }

    #[test]
    fn vectors_routers_and_quantised_tensors_pass_through() {
        let floats = normal(2, 64, DType::F16);
        let (first, tensor) = quantizer(floats.clone(), Scheme::W8A8);
        for role in [Role::Vector, Role::Router] {
            assert_eq!(first.read(&Tensor { role, ..tensor.clone() }).unwrap(), floats);
        }
        let integers = first.read(&tensor).unwrap();
        assert_eq!(Quantizer::new(Arc::new(first), Scheme::W4A8).read(&tensor).unwrap(), integers);
    }

    #[test]
    fn zeros_stay_zeros_and_a_nan_is_refused_by_name() {
        for scheme in SCHEMES {
            for bad in [f32::NAN, f32::NEG_INFINITY] {
                let mut numbers = [0.0; 128];
                numbers[100] = bad;
                let (quantizer, tensor) = quantizer(Slab::from_f32(&numbers, 64, DType::BF16), scheme);
                assert_eq!(tensor.read(&quantizer, 0..1).unwrap().to_f32(), [0.0; 64]);
                assert!(
                    quantizer.read(&tensor).unwrap_err().to_string().starts_with("w cannot be quantised: its row 1")
                );
            }
        }
    }
}
