//! What every quantised format comes down to: small numbers, a grid of scales, and perhaps zero points.

use std::iter::zip;
use std::ops::Range;

use jumar_devices::{DType, Encoding, Grouping, InputScale, Slab, Tensor};
use safetensors::Dtype;

use super::codes::Codes;
use super::matrix::Matrix;
use crate::Result;

/// The shortest group into which a rank's share may cut a longer one. Every kernel takes it.
const SHORTEST_GROUP: usize = 32;

pub(super) struct Quantized {
    pub numbers: Codes,
    pub kind: Kind,
    pub scales: Scales,
    /// One for each scale.
    pub zero_points: Option<Codes>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Integer { bits: u8, input: InputScale },
    Fp8,
}

/// How a module is quantised, apart from its tensors.
#[derive(Clone, Copy, Debug)]
pub(super) struct Description {
    pub kind: Kind,
    pub block: Block,
    pub zero_points: bool,
}

pub(super) struct Scales {
    pub grid: Matrix,
    pub block: Block,
    /// What the stored scales were multiplied by.
    pub factor: f32,
    /// A further scale for each row, by which all of its own are multiplied.
    pub of_rows: Option<Matrix>,
}

/// The rows and columns that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Block(pub [usize; 2]);

impl Block {
    pub const TENSOR: Self = Self([usize::MAX; 2]);
    pub const ROW: Self = Self([1, usize::MAX]);

    /// The shape of the scales of a tensor.
    pub fn grid(self, shape: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| shape[axis].div_ceil(self.0[axis]))
    }

    fn covering(self, axis: usize, numbers: &Range<usize>) -> Range<usize> {
        numbers.start / self.0[axis]..numbers.end.div_ceil(self.0[axis])
    }
}

impl Scales {
    pub fn new(grid: Matrix, block: Block) -> Result<Self> {
        grid.float_type()?;
        Ok(Self { grid, block, factor: 1.0, of_rows: None })
    }

    fn read(&self, rows: &Range<usize>, groups: &Range<usize>) -> Result<Vec<f32>> {
        let blocks = self.block.covering(0, rows);
        let bytes = || self.grid.read(&blocks, groups);
        let mut grid: Vec<f32> = match self.grid.stored.dtype {
            // Ascend's fp16 matmul wants each scale as the bits of an f32 in the low half of 64.
            Dtype::I64 => bytes()?.as_chunks().0.iter().step_by(2).map(|&low| f32::from_le_bytes(low)).collect(),
            // The MX formats keep only the exponent of an f32. The least stands for 2^-127, as good as zero.
            Dtype::U8 => bytes()?.into_iter().map(|exponent| f32::from_bits(u32::from(exponent) << 23)).collect(),
            _ => self.grid.numbers(&blocks, groups)?,
        };
        for scale in &mut grid {
            *scale /= self.factor;
        }
        if let Some(of_rows) = &self.of_rows {
            for (scales, factor) in zip(grid.chunks_mut(groups.len()), of_rows.numbers(rows, &(0..1))?) {
                scales.iter_mut().for_each(|scale| *scale *= factor);
            }
        }
        if !grid.iter().all(|scale| scale.is_finite()) {
            return Err(self.grid.stored.error("holds a scale that is not finite; quantise the model again"));
        }
        Ok(self.per_row(grid, rows, groups.len()))
    }

    /// Repeats each row of a grid for the rows of its block.
    fn per_row<T: Copy>(&self, grid: Vec<T>, rows: &Range<usize>, groups: usize) -> Vec<T> {
        let height = self.block.0[0];
        let of_row = |row| &grid[(row / height - rows.start / height) * groups..][..groups];
        if height == 1 { grid } else { rows.clone().flat_map(of_row).copied().collect() }
    }
}

