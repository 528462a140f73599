//! AVX-512's instructions in plain Rust, so that its panels, offsets and input forms are tested on every CPU.

use std::array::from_fn;

use super::super::integers::{Coded, Integers};
use super::super::steps::{Bf16, F16, F32, Floats, Fp8, Lanes};
use super::bf16_pairs::{Bf16Instructions, Bf16Pairs};
use super::x86_steps::{Instructions, Quads, Shorts, Vnni, VnniCells};
use super::{Kernel, Kernels, kernel, widening};
use crate::simd::Vector;
use crate::simd::portable::Portable;

type Zmm = Portable<16>;
type Int = [i32; 16];

const FLOATS: Kernel = kernel!(Floats<Zmm, F32>, [1 x 1]);

/// Every tile shape comes from the same code, so only one kernel pays for compiling them all.
pub(crate) const PLAIN: Kernels = Kernels {
    f32: FLOATS,
    f16: Kernel { widening: widening!(Floats<Zmm, F16>, FLOATS), ..kernel!(Floats<Zmm, F16>, [1 x 1]) },
    bf16: Kernel { widening: widening!(Floats<Zmm, Bf16>, FLOATS), ..kernel!(Floats<Zmm, Bf16>, [1 x 1]) },
    fp8: kernel!(Floats<Zmm, Fp8>, [1 x 1]),
    int8: kernel!(Integers<Quads<Zmm>, 8>, [1 x 1]),
    int4: kernel!(Integers<Shorts<Zmm>, 4>, [1 x 1]),
    int2: kernel!(Integers<Shorts<Zmm>, 2>, [1 x 1]),
    int3: kernel!(Integers<Shorts<Zmm>, 3>, [1 x 1]),
    int5: kernel!(Integers<Shorts<Zmm>, 5>, [1 x 1]),
    int6: kernel!(Integers<Shorts<Zmm>, 6>, [1 x 1]),
    coded: kernel!(Coded<Quads<Zmm>>, [1 x 1]),
};

pub(super) const BF16: Kernels = Kernels {
    int8: kernel!(VnniCells<Zmm>, [1 x 2, 2 x 1]),
    int4: kernel!(Integers<Vnni<Zmm>, 4>, [1 x 2, 2 x 1]),
    int5: kernel!(Integers<Vnni<Zmm>, 5>, [1 x 1]),
    bf16: kernel!(Bf16Pairs<Zmm>, [1 x 2, 2 x 2, 3 x 2, 4 x 1, 5 x 1, 6 x 1, 7 x 1, 8 x 1]),
    ..PLAIN
};

fn words(lane: i32) -> [i16; 2] {
    [lane as i16, (lane >> 16) as i16]
}

fn from_words([low, high]: [i16; 2]) -> i32 {
    i32::from(high) << 16 | i32::from(low.cast_unsigned())
}

fn byte_products(unsigned: i32, signed: i32) -> [i16; 4] {
    from_fn(|index| i16::from(unsigned.to_le_bytes()[index]) * i16::from(signed.to_le_bytes()[index].cast_signed()))
}

impl Instructions for Zmm {
    #[inline(never)]
    fn pmaddubsw(unsigned: Int, signed: Int) -> Int {
        from_fn(|lane| {
            let [a, b, c, d] = byte_products(unsigned[lane], signed[lane]);
            from_words([a.saturating_add(b), c.saturating_add(d)])
        })
    }

    #[inline(never)]
    fn pmaddwd(a: Int, b: Int) -> Int {
        from_fn(|lane| (0..2).map(|word| i32::from(words(a[lane])[word]) * i32::from(words(b[lane])[word])).sum())
    }

    #[inline(never)]
    fn paddw(a: Int, b: Int) -> Int {
        from_fn(|lane| from_words(from_fn(|word| words(a[lane])[word].wrapping_add(words(b[lane])[word]))))
    }

    #[inline(never)]
    fn paddd(a: Int, b: Int) -> Int {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(never)]
    fn pdpbusd(sum: Int, unsigned: Int, signed: Int) -> Int {
        from_fn(|lane| sum[lane] + byte_products(unsigned[lane], signed[lane]).map(i32::from).iter().sum::<i32>())
    }
}

impl Bf16Instructions for Zmm {
    #[inline(never)]
    fn dot_bf16(sum: Self, a: Int, b: Int) -> Self {
        let (a, b) = (Self::split_bf16(a), Self::split_bf16(b));
        a[0].mul_add(b[0], a[1].mul_add(b[1], sum))
    }
}
