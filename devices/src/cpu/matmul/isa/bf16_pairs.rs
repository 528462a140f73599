//! The step of CPUs that multiply pairs of bf16.

use std::marker::PhantomData;

use super::super::layout::Kind;
use super::super::step::Step;
use super::super::steps::Lanes;

/// AVX-512 BF16, or Arm's BF16.
pub(super) trait Bf16Instructions: Lanes {
    /// Products of bf16, added to `sum` in pairs.
    fn dot_bf16(sum: Self, a: Self::Int, b: Self::Int) -> Self;
}

/// bf16 weights times bf16 input, two columns at a time.
pub(super) struct Bf16Pairs<V>(PhantomData<V>);

impl<V: Bf16Instructions> Step for Bf16Pairs<V> {
    type Vector = V;
    type Weights = [V::Int; 2];
    type Sums = [V; 2];

    const KIND: Kind = Kind::Bf16Pairs;
    const COLUMNS: usize = 2;
    const UNROLL: usize = 2;

    #[inline(always)]
    fn start(_: i32) -> [V; 2] {
        [V::zero(); 2]
    }

    #[inline(always)]
    fn resume(sums: [V; 2]) -> [V; 2] {
        sums
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self::Weights {
        // SAFETY: a step is two registers.
        unsafe { [V::read_int(from), V::read_int(from.add(size_of::<V::Int>()))] }
    }

    #[inline(always)]
    unsafe fn add(sums: [V; 2], weights: Self::Weights, x: *const u8) -> [V; 2] {
        // SAFETY: a step of input is two bf16.
        let x = V::splat_int(unsafe { x.cast::<i32>().read_unaligned() });
        [V::dot_bf16(sums[0], weights[0], x), V::dot_bf16(sums[1], weights[1], x)]
    }

    #[inline(always)]
    fn finish(sums: [V; 2]) -> [V; 2] {
        sums
    }
}
