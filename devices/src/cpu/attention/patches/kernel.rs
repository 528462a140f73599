//! Attention of a group of queries over all of a picture's patches, in one head.
//!
//! Each lane is a query, and the keys and values are broadcast. So the softmax never looks across lanes, and a query's
//! bits depend on no other. Text cannot do this, as a decode step has too few queries to fill the lanes.

use super::super::arithmetic::{Arithmetic, Kernel};
use super::super::format::Cell;
use crate::simd::Vector;

/// Keys that share a softmax, and whose values are summed as integers.
const TILE: usize = 64;
/// The largest weight of a tile. With that many values of 13 bits, no sum passes 2³¹.
const LARGEST_WEIGHT: f32 = 4096.0;
/// Keys, or columns of the values, that are taken together. It divides a tower's heads.
pub(super) const BLOCK: usize = 4;

/// The queries in a group: two vectors where there are 16 registers, and else four.
pub(super) const fn group(lanes: usize) -> usize {
    if lanes == 8 { 2 * lanes } else { 4 * lanes }
}

/// What multiplies a patch's key and its value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Scales {
    pub(super) key: f32,
    /// The logarithm of the value's. It is added to the score, so that a weight is rounded by what it contributes.
    pub(super) log_value: f32,
    /// Takes the value's scale out of a weight again.
    pub(super) inverse_value: f32,
}

/// A *word* is one float, or two 16-bit integers where the arithmetic has a depth of two.
pub(super) struct Group<'a> {
    pub(super) width: usize,
    /// `[words of a head][queries]`, and then a row of their scales. It starts on a cache line.
    pub(super) queries: &'a [f32],
    /// `[patches][words of a head]`, on to a multiple of [`BLOCK`] patches.
    pub(super) keys: &'a [f32],
    /// `[words of all patches][width]`.
    pub(super) values: &'a [f32],
    /// For each patch.
    pub(super) scales: &'a [Scales],
}

impl Kernel for Group<'_> {
    /// Writes `[width][queries]` to `out`.
    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, out: &mut [f32]) {
        if const { matches!(A::CELL, Cell::I8) } {
            unreachable!("patches have no 8-bit keys")
        } else if const { group(A::Vector::LANES) == 2 * A::Vector::LANES } {
            self.attend::<A, 2>(out);
        } else {
            self.attend::<A, 4>(out);
        }
    }
}

impl Group<'_> {
    #[inline(always)]
    fn attend<A: Arithmetic, const C: usize>(&self, out: &mut [f32]) {
        let lanes = A::Vector::LANES;
        let mut largest = [A::Vector::splat(f32::NEG_INFINITY); C];
        let mut sum = [A::Vector::zero(); C];
        let mut tile = [[A::Vector::zero(); C]; TILE];
        out.fill(0.0);
        for (index, scales) in self.scales.chunks(TILE).enumerate() {
            let first = index * TILE;
            let tile_largest = self.score::<A, C>(first, scales, &mut tile);
            let tile_sum = weigh::<A, C>(scales, tile_largest, &mut tile);

            let mut keep = largest;
            let mut take = largest;
            for vector in 0..C {
                let both = largest[vector].max(tile_largest[vector]);
                keep[vector] = (largest[vector] - both).exp();
                take[vector] = (tile_largest[vector] - both).exp();
                sum[vector] = sum[vector].mul_add(keep[vector], tile_sum[vector] * take[vector]);
                largest[vector] = both;
            }
            let weights = &tile[..scales.len().div_ceil(A::DEPTH)];
            let values = &self.values[first / A::DEPTH * self.width..][..weights.len() * self.width];
            for (block, out) in out.chunks_exact_mut(BLOCK * C * lanes).enumerate() {
                // SAFETY: each of the weights has a row of `width` values, of which these are some.
                let mixes = unsafe { products::<A, C>(weights, values[block * BLOCK..].as_ptr(), [self.width, 1]) };
                for (column, mix) in mixes.iter().enumerate() {
                    for vector in 0..C {
                        let out = &mut out[(column * C + vector) * lanes..];
                        A::Vector::load(out).mul_add(keep[vector], A::finish(mix[vector]) * take[vector]).store(out);
                    }
                }
            }
        }
        for (index, out) in out.chunks_exact_mut(lanes).enumerate() {
            (A::Vector::load(out) / sum[index % C]).store(out);
        }
    }

    /// Writes the scores of the patches from `first` on, and gives the largest.
    #[inline(always)]
    fn score<A: Arithmetic, const C: usize>(
        &self,
        first: usize,
        scales: &[Scales],
        tile: &mut [[A::Vector; C]; TILE],
    ) -> [A::Vector; C] {
        let words = self.width / A::DEPTH;
        // SAFETY: any bits are a vector.
        let (unaligned, queries, _) = unsafe { self.queries.align_to::<[A::Vector; C]>() };
        assert!(unaligned.is_empty());
        let query_scales = queries[words];
        let mut largest = [A::Vector::splat(f32::NEG_INFINITY); C];
        for (block, scales) in scales.chunks(BLOCK).enumerate() {
            let keys = &self.keys[(first + block * BLOCK) * words..][..BLOCK * words];
            // SAFETY: those are a block of keys.
            let sums = unsafe { products::<A, C>(&queries[..words], keys.as_ptr(), [1, words]) };
            for (patch, sums) in sums.iter().enumerate() {
                let Some(&Scales { key, log_value, .. }) = scales.get(patch) else { break };
                for vector in 0..C {
                    let score = A::finish(sums[vector]) * A::Vector::splat(key);
                    let score = score.mul_add(query_scales[vector], A::Vector::splat(log_value));
                    largest[vector] = largest[vector].max(score);
                    tile[block * BLOCK + patch][vector] = score;
                }
            }
        }
        largest
    }
}

/// Turns a tile's scores into words of weights at its start, and gives the sum that the softmax divides by.
#[inline(always)]
fn weigh<A: Arithmetic, const C: usize>(
    scales: &[Scales],
    largest: [A::Vector; C],
    tile: &mut [[A::Vector; C]; TILE],
) -> [A::Vector; C] {
    let mut sum = [A::Vector::zero(); C];
    for (word, scales) in scales.chunks(A::DEPTH).enumerate() {
        for vector in 0..C {
            let mut weights = [A::Vector::zero(); 2];
            for (patch, weight) in weights[..A::DEPTH].iter_mut().enumerate() {
                let Some(scales) = scales.get(patch) else { break };
                let score = tile[word * A::DEPTH + patch][vector];
                *weight = (score - largest[vector]).exp() * A::Vector::splat(LARGEST_WEIGHT);
                sum[vector] = weight.mul_add(A::Vector::splat(scales.inverse_value), sum[vector]);
            }
            tile[word][vector] = A::word(weights);
        }
    }
    sum
}

/// `sums[row] = Σᵢ vectors[i] · words[i * step + row * stride]`, in that order.
///
/// # Safety
/// All those words can be read.
#[inline(always)]
unsafe fn products<A: Arithmetic, const C: usize>(
    vectors: &[[A::Vector; C]],
    words: *const f32,
    [step, stride]: [usize; 2],
) -> [[A::Vector; C]; BLOCK] {
    let mut sums = [[A::Vector::zero(); C]; BLOCK];
    for (i, vectors) in vectors.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches for it.
            let word = A::Vector::splat(unsafe { *words.add(i * step + row * stride) });
            for vector in 0..C {
                sums[vector] = A::add(sums[vector], vectors[vector], word);
            }
        }
    }
    sums
}
