//! The [`Step`] of float weights, and the few instructions that each instruction set supplies.

use std::marker::PhantomData;

use super::layout::{BLOCK_UNIT, Kind};
use super::step::Step;
use crate::simd::Vector;

/// What a [`Vector`] must add to serve every kind of weight.
pub(super) trait Lanes: Vector {
    /// A register of as many 32-bit lanes, which hold integers or their bytes.
    type Int: Copy;

    fn splat_int(x: i32) -> Self::Int;

    /// # Safety
    /// `from` is valid for reading a register.
    unsafe fn read_int(from: *const u8) -> Self::Int;

    /// The low and the high half of each byte.
    fn nibbles(bytes: Self::Int) -> [Self::Int; 2];

    /// `so_far`, with the bits of `mask` in each byte taken from `shift` places higher in that of `bytes`.
    fn with_field(so_far: Self::Int, bytes: Self::Int, shift: u32, mask: u8) -> Self::Int;

    /// The entry of `table` for each byte, which is below 16.
    fn look_up(table: &[u8; 16], codes: Self::Int) -> Self::Int;

    /// # Safety
    /// `from` is valid for reading a byte for each lane.
    unsafe fn read_i8(from: *const u8) -> Self;

    /// The low and the high bf16 of each lane.
    fn split_bf16(pairs: Self::Int) -> [Self; 2];

    /// Two vectors of FP8, each number 256 times too small.
    ///
    /// # Safety
    /// `from` is valid for reading them.
    unsafe fn read_fp8(from: *const u8) -> [Self; 2];

    fn from_int(x: Self::Int) -> Self;

    /// The lowest byte of each number's bits.
    #[inline(always)]
    fn low_bytes(numbers: &[f32; BLOCK_UNIT], bytes: &mut [u8; BLOCK_UNIT]) {
        bytes.iter_mut().zip(numbers).for_each(|(byte, number)| *byte = number.to_bits() as u8);
    }

    /// In each lane, the sum of the four whose products [`Quads`](super::layout::Arithmetic::Quads) adds in the same 16 bits.
    #[cfg(any(test, target_arch = "x86_64"))]
    #[inline(always)]
    fn quad_sums(self) -> Self {
        let x = self.to_array();
        Self::load(&std::array::from_fn::<_, 16, _>(|i| (x[i] + x[i ^ 1]) + (x[i ^ 4] + x[i ^ 5])))
    }

    /// `x`, computed here and now. Integer additions can be reordered, and left to do so the compiler keeps more
    /// products alive than there are registers.
    #[inline(always)]
    fn settle(x: Self::Int) -> Self::Int {
        x
    }

    /// [`Self::settle`] for floats, where the compiler would load the next step's operands too early.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }
}

/// How a panel's weights become f32.
pub(super) trait Widen {
    const KIND: Kind;

    /// # Safety
    /// `from` is valid for one column of a panel.
    unsafe fn widen<V: Lanes>(from: *const u8) -> [V; 2];
}

macro_rules! widen {
    ($($kind:ident($from:ident) $body:block)*) => {$(
        pub(super) struct $kind;

        impl Widen for $kind {
            const KIND: Kind = Kind::$kind;

            #[inline(always)]
            unsafe fn widen<V: Lanes>($from: *const u8) -> [V; 2] {
                // SAFETY: the caller vouches for two vectors of this kind.
                unsafe { $body }
            }
        }
    )*};
}

widen! {
    F32(from) { [V::read(from.cast()), V::read(from.add(4 * V::LANES).cast())] }
    F16(from) { [V::read_f16(from.cast()), V::read_f16(from.add(2 * V::LANES).cast())] }
    Bf16(from) { V::split_bf16(V::read_int(from)) }
    Fp8(from) { V::read_fp8(from) }
}

/// Weights that are widened in registers, times f32 input.
pub(super) struct Floats<V, W>(PhantomData<(V, W)>);

impl<V: Lanes, W: Widen> Step for Floats<V, W> {
    type Vector = V;
    type Weights = [V; 2];
    type Sums = [V; 2];

    const KIND: Kind = W::KIND;
    const COLUMNS: usize = 1;
    const UNROLL: usize = if V::LANES == 16 || W::KIND.weight_bits() * V::LANES == 64 { 4 } else { 2 };

    #[inline(always)]
    fn start(_: i32) -> [V; 2] {
        [V::zero(); 2]
    }

    #[inline(always)]
    fn resume(sums: [V; 2]) -> [V; 2] {
        sums
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> [V; 2] {
        // SAFETY: a step is one column.
        unsafe { W::widen(from) }
    }

    #[inline(always)]
    unsafe fn add(sums: [V; 2], weights: [V; 2], x: *const u8) -> [V; 2] {
        // SAFETY: a step of input is one f32.
        let x = V::splat(unsafe { x.cast::<f32>().read_unaligned() });
        [weights[0].mul_add(x, sums[0]).settled(), weights[1].mul_add(x, sums[1]).settled()]
    }

    #[inline(always)]
    fn finish(sums: [V; 2]) -> [V; 2] {
        sums
    }
}
