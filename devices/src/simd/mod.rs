//! The instruction set, chosen once at run time, and the vector type over which kernels are written once.
//!
//! A kernel is an `#[inline(always)]` function generic over a [`Vector`], called as
//! `dispatch!(level, kernel(arguments))`. It is compiled once for each width, with that width's instructions enabled.
//! Whatever it calls with vectors must be inlined too, so kernels use plain loops rather than closures.
//!
//! The vector types of [`x86`] and `neon` may be named only where the CPU is known to have their instructions: in
//! [`dispatch!`], or in a function with the matching `target_feature`. Their methods rely on that.

#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::fmt;
use std::sync::LazyLock;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use vector::intrinsics;
pub use vector::{MAX_LANES, ROUND, Vector};

use crate::{Error, Result};

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// Plain Rust, four lanes wide.
    Portable,
    /// Plain Rust, sixteen lanes wide: AVX-512's geometry, on any CPU.
    #[cfg(test)]
    Portable16,
    /// AVX2, FMA and F16C.
    Avx2,
    /// [`Level::Avx2`] and AVX-VNNI.
    AvxVnni,
    /// [`Level::Avx2`] and AVX-512 F, BW, DQ and VL.
    Avx512,
    /// [`Level::Avx512`] and VNNI.
    Avx512Vnni,
    /// [`Level::Avx512Vnni`] and BF16.
    Avx512Bf16,
    /// Advanced SIMD.
    Neon,
    /// [`Level::Neon`] and the int8 dot product.
    NeonDotprod,
    /// [`Level::NeonDotprod`] and the int8 matrix product.
    NeonI8mm,
    /// [`Level::NeonI8mm`] and BF16.
    NeonBf16,
}

/// Every level with its name in `JUMAR_SIMD`, lowest first.
const LEVELS: &[(Level, &str)] = &[
    #[cfg(test)]
    (Level::Portable16, "portable16"),
    (Level::Portable, "portable"),
    (Level::Avx2, "avx2"),
    (Level::AvxVnni, "avx-vnni"),
    (Level::Avx512, "avx512"),
    (Level::Avx512Vnni, "avx512-vnni"),
    (Level::Avx512Bf16, "avx512-bf16"),
    (Level::Neon, "neon"),
    (Level::NeonDotprod, "neon-dotprod"),
    (Level::NeonI8mm, "neon-i8mm"),
    (Level::NeonBf16, "neon-bf16"),
];

impl Level {
    /// The levels that this CPU can run, lowest first.
    pub fn available() -> Vec<Level> {
        LEVELS.iter().map(|&(level, _)| level).filter(|level| level.detected()).collect()
    }

    /// The level that the environment variable `JUMAR_SIMD` names, or else the fastest that this CPU has.
    pub fn chosen() -> Result<Level> {
        static CHOSEN: LazyLock<Result<Level>> =
            LazyLock::new(|| Level::named(&std::env::var_os("JUMAR_SIMD").unwrap_or_default().to_string_lossy()));
        CHOSEN.clone()
    }

    /// [`Level::chosen`], for callers that have no way to report a bad `JUMAR_SIMD`.
    pub fn current() -> Level {
        Level::chosen().unwrap_or(Level::Portable)
    }

    /// How many `f32` its [`Vector`] holds.
    pub fn lanes(self) -> usize {
        match self {
            Level::Portable | Level::Neon | Level::NeonDotprod | Level::NeonI8mm | Level::NeonBf16 => 4,
            Level::Avx2 | Level::AvxVnni => 8,
            Level::Avx512 | Level::Avx512Vnni | Level::Avx512Bf16 => 16,
            #[cfg(test)]
            Level::Portable16 => 16,
        }
    }

    /// Whether this CPU can run it. It costs about a nanosecond.
    #[inline]
    pub fn is_available(self) -> bool {
        static BITS: LazyLock<u32> = LazyLock::new(|| Level::available().iter().map(|&level| 1 << level as u32).sum());
        *BITS >> self as u32 & 1 == 1
    }

    fn named(name: &str) -> Result<Level> {
        let name = name.trim().to_ascii_lowercase();
        let available = Level::available();
        if name.is_empty() {
            return Ok(Level::fastest(&available, is_amd()));
        }
        available.iter().copied().find(|level| name == level.name()).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|level| level.name()).collect();
            Error::Unsupported(format!(
                "JUMAR_SIMD={name:?} is not an instruction set of this CPU. Unset it, or choose one of: {}",
                names.join(", ")
            ))
        })
    }

    /// AMD's cores multiply pairs of bf16 at twice the rate of f32, and Intel's at half of it. Arm's have not been
    /// timed, and bf16 costs precision, so it is not their default either.
    fn fastest(available: &[Level], amd: bool) -> Level {
        let gains = |level: &Level| *level != Level::NeonBf16 && (amd || *level != Level::Avx512Bf16);
        available.iter().copied().rfind(gains).unwrap_or(Level::Portable)
    }

    fn name(self) -> &'static str {
        LEVELS.iter().find(|(level, _)| *level == self).expect("every level is listed").1
    }

    fn detected(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            Level::Portable => true,
            #[cfg(test)]
            Level::Portable16 => true,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Level::AvxVnni => Level::Avx2.detected() && has!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                Level::Avx2.detected() && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni => Level::Avx512.detected() && has!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => Level::Avx512Vnni.detected() && has!("avx512bf16"),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => has!("neon"),
            #[cfg(target_arch = "aarch64")]
            Level::NeonDotprod => Level::Neon.detected() && has!("dotprod"),
            #[cfg(target_arch = "aarch64")]
            Level::NeonI8mm => Level::NeonDotprod.detected() && has!("i8mm"),
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 => Level::NeonI8mm.detected() && has!("bf16"),
            _ => false,
        }
    }
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        let vendor = std::arch::x86_64::__cpuid(0);
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name().to_ascii_uppercase())
    }
}

