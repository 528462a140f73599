//! Many dot products at once, which is where a real model spends the emulator's time.

use std::iter::zip;

/// The sums of so many rows of each side fill AVX2's registers.
const LEFT_AT_ONCE: usize = 3;
const RIGHT_AT_ONCE: usize = 4;
/// From this length on, wider vectors gain more than adding up their lanes costs.
#[cfg(target_arch = "x86_64")]
const LONG: usize = 256;

/// Does `work` with the host's wider vectors, as far as it is inlined.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the features were just detected.
        return unsafe { wide(work) };
    }
    work()
}

/// Writes the dot product of each of `left` with the start of each of `right` into `out`, whose rows are `pitch` apart.
/// No product's rounding depends on its neighbours.
pub fn products(left: &[&[f32]], right: &[&[f32]], out: &mut [f32], pitch: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") && left.first().is_some_and(|row| row.len() >= LONG) {
        #[target_feature(enable = "avx512f")]
        fn widest(left: &[&[f32]], right: &[&[f32]], out: &mut [f32], pitch: usize) {
            products_in::<16>(left, right, out, pitch);
        }
        // SAFETY: the feature was just detected.
        return unsafe { widest(left, right, out, pitch) };
    }
    vectorised(
        #[inline(always)]
        || products_in::<8>(left, right, out, pitch),
    );
}

#[inline(always)]
fn products_in<const LANES: usize>(left: &[&[f32]], right: &[&[f32]], out: &mut [f32], pitch: usize) {
    let (blocks, rest) = left.as_chunks::<LEFT_AT_ONCE>();
    for (index, &block) in blocks.iter().enumerate() {
        products_of::<LANES, _>(block, right, &mut out[index * LEFT_AT_ONCE * pitch..], pitch);
    }
    for (index, &row) in zip(left.len() - rest.len().., rest) {
        products_of::<LANES, _>([row], right, &mut out[index * pitch..], pitch);
    }
}

#[inline(always)]
fn products_of<const LANES: usize, const ROWS: usize>(
    left: [&[f32]; ROWS],
    right: &[&[f32]],
    out: &mut [f32],
    pitch: usize,
) {
    for (column, block) in zip((0..).step_by(RIGHT_AT_ONCE), right.chunks(RIGHT_AT_ONCE)) {
        let filled = std::array::from_fn(|row| block[row.min(block.len() - 1)]);
        for (row, totals) in dots::<LANES, _>(left, filled).into_iter().enumerate() {
            for (out, total) in zip(&mut out[row * pitch + column..][..block.len()], totals) {
                *out = total;
            }
        }
    }
}

// With iterators in place of the indices, the compiler keeps the sums in memory and the loop scalar.
#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn dots<const LANES: usize, const ROWS: usize>(
    left: [&[f32]; ROWS],
    right: [&[f32]; RIGHT_AT_ONCE],
) -> [[f32; RIGHT_AT_ONCE]; ROWS] {
    let whole = left[0].len() / LANES;
    let left_lanes: [_; ROWS] = std::array::from_fn(|row| &left[row].as_chunks::<LANES>().0[..whole]);
    let right_lanes: [_; RIGHT_AT_ONCE] = std::array::from_fn(|row| &right[row].as_chunks::<LANES>().0[..whole]);
    let mut sums = [[[0.0; LANES]; RIGHT_AT_ONCE]; ROWS];
    let mut inputs = [[0.0; LANES]; ROWS];
    for at in 0..whole {
        for row in 0..ROWS {
            inputs[row] = left_lanes[row][at];
        }
        for column in 0..RIGHT_AT_ONCE {
            let weights = right_lanes[column][at];
            for row in 0..ROWS {
                for lane in 0..LANES {
                    sums[row][column][lane] = inputs[row][lane].mul_add(weights[lane], sums[row][column][lane]);
                }
            }
        }
    }
    let mut totals = [[0.0; RIGHT_AT_ONCE]; ROWS];
    for ((totals, sums), left) in zip(zip(&mut totals, sums), left) {
        for ((total, sums), right) in zip(zip(totals, sums), right) {
            let [a, b, c, d, e, f, g, h] =
                std::array::from_fn(|lane| if LANES > 8 { sums[lane] + sums[lane + 8] } else { sums[lane] });
            *total = ((a + e) + (c + g)) + ((b + f) + (d + h));
            for at in whole * LANES..left.len() {
                *total += left[at] * right[at];
            }
        }
    }
    totals
}

/// Zeros that start a cache line, so that no vector of them spans two.
pub fn aligned(room: &mut Vec<f32>, length: usize) -> &mut [f32] {
    const LINE: usize = 64;
    *room = vec![0.0; length + LINE];
    let start = room.as_ptr().align_offset(LINE);
    &mut room[start..][..length]
}
