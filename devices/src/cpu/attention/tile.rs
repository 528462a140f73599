//! Attention of a few query rows over one tile of the cache: two small matmuls with a softmax between them.
//!
//! A score is one chain of products over the head's columns, and an output is one chain over the tile's tokens, each
//! in a lane of its own. So a row's bits do not depend on which rows, or how many, are computed with it.

use super::arithmetic::{Arithmetic, Kernel, run_in};
use super::format::{Cell, Format, weight_scale};
use super::partial::Partial;
use super::strip::{SCALES, STRIP};
use crate::simd::{Level, MAX_LANES, Vector, prefetch};

/// Positions in a tile. At this size, merging a tile's result takes about 2% of the time of computing it.
pub(super) const TILE: usize = 128;
/// The most query rows that are computed together.
pub(super) const ROWS: usize = 12;
/// The most columns that are computed together. Rows of values are read to a multiple of this, past their end.
pub(super) const OVERREAD: usize = 4 * MAX_LANES;
/// The most bytes that so many lanes read.
pub(super) const OVERREAD_BYTES: usize = 4 * OVERREAD;

/// How many half strips the prefetch runs ahead. They must stay in the first-level cache: two Zen 3 cores read 31 GB/s
/// this way, and 25 GB/s a whole tile ahead.
const AHEAD: usize = 2;

/// Where the strips of a tile are. A short tile repeats its last.
pub(super) type Strips = [*const u8; TILE / STRIP];

/// How many of so many query rows the next [`Block`] takes.
pub(super) fn block_rows(level: Level, rows: usize) -> usize {
    match rows {
        _ if level.lanes() == MAX_LANES => rows.min(ROWS),
        // Two blocks of four are quicker than six and the rest.
        7 | 8 => 4,
        _ => rows.min(6),
    }
}

/// Some query rows, no more than [`block_rows`] allows, and a tile.
pub(super) struct Block<'a> {
    pub(super) layout: Partial,
    /// `[ROWS, head_dim]` of [factors](Format::prepare_query). Rows that `visible` does not cover may hold anything.
    pub(super) queries: &'a [f32],
    /// What multiplies each row's scores.
    pub(super) scales: &'a [f32],
    /// For each row, how many of the tile's tokens it attends to: rising, and at least one.
    pub(super) visible: &'a [usize],
    pub(super) strips: &'a Strips,
    /// If the tile has yet to come from memory: the tile that is read next.
    pub(super) next: Option<&'a Strips>,
}

impl Block<'_> {
    /// Writes a [`Partial`] for each row to `out`, which has room for [`ROWS`].
    ///
    /// # Safety
    /// Each strip has this format and can be read, with [`OVERREAD_BYTES`] after it. Nothing writes there meanwhile.
    pub(super) unsafe fn attend(&self, format: Format, out: &mut [f32]) {
        assert!(self.queries.len() >= ROWS * self.layout.head_dim && out.len() >= ROWS * self.layout.len());
        assert!(self.visible.len() <= ROWS && self.visible.iter().all(|&tokens| tokens <= TILE));
        // SAFETY: the caller vouches for the strips, and the rest has just been checked.
        unsafe { run_in(format, self, out) }
    }

    /// Where the values' half of a strip starts.
    #[inline(always)]
    fn values<A: Arithmetic>(&self, strip: usize) -> *const u8 {
        self.strips[strip].wrapping_add(SCALES + STRIP * self.layout.head_dim * A::CELL.bytes())
    }

    /// The numbers to prefetch while half a strip is used, whose scales are asked for at once. The halves are counted
    /// in the order of their use: the keys of each of the tile's `strips`, their values, and then the next tile's keys.
    #[inline(always)]
    fn ahead<A: Arithmetic>(&self, half: usize, strips: usize) -> *const u8 {
        let half = half + AHEAD;
        let scales = match self.next {
            Some(next) if half >= 2 * strips => next[(half - 2 * strips) % next.len()],
            Some(_) if half >= strips => self.values::<A>(half - strips),
            Some(_) => self.strips[half],
            None => self.strips[0],
        };
        prefetch(scales);
        scales.wrapping_add(SCALES)
    }
}

