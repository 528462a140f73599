//! x86 multiplies pairs of 16-bit integers as fast as single floats, and sums them exactly.

use std::marker::PhantomData;

use super::super::format::{Cell, Format};
use super::{Arithmetic, Kernel, Number};
use crate::simd::{Level, Vector};

/// A vector whose lanes are read as two `i16` or as an `i32`.
trait Words: Vector {
    /// # Safety
    /// `from` is valid for reading two bytes for each lane.
    unsafe fn read_bytes(from: *const u8) -> Self;

    /// Rounds floats, and puts each two into the lane of the first.
    fn pack(self) -> Self;

    /// Rounds floats that are not negative, and puts each lane's two together.
    fn pack_with(self, second: Self) -> Self;

    /// Adds each lane's two products to `self`, in one instruction if the level has `VNNI`.
    fn dot<const VNNI: bool>(self, a: Self, b: Self) -> Self;

    fn to_floats(self) -> Self;
}

struct Pairs<V, T, const VNNI: bool>(PhantomData<(V, T)>);

impl<V: Words, T: Number, const VNNI: bool> Arithmetic for Pairs<V, T, VNNI> {
    type Vector = V;

    const CELL: Cell = T::CELL;
    const DEPTH: usize = 2;

    #[inline(always)]
    unsafe fn read(from: *const u8) -> V {
        // SAFETY: as the caller vouches.
        unsafe { if const { T::CELL.bytes() == 1 } { V::read_bytes(from) } else { V::read(from.cast()) } }
    }

    #[inline(always)]
    fn factors(numbers: V) -> V {
        numbers.pack()
    }

    #[inline(always)]
    fn word([first, second]: [V; 2]) -> V {
        first.pack_with(second)
    }

    #[inline(always)]
    fn add(sum: V, cells: V, factor: V) -> V {
        sum.dot::<VNNI>(cells, factor)
    }

    #[inline(always)]
    fn finish(sum: V) -> V {
        sum.to_floats()
    }
}

