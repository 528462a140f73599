//! A piece of a weight on its way to a device.

use half::{bf16, f16};

use crate::{DType, Encoding};

/// A rectangle of a tensor, in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Slab {
    /// How to read `data`.
    pub encoding: Encoding,
    /// Rows.
    pub rows: usize,
    /// Columns.
    pub columns: usize,
    /// `[rows, columns]`, with no promise of alignment.
    pub data: Vec<u8>,
    /// `[rows, groups]`; empty for floats.
    pub scales: Vec<f32>,
    /// `[rows, groups]` if the encoding has them, else empty.
    pub zero_points: Vec<i8>,
    /// `[rows, groups]` if the encoding [has them](Encoding::has_offsets), else empty.
    pub offsets: Vec<f32>,
    /// `[rows, runs]`. Each scale of a run is an `i8` times the first of the pair, and each offset an `i8` times the
    /// second. Both are values of an f16. They change no number, but let a device keep the scales exact and small.
    pub units: Vec<[f32; 2]>,
}

impl Slab {
    /// Rounds `numbers`, which are rows of `columns`, to `dtype`.
    pub fn from_f32(numbers: &[f32], columns: usize, dtype: DType) -> Self {
        let data = match dtype {
            DType::F32 => numbers.iter().flat_map(|x| x.to_le_bytes()).collect(),
            DType::F16 => numbers.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
            DType::BF16 => numbers.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
        };
        Self::floats(dtype, numbers.len() / columns, columns, data)
    }

    /// Wraps the bytes of plain floats.
    pub fn floats(dtype: DType, rows: usize, columns: usize, data: Vec<u8>) -> Self {
        Self::new(Encoding::Float(dtype), rows, columns, data)
    }

    /// Wraps `data`. The caller adds the scales, and whatever else the encoding has.
    pub fn new(encoding: Encoding, rows: usize, columns: usize, data: Vec<u8>) -> Self {
        Self {
            encoding,
            rows,
            columns,
            data,
            scales: Vec::new(),
            zero_points: Vec::new(),
            offsets: Vec::new(),
            units: Vec::new(),
        }
    }

    /// The numbers that the slab stands for.
    pub fn to_f32(&self) -> Vec<f32> {
        let pairs = self.data.as_chunks::<2>().0.iter();
        match self.encoding {
            Encoding::Float(DType::F32) => self.data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
            Encoding::Float(DType::F16) => pairs.map(|&x| f16::from_le_bytes(x).to_f32()).collect(),
            Encoding::Float(DType::BF16) => pairs.map(|&x| bf16::from_le_bytes(x).to_f32()).collect(),
            Encoding::Integer { .. } | Encoding::Blocks(_) => self.scaled(|byte| f32::from(byte.cast_signed())),
            Encoding::Fp8 { .. } => self.scaled(fp8_to_f32),
        }
    }

    fn scaled(&self, number: impl Fn(u8) -> f32) -> Vec<f32> {
        let group = self.encoding.group_columns(self.columns).unwrap_or(self.columns);
        let groups = self.data.chunks(self.columns).flat_map(|row| row.chunks(group));
        let mut numbers = Vec::with_capacity(self.data.len());
        for (index, (bytes, scale)) in groups.zip(&self.scales).enumerate() {
            let zero = self.zero_points.get(index).map_or(0.0, |&zero| f32::from(zero));
            numbers.extend(bytes.iter().map(|&byte| (number(byte) - zero) * scale));
            if let Some(offset) = self.offsets.get(index) {
                let start = numbers.len() - bytes.len();
                numbers[start..].iter_mut().for_each(|number| *number += offset);
            }
        }
        numbers
    }

    /// Puts the rows of `below`, which has the same encoding and columns, after its own.
    pub fn append(&mut self, below: Self) {
        let Self { encoding, rows, columns, data, scales, zero_points, offsets, units } = below;
        assert_eq!((encoding, columns), (self.encoding, self.columns));
        self.rows += rows;
        self.data.extend(data);
        self.scales.extend(scales);
        self.zero_points.extend(zero_points);
        self.offsets.extend(offsets);
        self.units.extend(units);
    }

    pub(super) fn pad_to(&mut self, rows: usize) {
        let groups = rows * self.encoding.groups(self.columns);
        self.rows = rows;
        self.data.resize(rows * self.columns * self.encoding.bits().div_ceil(8), 0);
        self.scales.resize(groups, 0.0);
        if matches!(self.encoding, Encoding::Integer { zero_points: true, .. }) {
            self.zero_points.resize(groups, 0);
        }
        if self.encoding.has_offsets() {
            self.offsets.resize(groups, 0.0);
        }
        self.units.resize(rows * self.encoding.runs(self.columns), [0.0; 2]);
    }
}

/// Widens an FP8 number of the e4m3fn kind, which has no infinities.
pub fn fp8_to_f32(byte: u8) -> f32 {
    if byte & 0x7f == 0x7f {
        return f32::NAN;
    }
    // Read as an f16, the same exponent and mantissa are too small by the difference of the biases, 15 - 7.
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
    f16::from_bits(bits).to_f32() * 256.0
}
