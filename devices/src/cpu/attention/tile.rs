//! Attention of a few query rows over one tile of the cache: two small matmuls with a softmax between them.
//!
//! A score is one chain of products over the head's columns, and an output is one chain over the tile's tokens, each
//! in a lane of its own. So a row's bits do not depend on which rows, or how many, are computed with it.

use half::f16;

use crate::simd::{Level, MAX_LANES, Vector, dispatch, prefetch};

/// Tokens in a strip of the cache.
pub(super) const STRIP: usize = 16;
/// Positions in a tile. At this size, merging a tile's result takes about 2% of the time of computing it.
pub(super) const TILE: usize = 128;
/// The most query rows that are computed together.
pub(super) const ROWS: usize = 12;
/// The most columns that are computed together. Rows of values are read to a multiple of this, past their end.
pub(super) const OVERREAD: usize = 4 * MAX_LANES;

/// How many half strips the prefetch runs ahead. They must stay in the first-level cache: two Zen 3 cores read 31 GB/s
/// this way, and 25 GB/s a whole tile ahead.
const AHEAD: usize = 2;

/// Where the strips of a tile are. A short tile repeats its last.
pub(super) type Strips = [*const f16; TILE / STRIP];

/// The layout of a softmax in progress: `Σ weight · value`, then `Σ weight`, then the score that weighs 1.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    pub(super) head_dim: usize,
}

impl Partial {
    pub(super) fn len(self) -> usize {
        self.sum() + MAX_LANES
    }

    fn sum(self) -> usize {
        self.head_dim.next_multiple_of(OVERREAD)
    }

    fn largest(self) -> usize {
        self.sum() + 1
    }

    /// Makes `total` stand for no tokens.
    pub(super) fn clear(self, total: &mut [f32]) {
        total.fill(0.0);
        total[self.largest()] = f32::NEG_INFINITY;
    }

    /// Adds the next tile to `total`.
    pub(super) fn merge(self, level: Level, total: &mut [f32], tile: &[f32]) {
        dispatch!(level, merge(self, total, tile));
    }

    /// The attention's output.
    pub(super) fn finish(self, total: &[f32], out: &mut [f32]) {
        let scale = total[self.sum()].recip();
        out.iter_mut().zip(total).for_each(|(out, total)| *out = total * scale);
    }
}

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
    /// `[ROWS, head_dim]`, already scaled. Rows that `visible` does not cover may hold anything.
    pub(super) queries: &'a [f32],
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
    /// Each strip can be read, with [`OVERREAD`] numbers after it, and nothing writes there meanwhile.
    pub(super) unsafe fn attend(&self, level: Level, out: &mut [f32]) {
        assert!(self.queries.len() >= ROWS * self.layout.head_dim && out.len() >= ROWS * self.layout.len());
        assert!(self.visible.len() <= ROWS && self.visible.iter().all(|&tokens| tokens <= TILE));
        // SAFETY: the caller vouches for the strips, and the rest has just been checked.
        unsafe { dispatch!(level, attend(self, out)) }
    }

    /// What to prefetch while half a strip is used. The halves are counted in the order of their use: the keys of each
    /// of the tile's `strips`, their values, and then the next tile's keys.
    #[inline(always)]
    fn ahead(&self, half: usize, strips: usize) -> *const f16 {
        let half = half + AHEAD;
        match self.next {
            Some(next) if half >= 2 * strips => next[(half - 2 * strips) % next.len()],
            Some(_) if half >= strips => self.strips[half - strips].wrapping_add(STRIP * self.layout.head_dim),
            Some(_) => self.strips[half],
            None => self.strips[0],
        }
    }
}

#[repr(align(64))]
struct Scores<const R: usize>([[f32; TILE]; R]);

/// Chooses `R` rows by `C` vectors of sums: enough to hide the latency of a product, and no more than fit registers.
///
/// # Safety
/// As checked and required by [`Block::attend`], here and in the functions below.
#[inline(always)]
unsafe fn attend<V: Vector>(block: &Block<'_>, out: &mut [f32]) {
    // SAFETY: passed on from the caller.
    unsafe {
        match block.visible.len() {
            ..=2 => attend_rows::<V, 2, 4>(block, out),
            3 | 4 if const { V::REGISTERS < 32 } => attend_rows::<V, 4, 2>(block, out),
            _ if const { V::REGISTERS < 32 } => attend_rows::<V, 6, 2>(block, out),
            3 | 4 => attend_rows::<V, 4, 4>(block, out),
            // In AVX-512, widening a vector of the cache takes the turns of two products, so more rows share it.
            7 | 8 if const { V::LANES == MAX_LANES } => attend_rows::<V, 8, 2>(block, out),
            9.. if const { V::LANES == MAX_LANES } => attend_rows::<V, ROWS, 2>(block, out),
            _ => attend_rows::<V, 6, 4>(block, out),
        }
    }
}

#[inline(always)]
unsafe fn attend_rows<V: Vector, const R: usize, const C: usize>(block: &Block<'_>, out: &mut [f32]) {
    let layout = block.layout;
    let tokens = block.visible[block.visible.len() - 1];
    let mut scores = Scores([[0.0; TILE]; R]);
    // SAFETY: passed on from the caller.
    unsafe { score::<V, R, C>(block, tokens, &mut scores) };
    for (row, &visible) in block.visible.iter().enumerate() {
        // Whatever a reused block held beyond the sequence's end is overwritten here, never computed with.
        let scores = &mut scores.0[row][..tokens.next_multiple_of(V::LANES)];
        scores[visible..].fill(f32::NEG_INFINITY);
        let (largest, sum) = weigh::<V>(scores);
        let out = &mut out[row * layout.len()..];
        out[layout.sum()] = sum;
        out[layout.largest()] = largest;
    }
    // SAFETY: passed on from the caller.
    unsafe { mix::<V, R, C>(block, tokens, &scores, out) };
}

