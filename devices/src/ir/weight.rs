//! Weights: how a graph names them, and the few encodings in which a device receives them.
//!
//! A device reads a weight in slabs of rows and repacks each at once, so no second copy of the model ever exists.
//! It never learns which checkpoint format a slab came from.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::{Result, Split};

/// A floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
}

impl DType {
    /// The size of one number.
    pub fn bytes(self) -> usize {
        if self == DType::F32 { 4 } else { 2 }
    }
}

/// Tensors of a checkpoint, stacked by rows into the one matrix that an op uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weight {
    /// For people who read plans; not unique.
    pub name: &'static str,
    /// Q, K and V, say; or gate and up for one expert after another. They all have the same number of columns.
    pub parts: Vec<Tensor>,
    /// How many equal matrices the parts make: the experts held here, else one.
    pub matrices: usize,
}

impl Weight {
    /// What the weight is used for.
    pub fn role(&self) -> Role {
        self.parts[0].role
    }

    /// How ranks share its first part. The other parts are split on the same side, if along other axes.
    pub fn split(&self) -> Split {
        self.parts[0].split
    }

    /// The parts of one matrix.
    pub fn matrix(&self, index: usize) -> &[Tensor] {
        let parts = self.parts.len() / self.matrices;
        &self.parts[index * parts..][..parts]
    }

    /// Rows of one matrix: a matmul's outputs, a table's tokens, a vector's length.
    pub fn rows(&self) -> usize {
        self.matrix(0).iter().map(|part| part.rows.len()).sum()
    }

    /// Columns of one matrix: a matmul's inputs.
    pub fn columns(&self) -> usize {
        self.parts[0].columns.len()
    }

    /// Numbers in all its matrices.
    pub fn elements(&self) -> usize {
        self.matrices * self.rows() * self.columns()
    }

    /// The whole weight as row-major f32: for vectors and references, not for large matrices.
    pub fn to_f32(&self, source: &dyn WeightSource) -> Result<Vec<f32>> {
        let mut numbers = Vec::with_capacity(self.elements());
        for part in &self.parts {
            numbers.extend(part.read(source, 0..part.rows.len())?.to_f32());
        }
        Ok(numbers)
    }
}

/// What a weight is used for, which decides its layout on a device and whether it may be quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A norm's gain or a bias: a single column.
    Vector,
    /// An embedding that is only looked up.
    Table,
    /// An embedding that is also the output head.
    TiedTable,
    /// The output head.
    Head,
    /// A projection within a layer.
    Linear,
    /// The projection that chooses experts.
    Router,
    /// A projection of an expert.
    Expert,
}

/// A rectangle of a checkpoint's tensor, which is `[outputs, inputs]` as PyTorch stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The Hugging Face name of the unquantised, unfused tensor, such as `model.layers.0.mlp.experts.3.up_proj.weight`.
    pub name: Arc<str>,
    /// What it is used for.
    pub role: Role,
    /// The shape that the whole tensor must have. A vector is `[length, 1]`.
    pub shape: [usize; 2],
    /// How ranks share it.
    pub split: Split,
    /// The rows wanted. They may pass the tensor's end, where a split is uneven, and are zeros there.
    pub rows: Range<usize>,
    /// The columns wanted.
    pub columns: Range<usize>,
}

impl Tensor {
    /// All of a tensor that ranks do not share out.
    pub fn whole(name: impl Into<Arc<str>>, role: Role, shape: [usize; 2]) -> Self {
        Self { name: name.into(), role, shape, split: Split::Whole, rows: 0..shape[0], columns: 0..shape[1] }
    }

    /// Some of the wanted rows, counted from the first of them, less any that pass the tensor's end.
    pub fn stored(&self, rows: Range<usize>) -> Self {
        let clamp = |row: usize| (self.rows.start + row).min(self.shape[0]);
        Self { rows: clamp(rows.start)..clamp(rows.end), ..self.clone() }
    }

    /// Reads some of the wanted rows, counted from the first of them.
    pub fn read(&self, source: &dyn WeightSource, rows: Range<usize>) -> Result<Slab> {
        let mut slab = source.read(&self.stored(rows.clone()))?;
        slab.pad_to(rows.len());
        Ok(slab)
    }
}

/// Where weights come from: a checkpoint, a quantiser in front of one, or random numbers.
///
/// Many threads read at once. A failure is an [`Error::Checkpoint`](crate::Error::Checkpoint) that names the tensor.
pub trait WeightSource: Send + Sync {
    /// How [`Self::read`] will encode the tensor. It checks presence, shape and the cut without reading the data.
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding>;

