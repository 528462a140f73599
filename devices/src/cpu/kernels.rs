//! The small vector kernels. Fused ops call the same ones as their unfused forms, so their bits agree.
//!
//! A row's tail goes through the same vector code as the rest, so no result depends on where a slice starts or ends.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};
use std::iter::zip;

use half::f16;

use crate::simd::{Level, MAX_LANES, Vector, dispatch};
use crate::{Activation, Curve};

/// Defines `name(level, arguments)`, which runs a function that is generic over a [`Vector`].
macro_rules! at_level {
    ($($(#[$doc:meta])* fn $name:ident = $kernel:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        $(#[$doc])*
        pub(super) fn $name(level: Level, $($argument: $type),*) $(-> $result)? {
            dispatch!(level, $kernel($($argument),*))
        }
    )*};
}

at_level! {
    /// Norms every run of `x` that is as long as `gain`, in place.
    fn rms_norm = rms_norm_with(x: &mut [f32], gain: &[f32], epsilon: f32);
    /// Centres and norms every run of `x` that is as long as `gain`.
    fn layer_norm = layer_norm_with(x: &[f32], gain: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]);
    /// `out = x · Φ(x)`.
    fn gelu = gelu_with(x: &[f32], curve: Curve, out: &mut [f32]);
    /// `out[i] = Σ terms[_][first + i]`, in the terms' order.
    fn sum = sum_with(terms: &[&[f32]], first: usize, out: &mut [f32]);
    /// `total += factor * x`.
    fn add_scaled = add_scaled_with(total: &mut [f32], factor: f32, x: &[f32]);
    /// `out = activation(gate) * x`. A gate of one number serves all of `x`.
    fn gate = gate_with(x: &[f32], gate: &[f32], activation: Activation, out: &mut [f32]);
    /// Rotates the first columns of every head of `x` by `angles`, which are the cosines followed by the sines.
    fn rope = rope_with(x: &mut [f32], head_width: usize, angles: &[f32]);
    /// `Σ exp(x - largest)`.
    fn exp_sum = exp_sum_with(x: &[f32], largest: f32) -> f32;
    /// Rounds to `f16`.
    fn narrow = narrow_with(x: &[f32], out: &mut [f16]);
}

#[inline(always)]
fn rms_norm_with<V: Vector>(x: &mut [f32], gain: &[f32], epsilon: f32) {
    for run in x.chunks_exact_mut(gain.len()) {
        // Two sums in turn, to halve the chain of dependent additions.
        let mut squares = [V::zero(); 2];
        for x in run.chunks(V::LANES) {
            let x = V::load_padded(x, 0.0);
            squares = [squares[1], x.mul_add(x, squares[0])];
        }
        let scale = V::splat(((squares[0] + squares[1]).sum() / gain.len() as f32 + epsilon).sqrt().recip());
        for (x, gain) in zip(run.chunks_mut(V::LANES), gain.chunks(V::LANES)) {
            (V::load_padded(x, 0.0) * scale * V::load_padded(gain, 0.0)).store_clipped(x);
        }
    }
}

#[inline(always)]
fn layer_norm_with<V: Vector>(x: &[f32], gain: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]) {
    for (run, out) in zip(x.chunks_exact(gain.len()), out.chunks_exact_mut(gain.len())) {
        let mut total = V::zero();
        for x in run.chunks(V::LANES) {
            total = total + V::load_padded(x, 0.0);
        }
        let mean = V::splat(total.sum() / gain.len() as f32);
        for (out, x) in zip(out.chunks_mut(V::LANES), run.chunks(V::LANES)) {
            (V::load_padded(x, 0.0) - mean).store_clipped(out);
        }
        rms_norm_with::<V>(out, gain, epsilon);
        add_scaled_with::<V>(out, 1.0, bias);
    }
}

