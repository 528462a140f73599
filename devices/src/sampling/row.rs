//! Vectorised passes over a row of logits. Each sums in an order that only the row's length and the level decide.

use std::cmp::Ordering;

use crate::TokenId;
use crate::simd::{Level, MAX_LANES, Vector, dispatch};

/// Logits that a pass takes at a time: enough to hide a reduction, few enough to search one by one.
pub(super) const BLOCK: usize = 256;

/// Orders tokens by falling logit, and by rising id where those tie.
pub(super) fn likeliest_first(a: &(TokenId, f32), b: &(TokenId, f32)) -> Ordering {
    b.1.partial_cmp(&a.1).unwrap_or(Ordering::Equal).then(a.0.cmp(&b.0))
}

/// The likeliest token and its logit. None if that is not finite, or if any logit is NaN.
pub(super) fn peak(level: Level, row: &[f32]) -> Option<(TokenId, f32)> {
    let (peak, sum) = peak_and_sum(level, row)?;
    // Huge finite logits of both signs can also sum to NaN.
    (!sum.is_nan() || !row.iter().any(|logit| logit.is_nan())).then_some(peak)
}

/// The same for a raw row, in which nothing is masked yet. None unless every logit is finite.
pub(super) fn finite_peak(level: Level, row: &[f32]) -> Option<(TokenId, f32)> {
    let (peak, sum) = peak_and_sum(level, row)?;
    (sum.is_finite() || row.iter().all(|logit| logit.is_finite())).then_some(peak)
}

fn peak_and_sum(level: Level, row: &[f32]) -> Option<((TokenId, f32), f32)> {
    #[inline(always)]
    fn kernel<V: Vector>(row: &[f32]) -> (usize, f32, f32) {
        let mut start = 0;
        let mut best = f32::NEG_INFINITY;
        // A maximum can lose a NaN, and a sum cannot.
        let mut sum = V::zero();
        for (index, block) in row.chunks(BLOCK).enumerate() {
            let (largest, block_sum) = largest_and_sum::<V>(block);
            sum = sum + block_sum;
            if largest.above(V::splat(best)) != 0 {
                (start, best) = (index * BLOCK, largest.reduce_max());
            }
        }
        (start, best, sum.sum())
    }
    let (start, best, sum) = dispatch!(level, kernel(row));
    if !best.is_finite() {
        return None;
    }
    let offset = row[start..].iter().position(|&logit| logit == best)?;
    Some((((start + offset) as TokenId, best), sum))
}

/// Lane by lane, over at most a [`BLOCK`].
#[inline(always)]
fn largest_and_sum<V: Vector>(block: &[f32]) -> (V, V) {
    let mut largest = [V::splat(f32::NEG_INFINITY); 4];
    let mut sum = [V::zero(); 4];
    let mut groups = block.chunks_exact(4 * V::LANES);
    for group in &mut groups {
        for part in 0..4 {
            let numbers = V::load(&group[part * V::LANES..]);
            (largest[part], sum[part]) = (largest[part].max(numbers), sum[part] + numbers);
        }
    }
    for rest in groups.remainder().chunks(V::LANES) {
        largest[0] = largest[0].max(V::load_padded(rest, f32::NEG_INFINITY));
        sum[0] = sum[0] + V::load_padded(rest, 0.0);
    }
    (largest[0].max(largest[1]).max(largest[2].max(largest[3])), (sum[0] + sum[1]) + (sum[2] + sum[3]))
}

/// Lists, in no order, the `count` largest finite logits and any that tie with the last. It gives the least logit
/// that belongs there. `count` is at least 1.
pub(super) fn largest(level: Level, row: &[f32], count: usize, found: &mut Vec<(TokenId, f32)>) -> f32 {
    #[inline(always)]
    fn kernel<V: Vector>(row: &[f32], count: usize, found: &mut Vec<(TokenId, f32)>) {
        const GROUP: usize = 4 * MAX_LANES;
        let mut bar = V::splat(f32::NEG_INFINITY);
        let mut room = count.saturating_mul(2);
        for (index, group) in row.chunks(GROUP).enumerate() {
            if largest_and_sum::<V>(group).0.above(bar) == 0 {
                continue;
            }
            for (part, logits) in group.chunks(V::LANES).enumerate() {
                let mut lanes = V::load_padded(logits, f32::NEG_INFINITY).above(bar);
                while lanes != 0 {
                    let lane = lanes.trailing_zeros() as usize;
                    found.push(((index * GROUP + part * V::LANES + lane) as TokenId, logits[lane]));
                    lanes &= lanes - 1;
                }
            }
            if found.len() >= room {
                // The bar is just below the least, so that ties pass, and is never subnormal.
                let least = keep_largest(found, count);
                bar = V::splat(least.next_down().min(least - f32::MIN_POSITIVE));
                room = 2 * found.len();
            }
        }
    }
    found.clear();
    dispatch!(level, kernel(row, count, found));
    keep_largest(found, count)
}