impl Description {
    /// A rectangle that begins or ends within a group gets shorter groups, several of which repeat a scale. The error
    /// is the end of a sentence about the tensor.
    pub fn encoding(self, tensor: &Tensor) -> Result<Encoding, String> {
        let width = self.block.0[1];
        let columns = &tensor.columns;
        let edges = [columns.start, if columns.end == tensor.shape[1] { 0 } else { columns.end }];
        let shorter = 1 << (width | edges[0] | edges[1]).trailing_zeros();
        let group = if width > tensor.shape[1] {
            Grouping::Row
        } else if edges.iter().all(|edge| edge.is_multiple_of(width)) {
            Grouping::Columns(width)
        } else if shorter >= SHORTEST_GROUP {
            Grouping::Columns(shorter)
        } else {
            return Err(format!(
                "is quantised in groups of {width} of its {} columns, and a rank's share of {} would cut a group into \
                 pieces that are not multiples of {SHORTEST_GROUP}; use a smaller --tensor-parallel-size, or \
                 --enable-expert-parallel if it is an expert's",
                tensor.shape[1],
                columns.len()
            ));
        };
        Ok(match self.kind {
            Kind::Fp8 => Encoding::Fp8 { group },
            Kind::Integer { bits, input } => Encoding::Integer { bits, group, zero_points: self.zero_points, input },
        })
    }
}

impl Quantized {
    pub fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        let description =
            Description { kind: self.kind, block: self.scales.block, zero_points: self.zero_points.is_some() };
        description.encoding(tensor).map_err(|problem| self.numbers.matrix().stored.error(problem))
    }

    pub fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let (encoding, Tensor { rows, columns, .. }) = (self.encoding(tensor)?, tensor);
        let blocks = self.scales.block.covering(0, rows);
        let groups = self.scales.block.covering(1, columns);
        let data = self.checked(&self.numbers, self.numbers.read(rows, columns)?)?;
        let scales = self.scales.read(rows, &groups)?;
        let zero_points = match &self.zero_points {
            Some(codes) => self.scales.per_row(self.checked(codes, codes.read(&blocks, &groups)?)?, rows, groups.len()),
            None => Vec::new(),
        };
        let zero_points = zero_points.into_iter().map(u8::cast_signed).collect();

        let starts = columns.clone().step_by(encoding.group_columns(columns.len()).unwrap_or(1).max(1));
        let stored: Vec<usize> = starts.map(|column| column / self.scales.block.0[1] - groups.start).collect();
        Ok(Slab {
            scales: spread(scales, groups.len(), &stored),
            zero_points: spread(zero_points, groups.len(), &stored),
            ..Slab::new(encoding, rows.len(), columns.len(), data)
        })
    }

    /// Any rectangle, even one that cuts a group.
    pub fn read_as_floats(&self, tensor: &Tensor) -> Result<Slab> {
        let width = tensor.shape[1];
        let rows = self.read(&Tensor { columns: 0..width, ..tensor.clone() })?.to_f32();
        let numbers: Vec<f32> = rows.chunks(width).flat_map(|row| &row[tensor.columns.clone()]).copied().collect();
        Ok(Slab::from_f32(&numbers, tensor.columns.len(), DType::BF16))
    }

    pub fn page_in(&self, tensor: &Tensor) {
        let (block, Tensor { rows, columns, .. }) = (self.scales.block, tensor);
        self.numbers.page_in(rows, columns);
        self.scales.grid.page_in(&block.covering(0, rows), &block.covering(1, columns));
    }

    /// A device keeps only the declared bits of each byte, so a wider number would silently become another.
    fn checked(&self, codes: &Codes, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if let (Codes::Bytes(_), Kind::Integer { bits: bits @ ..8, .. }) = (codes, self.kind)
            && bytes.iter().fold(0, |seen, byte| seen | byte.wrapping_add(1 << (bits - 1))) >> bits != 0
        {
            let stored = &codes.matrix().stored;
            return Err(stored.error(format_args!("holds numbers beyond the {bits} bits that config.json declares")));
        }
        Ok(bytes)
    }
}

/// Gives each of a slab's groups the entry of the `stored` group that it lies in.
fn spread<T: Copy>(grid: Vec<T>, groups: usize, stored: &[usize]) -> Vec<T> {
    if stored.len() == groups {
        return grid;
    }
    grid.chunks(groups).flat_map(|row| stored.iter().map(|&group| row[group])).collect()
}
