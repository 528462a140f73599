//! Plain Rust, for CPUs that have nothing better.

use std::array::from_fn;

use super::super::integers::{Coded, Dot, Integers};
use super::super::steps::{Bf16, F16, F32, Floats, Fp8, Lanes};
use super::{Kernels, kernel};
use crate::fp8_to_f32;
use crate::simd::portable::Portable;

pub(super) const KERNELS: Kernels = Kernels {
    f32: kernel!(Floats<Portable<4>, F32>, [1 x 1, 2 x 1, 3 x 1, 4 x 1]),
    f16: kernel!(Floats<Portable<4>, F16>, [1 x 1, 2 x 1, 3 x 1, 4 x 1]),
    bf16: kernel!(Floats<Portable<4>, Bf16>, [1 x 1, 2 x 1, 3 x 1, 4 x 1]),
    fp8: kernel!(Floats<Portable<4>, Fp8>, [1 x 1, 2 x 1, 3 x 1, 4 x 1]),
    int8: kernel!(Integers<Bytewise, 8>, [1 x 1, 2 x 1]),
    int4: kernel!(Integers<Bytewise, 4>, [1 x 1, 2 x 1]),
    int2: kernel!(Integers<Bytewise, 2>, [1 x 1]),
    int3: kernel!(Integers<Bytewise, 3>, [1 x 1]),
    int5: kernel!(Integers<Bytewise, 5>, [1 x 1]),
    int6: kernel!(Integers<Bytewise, 6>, [1 x 1]),
    coded: kernel!(Coded<Bytewise>, [1 x 1]),
};

impl<const N: usize> Lanes for Portable<N> {
    type Int = [i32; N];

    #[inline]
    fn splat_int(x: i32) -> [i32; N] {
        [x; N]
    }

    #[inline]
    unsafe fn read_int(from: *const u8) -> [i32; N] {
        // SAFETY: the caller vouches for a register.
        unsafe { from.cast::<[i32; N]>().read_unaligned() }
    }

    #[inline]
    fn nibbles(bytes: [i32; N]) -> [[i32; N]; 2] {
        [bytes.map(|lane| lane & 0x0f0f_0f0f), bytes.map(|lane| lane >> 4 & 0x0f0f_0f0f)]
    }

    #[inline]
    fn with_field(so_far: [i32; N], bytes: [i32; N], shift: u32, mask: u8) -> [i32; N] {
        from_fn(|lane| so_far[lane] | bytes[lane] >> shift & i32::from_le_bytes([mask; 4]))
    }

    #[inline(never)]
    fn look_up(table: &[u8; 16], codes: [i32; N]) -> [i32; N] {
        codes.map(|lane| i32::from_le_bytes(lane.to_le_bytes().map(|code| table[usize::from(code)])))
    }

    #[inline(never)]
    unsafe fn read_i8(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the bytes.
        Self(unsafe { from.cast::<[i8; N]>().read() }.map(f32::from))
    }

    #[inline]
    fn split_bf16(pairs: [i32; N]) -> [Self; 2] {
        let float = |bits: i32| f32::from_bits(bits.cast_unsigned());
        [Self(pairs.map(|lane| float(lane << 16))), Self(pairs.map(|lane| float(lane & !0xffff)))]
    }

    #[inline(never)]
    unsafe fn read_fp8(from: *const u8) -> [Self; 2] {
        // SAFETY: the caller vouches for two vectors.
        let bytes = unsafe { from.cast::<[[u8; N]; 2]>().read() };
        bytes.map(|bytes| Self(bytes.map(|byte| fp8_to_f32(byte) / 256.0)))
    }

    #[inline]
    fn from_int(x: [i32; N]) -> Self {
        Self(x.map(|lane| lane as f32))
    }
}

struct Bytewise;

impl Dot for Bytewise {
    type Vector = Portable<4>;

    const SIGNED: bool = true;

    #[inline]
    fn dot(sum: [i32; 4], weights: [[i32; 4]; 2], x: [[i32; 4]; 2]) -> [i32; 4] {
        let byte = |lane: i32, index: usize| lane << (8 * index) >> 24;
        let dot = |a: i32, b: i32| (0..4).map(|index| byte(a, index) * byte(b, index)).sum::<i32>();
        from_fn(|lane| sum[lane] + dot(weights[0][lane], x[0][lane]) + dot(weights[1][lane], x[1][lane]))
    }
}
