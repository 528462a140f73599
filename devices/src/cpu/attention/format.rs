//! How keys, values and queries become the numbers that attention multiplies.
//!
//! Each head of each token has a scale of its own, so no size is out of range. The scales of integers leave just the
//! room that a sum of their products needs in 32 bits.

use half::f16;

use super::tile::TILE;
use crate::CacheType;
use crate::cpu::kernels;
use crate::simd::{Level, ROUND, Vector, dispatch};

/// The longest that a query or a key can be. No product of two such vectors passes 2³¹.
const LONGEST: f32 = 46_000.0;
const LARGEST_SHORT: f32 = i16::MAX as f32;
const LARGEST_BYTE: f32 = i8::MAX as f32;
/// A tile's weights and a value share 31 bits. With this split, each is about as exact as an `f16`.
const LARGEST_VALUE: f32 = 8191.0;
/// What the weights of a tile can sum to, before they are rounded.
const MOST_WEIGHT: f32 = (1 << 18) as f32 - TILE as f32;

/// The type of the numbers in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) enum Cell {
    F16,
    I16,
    I8,
}

impl Cell {
    /// `quantised` says that the model's matmuls round their input to 8 bits. Only then are integers the default,
    /// since a number that is thousands of times larger than the rest of its head would leave them few bits.
    pub(in crate::cpu) fn choose(wanted: CacheType, level: Level, quantised: bool) -> Self {
        match wanted {
            CacheType::Auto if quantised && multiplies_pairs(level) => Cell::I16,
            CacheType::Auto | CacheType::Float16 => Cell::F16,
            CacheType::Int16 => Cell::I16,
            CacheType::Int8 => Cell::I8,
        }
    }

    pub(in crate::cpu) const fn bytes(self) -> usize {
        if matches!(self, Cell::I8) { 1 } else { 2 }
    }
}

/// Only the levels of x86 are wider than plain Rust.
fn multiplies_pairs(level: Level) -> bool {
    level.lanes() > Level::Portable.lanes()
}

/// One half of what the cache holds of a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Key = 0,
    Value = 1,
}

/// The cache's numbers, at a level.
#[derive(Clone, Copy, Debug)]
pub(super) struct Format {
    pub(super) level: Level,
    pub(super) cell: Cell,
}

impl Format {
    /// How many numbers a lane multiplies and sums at once.
    pub(super) fn depth(self) -> usize {
        if self.cell != Cell::F16 && multiplies_pairs(self.level) { 2 } else { 1 }
    }

    /// Divides a key or a value by its scale, which is NaN unless all its numbers are finite.
    pub(super) fn shrink(self, side: Side, x: &mut [f32]) -> f32 {
        if side == Side::Key {
            self.spread(x);
        }
        let (largest, length) = dispatch!(self.level, measure(x));
        let scale = match (self.cell, side) {
            (Cell::F16, _) => (largest / LARGEST_SHORT).max(1.0),
            (Cell::I16, Side::Key) => (largest / LARGEST_SHORT).max(length / LONGEST),
            (Cell::I16, Side::Value) => largest / LARGEST_VALUE,
            (Cell::I8, _) => largest / LARGEST_BYTE,
        };
        divide(x, scale.max(f32::MIN_POSITIVE) + 0.0 * length)
    }

    /// Turns a query into the factors of a kernel, and gives their scale.
    pub(super) fn prepare_query(self, x: &mut [f32]) -> f32 {
        self.spread(x);
        if self.depth() == 1 {
            return 1.0;
        }
        let (largest, length) = dispatch!(self.level, measure(x));
        let scale = divide(x, (largest / LARGEST_SHORT).max(length / LONGEST).max(f32::MIN_POSITIVE) + 0.0 * length);
        for pair in x.as_chunks_mut::<2>().0 {
            pair[0] = pack_pair(*pair);
        }
        scale
    }

    /// Rounds `x` to cells, and hands each to `write` with its column.
    #[inline(always)]
    pub(super) fn round(self, x: &[f32], mut write: impl FnMut(usize, &[u8])) {
        let integer = |x: &f32| (x + ROUND).to_bits();
        match self.cell {
            Cell::I16 => x.iter().enumerate().for_each(|(column, x)| write(column, &(integer(x) as u16).to_ne_bytes())),
            Cell::I8 => x.iter().enumerate().for_each(|(column, x)| write(column, &[integer(x) as u8])),
            Cell::F16 => {
                let mut halves = [f16::ZERO; 64];
                for (first, x) in (0..).step_by(halves.len()).zip(x.chunks(halves.len())) {
                    kernels::narrow(self.level, x, &mut halves[..x.len()]);
                    for (column, half) in (first..).zip(&halves[..x.len()]) {
                        write(column, &half.to_ne_bytes());
                    }
                }
            }
        }
    }

    /// A key has a few columns that are far larger than the rest, and 8 bits are too few for both. Turning keys and
    /// queries alike by a Hadamard matrix spreads those over all columns, and changes no product.
    fn spread(self, x: &mut [f32]) {
        if self.cell != Cell::I8 {
            return;
        }
        let size: usize = 1 << x.len().trailing_zeros();
        for half in (0..size.ilog2()).map(|stage| 1 << stage) {
            for run in x.chunks_exact_mut(2 * half) {
                let (first, second) = run.split_at_mut(half);
                for (a, b) in first.iter_mut().zip(second) {
                    (*a, *b) = (*a + *b, *a - *b);
                }
            }
        }
        divide(x, (size as f32).sqrt());
    }
}

/// The scale of a tile's weights as integers, given the largest and their sum.
#[inline(always)]
pub(super) fn weight_scale(largest: f32, sum: f32) -> f32 {
    (largest / LARGEST_SHORT).max(sum / MOST_WEIGHT).max(f32::MIN_POSITIVE)
}

/// Two numbers, rounded to `i16`, in the bits of one float.
#[inline(always)]
pub(super) fn pack_pair(pair: [f32; 2]) -> f32 {
    let [low, high] = pair.map(|x| (x + ROUND).to_bits());
    f32::from_bits(low & 0xffff | high << 16)
}

/// Gives `scale` back.
fn divide(x: &mut [f32], scale: f32) -> f32 {
    let inverse = scale.recip();
    for x in x {
        *x *= inverse;
    }
    scale
}

/// The largest magnitude, and the vector's length. That is NaN if any number is not finite.
#[inline(always)]
fn measure<V: Vector>(x: &[f32]) -> (f32, f32) {
    let mut largest = V::splat(f32::MIN_POSITIVE);
    for x in x.chunks(V::LANES) {
        let x = V::load_padded(x, 0.0);
        largest = largest.max(x.max(V::zero() - x));
    }
    let largest = largest.reduce_max();
    // Relative to the largest, no square overflows.
    let inverse = V::splat(largest.recip());
    let mut squares = V::zero();
    for x in x.chunks(V::LANES) {
        let share = V::load_padded(x, 0.0) * inverse;
        squares = share.mul_add(share, squares);
    }
    (largest, largest * squares.sum().sqrt())
}
