//! NEON, with the int8 dot product, the int8 matrix product and BF16. None of these kernels has been timed.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::integers::{Coded, Dot, Integers};
use super::super::steps::{Bf16, F16, F32, Floats, Fp8, Lanes};
use super::bf16_pairs::{Bf16Instructions, Bf16Pairs};
use super::{Kernels, kernel};
use crate::simd::neon::Neon;
use crate::simd::{Vector, intrinsics};

macro_rules! eight_rows {
    ($step:ty $(, $features:literal)?) => {
        kernel!($step, $($features,)? [1 x 4, 2 x 2, 3 x 2, 4 x 1, 5 x 1, 6 x 1, 7 x 1, 8 x 1])
    };
}

pub(super) const PLAIN: Kernels = Kernels {
    f32: eight_rows!(Floats<Neon, F32>),
    f16: eight_rows!(Floats<Neon, F16>),
    bf16: eight_rows!(Floats<Neon, Bf16>),
    fp8: eight_rows!(Floats<Neon, Fp8>),
    int8: eight_rows!(Integers<Widening, 8>),
    int4: eight_rows!(Integers<Widening, 4>),
    int2: kernel!(Integers<Widening, 2>, [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int3: kernel!(Integers<Widening, 3>, [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int5: kernel!(Integers<Widening, 5>, [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int6: kernel!(Integers<Widening, 6>, [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    coded: kernel!(Coded<Widening>, [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
};

pub(super) const DOTPROD: Kernels = Kernels {
    int8: eight_rows!(Integers<Sdot, 8>, "dotprod"),
    int4: eight_rows!(Integers<Sdot, 4>, "dotprod"),
    int2: kernel!(Integers<Sdot, 2>, "dotprod", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int3: kernel!(Integers<Sdot, 3>, "dotprod", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int5: eight_rows!(Integers<Sdot, 5>, "dotprod"),
    int6: eight_rows!(Integers<Sdot, 6>, "dotprod"),
    coded: kernel!(Coded<Sdot>, "dotprod", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    ..PLAIN
};

pub(super) const I8MM: Kernels = Kernels {
    int8: eight_rows!(Integers<Smmla, 8>, "dotprod,i8mm"),
    int4: eight_rows!(Integers<Smmla, 4>, "dotprod,i8mm"),
    int5: eight_rows!(Integers<Smmla, 5>, "dotprod,i8mm"),
    int6: eight_rows!(Integers<Smmla, 6>, "dotprod,i8mm"),
    ..DOTPROD
};

pub(super) const BF16: Kernels = Kernels { bf16: eight_rows!(Bf16Pairs<Neon>, "bf16"), ..I8MM };

impl Lanes for Neon {
    type Int = int32x4_t;

    intrinsics! {
        fn splat_int(x: i32) -> int32x4_t { vdupq_n_s32(x) }
        unsafe fn read_int(from: *const u8) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(from)) }
        fn nibbles(bytes: int32x4_t) -> [int32x4_t; 2] {
            let bytes = vreinterpretq_u8_s32(bytes);
            [vreinterpretq_s32_u8(vandq_u8(bytes, vdupq_n_u8(0xf))), vreinterpretq_s32_u8(vshrq_n_u8::<4>(bytes))]
        }
        fn with_field(so_far: int32x4_t, bytes: int32x4_t, shift: u32, mask: u8) -> int32x4_t {
            let shifted = vshlq_u8(vreinterpretq_u8_s32(bytes), vdupq_n_s8(-(shift as i8)));
            vorrq_s32(so_far, vreinterpretq_s32_u8(vandq_u8(shifted, vdupq_n_u8(mask))))
        }
        fn look_up(table: &[u8; 16], codes: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(codes)))
        }
        unsafe fn read_i8(from: *const u8) -> Self {
            let bytes = vreinterpret_s8_s32(vdup_n_s32(from.cast::<i32>().read_unaligned()));
            Self::from_int(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
        fn split_bf16(pairs: int32x4_t) -> [Self; 2] {
            let high = vandq_s32(pairs, vdupq_n_s32(!0xffff));
            [Self(vreinterpretq_f32_s32(vshlq_n_s32::<16>(pairs))), Self(vreinterpretq_f32_s32(high))]
        }
        unsafe fn read_fp8(from: *const u8) -> [Self; 2] {
            let halves = vandq_s16(vshll_n_s8::<7>(vld1_s8(from.cast())), vdupq_n_s16(!0x4000));
            let halves = (&raw const halves).cast();
            [Self::read_f16(halves), Self::read_f16(halves.add(4))]
        }
        fn from_int(x: int32x4_t) -> Self { Self(vcvtq_f32_s32(x)) }
    }
}

/// Widening products. Two of them fit 16 bits, since the input is never -128.
struct Widening;

impl Dot for Widening {
    type Vector = Neon;

    const SIGNED: bool = true;

    intrinsics! {
        fn dot(sum: int32x4_t, weights: [int32x4_t; 2], x: [int32x4_t; 2]) -> int32x4_t {
            let (w0, w1) = (vreinterpretq_s8_s32(weights[0]), vreinterpretq_s8_s32(weights[1]));
            let (x0, x1) = (vreinterpretq_s8_s32(x[0]), vreinterpretq_s8_s32(x[1]));
            let low = vmlal_s8(vmull_s8(vget_low_s8(w0), vget_low_s8(x0)), vget_low_s8(w1), vget_low_s8(x1));
            let high = vmlal_high_s8(vmull_high_s8(w0, x0), w1, x1);
            // Each lane's four sums are split between two of `low` or `high`'s lanes; gather them as evens and odds.
            let (low, high) = (vreinterpretq_s32_s16(low), vreinterpretq_s32_s16(high));
            let sum = vpadalq_s16(sum, vreinterpretq_s16_s32(vuzp1q_s32(low, high)));
            vpadalq_s16(sum, vreinterpretq_s16_s32(vuzp2q_s32(low, high)))
        }
    }
}

/// The dot product.
struct Sdot;

impl Dot for Sdot {
    type Vector = Neon;

    const SIGNED: bool = true;

    intrinsics! {
        fn dot(sum: int32x4_t, weights: [int32x4_t; 2], x: [int32x4_t; 2]) -> int32x4_t {
            sdot(sdot(sum, weights[0], x[0]), weights[1], x[1])
        }
    }
}

/// The matrix product: two rows by two outputs, over eight columns. A lone row takes the dot product, with the same
/// sums.
struct Smmla;

impl Dot for Smmla {
    type Vector = Neon;

    const SIGNED: bool = true;
    const PAIRS_ROWS: bool = true;

    #[inline(always)]
    fn dot(sum: int32x4_t, weights: [int32x4_t; 2], x: [int32x4_t; 2]) -> int32x4_t {
        Sdot::dot(sum, weights, x)
    }

    intrinsics! {
        fn dot_two(sums: [int32x4_t; 2], weights: [int32x4_t; 2], x: [u64; 2]) -> [int32x4_t; 2] {
            let rows = vreinterpretq_s32_u64(vcombine_u64(vcreate_u64(x[0]), vcreate_u64(x[1])));
            let first_outputs = vzip1q_s32(weights[0], weights[1]);
            let last_outputs = vzip2q_s32(weights[0], weights[1]);
            [smmla(sums[0], rows, first_outputs), smmla(sums[1], rows, last_outputs)]
        }
        fn mingle(sums: [int32x4_t; 2]) -> [int32x4_t; 2] {
            let a = vreinterpretq_s64_s32(sums[0]);
            let b = vreinterpretq_s64_s32(sums[1]);
            [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
        }
    }
}

impl Bf16Instructions for Neon {
    intrinsics! {
        fn dot_bf16(sum: Self, a: int32x4_t, b: int32x4_t) -> Self { Self(bfdot(sum.0, a, b)) }
    }
}

/// Defines instructions whose intrinsics are not yet stable. Each adds products of `a` and `b` to `sum`.
macro_rules! instructions {
    ($($name:ident($sum:ty), $feature:literal, $text:literal;)*) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: $sum, a: int32x4_t, b: int32x4_t) -> $sum {
            // SAFETY: the feature is enabled, and the instruction touches only these registers.
            unsafe { asm!($text, inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack)) };
            sum
        }
    )*};
}

instructions! {
    sdot(int32x4_t), "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b";
    smmla(int32x4_t), "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b";
    bfdot(float32x4_t), "bf16", "bfdot {:v}.4s, {:v}.8h, {:v}.8h";
}
