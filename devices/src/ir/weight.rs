//! Weights: how a graph names them, and where a device reads them.
//!
//! A device reads a weight in slabs of rows and repacks each at once, so no second copy of the model ever exists.
//! It never learns which checkpoint format a slab came from.

use std::ops::Range;
use std::sync::Arc;

use crate::{Encoding, Result, Slab, Split};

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

    /// The parts that go to each output of a matmul, given the outputs' widths.
    pub fn deal(&self, widths: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let mut next = 0;
        let parts = |mut width| {
            let first = next;
            while width > 0 {
                width -= self.parts[next].rows.len();
                next += 1;
            }
            first..next
        };
        widths.map(parts).collect()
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
    /// A few numbers that are used as they are: a gain or a bias, which is a single column, or a convolution's taps.
    Vector,
    /// An embedding that is only looked up.
    Table,
    /// An embedding that is also the output head.
    TiedTable,
    /// The output head.
    Head,
    /// A projection within a layer.
    Linear,
    /// A narrow projection that steers others: it chooses experts, or sets a gate or a decay. Jumar never quantises it.
    Router,
    /// A projection of an expert.
    Expert,
    /// A matrix or a table of a vision tower. Devices always get it as floats.
    Vision,
}

/// A rectangle of a checkpoint's tensor, which is `[outputs, inputs]` as PyTorch stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The Hugging Face name of the unquantised, unfused tensor, such as `model.layers.0.mlp.experts.3.up_proj.weight`.
    /// Where a checkpoint keeps several projections in one tensor, each has its own name after that, as in `[gate]`.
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

/// What a source multiplies the rows and the columns of a matrix by, where other tensors make up for that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rescaling {
    /// A factor for each row of the whole tensor, or none at all.
    pub rows: Vec<f32>,
    /// Likewise.
    pub columns: Vec<f32>,
}

impl Rescaling {
    /// The factor of a row.
    pub fn of_row(&self, row: usize) -> f32 {
        self.rows.get(row).copied().unwrap_or(1.0)
    }

    /// The factor of a column.
    pub fn of_column(&self, column: usize) -> f32 {
        self.columns.get(column).copied().unwrap_or(1.0)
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

    /// How a whole matrix differs from the checkpoint's, rounding apart. Adapters must differ in the same way, so a
    /// source in front of another includes that one's answer.
    fn rescaling(&self, _tensor: &Tensor) -> Result<Rescaling> {
        Ok(Rescaling::default())
    }
}
