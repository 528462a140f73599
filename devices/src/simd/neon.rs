//! The vector of aarch64, every target of which has its instructions.

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::Vector;
use super::vector::{intrinsics, operators};

/// Four lanes.
#[derive(Clone, Copy)]
pub(crate) struct Neon(pub(crate) float32x4_t);

operators!(Neon: Add::add = vaddq_f32, Sub::sub = vsubq_f32, Mul::mul = vmulq_f32, Div::div = vdivq_f32);

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    intrinsics! {
        fn splat(x: f32) -> Self { Self(vdupq_n_f32(x)) }
        unsafe fn read(from: *const f32) -> Self { Self(vld1q_f32(from)) }
        unsafe fn read_f16(from: *const f16) -> Self {
            let narrow = vld1_u16(from.cast());
            let wide: float32x4_t;
            asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
            Self(wide)
        }
        unsafe fn read_bf16(from: *const bf16) -> Self {
            Self(vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))))
        }
        unsafe fn write(self, to: *mut f32) { vst1q_f32(to, self.0) }
        unsafe fn write_f16(self, to: *mut f16) {
            let narrow: uint16x4_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", out(vreg) narrow, in(vreg) self.0, options(pure, nomem, nostack));
            vst1_u16(to.cast(), narrow)
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn max(self, other: Self) -> Self { Self(vmaxq_f32(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(vminq_f32(self.0, other.0)) }
        fn above(self, other: Self) -> u32 {
            vaddvq_u32(vandq_u32(vcgtq_f32(self.0, other.0), vld1q_u32([1, 2, 4, 8].as_ptr())))
        }
        fn shift_into_exponent(self) -> Self {
            Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn reduce_max(self) -> f32 { vmaxvq_f32(self.0) }
    }
}
