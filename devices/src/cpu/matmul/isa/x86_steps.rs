//! How x86 multiplies bytes, at any width: on real registers, or on the tests' stand-in for them.

use std::marker::PhantomData;

use super::super::integers::{Dot, Int, Integers};
use super::super::layout::{Arithmetic, Kind};
use super::super::step::Step;
use super::super::steps::Lanes;

/// The instructions, by their mnemonics. Each is used only at a level that has it.
pub(super) trait Instructions: Lanes {
    /// Unsigned bytes times signed bytes, summed in pairs with saturation.
    fn pmaddubsw(unsigned: Self::Int, signed: Self::Int) -> Self::Int;
    /// Products of i16, summed in pairs.
    fn pmaddwd(a: Self::Int, b: Self::Int) -> Self::Int;
    fn paddw(a: Self::Int, b: Self::Int) -> Self::Int;
    fn paddd(a: Self::Int, b: Self::Int) -> Self::Int;
    /// Unsigned bytes times signed bytes, summed in fours and added to `sum`.
    fn pdpbusd(sum: Self::Int, unsigned: Self::Int, signed: Self::Int) -> Self::Int;
}

/// Two i16 ones.
const ONES: i32 = 0x0001_0001;

/// Four products in each 16 bits.
#[inline(always)]
fn quads<V: Instructions>(weights: [V::Int; 2], x: [V::Int; 2]) -> V::Int {
    V::paddw(V::pmaddubsw(weights[0], x[0]), V::pmaddubsw(weights[1], x[1]))
}

/// See [`Arithmetic::Shorts`].
pub(super) struct Shorts<V>(PhantomData<V>);

impl<V: Instructions> Dot for Shorts<V> {
    type Vector = V;

    const ARITHMETIC: Arithmetic = Arithmetic::Shorts;

    #[inline(always)]
    fn dot(sum: Int<Self>, weights: [Int<Self>; 2], x: [Int<Self>; 2]) -> Int<Self> {
        V::paddw(sum, quads::<V>(weights, x))
    }

    #[inline(always)]
    fn finish(sum: Int<Self>) -> Int<Self> {
        V::pmaddwd(sum, V::splat_int(ONES))
    }
}

/// See [`Arithmetic::Quads`].
pub(super) struct Quads<V>(PhantomData<V>);

impl<V: Instructions> Dot for Quads<V> {
    type Vector = V;

    const ARITHMETIC: Arithmetic = Arithmetic::Quads;

    #[inline(always)]
    fn dot(sum: Int<Self>, weights: [Int<Self>; 2], x: [Int<Self>; 2]) -> Int<Self> {
        V::paddd(sum, V::pmaddwd(quads::<V>(weights, x), V::splat_int(ONES)))
    }
}

/// AVX-VNNI and AVX-512 VNNI.
pub(super) struct Vnni<V>(PhantomData<V>);

impl<V: Instructions> Dot for Vnni<V> {
    type Vector = V;

    #[inline(always)]
    fn dot(sum: Int<Self>, weights: [Int<Self>; 2], x: [Int<Self>; 2]) -> Int<Self> {
        V::pdpbusd(V::pdpbusd(sum, weights[0], x[0]), weights[1], x[1])
    }
}

/// [`Vnni`] for int8, a cell at a time. With half as many weights in registers, there is room for more sums.
pub(super) struct VnniCells<V>(PhantomData<V>);

impl<V: Instructions> Step for VnniCells<V> {
    type Vector = V;
    type Weights = [V::Int; 2];
    type Sums = [V::Int; 2];

    const KIND: Kind = Integers::<Vnni<V>, 8>::KIND;
    const COLUMNS: usize = 4;
    const UNROLL: usize = 4;

    #[inline(always)]
    fn start(start: i32) -> Self::Sums {
        [V::splat_int(start); 2]
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self::Weights {
        // SAFETY: a step is two registers.
        unsafe { [V::read_int(from), V::read_int(from.add(size_of::<V::Int>()))] }
    }

    #[inline(always)]
    unsafe fn add(sums: Self::Sums, weights: Self::Weights, x: *const u8) -> Self::Sums {
        // SAFETY: a step of input is four bytes.
        let x = V::splat_int(unsafe { x.cast::<i32>().read_unaligned() });
        [V::settle(V::pdpbusd(sums[0], weights[0], x)), V::settle(V::pdpbusd(sums[1], weights[1], x))]
    }

    #[inline(always)]
    fn finish(sums: Self::Sums) -> [V; 2] {
        [V::from_int(sums[0]), V::from_int(sums[1])]
    }
}
