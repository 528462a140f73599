//! The [`Step`] of integer weights, over an instruction set's way to multiply bytes.

use std::marker::PhantomData;

use super::fields::{self, Field};
use super::layout::{Arithmetic, Kind, OCTET};
use super::step::Step;
use super::steps::Lanes;
use crate::simd::Vector;

/// A way to multiply bytes and sum them by lane.
pub(super) trait Dot {
    type Vector: Lanes;

    const ARITHMETIC: Arithmetic = Arithmetic::Exact;
    /// Whether it takes the weights as signed bytes. The input always is.
    const SIGNED: bool = false;
    /// See [`Step::PAIRS_ROWS`].
    const PAIRS_ROWS: bool = false;

    /// Adds to each lane of `sum` the products of its eight weights and inputs.
    fn dot(sum: Int<Self>, weights: [Int<Self>; 2], x: [Int<Self>; 2]) -> Int<Self>;

    /// [`Self::dot`] for two rows, if [`Self::PAIRS_ROWS`].
    fn dot_two(_sums: [Int<Self>; 2], _weights: [Int<Self>; 2], _x: [u64; 2]) -> [Int<Self>; 2] {
        unreachable!("it takes one row at a time")
    }

    /// See [`Step::mingle`].
    fn mingle(sums: [Int<Self>; 2]) -> [Int<Self>; 2] {
        sums
    }

    /// Each lane's sum as an i32.
    #[inline(always)]
    fn finish(sum: Int<Self>) -> Int<Self> {
        sum
    }
}

/// The integer register of a [`Dot`].
pub(super) type Int<D> = <<D as Dot>::Vector as Lanes>::Int;

/// Weights of `BITS` bits times int8 input. With `TABLE`, they are codes for int8 numbers.
pub(super) struct Integers<D, const BITS: usize, const TABLE: bool = false>(PhantomData<D>);

/// 4-bit codes for int8 numbers.
pub(super) type Coded<D> = Integers<D, 4, true>;

impl<D: Dot, const BITS: usize, const TABLE: bool> Integers<D, BITS, TABLE> {
    const FIELDS: [[Field; 3]; 8] = fields::fields(BITS);

    /// One of the eight numbers that share some registers.
    ///
    /// # Safety
    /// `BITS` registers lie at `registers`.
    #[inline(always)]
    unsafe fn gather(registers: *const u8, number: usize) -> Int<D> {
        let mut bytes = D::Vector::splat_int(0);
        for field in 0..3 {
            let Field { register, shift, mask } = Self::FIELDS[number][field];
            // SAFETY: as the caller vouches.
            let stored = unsafe { D::Vector::read_int(registers.add(register * size_of::<Int<D>>())) };
            bytes = D::Vector::with_field(bytes, stored, shift, mask);
        }
        bytes
    }
}

impl<D: Dot, const BITS: usize, const TABLE: bool> Step for Integers<D, BITS, TABLE> {
    type Vector = D::Vector;
    /// For each half of the panel, the first four columns and the next four.
    type Weights = [[Int<D>; 2]; 2];
    type Sums = [Int<D>; 2];

    const KIND: Kind = Kind::Integer {
        bits: BITS,
        offset: match if TABLE { 8 } else { BITS } {
            8 if D::SIGNED => 0,
            bits => 1 << (bits - 1),
        },
        arithmetic: D::ARITHMETIC,
    };
    const COLUMNS: usize = OCTET;
    const PAIRS_ROWS: bool = D::PAIRS_ROWS;
    const UNROLL: usize = if D::Vector::LANES == 8 && !Self::KIND.has_fields() { 4 } else { 2 };

    #[inline(always)]
    fn start(start: i32) -> Self::Sums {
        [D::Vector::splat_int(start); 2]
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self::Weights {
        let register = size_of::<Int<D>>();
        // SAFETY: a step is two registers of int4, or four of int8.
        unsafe {
            let left = D::Vector::read_int(from);
            let right = D::Vector::read_int(from.add(register));
            if BITS == 4 {
                return [D::Vector::nibbles(left), D::Vector::nibbles(right)];
            }
            [[left, D::Vector::read_int(from.add(2 * register))], [right, D::Vector::read_int(from.add(3 * register))]]
        }
    }

    #[inline(always)]
    unsafe fn decode<const INDEX: usize>(from: *const u8, table: *const [u8; 16]) -> Self::Weights {
        // SAFETY: the caller vouches for the step, and a turn's two steps share their registers.
        unsafe {
            if const { Self::KIND.has_fields() } {
                let registers = from.sub(INDEX * BITS * size_of::<Int<D>>() / 2);
                let first = fields::number(INDEX * OCTET, 0);
                return [
                    [Self::gather(registers, first), Self::gather(registers, first + 2)],
                    [Self::gather(registers, first + 1), Self::gather(registers, first + 3)],
                ];
            }
            let [[a, b], [c, d]] = Self::load(from);
            if TABLE {
                let table = &*table;
                return [
                    [D::Vector::look_up(table, a), D::Vector::look_up(table, b)],
                    [D::Vector::look_up(table, c), D::Vector::look_up(table, d)],
                ];
            }
            [[a, b], [c, d]]
        }
    }

    #[inline(always)]
    unsafe fn add(sums: Self::Sums, weights: Self::Weights, x: *const u8) -> Self::Sums {
        // SAFETY: a step of input is eight bytes.
        let (first, second) = unsafe { (x.cast::<i32>().read_unaligned(), x.cast::<i32>().add(1).read_unaligned()) };
        let x = [D::Vector::splat_int(first), D::Vector::splat_int(second)];
        [D::Vector::settle(D::dot(sums[0], weights[0], x)), D::Vector::settle(D::dot(sums[1], weights[1], x))]
    }

    #[inline(always)]
    unsafe fn add_two([a, b]: [Self::Sums; 2], weights: Self::Weights, x: [*const u8; 2]) -> [Self::Sums; 2] {
        // SAFETY: a step of input is eight bytes.
        let x = unsafe { [x[0].cast::<u64>().read_unaligned(), x[1].cast::<u64>().read_unaligned()] };
        let left = D::dot_two([a[0], b[0]], weights[0], x);
        let right = D::dot_two([a[1], b[1]], weights[1], x);
        [[left[0], right[0]], [left[1], right[1]]]
    }

    #[inline(always)]
    fn mingle([a, b]: [Self::Sums; 2]) -> [Self::Sums; 2] {
        let left = D::mingle([a[0], b[0]]);
        let right = D::mingle([a[1], b[1]]);
        [[left[0], right[0]], [left[1], right[1]]]
    }

    #[inline(always)]
    fn finish(sums: Self::Sums) -> [D::Vector; 2] {
        [D::Vector::from_int(D::finish(sums[0])), D::Vector::from_int(D::finish(sums[1]))]
    }
}
