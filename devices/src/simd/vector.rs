//! What a kernel may ask of a vector register.

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

/// The most lanes that any [`Vector`] has. The lanes of each divide it.
pub const MAX_LANES: usize = 16;

/// Adding 1.5 · 2²³ rounds a number to an integer, and leaves that in the lowest bits.
pub const ROUND: f32 = 12_582_912.0;

/// A register of `f32`. Every operation but the reductions works lane by lane, in the same way in each lane.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// How many numbers it holds.
    const LANES: usize;
    /// How many such registers a kernel can keep live.
    const REGISTERS: usize;

    /// `x` in every lane.
    fn splat(x: f32) -> Self;

    /// Loads a vector.
    ///
    /// # Safety
    /// `from` is valid for reading [`Self::LANES`] numbers.
    unsafe fn read(from: *const f32) -> Self;

    /// Loads and widens a vector.
    ///
    /// # Safety
    /// As for [`Self::read`].
    unsafe fn read_f16(from: *const f16) -> Self;

    /// Loads and widens a vector.
    ///
    /// # Safety
    /// As for [`Self::read`].
    unsafe fn read_bf16(from: *const bf16) -> Self;

    /// Stores the vector.
    ///
    /// # Safety
    /// `to` is valid for writing [`Self::LANES`] numbers.
    unsafe fn write(self, to: *mut f32);

    /// Rounds to the nearest `f16` and stores.
    ///
    /// # Safety
    /// As for [`Self::write`].
    unsafe fn write_f16(self, to: *mut f16);

    /// `self * factor + addend`, rounded once where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The larger of each pair. A NaN in `other` comes through; one in `self` may not.
    fn max(self, other: Self) -> Self;

    /// The smaller of each pair. A NaN in `other` comes through; one in `self` may not.
    fn min(self, other: Self) -> Self;

    /// A bit for each lane that is greater than `other`'s, the first lane lowest.
    fn above(self, other: Self) -> u32;

    /// Shifts each lane's bits left by 23, which turns its lowest bits into the exponent.
    fn shift_into_exponent(self) -> Self;

    /// The sum of the lanes, in a fixed order.
    fn sum(self) -> f32;

    /// The largest lane.
    fn reduce_max(self) -> f32;

    /// Zeros.
    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The first [`Self::LANES`] of `numbers`.
    #[inline(always)]
    fn load(numbers: &[f32]) -> Self {
        // SAFETY: the slice is as long as the vector.
        unsafe { Self::read(numbers[..Self::LANES].as_ptr()) }
    }

    /// Overwrites the first [`Self::LANES`] of `numbers`.
    #[inline(always)]
    fn store(self, numbers: &mut [f32]) {
        // SAFETY: the slice is as long as the vector.
        unsafe { self.write(numbers[..Self::LANES].as_mut_ptr()) }
    }

    /// [`Self::load`], with `padding` in the lanes for which `numbers` is too short.
    #[inline(always)]
    fn load_padded(numbers: &[f32], padding: f32) -> Self {
        if numbers.len() >= Self::LANES { Self::load(numbers) } else { Self::load(&padded(numbers, padding)) }
    }

    /// [`Self::store`], less the lanes for which `numbers` is too short.
    #[inline(always)]
    fn store_clipped(self, numbers: &mut [f32]) {
        if numbers.len() >= Self::LANES { self.store(numbers) } else { clip(&self.to_array(), numbers) }
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes);
        lanes
    }

    /// `eˣ` to within 3e-7 of itself. It is exactly 1 at 0, exactly 0 below -88, and stops growing at 88.
    #[inline(always)]
    fn exp(self) -> Self {
        // It also adds the exponent's bias.
        const BIASED_ROUND: f32 = ROUND + 127.0;
        // ln 2 in two parts, the first short enough for its product with the integer to be exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

        let x = Self::splat(88.0).min(Self::splat(-88.0).max(self));
        let biased = x.mul_add(Self::splat(std::f32::consts::LOG2_E), Self::splat(BIASED_ROUND));
        let minus_n = Self::splat(BIASED_ROUND) - biased;
        let rest = minus_n.mul_add(Self::splat(LN_2[1]), minus_n.mul_add(Self::splat(LN_2[0]), x));
        let mut series = Self::splat(1.0 / 5040.0);
        for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(coefficient));
        }
        series * biased.shift_into_exponent()
    }

    /// `1 / (1 + e⁻ˣ)`.
    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::splat(1.0) / (Self::splat(1.0) + (Self::zero() - self).exp())
    }

    /// `x / (1 + e⁻ˣ)`.
    #[inline(always)]
    fn silu(self) -> Self {
        self / (Self::splat(1.0) + (Self::zero() - self).exp())
    }
}

#[cold]
fn padded(numbers: &[f32], padding: f32) -> [f32; MAX_LANES] {
    let mut lanes = [padding; MAX_LANES];
    lanes[..numbers.len()].copy_from_slice(numbers);
    lanes
}

#[cold]
fn clip(lanes: &[f32; MAX_LANES], numbers: &mut [f32]) {
    numbers.copy_from_slice(&lanes[..numbers.len()]);
}

/// Implements the four operators of a vector type by its intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ty: $($operator:ident::$method:ident = $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the type is named only where the CPU has its instructions.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

/// Defines methods of a [`Vector`] by one expression of intrinsics each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($parameter:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ ($($parameter)*) $(-> $result)? {
            // SAFETY: the type is named only where the CPU has its instructions, and a method that takes a pointer
            // is unsafe, with a caller who vouches for it.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use {intrinsics, operators};
