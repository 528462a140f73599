//! Matmuls with 16-bit and int8 weights.

use super::Launcher;
use crate::ascend::cann::operators::*;
use crate::ascend::cann::{DataType, Tensor};
use crate::ascend::weights::{Calibration, Matrix};
use crate::{Result, WeightId};

/// An input as int8.
#[derive(Clone, Copy)]
pub(super) struct Quantised {
    pub steps: Tensor,
    /// One for each row, unless the input is calibrated.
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
        let matrices = &self.model.weight(weight)?.matrices;
        let bias = bias.map(|bias| self.model.weight(bias)?.plain()).transpose()?;
        let mut first = 0;
        let mut quantised = None;
        for (index, matrix) in matrices.iter().enumerate() {
            let columns = first..first + matrix.outputs;
            let dims = [x.size(0), matrix.outputs];
            first = columns.end;
            // Another op may have had the weight stored in parts, although this one wants a single output.
            let joined = outs.len() < matrices.len();
            let out = if joined { self.queue.temporary(x.dtype, &dims)? } else { outs[index] };
            let product = if bias.is_some() { self.queue.temporary(x.dtype, &dims)? } else { out };
            self.multiply(x, matrix, &mut quantised, product)?;
            if let Some(bias) = bias {
                self.add(product, bias.narrowed(0, columns.clone()), out)?;
            }
            if joined {
                self.queue.launch(InplaceCopy { self_ref: outs[0].narrowed(1, columns), src: out })?;
            }
        }
        Ok(())
    }

    /// `last` is `x` as the matrix before this one had it quantised.
    fn multiply(&mut self, x: Tensor, matrix: &Matrix, last: &mut Option<Quantised>, out: Tensor) -> Result<()> {
        const KEEP_DTYPE: i8 = 0;
        let weight = matrix.weight.tensor;
        let Some(scales) = &matrix.scales else {
            return if weight.is_tiled() {
                self.queue.launch(MatmulWeightNz { this: x, mat2: weight, out, cube_math_type: KEEP_DTYPE })
            } else {
                self.queue.launch(Matmul { this: x, mat2: weight, out, cube_math_type: KEEP_DTYPE })
            };
        };
        let calibration = matrix.calibration.as_ref();
        let input = match *last {
            Some(input) if input.calibration == calibration.map(|calibration| calibration.numbers) => input,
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
            self.queue.launch(QuantMatmulV5 { x1, x2, x1_scale, x2_scale, bias, out, ..Default::default() })
        }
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
