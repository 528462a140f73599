//! Prepares a row of input for a kernel: copied, rounded to bf16, or quantised to int8 block by block.
//!
//! These are plain loops, written so that the compiler vectorises them for each level.

use super::layout::{Arithmetic, BLOCK_UNIT, Header, Kind, Layout, MAX_BLOCK};
use crate::cpu::simd::{Level, Vector, dispatch};

/// FP8 is widened by reading its bits as an f16, whose exponent has a bias larger by eight.
const FP8_CORRECTION: f32 = 256.0;

impl Layout {
    /// Writes the [`Self::input_bytes`] that stand for `x`.
    pub fn prepare(&self, level: Level, x: &[f32], prepared: &mut [u8]) {
        assert_eq!(x.len(), self.columns);
        dispatch!(level, prepare(self, x, prepared));
    }
}

#[inline(always)]
#[expect(clippy::extra_unused_type_parameters, reason = "only the level's instructions are wanted")]
fn prepare<V: Vector>(layout: &Layout, x: &[f32], prepared: &mut [u8]) {
    for (block, out) in layout.each_block().zip(prepared.chunks_exact_mut(layout.input_block_bytes())) {
        let (mut x, mut padded) = (&x[block.columns], None);
        if x.len() < layout.block {
            let padded = padded.insert([0.0; MAX_BLOCK]);
            padded[..x.len()].copy_from_slice(x);
            x = &padded[..layout.block];
        }
        match layout.kind {
            Kind::F32 | Kind::F16 | Kind::Bf16 => copy(x, out),
            #[cfg(any(test, target_arch = "x86_64"))]
            Kind::Bf16Pairs => round_to_bf16(x, out),
            Kind::Fp8 => {
                let (header, out) = out.split_at_mut(size_of::<Header>());
                copy(x, out);
                Header { scale: FP8_CORRECTION, start: 0, minus_total: 0.0 }.write(header);
            }
            Kind::Integer { offset, arithmetic, .. } => {
                let (header, out) = out.split_at_mut(size_of::<Header>());
                quantize(x, offset.into(), arithmetic, out).write(header);
            }
        }
    }
}

impl Header {
    #[inline(always)]
    fn write(self, to: &mut [u8]) {
        let fields = [self.scale.to_ne_bytes(), self.start.to_ne_bytes(), self.minus_total.to_ne_bytes()];
        to.copy_from_slice(fields.as_flattened());
    }
}

#[inline(always)]
fn copy(x: &[f32], out: &mut [u8]) {
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(x) {
        *out = x.to_ne_bytes();
    }
}

#[cfg(any(test, target_arch = "x86_64"))]
#[inline(always)]
fn round_to_bf16(x: &[f32], out: &mut [u8]) {
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(x) {
        let bits = if x.is_nan() { f32::NAN } else { *x }.to_bits();
        *out = (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_ne_bytes();
    }
}

/// Quantises one block. A NaN or an infinity in it makes its scale the same.
#[inline(always)]
fn quantize(x: &[f32], offset: i32, arithmetic: Arithmetic, out: &mut [u8]) -> Header {
    // Adding 1.5 · 2²³ rounds to an integer and leaves it in the lowest bits.
    const ROUND: f32 = 12_582_912.0;

    let scale = match arithmetic {
        #[cfg(any(test, target_arch = "x86_64"))]
        Arithmetic::Quads => largest_quad(x) / 126.0,
        _ => largest(x) / 127.0,
    };
    let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
    for (out, x) in out.iter_mut().zip(x) {
        *out = (x * inverse + ROUND).to_bits() as u8;
    }
    let mut sums = [0_i16; BLOCK_UNIT];
    for eight in out.as_chunks::<BLOCK_UNIT>().0 {
        for (sum, byte) in sums.iter_mut().zip(eight) {
            *sum += i16::from(byte.cast_signed());
        }
    }
    let [low, high] = [0, 2].map(|at| i32::from(sums[at] + sums[at + 1] + sums[at + 4] + sums[at + 5]));
    let start = match arithmetic {
        #[cfg(any(test, target_arch = "x86_64"))]
        Arithmetic::Shorts => (-offset * high) << 16 | (-offset * low) & 0xffff,
        _ => -offset * (low + high),
    };
    Header { scale, start, minus_total: -(low + high) as f32 }
}

/// The largest magnitude.
#[inline(always)]
fn largest(x: &[f32]) -> f32 {
    // Compared as bits, NaN is the largest of all.
    f32::from_bits(x.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)))
}

/// The largest sum of like signs among four inputs that share 16 bits. If that is at most 128 after rounding, which
/// adds up to 2, then no unsigned weights can overflow them.
#[cfg(any(test, target_arch = "x86_64"))]
#[inline(always)]
fn largest_quad(x: &[f32]) -> f32 {
    let mut twice_largest = 0;
    for x in x.as_chunks::<BLOCK_UNIT>().0 {
        for [a, b, c, d] in [[x[0], x[4], x[1], x[5]], [x[2], x[6], x[3], x[7]]] {
            let twice = (a.abs() + b.abs()) + (c.abs() + d.abs()) + ((a + b) + (c + d)).abs();
            twice_largest = twice.to_bits().max(twice_largest);
        }
    }
    f32::from_bits(twice_largest) / 2.0
}