    /// Reads a rectangle, possibly empty, that lies within the tensor. Devices call [`Tensor::read`] instead.
    fn read(&self, tensor: &Tensor) -> Result<Slab>;

    /// Brings a rectangle within the tensor into the page cache, so that a later read does not wait for the disk.
    fn page_in(&self, _tensor: &Tensor) {}
}

/// How the numbers of a [`Slab`] are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// Little-endian floats.
    Float(DType),
    /// An `i8` each, within the signed range of `bits` (4 or 8). It means `(number - zero point) * scale`.
    Integer {
        /// The width that a device should keep them at.
        bits: u8,
        /// Columns that share a scale and a zero point.
        group: Grouping,
        /// Whether there are zero points; otherwise they are all zero.
        zero_points: bool,
        /// How the checkpoint quantises this matmul's input.
        input: InputScale,
    },
    /// A byte of FP8 (e4m3fn) each. It means `number * scale`.
    Fp8 {
        /// Columns that share a scale.
        group: Grouping,
    },
}

/// Which columns of a row share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// All of them.
    Row,
    /// Runs of this many, from the slab's first column. The last may be short.
    Columns(usize),
}

/// How the input of an integer matmul becomes int8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputScale {
    /// As the device sees fit, from the input at hand.
    Dynamic,
    /// Calibrated as `round(x / scale + offset)`. A device may still choose its own scale from the input.
    Static {
        /// The size of one integer step.
        scale: f32,
        /// The integer that stands for zero.
        offset: f32,
    },
}

impl Encoding {
    /// Bits that one number takes in memory, without its share of the scales.
    pub fn bits(self) -> usize {
        match self {
            Encoding::Float(dtype) => 8 * dtype.bytes(),
            Encoding::Integer { bits, .. } => bits.into(),
            Encoding::Fp8 { .. } => 8,
        }
    }

    /// How many of a row's `columns` share a scale; none for floats.
    pub fn group_columns(self, columns: usize) -> Option<usize> {
        match self {
            Encoding::Float(_) => None,
            Encoding::Integer { group, .. } | Encoding::Fp8 { group } => Some(match group {
                Grouping::Row => columns,
                Grouping::Columns(group) => group,
            }),
        }
    }

    /// Scales in a row of `columns`.
    pub fn groups(self, columns: usize) -> usize {
        self.group_columns(columns).map_or(0, |group| columns.div_ceil(group))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let group = match *self {
            Encoding::Float(dtype) => return f.write_str(&format!("{dtype:?}").to_lowercase()),
            Encoding::Fp8 { group } => {
                f.write_str("fp8")?;
                group
            }
            Encoding::Integer { bits, group, zero_points, input } => {
                let kind = if input == InputScale::Dynamic { "" } else { "static " };
                let symmetry = if zero_points { "asymmetric " } else { "" };
                write!(f, "{kind}{symmetry}int{bits}")?;
                group
            }
        };
        match group {
            Grouping::Row => Ok(()),
            Grouping::Columns(columns) => write!(f, " in groups of {columns}"),
        }
    }
}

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
        Self { encoding: Encoding::Float(dtype), rows, columns, data, scales: Vec::new(), zero_points: Vec::new() }
    }

    /// The numbers that the slab stands for.
    pub fn to_f32(&self) -> Vec<f32> {
        let pairs = self.data.as_chunks::<2>().0.iter();
        match self.encoding {
            Encoding::Float(DType::F32) => self.data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
            Encoding::Float(DType::F16) => pairs.map(|&x| f16::from_le_bytes(x).to_f32()).collect(),
            Encoding::Float(DType::BF16) => pairs.map(|&x| bf16::from_le_bytes(x).to_f32()).collect(),
            Encoding::Integer { .. } => self.scaled(|byte| f32::from(byte.cast_signed())),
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
        }
        numbers
    }

    fn pad_to(&mut self, rows: usize) {
        let groups = rows * self.encoding.groups(self.columns);
        self.rows = rows;
        self.data.resize(rows * self.columns * self.encoding.bits().div_ceil(8), 0);
        self.scales.resize(groups, 0.0);
        if matches!(self.encoding, Encoding::Integer { zero_points: true, .. }) {
            self.zero_points.resize(groups, 0);
        }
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
