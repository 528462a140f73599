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
}

use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U64};

pub const HALVES: &[DType] = &[F16, BF16];
pub const FLOATS: &[DType] = &[F16, BF16, F32];
pub const INDICES: &[DType] = &[I32, I64];
pub const NUMBERS: &[DType] = &[F16, BF16, F32, U8, I8, I16, I32, I64];
pub const REALS: &[DType] = &[F16, BF16, F32, Bool, U8, I8, I16, I32, I64];
pub const ANY: &[DType] = &[F16, BF16, F32, F64, Bool, U8, I8, I16, I32, I64, U64];

impl DType {
    /// Reads an `aclDataType`.
    pub fn from_acl(code: i32) -> Option<Self> {
        let codes = [1, 27, 0, 11, 12, 4, 2, 6, 3, 9, 10];
        codes.iter().position(|&known| known == code).map(|at| ANY[at])
    }

    #[inline]
    pub fn size(self) -> usize {
        match self {
            Bool | U8 | I8 => 1,
            F16 | BF16 | I16 => 2,
            F32 | I32 => 4,
            F64 | I64 | U64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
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
            _ => {
                for (value, whole) in values.iter_mut().zip(self.integers(bytes)) {
                    *value = whole as f32;
                }
            }
        }
    }

    pub fn floats(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.size()];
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
            F16 | BF16 | F32 | F64 => values = self.floats(bytes).into_iter().map(|value| value as i64).collect(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let ours = widen_f16(bits);
            let theirs = f16::from_bits(bits).to_f32();
            assert!(ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan()), "{bits:#x}");
        }
    }
}
