//! AVX2 and AVX-VNNI. Sixteen registers hold six rows of float sums, or four beside the unpacked integers.

use std::arch::x86_64::*;

use super::super::steps::{Bf16, F16, F32, Floats, Fp8, Integers, Lanes};
use super::x86_steps::{Instructions, Quads, Shorts, Vnni};
use super::{Kernels, kernel};
use crate::cpu::simd::intrinsics;
use crate::cpu::simd::x86::Avx2;

pub(super) const PLAIN: Kernels = Kernels {
    f32: kernel!(Floats<Avx2, F32>, "avx2,fma,f16c", [1 x 2, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]),
    f16: kernel!(Floats<Avx2, F16>, "avx2,fma,f16c", [1 x 2, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]),
    bf16: kernel!(Floats<Avx2, Bf16>, "avx2,fma,f16c", [1 x 2, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]),
    fp8: kernel!(Floats<Avx2, Fp8>, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]),
    int8: kernel!(Integers<Quads<Avx2>, 8>, "avx2,fma,f16c", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
    int4: kernel!(Integers<Shorts<Avx2>, 4>, "avx2,fma,f16c", [1 x 2, 2 x 1, 3 x 1, 4 x 1]),
};

pub(super) const VNNI: Kernels = Kernels {
    int8: kernel!(Integers<Vnni<Avx2>, 8>, "avx2,fma,f16c,avxvnni", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1]),
    int4: kernel!(Integers<Vnni<Avx2>, 4>, "avx2,fma,f16c,avxvnni", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1]),
    ..PLAIN
};

impl Lanes for Avx2 {
    type Int = __m256i;

    intrinsics! {
        fn splat_int(x: i32) -> __m256i { _mm256_set1_epi32(x) }
        unsafe fn read_int(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn nibbles(bytes: __m256i) -> [__m256i; 2] {
            let low = _mm256_set1_epi8(0xf);
            [_mm256_and_si256(bytes, low), _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), low)]
        }
        fn split_bf16(pairs: __m256i) -> [Self; 2] {
            let high = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
            [Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs))), Self(_mm256_castsi256_ps(high))]
        }
        unsafe fn read_fp8(from: *const u8) -> [Self; 2] {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000));
            let (low, high) = (_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            [Self(_mm256_cvtph_ps(low)), Self(_mm256_cvtph_ps(high))]
        }
        fn from_int(x: __m256i) -> Self { Self(_mm256_cvtepi32_ps(x)) }
    }
}

impl Instructions for Avx2 {
    intrinsics! {
        fn pmaddubsw(unsigned: __m256i, signed: __m256i) -> __m256i { _mm256_maddubs_epi16(unsigned, signed) }
        fn pmaddwd(a: __m256i, b: __m256i) -> __m256i { _mm256_madd_epi16(a, b) }
        fn paddw(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn paddd(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn pdpbusd(sum: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sum, unsigned, signed)
        }
    }
}