impl Kernel for Block<'_> {
    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, out: &mut [f32]) {
        // SAFETY: the caller has checked and vouched as `Block::attend` does.
        unsafe { attend::<A>(self, out) }
    }
}

#[repr(align(64))]
struct Scores<const R: usize>([[f32; TILE]; R]);

/// Chooses `R` rows by `C` vectors of sums: enough to hide the latency of a product, and no more than fit registers.
///
/// # Safety
/// As checked and required by [`Block::attend`], here and in the functions below.
#[inline(always)]
unsafe fn attend<A: Arithmetic>(block: &Block<'_>, out: &mut [f32]) {
    // SAFETY: passed on from the caller.
    unsafe {
        match block.visible.len() {
            ..=2 => attend_rows::<A, 2, 4>(block, out),
            3 | 4 if const { A::Vector::REGISTERS < 32 } => attend_rows::<A, 4, 2>(block, out),
            _ if const { A::Vector::REGISTERS < 32 } => attend_rows::<A, 6, 2>(block, out),
            3 | 4 => attend_rows::<A, 4, 4>(block, out),
            // In AVX-512, widening a vector of the cache takes the turns of two products, so more rows share it.
            7 | 8 if const { A::Vector::LANES == MAX_LANES } => attend_rows::<A, 8, 2>(block, out),
            9.. if const { A::Vector::LANES == MAX_LANES } => attend_rows::<A, ROWS, 2>(block, out),
            _ => attend_rows::<A, 6, 4>(block, out),
        }
    }
}

#[inline(always)]
unsafe fn attend_rows<A: Arithmetic, const R: usize, const C: usize>(block: &Block<'_>, out: &mut [f32]) {
    let layout = block.layout;
    let tokens = block.visible[block.visible.len() - 1];
    let mut scores = Scores([[0.0; TILE]; R]);
    // SAFETY: passed on from the caller.
    unsafe { score::<A, R, C>(block, tokens, &mut scores) };
    let mut scales = [0.0; R];
    for (row, &visible) in block.visible.iter().enumerate() {
        // Whatever a reused block held beyond the sequence's end is overwritten here, never computed with.
        let scores = &mut scores.0[row][..tokens.next_multiple_of(A::Vector::LANES)];
        scores[visible..].fill(f32::NEG_INFINITY);
        let (largest, sum) = weigh::<A::Vector>(scores);
        // SAFETY: passed on from the caller.
        scales[row] = unsafe { into_factors::<A>(block, scores) };
        let out = &mut out[row * layout.len()..];
        out[layout.sum()] = sum;
        out[layout.largest()] = largest;
    }
    // SAFETY: passed on from the caller.
    unsafe { mix::<A, R, C>(block, tokens, &scores, scales, out) };
}

