//! AVX2 and AVX-VNNI. Sixteen registers hold six rows of float sums, or four beside the unpacked integers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::super::integers::{Coded, Integers};
use super::super::layout::{BLOCK_UNIT, Kind};
use super::super::step::Step;
use super::super::steps::{F16, F32, Floats, Fp8, Lanes};
use super::compact_step::{Compact, Interleave};
use super::x86_steps::{Instructions, Quads, Shorts, Vnni};
use super::{Kernel, Kernels, kernel, widening};
use crate::simd::x86::Avx2;
use crate::simd::{Vector, intrinsics};

const FLOATS: Kernel = kernel!(Floats<Avx2, F32>, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]);

pub(super) const PLAIN: Kernels = Kernels {
    f32: FLOATS,
    f16: kernel!(Floats<Avx2, F16>, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1]),
    bf16: Kernel {
        widening: widening!(Compact<Avx2>, "avx2,fma,f16c", FLOATS),
        ..kernel!(Compact<Avx2>, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1, 6 x 1])
    },
    fp8: kernel!(Fp8Pairs, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1]),
    int8: kernel!(Integers<Quads<Avx2>, 8>, "avx2,fma,f16c", [1 x 4, 2 x 1, 3 x 1, 4 x 1]),
    int4: kernel!(Integers<Shorts<Avx2>, 4>, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1]),
    int2: kernel!(Integers<Shorts<Avx2>, 2>, "avx2,fma,f16c", [1 x 2, 2 x 1, 3 x 1]),
    int3: kernel!(Integers<Shorts<Avx2>, 3>, "avx2,fma,f16c", [1 x 2, 2 x 1, 3 x 1]),
    int5: kernel!(Integers<Shorts<Avx2>, 5>, "avx2,fma,f16c", [1 x 4, 2 x 1, 3 x 1, 4 x 1]),
    int6: kernel!(Integers<Shorts<Avx2>, 6>, "avx2,fma,f16c", [1 x 4, 2 x 1, 3 x 1, 4 x 1]),
    coded: kernel!(Coded<Quads<Avx2>>, "avx2,fma,f16c", [1 x 2, 2 x 1, 3 x 1]),
};

pub(super) const VNNI: Kernels = Kernels {
    fp8: kernel!(Floats<Avx2, Fp8>, "avx2,fma,f16c", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1]),
    int8: kernel!(Integers<Vnni<Avx2>, 8>, "avx2,fma,f16c,avxvnni", [1 x 4, 2 x 2, 3 x 1, 4 x 1, 5 x 1]),
    int4: kernel!(Integers<Vnni<Avx2>, 4>, "avx2,fma,f16c,avxvnni", [1 x 4, 2 x 2, 3 x 1, 4 x 1]),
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
        fn with_field(so_far: __m256i, bytes: __m256i, shift: u32, mask: u8) -> __m256i {
            let shifted = _mm256_srl_epi32(bytes, _mm_cvtsi32_si128(shift.cast_signed()));
            _mm256_or_si256(so_far, _mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed())))
        }
        fn look_up(table: &[u8; 16], codes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), codes)
        }
        unsafe fn read_i8(from: *const u8) -> Self { Self::from_int(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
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
        fn low_bytes(numbers: &[f32; BLOCK_UNIT], bytes: &mut [u8; BLOCK_UNIT]) {
            let low = _mm256_set1_epi32(0xff);
            let first = _mm256_and_si256(low, Self::read_int(numbers.as_ptr().cast()));
            let second = _mm256_and_si256(low, Self::read_int(numbers[8..].as_ptr().cast()));
            let words = _mm256_packus_epi32(first, second);
            let packed = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), _mm_shuffle_epi32::<0b11_01_10_00>(packed))
        }
        fn quad_sums(self) -> Self {
            let pairs = _mm256_add_ps(self.0, _mm256_permute_ps::<0b10_11_00_01>(self.0));
            Self(_mm256_add_ps(pairs, _mm256_permute2f128_ps::<1>(pairs, pairs)))
        }
        fn settle(x: __m256i) -> __m256i { settle(x) }
        fn settled(self) -> Self { Self(_mm256_castsi256_ps(settle(_mm256_castps_si256(self.0)))) }
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn settle(mut x: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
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

impl Interleave for Avx2 {
    intrinsics! {
        fn punpcklbw(a: __m256i, b: __m256i) -> __m256i { _mm256_unpacklo_epi8(a, b) }
        fn punpckhbw(a: __m256i, b: __m256i) -> __m256i { _mm256_unpackhi_epi8(a, b) }
    }
}

/// See [`Kind::Fp8Pairs`]. On Zen 3 this widens twice as fast as going through f16. Intel's cores stall on the rare
/// subnormal number that it makes, so the levels that they usually have do without it.
struct Fp8Pairs;

impl Step for Fp8Pairs {
    type Vector = Avx2;
    type Weights = [[Avx2; 2]; 2];
    type Sums = [Avx2; 2];

    const KIND: Kind = Kind::Fp8Pairs;
    const COLUMNS: usize = 2;
    const UNROLL: usize = 2;

    #[inline(always)]
    fn start(_: i32) -> [Avx2; 2] {
        [Avx2::zero(); 2]
    }

    intrinsics! {
        unsafe fn load(from: *const u8) -> Self::Weights {
            // Each byte, sign-extended and shifted left by four, is a bf16 with some stray bits.
            let bytes = Avx2::read_int(from);
            let (first, second) = (_mm256_maddubs_epi16(_mm256_set1_epi16(16), bytes), _mm256_srai_epi16::<4>(bytes));
            [masked_halves(first), masked_halves(second)]
        }
        unsafe fn add(sums: [Avx2; 2], weights: Self::Weights, x: *const u8) -> [Avx2; 2] {
            Floats::<Avx2, F32>::add(Floats::<Avx2, F32>::add(sums, weights[0], x), weights[1], x.add(4))
        }
    }

    #[inline(always)]
    fn finish(sums: [Avx2; 2]) -> [Avx2; 2] {
        sums
    }
}

/// The low and the high half of each lane, less all bits but an FP8 number's.
#[inline]
#[target_feature(enable = "avx2")]
fn masked_halves(pairs: __m256i) -> [Avx2; 2] {
    let mask = _mm256_set1_epi32(0x87f0 << 16);
    let (low, high) = (_mm256_and_si256(_mm256_slli_epi32::<16>(pairs), mask), _mm256_and_si256(pairs, mask));
    [Avx2(_mm256_castsi256_ps(low)), Avx2(_mm256_castsi256_ps(high))]
}