#[inline(always)]
fn gelu_with<V: Vector>(x: &[f32], curve: Curve, out: &mut [f32]) {
    for (out, x) in zip(out.chunks_mut(V::LANES), x.chunks(V::LANES)) {
        let x = V::load_padded(x, 0.0);
        match curve {
            // (1 + tanh(y)) / 2 is sigmoid(2y).
            Curve::Tanh => {
                let slope = (x * x).mul_add(V::splat(0.044715), V::splat(1.0)) * V::splat(SQRT_2 * FRAC_2_SQRT_PI);
                x * (x * slope).sigmoid()
            }
            Curve::Erf => {
                let size = x.max(V::zero() - x);
                V::zero().max(x) - size * erfc(size * V::splat(FRAC_1_SQRT_2)) * V::splat(0.5)
            }
        }
        .store_clipped(out);
    }
}

/// `1 - erf(x)` for `x ≥ 0`, to within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn erfc<V: Vector>(x: V) -> V {
    let t = V::splat(1.0) / x.mul_add(V::splat(0.327_591_1), V::splat(1.0));
    let mut series = V::zero();
    for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = (series + V::splat(coefficient)) * t;
    }
    series * (V::zero() - x * x).exp()
}

#[inline(always)]
fn sum_with<V: Vector>(terms: &[&[f32]], first: usize, out: &mut [f32]) {
    for (index, out) in out.chunks_mut(V::LANES).enumerate() {
        let at = first + index * V::LANES;
        let mut total = V::load_padded(&terms[0][at..], 0.0);
        for term in &terms[1..] {
            total = total + V::load_padded(&term[at..], 0.0);
        }
        total.store_clipped(out);
    }
}

#[inline(always)]
fn add_scaled_with<V: Vector>(total: &mut [f32], factor: f32, x: &[f32]) {
    for (total, x) in zip(total.chunks_mut(V::LANES), x.chunks(V::LANES)) {
        V::load_padded(x, 0.0).mul_add(V::splat(factor), V::load_padded(total, 0.0)).store_clipped(total);
    }
}

#[inline(always)]
fn gate_with<V: Vector>(x: &[f32], gate: &[f32], activation: Activation, out: &mut [f32]) {
    for (index, (out, x)) in zip(out.chunks_mut(V::LANES), x.chunks(V::LANES)).enumerate() {
        let gate = if let &[only] = gate { V::splat(only) } else { V::load_padded(&gate[index * V::LANES..], 0.0) };
        let factor = match activation {
            Activation::Silu => gate.silu(),
            Activation::Sigmoid => gate.sigmoid(),
        };
        (factor * V::load_padded(x, 0.0)).store_clipped(out);
    }
}

#[inline(always)]
fn rope_with<V: Vector>(x: &mut [f32], head_width: usize, angles: &[f32]) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for head in x.chunks_exact_mut(head_width) {
        let (first, second) = head[..angles.len()].split_at_mut(cosines.len());
        let pairs = zip(first.chunks_mut(V::LANES), second.chunks_mut(V::LANES));
        for ((first, second), (cos, sin)) in pairs.zip(zip(cosines.chunks(V::LANES), sines.chunks(V::LANES))) {
            let (a, b) = (V::load_padded(first, 0.0), V::load_padded(second, 0.0));
            let (cos, sin) = (V::load_padded(cos, 0.0), V::load_padded(sin, 0.0));
            (a * cos - b * sin).store_clipped(first);
            (b * cos + a * sin).store_clipped(second);
        }
    }
}

#[inline(always)]
fn exp_sum_with<V: Vector>(x: &[f32], largest: f32) -> f32 {
    let mut total = V::zero();
    for x in x.chunks(V::LANES) {
        total = total + (V::load_padded(x, f32::NEG_INFINITY) - V::splat(largest)).exp();
    }
    total.sum()
}

#[inline(always)]
fn narrow_with<V: Vector>(x: &[f32], out: &mut [f16]) {
    for (x, out) in zip(x.chunks(V::LANES), out.chunks_mut(V::LANES)) {
        let x = V::load_padded(x, 0.0);
        if out.len() == V::LANES {
            // SAFETY: `out` is as long as the vector.
            unsafe { x.write_f16(out.as_mut_ptr()) };
        } else {
            let mut lanes = [f16::ZERO; MAX_LANES];
            // SAFETY: no vector is longer than `lanes`.
            unsafe { x.write_f16(lanes.as_mut_ptr()) };
            out.copy_from_slice(&lanes[..out.len()]);
        }
    }
}