/// `scores = queries · keysᵀ`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn score<A: Arithmetic, const R: usize, const C: usize>(
    block: &Block<'_>,
    tokens: usize,
    scores: &mut Scores<R>,
) {
    let head_dim = block.layout.head_dim;
    let queries = block.queries.as_ptr();
    for first in (0..tokens).step_by(C * A::Vector::LANES) {
        let mut keys = Walk { at: [std::ptr::null(); C], step: STRIP * A::LANE_BYTES };
        let mut ahead = Walk { step: block.next.map_or(0, |_| keys.step), ..keys };
        for vector in 0..C {
            let token = first + vector * A::Vector::LANES;
            keys.at[vector] = block.strips[token / STRIP].wrapping_add(SCALES + token % STRIP * A::LANE_BYTES);
            ahead.at[vector] = block.ahead::<A>(token / STRIP, tokens.div_ceil(STRIP));
        }
        let mut sums = [[A::Vector::zero(); C]; R];
        // SAFETY: there are `R` rows of queries, and a strip has `head_dim` columns of keys.
        unsafe {
            match head_dim {
                // The usual sizes, as constants, spare the loop its address arithmetic.
                128 => accumulate::<A, R, C>(&mut sums, queries, 128, keys, ahead, 128),
                256 => accumulate::<A, R, C>(&mut sums, queries, 256, keys, ahead, 256),
                _ => accumulate::<A, R, C>(&mut sums, queries, head_dim, keys, ahead, head_dim),
            }
        }
        for vector in 0..C {
            let token = first + vector * A::Vector::LANES;
            // SAFETY: a strip starts with the scales of its keys.
            let key_scales = unsafe { A::Vector::read(block.strips[token / STRIP].cast::<f32>().add(token % STRIP)) };
            for row in 0..R {
                let score = A::finish(sums[row][vector]) * key_scales * A::Vector::splat(block.scales[row]);
                score.store(&mut scores.0[row][token..]);
            }
        }
    }
}

/// Turns scores into weights, and gives the largest score and the sum of the weights.
#[inline(always)]
fn weigh<V: Vector>(scores: &mut [f32]) -> (f32, f32) {
    let mut largest = V::splat(f32::NEG_INFINITY);
    for scores in scores.chunks_exact(V::LANES) {
        largest = largest.max(V::load(scores));
    }
    let largest = largest.reduce_max();
    let mut sum = V::zero();
    for scores in scores.chunks_exact_mut(V::LANES) {
        let weights = (V::load(scores) - V::splat(largest)).exp();
        weights.store(scores);
        sum = sum + weights;
    }
    (largest, sum.sum())
}

/// Turns a row's weights into the factors of the values' cells, and gives the scale of the result.
#[inline(always)]
unsafe fn into_factors<A: Arithmetic>(block: &Block<'_>, weights: &mut [f32]) -> f32 {
    // Adding and subtracting it drops the weights that a small scale would make subnormal, which is slow on some CPUs.
    let negligible = A::Vector::splat(1e-18);
    let mut largest = A::Vector::zero();
    let mut sum = A::Vector::zero();
    for (index, weights) in weights.chunks_exact_mut(A::Vector::LANES).enumerate() {
        let token = index * A::Vector::LANES;
        let mut weight = A::Vector::load(weights);
        if const { !matches!(A::CELL, Cell::F16) } {
            weight = weight + negligible - negligible;
        }
        // SAFETY: the values' half of a strip starts with their scales, which are always finite.
        weight = weight * unsafe { A::Vector::read(block.values::<A>(token / STRIP).cast::<f32>().add(token % STRIP)) };
        weight.store(weights);
        largest = largest.max(weight);
        sum = sum + weight;
    }
    if A::DEPTH == 1 {
        return 1.0;
    }
    let scale = weight_scale(largest.reduce_max(), sum.sum());
    let inverse = A::Vector::splat(scale.recip());
    for weights in weights.chunks_exact_mut(A::Vector::LANES) {
        A::factors(A::Vector::load(weights) * inverse).store(weights);
    }
    scale
}

