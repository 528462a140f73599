//! Element types, and their conversion from and to bytes.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    U64,
    /// Two's complement, the even element in the low nibble. Its size is that of a pair.
    I4,
    /// E4M3, which has no infinities.
    F8,
}

use DType::{BF16, Bool, F8, F16, F32, F64, I4, I8, I16, I32, I64, U8, U64};

pub const HALVES: &[DType] = &[F16, BF16];
pub const FLOATS: &[DType] = &[F16, BF16, F32];
pub const INDICES: &[DType] = &[I32, I64];
pub const NUMBERS: &[DType] = &[F16, BF16, F32, U8, I8, I16, I32, I64];
pub const REALS: &[DType] = &[F16, BF16, F32, Bool, U8, I8, I16, I32, I64];
pub const ANY: &[DType] = &[F16, BF16, F32, F64, Bool, U8, I8, I16, I32, I64, U64];

pub const F8_MAX: f32 = 448.0;

impl DType {
    /// Reads an `aclDataType`.
    pub fn from_acl(code: i32) -> Option<Self> {
        let codes = [1, 27, 0, 11, 12, 4, 2, 6, 3, 9, 10, 29, 36];
        codes.into_iter().zip(ANY.iter().chain(&[I4, F8])).find(|(known, _)| *known == code).map(|(_, dtype)| *dtype)
    }

    #[inline]
    pub fn size(self) -> usize {
        match self {
            Bool | U8 | I8 | I4 | F8 => 1,
            F16 | BF16 | I16 => 2,
            F32 | I32 => 4,
            F64 | I64 | U64 => 8,
        }
    }

    /// The elements in [`Self::size`] bytes.
    #[inline]
    pub fn packing(self) -> usize {
        if self == I4 { 2 } else { 1 }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F8 | F16 | BF16 | F32 | F64)
    }

    /// The dtype in which the vendor combines tensors of these two.
    pub fn promote(self, other: Self) -> Self {
        match (self, other) {
            (F16, BF16) | (BF16, F16) => F32,
            (U8, I8) | (I8, U8) => I16,
            _ => std::cmp::max_by_key(self, other, |dtype| (dtype.is_float(), *dtype != Bool, dtype.size())),
        }
    }

    /// Whether an operator converts to `other` unasked: never from a float to an integer, nor from a number to a truth.
    pub fn converts_to(self, other: Self) -> bool {
        self == Bool || other.is_float() || !(self.is_float() || other == Bool)
    }

    /// What this dtype holds after `value` is stored in it.
    #[inline]
    pub fn round(self, value: f64) -> f64 {
        match self {
            F16 => f16::from_f32_const(value as f32).to_f64_const(),
            BF16 => bf16::from_f32_const(value as f32).to_f64_const(),
            F32 => (value as f32).into(),
            F64 => value,
            F8 => widen_f8(narrow_f8(value as f32)).into(),
            I4 => ((value as i8) << 4 >> 4).into(),
            Bool => u8::from(value != 0.0).into(),
            U8 => (value as i64 as u8).into(),
            I8 => (value as i64 as i8).into(),
            I16 => (value as i64 as i16).into(),
            I32 => (value as i64 as i32).into(),
            I64 | U64 => value.trunc(),
        }
    }

    /// Floats and integers alike, the latter exactly up to 2^53.
    pub fn numbers(self, bytes: &[u8]) -> Vec<f64> {
        if self.is_float() {
            self.floats(bytes).into_iter().map(f64::from).collect()
        } else {
            self.integers(bytes).into_iter().map(|value| value as f64).collect()
        }
    }

    pub fn encode_numbers(self, values: &[f64]) -> Vec<u8> {
        if self.is_float() || self == Bool {
            self.encode_floats(&values.iter().map(|&value| value as f32).collect::<Vec<_>>())
        } else {
            self.encode_integers(&values.iter().map(|&value| value as i64).collect::<Vec<_>>())
        }
    }

    #[inline(always)]
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            F16 => read(bytes, values, |bits| widen_f16(u16::from_le_bytes(bits))),
            BF16 => read(bytes, values, |bits| f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16)),
            F32 => read(bytes, values, f32::from_le_bytes),
            F64 => read(bytes, values, |bits| f64::from_le_bytes(bits) as f32),
            I8 => read(bytes, values, |bits| i8::from_le_bytes(bits).into()),
            F8 => read(bytes, values, |[bits]| widen_f8(bits)),
            I4 => {
                read(bytes, values.as_chunks_mut().0, |[pair]| [pair << 4, pair].map(|high| (high as i8 >> 4).into()))
            }
            _ => {
                for (value, whole) in values.iter_mut().zip(self.integers(bytes)) {
                    *value = whole as f32;
                }
            }
        }
    }

    pub fn floats(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.size() * self.packing()];
        self.decode(bytes, &mut values);
        values
    }

    /// Floats are truncated.
    pub fn integers(self, bytes: &[u8]) -> Vec<i64> {
        let mut values = vec![0; bytes.len() / self.size()];
        match self {
            Bool | U8 => read(bytes, &mut values, |[byte]| byte.into()),
            I8 => read(bytes, &mut values, |bits| i8::from_le_bytes(bits).into()),
            I16 => read(bytes, &mut values, |bits| i16::from_le_bytes(bits).into()),
            I32 => read(bytes, &mut values, |bits| i32::from_le_bytes(bits).into()),
            I64 | U64 => read(bytes, &mut values, i64::from_le_bytes),
            I4 | F8 | F16 | BF16 | F32 | F64 => {
                values = self.floats(bytes).into_iter().map(|value| value as i64).collect()
            }
        }
        values
    }

    /// Rounds to the nearest float, or truncates to an integer; int8 saturates.
    pub fn encode_floats(self, values: &[f32]) -> Vec<u8> {
        match self {
            F16 => write(values, |value| f16::from_f32_const(value).to_bits().to_le_bytes()),
            BF16 => write(values, |value| bf16::from_f32_const(value).to_bits().to_le_bytes()),
            F32 => write(values, f32::to_le_bytes),
            F64 => write(values, |value| f64::from(value).to_le_bytes()),
            I8 => write(values, |value| (value as i8).to_le_bytes()),
            F8 => write(values, |value| [narrow_f8(value)]),
            I4 => unreachable!("no operator writes 4 bits"),
            Bool => write(values, |value| [u8::from(value != 0.0)]),
            _ => self.encode_integers(&values.iter().map(|&value| value as i64).collect::<Vec<_>>()),
        }
    }

    pub fn encode_integers(self, values: &[i64]) -> Vec<u8> {
        match self {
            Bool => write(values, |value| [u8::from(value != 0)]),
            U8 | I8 => write(values, |value| [value as u8]),
            I16 => write(values, |value| (value as i16).to_le_bytes()),
            I32 => write(values, |value| (value as i32).to_le_bytes()),
            I64 | U64 => write(values, i64::to_le_bytes),
            _ => self.encode_floats(&values.iter().map(|&value| value as f32).collect::<Vec<_>>()),
        }
    }
}

