//! A softmax in progress, to which one tile after another is added.

use super::tile::OVERREAD;
use crate::simd::{Level, MAX_LANES, Vector, dispatch};

/// The layout of a softmax in progress: `Σ weight · value`, then `Σ weight`, then the score that weighs 1.
#[derive(Clone, Copy)]
pub(super) struct Partial {
    pub(super) head_dim: usize,
}

impl Partial {
    pub(super) fn len(self) -> usize {
        self.sum() + MAX_LANES
    }

    pub(super) fn sum(self) -> usize {
        self.head_dim.next_multiple_of(OVERREAD)
    }

    pub(super) fn largest(self) -> usize {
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

    /// The attention's output, and then the log-sum-exp of its scores if `out` has room for that.
    pub(super) fn finish(self, total: &[f32], out: &mut [f32]) {
        let sum = total[self.sum()];
        // A rank may hold no position that a row sees.
        let scale = if sum == 0.0 { 0.0 } else { sum.recip() };
        out.iter_mut().zip(total).for_each(|(out, total)| *out = total * scale);
        if let Some(log_sum) = out.get_mut(self.head_dim) {
            *log_sum = total[self.largest()] + sum.ln();
        }
    }
}

/// One head's output, from what each rank has [finished](Partial::finish) of it over its own positions.
pub(in crate::cpu) fn merge_ranks<'a>(parts: impl Iterator<Item = &'a [f32]> + Clone, out: &mut [f32]) {
    let width = out.len();
    let largest = parts.clone().map(|part| part[width]).fold(f32::NEG_INFINITY, f32::max);
    let weight = |part: &[f32]| (part[width] - largest).exp();
    let sum: f32 = parts.clone().map(weight).sum();
    out.fill(0.0);
    for part in parts {
        let share = weight(part) / sum;
        for (out, number) in out.iter_mut().zip(part) {
            *out += share * number;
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