/// `scores = queries · keysᵀ`.
#[inline(always)]
unsafe fn score<V: Vector, const R: usize, const C: usize>(block: &Block<'_>, tokens: usize, scores: &mut Scores<R>) {
    let head_dim = block.layout.head_dim;
    let queries = block.queries.as_ptr();
    for first in (0..tokens).step_by(C * V::LANES) {
        let mut keys = Walk { at: [std::ptr::null(); C], step: STRIP };
        let mut ahead = Walk { step: block.next.map_or(0, |_| STRIP), ..keys };
        for vector in 0..C {
            let token = first + vector * V::LANES;
            keys.at[vector] = block.strips[token / STRIP].wrapping_add(token % STRIP);
            ahead.at[vector] = block.ahead(token / STRIP, tokens.div_ceil(STRIP));
        }
        let mut sums = [[V::zero(); C]; R];
        // SAFETY: there are `R` rows of queries, and a strip has `head_dim` rows of keys.
        unsafe {
            match head_dim {
                // The usual sizes, as constants, spare the loop its address arithmetic.
                128 => accumulate(&mut sums, queries, 128, keys, ahead, 128),
                256 => accumulate(&mut sums, queries, 256, keys, ahead, 256),
                _ => accumulate(&mut sums, queries, head_dim, keys, ahead, head_dim),
            }
        }
        store(&sums, &mut scores.0.as_flattened_mut()[first..], TILE);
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

/// `out = weights · values`.
#[inline(always)]
unsafe fn mix<V: Vector, const R: usize, const C: usize>(
    block: &Block<'_>,
    tokens: usize,
    weights: &Scores<R>,
    out: &mut [f32],
) {
    let head_dim = block.layout.head_dim;
    let weights = weights.0.as_flattened();
    // A tile that comes from memory is used up strip by strip. Otherwise the sums stay in registers all through.
    let (stretch, step) = if block.next.is_some() { (STRIP, C * V::LANES) } else { (TILE, 0) };
    let strips = tokens.div_ceil(STRIP);
    let stride = block.layout.len();
    for start in (0..tokens).step_by(stretch) {
        let ahead = block.ahead(strips + start / STRIP, strips);
        for column in (0..head_dim).step_by(C * V::LANES) {
            let mut sums = if start == 0 { [[V::zero(); C]; R] } else { load(&out[column..], stride) };
            let ahead = Walk::side_by_side::<V>(ahead.wrapping_add(column * STRIP), step);
            for first in (start..tokens.min(start + stretch)).step_by(STRIP) {
                let values = block.strips[first / STRIP].wrapping_add(STRIP * head_dim + column);
                let values = Walk::side_by_side::<V>(values, head_dim);
                let depth = STRIP.min(tokens - first);
                // SAFETY: there are `R` rows of weights, and a strip has `STRIP` rows of values that may be overread.
                unsafe { accumulate(&mut sums, weights[first..].as_ptr(), TILE, values, ahead, depth) };
            }
            store(&sums, &mut out[column..], stride);
        }
    }
}

/// `C` vectors of the cache, which move on by `step` numbers at a time.
#[derive(Clone, Copy)]
struct Walk<const C: usize> {
    at: [*const f16; C],
    step: usize,
}

impl<const C: usize> Walk<C> {
    #[inline(always)]
    fn side_by_side<V: Vector>(first: *const f16, step: usize) -> Self {
        Self { at: std::array::from_fn(|vector| first.wrapping_add(vector * V::LANES)), step }
    }
}

/// `sums[row] += Σᵢ left[row * stride + i] · right[i]` for `i` in `0..depth`, in that order.
///
/// # Safety
/// All those numbers can be read. `ahead` is only prefetched.
#[inline(always)]
unsafe fn accumulate<V: Vector, const R: usize, const C: usize>(
    sums: &mut [[V; C]; R],
    left: *const f32,
    stride: usize,
    right: Walk<C>,
    ahead: Walk<C>,
    depth: usize,
) {
    for i in 0..depth {
        let mut vectors = [V::zero(); C];
        for (index, vector) in vectors.iter_mut().enumerate() {
            if (index * V::LANES).is_multiple_of(STRIP) {
                prefetch(ahead.at[index].wrapping_add(i * ahead.step));
            }
            // SAFETY: the caller vouches for it.
            *vector = unsafe { V::read_f16(right.at[index].add(i * right.step)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller vouches for it.
            let factor = V::splat(unsafe { *left.add(row * stride + i) });
            for index in 0..C {
                sums[index] = factor.mul_add(vectors[index], sums[index]);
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

#[inline(always)]
fn merge<V: Vector>(layout: Partial, total: &mut [f32], tile: &[f32]) {
    let so_far = total[layout.largest()];
    let here = tile[layout.largest()];
    let shrink = V::splat(-(so_far - here).abs()).exp();
    let one = V::splat(1.0);
    let (keep, take) = if so_far >= here { (one, shrink) } else { (shrink, one) };
    for (total, tile) in total.chunks_exact_mut(V::LANES).zip(tile.chunks_exact(V::LANES)) {
        V::load(total).mul_add(keep, V::load(tile) * take).store(total);
    }
    total[layout.largest()] = so_far.max(here);
}