#[inline(always)]
fn read<const N: usize, T>(bytes: &[u8], values: &mut [T], convert: impl Fn([u8; N]) -> T) {
    for (value, bits) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = convert(*bits);
    }
}

fn write<const N: usize, T: Copy>(values: &[T], convert: impl Fn(T) -> [u8; N]) -> Vec<u8> {
    values.iter().map(|&value| convert(value)).collect::<Vec<_>>().into_flattened()
}

/// Unlike `half`'s conversion this one vectorises, and it is most of a 310P's decode step.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: u32 = (127 - 15) << 23;
    const SMALLEST_STEP: f32 = 1.0 / (1 << 24) as f32;
    let sign = u32::from(bits & 0x8000) << 16;
    let magnitude = u32::from(bits & 0x7FFF);
    let normal = (magnitude << 13).wrapping_add(if magnitude >= 0x7C00 { 2 * REBIAS } else { REBIAS });
    let subnormal = (magnitude as i32 as f32 * SMALLEST_STEP).to_bits();
    f32::from_bits(sign | if magnitude < 0x400 { subnormal } else { normal })
}

/// E4M3 is the top of an f16 with one bit less of exponent, so that its bias is smaller by 8.
#[inline(always)]
fn widen_f8(bits: u8) -> f32 {
    let half = u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7F) << 7;
    if bits & 0x7F == 0x7F { f32::NAN } else { widen_f16(half) * 256.0 }
}

/// Rounds to even, and saturates.
fn narrow_f8(value: f32) -> u8 {
    let magnitude = value.abs().min(F8_MAX);
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (magnitude * 2f32.powi(3 - exponent)).round_ties_even() as i32;
    let sign = u8::from(value.is_sign_negative()) << 7;
    if value.is_nan() { 0x7F } else { sign | (8 * (exponent + 6) + steps) as u8 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_has_its_published_values_and_rounds_to_even() {
        assert_eq!([0x01, 0x08, 0x38, 0xB9, 0x7E].map(widen_f8), [1.0 / 512.0, 1.0 / 64.0, 1.0, -1.125, 448.0]);
        assert!((0..=255).filter(|bits| bits & 0x7F != 0x7F).all(|bits| narrow_f8(widen_f8(bits)) == bits));
        assert_eq!([17.0, 19.0, 31.5, 1e9].map(|value| widen_f8(narrow_f8(value))), [16.0, 20.0, 32.0, 448.0]);
    }

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let ours = widen_f16(bits);
            let theirs = f16::from_bits(bits).to_f32();
            assert!(ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan()), "{bits:#x}");
        }
    }
}
