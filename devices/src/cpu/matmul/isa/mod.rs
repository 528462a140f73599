//! Each instruction set's few intrinsics, and its table of compiled kernels.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
mod bf16_pairs;
#[cfg(target_arch = "x86_64")]
mod compact_step;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
pub(super) mod stand_in;
#[cfg(any(test, target_arch = "x86_64"))]
mod x86_steps;

use super::kernel::TileFn;
use super::layout::Kind;
use crate::simd::Level;
use crate::{Blocks, DType, Encoding, Levels};

/// The compiled code for one kind of weight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    pub kind: Kind,
    /// Outputs in a panel.
    pub width: usize,
    /// For one row, two rows, and so on to the most that the registers hold.
    pub tiles: &'static [TileFn],
    /// The rows and streams of the tile with the most sums, which is the quickest.
    pub largest: (usize, usize),
    /// For narrow floats, where widening them takes turns from the multiplications.
    pub widening: Option<Widening>,
}

/// How to multiply many rows by an f32 copy of the weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct Widening {
    /// It has the same tiles as the kernel that it stands in for.
    pub kernel: &'static Kernel,
    /// [`widen`](super::stretch::widen), compiled.
    pub copy: unsafe fn(*const u8, *const u8, &mut [f32]),
}

impl Kernel {
    /// The most rows that a tile should take of so many.
    pub fn height(&self, rows: usize) -> usize {
        if rows <= self.tiles.len() { self.tiles.len() } else { self.largest.0 }
    }
}

/// See [`Kernel::largest`]. Of two that tie, the taller reads the weights less often.
const fn largest(shapes: &[(usize, usize)]) -> (usize, usize) {
    let [first, rest @ ..] = shapes else { return (0, 0) };
    let other = largest(rest);
    if first.0 * first.1 > other.0 * other.1 { *first } else { other }
}

/// The kernels of one level.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    f32: Kernel,
    f16: Kernel,
    bf16: Kernel,
    fp8: Kernel,
    int8: Kernel,
    int4: Kernel,
    int2: Kernel,
    int3: Kernel,
    int5: Kernel,
    int6: Kernel,
    coded: Kernel,
}

impl Kernels {
    pub fn for_encoding(&self, encoding: Encoding) -> Option<Kernel> {
        match encoding {
            Encoding::Float(DType::F32) => Some(self.f32),
            Encoding::Float(DType::F16) => Some(self.f16),
            Encoding::Float(DType::BF16) => Some(self.bf16),
            Encoding::Fp8 { .. } => Some(self.fp8),
            Encoding::Integer { bits: 8, .. } => Some(self.int8),
            Encoding::Integer { bits: 5, .. } => Some(self.int5),
            Encoding::Integer { bits: 4, .. } => Some(self.int4),
            Encoding::Integer { .. } => None,
            Encoding::Blocks(Blocks { run: Some(run), .. }) if !run.is_power_of_two() => None,
            Encoding::Blocks(Blocks { levels: Levels::Table(_), .. }) => Some(self.coded),
            Encoding::Blocks(Blocks { levels, .. }) => {
                let by_bits = [self.int2, self.int3, self.int4, self.int5, self.int6];
                by_bits.into_iter().find(|kernel| kernel.kind.weight_bits() == usize::from(levels.bits()))
            }
        }
    }
}

pub(super) fn kernels(level: Level) -> Kernels {
    match level {
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => avx2::PLAIN,
        #[cfg(target_arch = "x86_64")]
        Level::AvxVnni => avx2::VNNI,
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => avx512::PLAIN,
        #[cfg(target_arch = "x86_64")]
        Level::Avx512Vnni => avx512::VNNI,
        #[cfg(target_arch = "x86_64")]
        Level::Avx512Bf16 => avx512::BF16,
        #[cfg(target_arch = "aarch64")]
        Level::Neon => neon::PLAIN,
        #[cfg(target_arch = "aarch64")]
        Level::NeonDotprod => neon::DOTPROD,
        #[cfg(target_arch = "aarch64")]
        Level::NeonI8mm => neon::I8MM,
        #[cfg(target_arch = "aarch64")]
        Level::NeonBf16 => neon::BF16,
        #[cfg(test)]
        Level::Portable16 => stand_in::BF16,
        _ => portable::KERNELS,
    }
}

/// Compiles a [`Kernel`] from a step, with `features` enabled, for each `rows x streams` that is listed.
macro_rules! kernel {
    ($step:ty, $($features:literal,)? [$($rows:literal x $streams:literal),*]) => {{
        use $crate::cpu::matmul::kernel::{Tile, multiply};
        use $crate::cpu::matmul::step::Step;

        $(#[target_feature(enable = $features)])?
        unsafe fn tile<const ROWS: usize, const STREAMS: usize>(tile: &Tile) {
            // SAFETY: the caller meets the conditions of `multiply`.
            unsafe { multiply::<$step, ROWS, STREAMS>(tile) }
        }
        $crate::cpu::matmul::isa::Kernel {
            kind: <$step>::KIND,
            width: 2 * <<$step as Step>::Vector as $crate::simd::Vector>::LANES,
            tiles: &[$(tile::<$rows, $streams>),*],
            largest: $crate::cpu::matmul::isa::largest(&[$(($rows, $streams)),*]),
            widening: None,
        }
    }};
}
use kernel;

/// Compiles the [`Widening`] of a step.
#[cfg(any(test, target_arch = "x86_64"))]
macro_rules! widening {
    ($step:ty, $($features:literal,)? $floats:ident) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn copy(panel: *const u8, from: *const u8, to: &mut [f32]) {
            // SAFETY: the caller meets the conditions of `widen`.
            unsafe { $crate::cpu::matmul::stretch::widen::<_, $step>(panel, from, to) }
        }
        Some($crate::cpu::matmul::isa::Widening { kernel: &$floats, copy })
    }};
}
#[cfg(any(test, target_arch = "x86_64"))]
use widening;