/// `out = factors · values * scales`.
#[inline(always)]
unsafe fn mix<A: Arithmetic, const R: usize, const C: usize>(
    block: &Block<'_>,
    tokens: usize,
    factors: &Scores<R>,
    scales: [f32; R],
    out: &mut [f32],
) {
    let head_dim = block.layout.head_dim;
    let factors = factors.0.as_flattened();
    let columns = C * A::Vector::LANES;
    // A tile that comes from memory is used up strip by strip. Otherwise the sums stay in registers all through.
    let (stretch, step) = if block.next.is_some() { (STRIP, columns * A::LANE_BYTES) } else { (TILE, 0) };
    let strips = tokens.div_ceil(STRIP);
    let stride = block.layout.len();
    for start in (0..tokens).step_by(stretch) {
        let ahead = block.ahead::<A>(strips + start / STRIP, strips);
        for column in (0..head_dim).step_by(columns) {
            let mut sums = if start == 0 { [[A::Vector::zero(); C]; R] } else { load(&out[column..], stride) };
            let ahead = Walk::side_by_side::<A>(ahead.wrapping_add(column * STRIP * A::CELL.bytes()), step);
            for first in (start..tokens.min(start + stretch)).step_by(STRIP) {
                let values = block.values::<A>(first / STRIP).wrapping_add(SCALES + column * A::LANE_BYTES);
                let values = Walk::side_by_side::<A>(values, head_dim * A::LANE_BYTES);
                let depth = STRIP.min(tokens - first);
                // SAFETY: there are `R` rows of factors, and a strip has `STRIP` rows of values that may be overread.
                unsafe { accumulate::<A, R, C>(&mut sums, factors[first..].as_ptr(), TILE, values, ahead, depth) };
            }
            if A::DEPTH > 1 && start + stretch >= tokens {
                for (sums, &scale) in sums.iter_mut().zip(&scales) {
                    for sum in sums {
                        *sum = A::finish(*sum) * A::Vector::splat(scale);
                    }
                }
            }
            store(&sums, &mut out[column..], stride);
        }
    }
}

/// `C` vectors of the cache, which move on by `step` bytes at a time.
#[derive(Clone, Copy)]
struct Walk<const C: usize> {
    at: [*const u8; C],
    step: usize,
}

impl<const C: usize> Walk<C> {
    #[inline(always)]
    fn side_by_side<A: Arithmetic>(first: *const u8, step: usize) -> Self {
        Self { at: std::array::from_fn(|vector| first.wrapping_add(vector * A::Vector::LANES * A::LANE_BYTES)), step }
    }
}

/// `sums[row] += Σᵢ left[row * stride + i] · right[i]` for `i` in `0..depth`, in that order.
///
/// # Safety
/// All those numbers can be read, to the end of the last pair. `ahead` is only prefetched.
#[inline(always)]
unsafe fn accumulate<A: Arithmetic, const R: usize, const C: usize>(
    sums: &mut [[A::Vector; C]; R],
    left: *const f32,
    stride: usize,
    right: Walk<C>,
    ahead: Walk<C>,
    depth: usize,
) {
    for i in 0..depth.div_ceil(A::DEPTH) {
        let mut vectors = [A::Vector::zero(); C];
        for (index, vector) in vectors.iter_mut().enumerate() {
            if (index * A::Vector::LANES).is_multiple_of(STRIP) {
                prefetch(ahead.at[index].wrapping_add(i * ahead.step));
            }
            // SAFETY: the caller vouches for it.
            *vector = unsafe { A::read(right.at[index].add(i * right.step)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches for it.
            let factor = A::Vector::splat(unsafe { *left.add(row * stride + i * A::DEPTH) });
            for index in 0..C {
                sums[index] = A::add(sums[index], vectors[index], factor);
            }
        }
    }
}

#[inline(always)]
fn load<V: Vector, const R: usize, const C: usize>(from: &[f32], stride: usize) -> [[V; C]; R] {
    let mut sums = [[V::zero(); C]; R];
    for (row, sums) in sums.iter_mut().enumerate() {
        let from = &from[row * stride..][..C * V::LANES];
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = V::load(&from[index * V::LANES..]);
        }
    }
    sums
}

#[inline(always)]
fn store<V: Vector, const R: usize, const C: usize>(sums: &[[V; C]; R], out: &mut [f32], stride: usize) {
    for (row, sums) in sums.iter().enumerate() {
        let out = &mut out[row * stride..][..C * V::LANES];
        for (index, sum) in sums.iter().enumerate() {
            sum.store(&mut out[index * V::LANES..]);
        }
    }
}
