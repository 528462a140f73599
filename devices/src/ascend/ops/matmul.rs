//! Matmuls with dense weights, in each of their forms.

use super::Launcher;
use crate::ascend::cann::operators::*;
use crate::ascend::cann::{DataType, Tensor};
use crate::ascend::weights::{Calibration, FP8_BLOCK, Kernel, Matrix};
use crate::{Result, WeightId};

/// An input as int8 or FP8.
#[derive(Clone, Copy)]
pub(super) struct Quantised {
    pub steps: Tensor,
    /// One for each row or block of a row, unless the input is calibrated.
    pub scales: Option<Tensor>,
    calibration: Option<[f32; 2]>,
}

impl Launcher<'_> {
    /// Each part that has an output of its own is a matmul of its own, which takes fewer launches than one matmul and
    /// a strided copy for each.
    pub(super) fn matmul(
        &mut self,
        x: Tensor,
        weight: WeightId,
        bias: Option<WeightId>,
        outs: &[Tensor],
    ) -> Result<()> {
        let mut matrices = self.model.weight(weight)?.matrices.iter();
        let bias = bias.map(|bias| self.model.weight(bias)?.plain()).transpose()?;
        let mut first = 0;
        let mut quantised = None;
        for &whole in outs {
            let mut filled = 0;
            while filled < whole.size(1) {
                let matrix = matrices.next().expect("the outputs are as wide as the weight is tall");
                let dims = [x.size(0), matrix.outputs];
                let is_cut = matrix.outputs < whole.size(1);
                let out = if is_cut { self.queue.temporary(x.dtype, &dims)? } else { whole };
                let product = if bias.is_some() { self.queue.temporary(x.dtype, &dims)? } else { out };
                self.multiply(x, matrix, &mut quantised, product)?;
                if let Some(bias) = bias {
                    self.add(product, bias.narrowed(0, first..first + matrix.outputs), out)?;
                }
                if is_cut {
                    let self_ref = whole.narrowed(1, filled..filled + matrix.outputs);
                    self.queue.launch(InplaceCopy { self_ref, src: out })?;
                }
                first += matrix.outputs;
                filled += matrix.outputs;
            }
        }
        Ok(())
    }

    /// `last` is `x` as the matrix before this one had it quantised.
    fn multiply(&mut self, x: Tensor, matrix: &Matrix, last: &mut Option<Quantised>, out: Tensor) -> Result<()> {
        /// Three fields of 16 bits: the rows, the outputs and the inputs that share scales.
        const FP8_GROUPS: i64 = (1 << 32 | FP8_BLOCK << 16 | FP8_BLOCK) as i64;
        let weight = matrix.weight.tensor;
        let (scales, calibration, group_size) = match &matrix.kernel {
            Kernel::Floats => return self.multiply_floats(x, weight, out),
            Kernel::WeightOnly(antiquant) => {
                return self.queue.launch(WeightQuantBatchMatmulV2 {
                    x,
                    weight,
                    antiquant_scale: antiquant.scales.tensor,
                    antiquant_offset: antiquant.offsets.as_ref().map(|offsets| offsets.tensor),
                    antiquant_group_size: antiquant.group.unwrap_or(0) as i32,
                    y: out,
                    ..Default::default()
                });
            }
            Kernel::Int8 { scales, calibration } => (scales, calibration.as_ref(), 0),
            Kernel::Fp8Blocks { scales } => (scales, None, FP8_GROUPS),
        };
        let numbers = calibration.map(|calibration| calibration.numbers);
        let input = match *last {
            Some(input) if input.steps.dtype == weight.dtype && input.calibration == numbers => input,
            _ if weight.dtype == DataType::Fp8 => *last.insert(self.quantise_to_fp8(x)?),
            _ => *last.insert(self.quantise(x, calibration)?),
        };
        let x1 = input.steps;
        let x2 = weight;
        let x1_scale = input.scales;
        let x2_scale = scales.tensor;
        let bias = calibration.map(|calibration| calibration.corrections.tensor);
        if weight.is_tiled() {
            self.queue.launch(QuantMatmulWeightNz { x1, x2, x1_scale, x2_scale, bias, out, ..Default::default() })
        } else {
            self.queue.launch(QuantMatmulV5 { x1, x2, x1_scale, x2_scale, bias, group_size, out, ..Default::default() })
        }
    }

    pub(super) fn multiply_floats(&mut self, x: Tensor, weight: Tensor, out: Tensor) -> Result<()> {
        if weight.is_tiled() {
            self.queue.launch(MatmulWeightNz { this: x, mat2: weight, out, cube_math_type: KEEP_DTYPE })
        } else {
            self.queue.launch(Matmul { this: x, mat2: weight, out, cube_math_type: KEEP_DTYPE })
        }
    }

    pub(super) fn quantise_to_fp8(&mut self, x: Tensor) -> Result<Quantised> {
        let steps = self.queue.temporary(DataType::Fp8, &[x.size(0), x.size(1)])?;
        let scales = self.queue.temporary(DataType::F32, &[x.size(0), x.size(1).div_ceil(FP8_BLOCK)])?;
        self.queue.launch(DynamicBlockQuant {
            x,
            min_scale: 0.0,
            round_mode: c"rint",
            dst_type: DataType::Fp8 as i64,
            row_block_size: 1,
            col_block_size: FP8_BLOCK as i64,
            y_out: steps,
            scale_out: scales,
        })?;
        Ok(Quantised { steps, scales: Some(scales), calibration: None })
    }

    pub(super) fn quantise(&mut self, x: Tensor, calibration: Option<&Calibration>) -> Result<Quantised> {
        let steps = self.queue.temporary(DataType::I8, &[x.size(0), x.size(1)])?;
        let Some(calibration) = calibration else {
            let scales = self.queue.temporary(DataType::F32, &[x.size(0)])?;
            self.queue.launch(DynamicQuant { x, smooth_scales: None, y_out: steps, scale_out: scales })?;
            return Ok(Quantised { steps, scales: Some(scales), calibration: None });
        };
        self.queue.launch(AscendQuantV3 {
            x,
            scale: calibration.factors.tensor,
            offset: calibration.offsets.tensor,
            sqrt_mode: false,
            round_mode: c"round",
            dst_type: DataType::I8 as i32,
            axis: -1,
            y: steps,
        })?;
        Ok(Quantised { steps, scales: None, calibration: Some(calibration.numbers) })
    }
}
