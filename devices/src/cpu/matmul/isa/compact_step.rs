//! How x86 unpacks [bf16 weights of 12 bits](compact), at any width.

use std::marker::PhantomData;

use super::super::compact;
use super::super::layout::Kind;
use super::super::step::Step;
use super::super::steps::{F32, Floats, Lanes};

/// The instructions that join the bytes of two registers in pairs, within every 16 bytes.
pub(super) trait Interleave: Lanes {
    /// The first eight of each.
    fn punpcklbw(a: Self::Int, b: Self::Int) -> Self::Int;
    /// The last eight.
    fn punpckhbw(a: Self::Int, b: Self::Int) -> Self::Int;
}

/// See [`Kind::Compact`].
pub(super) struct Compact<V>(PhantomData<V>);

impl<V: Interleave> Step for Compact<V> {
    type Vector = V;
    type Weights = [V; 2];
    type Sums = [V; 2];

    const KIND: Kind = Kind::Compact;
    const COLUMNS: usize = 1;
    const UNROLL: usize = compact::COLUMNS;

    #[inline(always)]
    fn start(_: i32) -> [V; 2] {
        [V::zero(); 2]
    }

    #[inline(always)]
    fn resume(sums: [V; 2]) -> [V; 2] {
        sums
    }

    unsafe fn load(_: *const u8) -> [V; 2] {
        unreachable!("a column is nothing without its table")
    }

    #[inline(always)]
    unsafe fn decode<const INDEX: usize>(from: *const u8, table: *const [u8; 16]) -> [V; 2] {
        let register = compact::register_bytes(2 * V::LANES);
        // SAFETY: the caller vouches for the step and the table, and a turn's steps share their registers.
        unsafe {
            let turn = from.sub(INDEX * 3 * register / compact::COLUMNS);
            let upper = V::look_up(&*table, V::nibbles(V::read_int(turn))[INDEX / 2]);
            let lower = V::read_int(turn.add((1 + INDEX / 2) * register));
            let is_even = INDEX.is_multiple_of(2);
            V::split_bf16(if is_even { V::punpcklbw(lower, upper) } else { V::punpckhbw(lower, upper) })
        }
    }

    #[inline(always)]
    unsafe fn add(sums: [V; 2], weights: [V; 2], x: *const u8) -> [V; 2] {
        // SAFETY: passed on from the caller.
        unsafe { Floats::<V, F32>::add(sums, weights, x) }
    }

    #[inline(always)]
    fn finish(sums: [V; 2]) -> [V; 2] {
        sums
    }
}
