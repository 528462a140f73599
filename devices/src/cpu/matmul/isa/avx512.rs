//! AVX-512, with VNNI and BF16.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::super::integers::{Coded, Integers};
use super::super::layout::BLOCK_UNIT;
use super::super::steps::{F16, F32, Floats, Fp8, Lanes};
use super::bf16_pairs::{Bf16Instructions, Bf16Pairs};
use super::compact_step::{Compact, Interleave};
use super::x86_steps::{Instructions, Quads, Shorts, Vnni, VnniCells};
use super::{Kernel, Kernels, kernel, widening};
use crate::simd::intrinsics;
use crate::simd::x86::{Avx2, Avx512};

/// Compiles a step's kernel in one of three shapes. A lone row reads `$streams` panels at once.
macro_rules! tiles {
    // Sixteen independent sums hide any latency, and leave registers for unpacked weights.
    (eight_rows, $streams:literal, $step:ty, $features:literal) => {
        kernel!($step, $features, [1 x $streams, 2 x 2, 3 x 2, 4 x 1, 5 x 1, 6 x 1, 7 x 1, 8 x 1])
    };
    // Six rows by two panels take the fewest instructions for each product, which is what counts when two threads
    // share a core.
    (six_by_two, $streams:literal, $step:ty, $features:literal) => {
        kernel!($step, $features, [1 x $streams, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 1, 8 x 1])
    };
    // The unpacked nibbles of two panels leave registers for five rows.
    (five_by_two, $streams:literal, $step:ty, $features:literal) => {
        kernel!($step, $features, [1 x $streams, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 1, 7 x 1, 8 x 1])
    };
}

const FLOATS: Kernel = tiles!(six_by_two, 4, Floats<Avx512, F32>, "avx512bw,avx512dq,avx512vl");