/// Keeps the `count` largest and their ties, and gives the least logit that belongs among them.
pub(super) fn keep_largest(tokens: &mut Vec<(TokenId, f32)>, count: usize) -> f32 {
    if tokens.len() < count {
        return f32::NEG_INFINITY;
    }
    let least = tokens.select_nth_unstable_by(count - 1, |a, b| b.1.total_cmp(&a.1)).1.1;
    tokens.retain(|&(_, logit)| logit >= least);
    least
}

/// The sum of `e^(logit - peak)`, and how many logits exceed `chosen`.
pub(super) fn total_and_rank(level: Level, row: &[f32], peak: f32, chosen: f32) -> (f32, u32) {
    #[inline(always)]
    fn kernel<V: Vector>(row: &[f32], peak: f32, chosen: f32) -> (f32, u32) {
        let mut total = 0.0;
        let mut above = 0;
        let (blocks, rest) = row.as_chunks();
        for block in blocks.iter().chain([&padded(rest)]) {
            let mut sum = V::zero();
            for logits in block.chunks_exact(V::LANES) {
                sum = sum + (V::load(logits) - V::splat(peak)).exp();
            }
            for &logit in block {
                above += u32::from(logit > chosen);
            }
            total += f64::from(sum.sum());
        }
        (total as f32, above)
    }
    dispatch!(level, kernel(row, peak, chosen))
}

/// Turns each logit into the weight `e^((logit - peak) / temperature)`, or 0 if it is below `floor`, and sums each
/// [`BLOCK`].
pub(super) fn weigh(level: Level, row: &mut [f32], floor: f32, peak: f32, temperature: f32, sums: &mut Vec<f32>) {
    #[inline(always)]
    fn kernel<V: Vector>(blocks: &mut [[f32; BLOCK]], floor: f32, peak: f32, scale: f32, sums: &mut Vec<f32>) {
        for block in blocks {
            if floor > f32::NEG_INFINITY {
                *block = block.map(|logit| if logit >= floor { logit } else { f32::NEG_INFINITY });
            }
            let mut sum = V::zero();
            for logits in block.chunks_exact_mut(V::LANES) {
                let weights = ((V::load(logits) - V::splat(peak)) * V::splat(scale)).exp();
                weights.store(logits);
                sum = sum + weights;
            }
            sums.push(sum.sum());
        }
    }
    sums.clear();
    let (blocks, rest) = row.as_chunks_mut();
    let mut last = [padded(rest)];
    for blocks in [blocks, &mut last] {
        dispatch!(level, kernel(blocks, floor, peak, temperature.recip().min(f32::MAX), sums));
    }
    rest.copy_from_slice(&last[0][..rest.len()]);
}

/// The logits after the last whole [`BLOCK`], filled up with masked ones.
fn padded(rest: &[f32]) -> [f32; BLOCK] {
    let mut block = [f32::NEG_INFINITY; BLOCK];
    block[..rest.len()].copy_from_slice(rest);
    block
}

/// Zeroes the weights of `token` and of all that are less likely, and sums each [`BLOCK`] anew.
pub(super) fn keep_likelier(level: Level, weights: &mut [f32], token: usize, sums: &mut [f32]) {
    #[inline(always)]
    fn kernel<V: Vector>(weights: &mut [f32], token: usize, sums: &mut [f32]) {
        let bar = weights[token];
        for (index, (block, sum)) in weights.chunks_mut(BLOCK).zip(sums).enumerate().filter(|(_, (_, sum))| **sum > 0.0)
        {
            let (before, after) = block.split_at_mut(token.saturating_sub(index * BLOCK).min(block.len()));
            for weight in before {
                *weight = if *weight >= bar { *weight } else { 0.0 };
            }
            for weight in after {
                *weight = if *weight > bar { *weight } else { 0.0 };
            }
            *sum = largest_and_sum::<V>(block).1.sum();
        }
    }
    dispatch!(level, kernel(weights, token, sums));
}
