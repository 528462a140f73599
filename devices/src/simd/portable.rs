//! A vector in plain Rust, for CPUs that have nothing better and for testing any width.

use std::array::from_fn;

use half::{bf16, f16};

use super::Vector;

/// `N` lanes.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const N: usize>(pub(crate) [f32; N]);

impl<const N: usize> Portable<N> {
    #[inline(always)]
    fn zip(mut self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..N {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<const N: usize> std::ops::$operator for Portable<N> {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                self.zip(other, std::ops::$operator::$method)
            }
        }
    )*};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<const N: usize> Vector for Portable<N> {
    const LANES: usize = N;
    const REGISTERS: usize = if N == 16 { 32 } else { 16 };

    #[inline]
    fn splat(x: f32) -> Self {
        Self([x; N])
    }

    #[inline]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller vouches for `N` numbers.
        Self(unsafe { from.cast::<[f32; N]>().read_unaligned() })
    }

    unsafe fn read_f16(from: *const f16) -> Self {
        // SAFETY: the caller vouches for `N` numbers.
        Self(unsafe { from.cast::<[f16; N]>().read_unaligned() }.map(f16::to_f32_const))
    }

    #[inline]
    unsafe fn read_bf16(from: *const bf16) -> Self {
        // SAFETY: the caller vouches for `N` numbers.
        let bits = unsafe { from.cast::<[u16; N]>().read_unaligned() };
        Self(from_fn(|lane| f32::from_bits(u32::from(bits[lane]) << 16)))
    }

    #[inline]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller vouches for `N` numbers.
        unsafe { to.cast::<[f32; N]>().write_unaligned(self.0) }
    }

    unsafe fn write_f16(self, to: *mut f16) {
        // SAFETY: the caller vouches for `N` numbers.
        unsafe { to.cast::<[f16; N]>().write_unaligned(self.0.map(f16::from_f32_const)) }
    }

    /// Rounds twice: without the instruction, a fused product is a call into the C library.
    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline]
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline]
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline]
    fn above(self, other: Self) -> u32 {
        (0..N).map(|lane| u32::from(self.0[lane] > other.0[lane]) << lane).sum()
    }

    #[inline]
    fn shift_into_exponent(self) -> Self {
        Self(from_fn(|lane| f32::from_bits(self.0[lane].to_bits() << 23)))
    }

    #[inline]
    fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    #[inline]
    fn reduce_max(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}