pub(super) const PLAIN: Kernels = Kernels {
    f32: FLOATS,
    f16: Kernel {
        widening: widening!(Floats<Avx512, F16>, "avx512bw,avx512dq,avx512vl", FLOATS),
        ..tiles!(six_by_two, 4, Floats<Avx512, F16>, "avx512bw,avx512dq,avx512vl")
    },
    bf16: Kernel {
        widening: widening!(Compact<Avx512>, "avx512bw,avx512dq,avx512vl", FLOATS),
        ..tiles!(six_by_two, 4, Compact<Avx512>, "avx512bw,avx512dq,avx512vl")
    },
    fp8: tiles!(eight_rows, 4, Floats<Avx512, Fp8>, "avx512bw,avx512dq,avx512vl"),
    int8: tiles!(eight_rows, 4, Integers<Quads<Avx512>, 8>, "avx512bw,avx512dq,avx512vl"),
    int4: tiles!(eight_rows, 4, Integers<Shorts<Avx512>, 4>, "avx512bw,avx512dq,avx512vl"),
    int2: kernel!(Integers<Shorts<Avx512>, 2>, "avx512bw,avx512dq,avx512vl", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int3: kernel!(Integers<Shorts<Avx512>, 3>, "avx512bw,avx512dq,avx512vl", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int5: kernel!(Integers<Shorts<Avx512>, 5>, "avx512bw,avx512dq,avx512vl", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int6: kernel!(Integers<Shorts<Avx512>, 6>, "avx512bw,avx512dq,avx512vl", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    coded: kernel!(Coded<Quads<Avx512>>, "avx512bw,avx512dq,avx512vl", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
};

pub(super) const VNNI: Kernels = Kernels {
    int8: tiles!(six_by_two, 4, VnniCells<Avx512>, "avx512bw,avx512dq,avx512vl,avx512vnni"),
    int4: tiles!(five_by_two, 4, Integers<Vnni<Avx512>, 4>, "avx512bw,avx512dq,avx512vl,avx512vnni"),
    int5: tiles!(eight_rows, 2, Integers<Vnni<Avx512>, 5>, "avx512bw,avx512dq,avx512vl,avx512vnni"),
    int6: tiles!(eight_rows, 2, Integers<Vnni<Avx512>, 6>, "avx512bw,avx512dq,avx512vl,avx512vnni"),
    ..PLAIN
};

/// AMD's level. Zen 5 decodes faster from one stream than from four, so a lone row reads just one wherever its
/// arithmetic can keep up.
pub(super) const BF16: Kernels = Kernels {
    f16: Kernel {
        widening: widening!(Floats<Avx512, F16>, "avx512bw,avx512dq,avx512vl", FLOATS),
        ..tiles!(six_by_two, 1, Floats<Avx512, F16>, "avx512bw,avx512dq,avx512vl")
    },
    bf16: tiles!(eight_rows, 1, Bf16Pairs<Avx512>, "avx512bw,avx512dq,avx512vl,avx512bf16"),
    int8: tiles!(six_by_two, 1, VnniCells<Avx512>, "avx512bw,avx512dq,avx512vl,avx512vnni"),
    int4: tiles!(five_by_two, 1, Integers<Vnni<Avx512>, 4>, "avx512bw,avx512dq,avx512vl,avx512vnni"),
    ..VNNI
};

impl Lanes for Avx512 {
    type Int = __m512i;

    intrinsics! {
        fn splat_int(x: i32) -> __m512i { _mm512_set1_epi32(x) }
        unsafe fn read_int(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn nibbles(bytes: __m512i) -> [__m512i; 2] {
            let low = _mm512_set1_epi8(0xf);
            [_mm512_and_si512(bytes, low), _mm512_and_si512(_mm512_srli_epi16::<4>(bytes), low)]
        }
        fn with_field(so_far: __m512i, bytes: __m512i, shift: u32, mask: u8) -> __m512i {
            let shifted = _mm512_srl_epi32(bytes, _mm_cvtsi32_si128(shift.cast_signed()));
            _mm512_or_si512(so_far, _mm512_and_si512(shifted, _mm512_set1_epi8(mask.cast_signed())))
        }
        fn look_up(table: &[u8; 16], codes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), codes)
        }
        unsafe fn read_i8(from: *const u8) -> Self { Self::from_int(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
        fn split_bf16(pairs: __m512i) -> [Self; 2] {
            let high = _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff));
            [Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs))), Self(_mm512_castsi512_ps(high))]
        }
        unsafe fn read_fp8(from: *const u8) -> [Self; 2] {
            let shifted = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())));
            let halves = _mm512_and_si512(shifted, _mm512_set1_epi16(!0x4000));
            let (low, high) = (_mm512_castsi512_si256(halves), _mm512_extracti64x4_epi64::<1>(halves));
            [Self(_mm512_cvtph_ps(low)), Self(_mm512_cvtph_ps(high))]
        }
        fn from_int(x: __m512i) -> Self { Self(_mm512_cvtepi32_ps(x)) }
        fn quad_sums(self) -> Self {
            let pairs = _mm512_add_ps(self.0, _mm512_permute_ps::<0b10_11_00_01>(self.0));
            Self(_mm512_add_ps(pairs, _mm512_shuffle_f32x4::<0b10_11_00_01>(pairs, pairs)))
        }
        fn settle(x: __m512i) -> __m512i { settle(x) }
        fn settled(self) -> Self { Self(_mm512_castsi512_ps(settle(_mm512_castps_si512(self.0)))) }
    }

    #[inline(always)]
    fn low_bytes(numbers: &[f32; BLOCK_UNIT], bytes: &mut [u8; BLOCK_UNIT]) {
        Avx2::low_bytes(numbers, bytes);
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle(mut x: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
}

impl Instructions for Avx512 {
    intrinsics! {
        fn pmaddubsw(unsigned: __m512i, signed: __m512i) -> __m512i { _mm512_maddubs_epi16(unsigned, signed) }
        fn pmaddwd(a: __m512i, b: __m512i) -> __m512i { _mm512_madd_epi16(a, b) }
        fn paddw(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi16(a, b) }
        fn paddd(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn pdpbusd(sum: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sum, unsigned, signed)
        }
    }
}

impl Interleave for Avx512 {
    intrinsics! {
        fn punpcklbw(a: __m512i, b: __m512i) -> __m512i { _mm512_unpacklo_epi8(a, b) }
        fn punpckhbw(a: __m512i, b: __m512i) -> __m512i { _mm512_unpackhi_epi8(a, b) }
    }
}

impl Bf16Instructions for Avx512 {
    intrinsics! {
        fn dot_bf16(sum: Self, a: __m512i, b: __m512i) -> Self {
            Self(_mm512_dpbf16_ps(sum.0, transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b)))
        }
    }
}
