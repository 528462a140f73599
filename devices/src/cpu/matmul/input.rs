//! Prepares a row of input for a kernel: copied, rounded to bf16, or quantised to int8 block by block.

use super::layout::{Arithmetic, BLOCK_UNIT, Header, Kind, MAX_BLOCK, PanelLayout};
use super::steps::Lanes;
use crate::simd::{Level, ROUND, dispatch};

impl PanelLayout {
    /// Writes the [`Self::input_bytes`] that stand for `x`.
    pub fn prepare(&self, level: Level, x: &[f32], prepared: &mut [u8]) {
        assert_eq!(x.len(), self.columns);
        dispatch!(level, prepare(self, x, prepared));
    }
}

#[inline(always)]
fn prepare<V: Lanes>(layout: &PanelLayout, x: &[f32], prepared: &mut [u8]) {
    for (block, out) in layout.each_block().zip(prepared.chunks_exact_mut(layout.input_block_bytes())) {
        let mut x = &x[block.columns];
        let mut padded = None;
        if x.len() < layout.block {
            let padded = padded.insert([0.0; MAX_BLOCK]);
            padded[..x.len()].copy_from_slice(x);
            x = &padded[..layout.block];
        }
        match layout.kind {
            Kind::F32 | Kind::F16 | Kind::Bf16 | Kind::Compact => copy(x, 1.0, out),
            #[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
            Kind::Bf16Pairs => round_to_bf16(x, out),
            // An f16's exponent has a bias larger by eight.
            Kind::Fp8 => for_fp8(x, 1.0, 256.0, out),
            // Lifting the input keeps the products clear of the subnormal range.
            #[cfg(target_arch = "x86_64")]
            Kind::Fp8Pairs => for_fp8(x, (1_u128 << 70) as f32, (1_u64 << 50) as f32, out),
            Kind::Integer { offset, arithmetic, .. } => {
                let (header, out) = out.split_at_mut(size_of::<Header>());
                quantize::<V>(x, offset.into(), arithmetic, out).write(header);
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
fn copy(x: &[f32], factor: f32, out: &mut [u8]) {
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(x) {
        *out = (x * factor).to_ne_bytes();
    }
}

/// Makes up for weights that are widened too small, partly `before` the sum and partly `after`.
#[inline(always)]
fn for_fp8(x: &[f32], before: f32, after: f32, out: &mut [u8]) {
    let (header, out) = out.split_at_mut(size_of::<Header>());
    Header { scale: after, start: 0, minus_total: 0.0 }.write(header);
    copy(x, before, out);
}

#[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn round_to_bf16(x: &[f32], out: &mut [u8]) {
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(x) {
        let bits = if x.is_nan() { f32::NAN } else { *x }.to_bits();
        *out = (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_ne_bytes();
    }
}

/// Quantises one block. A NaN or an infinity in it makes its scale NaN.
#[inline(always)]
fn quantize<V: Lanes>(x: &[f32], offset: i32, arithmetic: Arithmetic, out: &mut [u8]) -> Header {
    let units = x.as_chunks::<BLOCK_UNIT>().0;
    let mut steps = V::splat(f32::MIN_POSITIVE);
    for unit in units {
        for at in (0..BLOCK_UNIT).step_by(V::LANES) {
            steps = steps.max(least_step(V::load(&unit[at..]), arithmetic));
        }
    }
    let scale = steps.reduce_max();
    let inverse = V::splat(1.0 / scale);
    let mut sums = V::zero();
    for (unit, out) in units.iter().zip(out.as_chunks_mut::<BLOCK_UNIT>().0) {
        let mut rounded = [0.0; BLOCK_UNIT];
        for at in (0..BLOCK_UNIT).step_by(V::LANES) {
            let biased = V::load(&unit[at..]).mul_add(inverse, V::splat(ROUND));
            biased.store(&mut rounded[at..]);
            sums = sums + (biased - V::splat(ROUND));
        }
        V::low_bytes(&rounded, out);
    }
    let total = sums.sum();
    let start = match arithmetic {
        #[cfg(any(test, target_arch = "x86_64"))]
        Arithmetic::Shorts => {
            let low = (sums * V::load([[1.0, 1.0, 0.0, 0.0]; 4].as_flattened())).sum();
            (-offset * (total - low) as i32) << 16 | (-offset * low as i32) & 0xffff
        }
        _ => -offset * total as i32,
    };
    Header { scale: scale + 0.0 * total, start, minus_total: -total * scale }
}

/// The smallest scale that each input allows.
#[inline(always)]
fn least_step<V: Lanes>(x: V, arithmetic: Arithmetic) -> V {
    let minus_x = V::zero() - x;
    match arithmetic {
        // Unsigned weights cannot overflow 16 bits if the inputs of either sign that share them sum to at most 128.
        // Rounding adds up to 2.
        #[cfg(any(test, target_arch = "x86_64"))]
        Arithmetic::Quads => {
            x.max(V::zero()).quad_sums().max(minus_x.max(V::zero()).quad_sums()) * V::splat(1.0 / 126.0)
        }
        _ => x.max(minus_x) * V::splat(1.0 / 127.0),
    }
}
