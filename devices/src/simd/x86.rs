//! The vectors of x86-64.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::vector::{intrinsics, operators};
use super::{Level, Vector};

/// Runs `kernel`, which should be inlined, with the instructions of [`Avx2`].
#[inline(always)]
pub(crate) fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,fma,f16c")]
    fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
    assert!(Level::Avx2.is_available());
    // SAFETY: the CPU has the features, as just asserted.
    unsafe { enabled(kernel) }
}

/// Runs `kernel`, which should be inlined, with the instructions of [`Avx512`].
#[inline(always)]
pub(crate) fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }
    assert!(Level::Avx512.is_available());
    // SAFETY: the CPU has the features, as just asserted.
    unsafe { enabled(kernel) }
}

/// Eight lanes.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(pub(crate) __m256);

operators!(Avx2: Add::add = _mm256_add_ps, Sub::sub = _mm256_sub_ps);
operators!(Avx2: Mul::mul = _mm256_mul_ps, Div::div = _mm256_div_ps);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    intrinsics! {
        fn splat(x: f32) -> Self { Self(_mm256_set1_ps(x)) }
        unsafe fn read(from: *const f32) -> Self { Self(_mm256_loadu_ps(from)) }
        unsafe fn read_f16(from: *const f16) -> Self { Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        unsafe fn read_bf16(from: *const bf16) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))))
        }
        unsafe fn write(self, to: *mut f32) { _mm256_storeu_ps(to, self.0) }
        unsafe fn write_f16(self, to: *mut f16) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn above(self, other: Self) -> u32 { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self.0, other.0)) as u32 }
        fn shift_into_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn reduce_max(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

/// Sixteen lanes.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(pub(crate) __m512);

operators!(Avx512: Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps);
operators!(Avx512: Mul::mul = _mm512_mul_ps, Div::div = _mm512_div_ps);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    intrinsics! {
        fn splat(x: f32) -> Self { Self(_mm512_set1_ps(x)) }
        unsafe fn read(from: *const f32) -> Self { Self(_mm512_loadu_ps(from)) }
        unsafe fn read_f16(from: *const f16) -> Self { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        unsafe fn read_bf16(from: *const bf16) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))))
        }
        unsafe fn write(self, to: *mut f32) { _mm512_storeu_ps(to, self.0) }
        unsafe fn write_f16(self, to: *mut f16) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn above(self, other: Self) -> u32 { _mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0).into() }
        fn shift_into_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn reduce_max(self) -> f32 { _mm512_reduce_max_ps(self.0) }
    }
}
