//! How each instruction set multiplies the cache's numbers: widened to `f32`, or as pairs of 16-bit integers.

#[cfg(any(test, target_arch = "x86_64"))]
mod pairs;

use std::array::from_fn;
use std::marker::PhantomData;

use half::f16;

use super::format::{Cell, Format};
use crate::simd::{Vector, dispatch};

/// The products of a kernel. Its vectors hold whatever bits it likes, and zeros are a sum of nothing.
pub(super) trait Arithmetic {
    type Vector: Vector;

    const CELL: Cell;
    /// See [`Format::depth`].
    const DEPTH: usize;
    /// The size of what one lane reads.
    const LANE_BYTES: usize = Self::DEPTH * Self::CELL.bytes();

    /// # Safety
    /// `from` is valid for reading the cells of a vector.
    unsafe fn read(from: *const u8) -> Self::Vector;

    /// Turns numbers into factors. That of [`Self::DEPTH`] neighbours takes the place of the first.
    #[inline(always)]
    fn factors(numbers: Self::Vector) -> Self::Vector {
        numbers
    }

    /// Turns the first [`Self::DEPTH`] numbers of each lane into one factor.
    #[inline(always)]
    fn word([first, _]: [Self::Vector; 2]) -> Self::Vector {
        first
    }

    #[inline(always)]
    fn add(sum: Self::Vector, cells: Self::Vector, factor: Self::Vector) -> Self::Vector {
        factor.mul_add(cells, sum)
    }

    /// Sums as floats.
    #[inline(always)]
    fn finish(sum: Self::Vector) -> Self::Vector {
        sum
    }
}

/// Work that is compiled for each arithmetic.
pub(super) trait Kernel {
    /// # Safety
    /// As the implementation says.
    unsafe fn run<A: Arithmetic>(&self, out: &mut [f32]);
}

/// A type of [`Cell`].
trait Number: Copy {
    const CELL: Cell;

    /// # Safety
    /// `from` is valid for reading a number for each lane.
    unsafe fn widen<V: Vector>(from: *const Self) -> V;
}

impl Number for f16 {
    const CELL: Cell = Cell::F16;

    #[inline(always)]
    unsafe fn widen<V: Vector>(from: *const f16) -> V {
        // SAFETY: as the caller vouches.
        unsafe { V::read_f16(from) }
    }
}

macro_rules! integers {
    ($($type:ty: $cell:ident),*) => {$(
        impl Number for $type {
            const CELL: Cell = Cell::$cell;

            #[inline(always)]
            unsafe fn widen<V: Vector>(from: *const $type) -> V {
                // SAFETY: as the caller vouches. Only levels of four lanes get here, and `load` checks that.
                V::load(&from_fn::<_, 4, _>(|lane| f32::from(unsafe { from.add(lane).read_unaligned() })))
            }
        }
    )*};
}
integers!(i16: I16, i8: I8);

/// Numbers that are widened in registers.
struct Floats<V, T>(PhantomData<(V, T)>);

impl<V: Vector, T: Number> Arithmetic for Floats<V, T> {
    type Vector = V;

    const CELL: Cell = T::CELL;
    const DEPTH: usize = 1;

    #[inline(always)]
    unsafe fn read(from: *const u8) -> V {
        // SAFETY: as the caller vouches.
        unsafe { T::widen(from.cast()) }
    }
}

/// Runs a kernel with the arithmetic of `format`.
///
/// # Safety
/// As for [`Kernel::run`].
pub(super) unsafe fn run_in(format: Format, kernel: &impl Kernel, out: &mut [f32]) {
    #[inline(always)]
    unsafe fn widening<V: Vector>(cell: Cell, kernel: &impl Kernel, out: &mut [f32]) {
        // SAFETY: passed on from the caller.
        unsafe {
            match cell {
                Cell::I16 if const { V::LANES == 4 } => kernel.run::<Floats<V, i16>>(out),
                Cell::I8 if const { V::LANES == 4 } => kernel.run::<Floats<V, i8>>(out),
                Cell::I16 | Cell::I8 => unreachable!("wider levels multiply pairs"),
                Cell::F16 => kernel.run::<Floats<V, f16>>(out),
            }
        }
    }
    // SAFETY: passed on from the caller.
    unsafe {
        #[cfg(any(test, target_arch = "x86_64"))]
        if format.depth() == 2 {
            return pairs::run_in(format, kernel, out);
        }
        dispatch!(format.level, widening(format.cell, kernel, out));
    }
}
