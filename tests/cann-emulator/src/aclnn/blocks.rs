//! Scales and offsets that each cover one block of a weight: a column, a group in a column, or a square.

use super::prelude::*;
use super::weight::Weight;

/// The side of FP8's blocks.
pub(super) const F8_BLOCK: usize = 128;

pub(super) struct Blocks {
    /// For each matrix, in row-major order, one for each block of `[inputs, outputs]`.
    pub scales: Operand,
    /// Added before the scale multiplies.
    pub offsets: Option<Operand>,
    /// Whether the offsets must be given, and yet be zero.
    pub symmetric: bool,
    /// A block's inputs and outputs.
    block: [usize; 2],
    counts: [usize; 2],
}

impl Blocks {
    /// Takes a scale for each output.
    pub fn per_column(weight: &Weight, scales: Operand) -> Result<Self> {
        let stack = &weight.operand.dims[..weight.operand.dims.len() - 2];
        let scales = scales.shaped(&[stack, &[weight.outputs]].concat())?.contiguous()?;
        Ok(Self { scales, offsets: None, symmetric: false, block: [weight.inputs, 1], counts: [1, weight.outputs] })
    }

    /// Takes a matrix of scales, in any layout.
    pub fn new(weight: &Weight, scales: Operand, block: [usize; 2]) -> Result<Self> {
        let counts = [weight.inputs.div_ceil(block[0]), weight.outputs.div_ceil(block[1])];
        let stack = &weight.operand.dims[..weight.operand.dims.len() - 2];
        let scales = scales.shaped(&[stack, &counts].concat())?;
        Ok(Self { scales, offsets: None, symmetric: false, block, counts })
    }

    /// [`Self::new`] for a kernel that reads the scales as it reads the weight.
    pub fn laid_like(weight: &Weight, scales: Operand, block: [usize; 2]) -> Result<Self> {
        let blocks = Self::new(weight, scales, block)?;
        let dense = blocks.scales.is_dense(weight.transposed);
        check!(dense, "{} must be dense, and transposed if the weight is", blocks.scales.name);
        Ok(blocks)
    }

    /// Adds offsets in the shape of the scales.
    pub fn with_offsets(self, offsets: Option<Operand>) -> Result<Self> {
        let alike = offsets.as_ref().is_none_or(|offsets| offsets.is_contiguous() == self.scales.is_contiguous());
        check!(alike, "antiquantOffset must be transposed if its scale is");
        Ok(Self { offsets, ..self })
    }

    /// Those of the matrix numbered `index`.
    pub fn load(&self, memory: &Memory, index: usize) -> Result<Grid> {
        let count = self.counts[0] * self.counts[1];
        let load = |operand: &Operand| {
            let bytes = count * operand.dtype.size();
            operand.dtype.floats(&memory.bytes(operand)[index * bytes..][..bytes])
        };
        let offsets = self.offsets.as_ref().map_or(vec![0.0; count], load);
        let valid = !self.symmetric || offsets.iter().all(|&offset| offset == 0.0);
        require!(valid, CORE_FAULT, "antiquantOffset is not zero, and groups must be symmetric on A2 and A3");
        Ok(Grid { scales: load(&self.scales), offsets, block: self.block, width: self.counts[1] })
    }
}

pub(super) struct Grid {
    scales: Vec<f32>,
    offsets: Vec<f32>,
    block: [usize; 2],
    width: usize,
}

impl Grid {
    /// Dequantises a stored row, which is one input's, or if `transposed` one output's.
    pub fn apply(&self, row: usize, values: &mut [f32], transposed: bool) {
        let [inputs, outputs] = self.block;
        let (first, run, step) =
            if transposed { (row / outputs, inputs, self.width) } else { (row / inputs * self.width, outputs, 1) };
        for (values, at) in values.chunks_mut(run).zip((first..).step_by(step)) {
            values.iter_mut().for_each(|value| *value = (*value + self.offsets[at]) * self.scales[at]);
        }
    }
}

/// Multiplies rows of `width` activations by their scales, of which each covers `block` values of one row.
pub(super) fn scale_rows(x: &mut [f32], width: usize, block: usize, scales: &[f32]) {
    for (values, scale) in x.chunks_mut(width).flat_map(|row| row.chunks_mut(block)).zip(scales) {
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

/// Takes the scales of an FP8 product: one for each row and column, or for each block of both. It returns those of the
/// rows, and how many values each covers.
pub(super) fn take_f8_scales(
    call: &mut Call,
    weight: &mut Weight,
    rows: usize,
    row_scales: Handle,
    scales: Operand,
) -> Result<(Operand, usize)> {
    let row_scales = call.input("the scale of x", row_scales, &[F32])?.contiguous()?;
    if row_scales.dims.len() == 1 {
        weight.blocks = Some(Blocks::per_column(weight, scales)?);
        return Ok((row_scales.shaped(&[rows])?, weight.inputs));
    }
    weight.blocks = Some(Blocks::laid_like(weight, scales, [F8_BLOCK; 2])?);
    Ok((row_scales.shaped(&[rows, weight.inputs.div_ceil(F8_BLOCK)])?, F8_BLOCK))
}