/// Calls `kernel::<V>(arguments)` with the [`Vector`] of a [`Level`].
macro_rules! dispatch {
    ($level:expr, $kernel:ident($($argument:expr),* $(,)?)) => {{
        use $crate::simd::{self as simd_, Level as Level_};
        let level: Level_ = $level;
        match level {
            #[cfg(target_arch = "x86_64")]
            Level_::Avx2 | Level_::AvxVnni => {
                simd_::x86::with_avx2(#[inline(always)] || $kernel::<simd_::x86::Avx2>($($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            Level_::Avx512 | Level_::Avx512Vnni | Level_::Avx512Bf16 => {
                simd_::x86::with_avx512(#[inline(always)] || $kernel::<simd_::x86::Avx512>($($argument),*))
            }
            #[cfg(target_arch = "aarch64")]
            Level_::Neon | Level_::NeonDotprod | Level_::NeonI8mm | Level_::NeonBf16 => {
                $kernel::<simd_::neon::Neon>($($argument),*)
            }
            #[cfg(test)]
            Level_::Portable16 => $kernel::<simd_::portable::Portable<16>>($($argument),*),
            _ => $kernel::<simd_::portable::Portable<4>>($($argument),*),
        }
    }};
}
pub(crate) use dispatch;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes nothing that the program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// The largest of `numbers`, or minus infinity if there are none.
pub fn maximum(level: Level, numbers: &[f32]) -> f32 {
    #[inline(always)]
    fn kernel<V: Vector>(numbers: &[f32]) -> f32 {
        let mut largest = V::splat(f32::NEG_INFINITY);
        for chunk in numbers.chunks(V::LANES) {
            largest = largest.max(V::load_padded(chunk, f32::NEG_INFINITY));
        }
        largest.reduce_max()
    }
    dispatch!(level, kernel(numbers))
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[inline(always)]
    fn check_arithmetic<V: Vector>() {
        let numbers: Vec<f32> = (0..V::LANES).map(|lane| lane as f32 * 0.5 - 1.0).collect();
        let x = V::load(&numbers);
        let two = V::splat(2.0);
        assert_eq!(x.sum(), numbers.iter().sum::<f32>());
        assert_eq!(x.reduce_max(), numbers[V::LANES - 1]);
        assert_eq!(x.above(V::zero()), (1 << V::LANES) - 8);
        assert_eq!((x.mul_add(two, x) - x * two + x).to_array(), (x / V::splat(0.5)).to_array());
        assert_eq!((x.min(V::zero()) + x.max(V::zero())).to_array(), x.to_array());
        assert_eq!(V::load_padded(&numbers[..3], 1.0).sum(), V::LANES as f32 - 4.5);

        let mut halves = vec![f16::ZERO; V::LANES];
        let brains: Vec<bf16> = numbers.iter().map(|&x| bf16::from_f32(x)).collect();
        // SAFETY: both buffers hold a vector's worth.
        unsafe {
            (x * V::splat(1.0001)).write_f16(halves.as_mut_ptr());
            assert_eq!(V::read_f16(halves.as_ptr()).to_array(), x.to_array());
            assert_eq!(V::read_bf16(brains.as_ptr()).to_array(), x.to_array());
        }
    }

    #[inline(always)]
    fn check_exponential<V: Vector>() {
        for x in (-8600..8800).map(|x| x as f32 / 100.0) {
            let exp = V::splat(x).exp().to_array()[1];
            let silu = V::splat(x).silu().to_array()[1];
            assert!((exp / x.exp() - 1.0).abs() < 3e-7, "exp({x}) = {exp}");
            assert!((silu - x / (1.0 + (-x).exp())).abs() <= 5e-7 * x.abs(), "silu({x}) = {silu}");
        }
        assert_eq!(V::splat(f32::NEG_INFINITY).exp().sum(), 0.0);
        assert_eq!(V::zero().exp().reduce_max(), 1.0);
        assert!(V::splat(f32::NAN).exp().sum().is_nan());
        assert!(V::splat(-1e4).silu().sum().abs() < 1e-30);
    }

    #[test]
    fn every_level_computes_what_scalars_do() {
        for level in Level::available() {
            dispatch!(level, check_arithmetic());
            dispatch!(level, check_exponential());
            assert_eq!(maximum(level, &[-3.0, -1.0, -2.0]), -1.0);
        }
    }

    #[test]
    fn an_unknown_level_is_refused_with_those_that_work() {
        assert_eq!(Level::named(" Portable"), Ok(Level::Portable));
        assert!(Level::named("mmx").unwrap_err().to_string().contains("portable"));
    }

    /// Or a run that asks for a level would quietly test the portable one.
    #[test]
    fn the_level_that_the_environment_names_is_available() {
        assert_eq!(Level::chosen(), Ok(Level::current()));
    }

    #[test]
    fn the_default_is_the_highest_level_but_bf16_only_on_amd() {
        let all = [Level::Portable, Level::Avx2, Level::Avx512, Level::Avx512Vnni, Level::Avx512Bf16];
        assert_eq!(Level::fastest(&all, true), Level::Avx512Bf16);
        assert_eq!(Level::fastest(&all, false), Level::Avx512Vnni);
        assert_eq!(Level::fastest(&all[..2], false), Level::Avx2);
        assert_eq!(Level::fastest(&[Level::NeonI8mm, Level::NeonBf16], false), Level::NeonI8mm);
        assert_eq!(Level::named(""), Ok(Level::fastest(&Level::available(), is_amd())));
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_vendor_is_the_one_that_linux_names() {
        assert_eq!(is_amd(), std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("AuthenticAMD"));
    }
}