/// # Safety
/// As for [`Kernel::run`].
pub(super) unsafe fn run_in<K: Kernel>(format: Format, kernel: &K, out: &mut [f32]) {
    macro_rules! compiled {
        ($vector:ty, $vnni:literal $(, $features:literal)?) => {{
            $(#[target_feature(enable = $features)])?
            unsafe fn compiled<T: Number, K: Kernel>(kernel: &K, out: &mut [f32]) {
                // SAFETY: passed on from the caller.
                unsafe { kernel.run::<Pairs<$vector, T, $vnni>>(out) }
            }
            if format.cell == Cell::I8 { compiled::<i8, K> } else { compiled::<i16, K> }
        }};
    }
    #[cfg(target_arch = "x86_64")]
    use crate::simd::x86::{Avx2, Avx512};

    assert!(format.level.is_available());
    let run: unsafe fn(&K, &mut [f32]) = match format.level {
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => compiled!(Avx2, false, "avx2,fma"),
        #[cfg(target_arch = "x86_64")]
        Level::AvxVnni => compiled!(Avx2, true, "avx2,fma,avxvnni"),
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => compiled!(Avx512, false, "avx512bw,avx512dq,avx512vl"),
        #[cfg(target_arch = "x86_64")]
        Level::Avx512Vnni | Level::Avx512Bf16 => compiled!(Avx512, true, "avx512bw,avx512dq,avx512vl,avx512vnni"),
        #[cfg(test)]
        Level::Portable16 => compiled!(crate::simd::portable::Portable<16>, false),
        level => unreachable!("{level} does not multiply pairs"),
    };
    // SAFETY: the CPU has the level, and the rest is passed on from the caller.
    unsafe { run(kernel, out) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Words;
    use crate::simd::intrinsics;
    use crate::simd::x86::{Avx2, Avx512};

    impl Words for Avx2 {
        intrinsics! {
            unsafe fn read_bytes(from: *const u8) -> Self {
                Self(_mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()))))
            }
            fn pack(self) -> Self {
                let rounded = _mm256_cvtps_epi32(self.0);
                Self(_mm256_castsi256_ps(_mm256_blend_epi16::<0b0010_0010>(rounded, _mm256_srli_epi64::<16>(rounded))))
            }
            fn pack_with(self, second: Self) -> Self {
                let high = _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(second.0));
                Self(_mm256_castsi256_ps(_mm256_or_si256(_mm256_cvtps_epi32(self.0), high)))
            }
            fn to_floats(self) -> Self { Self(_mm256_cvtepi32_ps(_mm256_castps_si256(self.0))) }
        }

        #[inline(always)]
        fn dot<const VNNI: bool>(self, a: Self, b: Self) -> Self {
            // SAFETY: the type is named only where the CPU has its instructions, and `VNNI` only where it has those.
            unsafe {
                let sum = _mm256_castps_si256(self.0);
                let a = _mm256_castps_si256(a.0);
                let b = _mm256_castps_si256(b.0);
                let sum = if VNNI {
                    _mm256_dpwssd_avx_epi32(sum, a, b)
                } else {
                    _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
                };
                Self(_mm256_castsi256_ps(sum))
            }
        }
    }

    impl Words for Avx512 {
        intrinsics! {
            unsafe fn read_bytes(from: *const u8) -> Self {
                Self(_mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast()))))
            }
            fn pack(self) -> Self {
                let rounded = _mm512_cvtps_epi32(self.0);
                Self(_mm512_castsi512_ps(_mm512_mask_blend_epi16(0x2222_2222, rounded, _mm512_srli_epi64::<16>(rounded))))
            }
            fn pack_with(self, second: Self) -> Self {
                let high = _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(second.0));
                Self(_mm512_castsi512_ps(_mm512_or_si512(_mm512_cvtps_epi32(self.0), high)))
            }
            fn to_floats(self) -> Self { Self(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0))) }
        }

        #[inline(always)]
        fn dot<const VNNI: bool>(self, a: Self, b: Self) -> Self {
            // SAFETY: as for AVX2.
            unsafe {
                let sum = _mm512_castps_si512(self.0);
                let a = _mm512_castps_si512(a.0);
                let b = _mm512_castps_si512(b.0);
                let sum =
                    if VNNI { _mm512_dpwssd_epi32(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) };
                Self(_mm512_castsi512_ps(sum))
            }
        }
    }
}

/// AVX-512's geometry in plain Rust. A sum that overflows panics.
#[cfg(test)]
mod stand_in {
    use std::array::from_fn;

    use super::super::super::format::pack_pair;
    use super::Words;
    use crate::simd::portable::Portable;

    impl Words for Portable<16> {
        #[inline(never)]
        unsafe fn read_bytes(from: *const u8) -> Self {
            // SAFETY: as the caller vouches.
            Self(unsafe { from.cast::<[[i8; 2]; 16]>().read() }.map(|pair| pack_pair(pair.map(f32::from))))
        }

        #[inline(never)]
        fn pack(self) -> Self {
            Self(from_fn(|lane| pack_pair([self.0[lane], self.0[lane | 1]])))
        }

        #[inline(never)]
        fn pack_with(self, second: Self) -> Self {
            Self(from_fn(|lane| pack_pair([self.0[lane], second.0[lane]])))
        }

        #[inline(never)]
        fn dot<const VNNI: bool>(self, a: Self, b: Self) -> Self {
            let word = |lane: f32, shift: u32| i32::from((lane.to_bits() >> shift) as i16);
            let products = |lane: usize, shift| word(a.0[lane], shift) * word(b.0[lane], shift);
            let sum = |lane: usize| self.0[lane].to_bits().cast_signed() + products(lane, 0) + products(lane, 16);
            Self(from_fn(|lane| f32::from_bits(sum(lane).cast_unsigned())))
        }

        #[inline(never)]
        fn to_floats(self) -> Self {
            Self(self.0.map(|lane| lane.to_bits().cast_signed() as f32))
        }
    }
}
