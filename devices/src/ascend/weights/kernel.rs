//! What each matmul operator takes beside a matrix's numbers: scales, offsets and calibrations.

use super::convert::{narrow, widen};
use super::cost::Rounding;
use super::form::{FP8_BLOCK, Piece, WeightOnly, is_plain_int8};
use super::{Constant, Loader, Notes};
use crate::ascend::cann::DataType;
use crate::{DType, Encoding, InputScale, Result};

/// Scales lose 0.2% as bfloat16. They lose more than this only beyond the range of float16.
const MOST_SCALE_ERROR: f64 = 0.01;

/// How to multiply by a matrix of each [`Form`](super::form::Form).
pub enum Kernel {
    /// Nothing more is needed.
    Floats,
    /// The input becomes int8.
    Int8 {
        /// One for each output.
        scales: Constant,
        /// Set if the checkpoint fixes how the input is quantised. Then `scales` include the input's.
        calibration: Option<Calibration>,
    },
    /// The input stays as it is.
    WeightOnly(Antiquant),
    /// The input becomes FP8.
    Fp8Blocks {
        /// `[blocks of inputs, blocks of outputs]`.
        scales: Constant,
    },
}

/// A static quantisation of a matmul's input: `round(x * factors + offsets)`.
pub struct Calibration {
    /// The factor and the offset, by which matrices that share an input can share its quantisation.
    pub numbers: [f32; 2],
    /// The factor, once for each input.
    pub factors: Constant,
    /// The offset, once for each input.
    pub offsets: Constant,
    /// For each output, the `i32` that takes the offset out of this rank's sum again.
    pub corrections: Constant,
}

/// CANN's word for how an operator widens weights: `(number + offset) * scale`.
pub struct Antiquant {
    /// The inputs that share a scale, if not all do.
    pub group: Option<usize>,
    /// One for each group and output.
    pub scales: Constant,
    /// One for each scale.
    pub offsets: Option<Constant>,
    /// Set where the operator takes no zero points.
    pub shift: Option<Shift>,
}

/// Zero points as a small product of their own. A group's zero point adds the same to each of its weights, so it adds
/// to an output that much times the sum of the group's inputs.
pub struct Shift {
    /// `[inputs, groups]`, which sums each group. It also divides the sums, to keep them within float16.
    pub summing: Constant,
    /// `[experts, groups, outputs]`, by which those sums are multiplied.
    pub weights: Constant,
}

impl Loader<'_> {
    /// The factor and the offset of a static input that all parts agree on, rounded to the activations' type.
    pub(super) fn static_input(&self, piece: &Piece) -> Option<[f32; 2]> {
        let first = piece.encodings[0];
        let Encoding::Integer { input: InputScale::Static { scale, offset }, .. } = first else { return None };
        let agreed = !piece.grouped && is_plain_int8(first) && piece.encodings.iter().all(|&other| other == first);
        let rounded: Vec<f32> = widen(&narrow(&[scale.recip(), offset], self.dtype), self.dtype).collect();
        (agreed && rounded[0].is_normal()).then_some([rounded[0], rounded[1]])
    }

    pub(super) fn int8_kernel(&mut self, piece: &Piece, notes: Notes) -> Result<Kernel> {
        let Notes { mut scales, sums, .. } = notes;
        let static_input = self.static_input(piece);
        if let Some([factor, _]) = static_input {
            for scale in &mut scales {
                *scale /= factor;
            }
        }
        // Each operator takes another type for each kind of output.
        let (dtype, bytes) = match self.dtype {
            DType::BF16 if piece.grouped => (DataType::BF16, narrow(&scales, DType::BF16)),
            // The cube unit scales by itself here, and takes the bits of an f32 in the low half.
            DType::F16 if static_input.is_some() => {
                (DataType::I64, scales.iter().flat_map(|scale| u64::from(scale.to_bits()).to_le_bytes()).collect())
            }
            _ => (DataType::F32, scales.iter().flat_map(|scale| scale.to_le_bytes()).collect()),
        };
        let scales = self.uploader.constant(dtype, &stacked(piece, &[piece.weight.rows()]), &bytes, "the weights")?;
        let calibration = static_input.map(|numbers| self.calibration(numbers, piece.weight.columns(), &sums));
        Ok(Kernel::Int8 { scales, calibration: calibration.transpose()? })
    }

    fn calibration(&mut self, numbers: [f32; 2], inputs: usize, sums: &[i32]) -> Result<Calibration> {
        let [factors, offsets] = numbers.map(|number| self.floats(&[inputs], &vec![number; inputs]));
        let correction = |&sum: &i32| ((-f64::from(numbers[1]) * f64::from(sum)).round() as i32).to_le_bytes();
        let corrections: Vec<u8> = sums.iter().flat_map(correction).collect();
        let corrections = self.uploader.constant(DataType::I32, &[sums.len()], &corrections, "the weights")?;
        Ok(Calibration { numbers, factors: factors?, offsets: offsets?, corrections })
    }

    /// Nothing if the scales do not fit the activations' type, in which the operator takes them.
    pub(super) fn weight_only_kernel(
        &mut self,
        piece: &Piece,
        form: WeightOnly,
        notes: Notes,
    ) -> Result<Option<Kernel>> {
        let Notes { mut scales, mut zero_points, .. } = notes;
        let mut rounding = Rounding::default();
        rounding.note(&scales, widen(&narrow(&scales, self.dtype), self.dtype));
        if rounding.error() > MOST_SCALE_ERROR {
            return Ok(None);
        }
        let family = self.shared.family;
        let outputs = piece.weight.rows();
        let groups = piece.form.groups(piece.weight.columns());
        let dims = match form.group {
            None => stacked(piece, &[outputs]),
            Some(_) if family.always_tiled => vec![outputs, groups],
            Some(_) => {
                scales = groups_first(&scales, outputs, groups);
                zero_points = groups_first(&zero_points, outputs, groups);
                stacked(piece, &[groups, outputs])
            }
        };
        let mut antiquant =
            Antiquant { group: form.group, scales: self.floats(&dims, &scales)?, offsets: None, shift: None };
        match form.group {
            _ if !form.zero_points => {}
            Some(group) if piece.grouped && !family.matmuls.expert_zero_points => {
                antiquant.shift = Some(self.shift(piece, group, &scales, &zero_points)?);
            }
            _ => {
                let offsets: Vec<f32> = zero_points.iter().map(|zero| -zero).collect();
                antiquant.offsets = Some(self.floats(&dims, &offsets)?);
            }
        }
        // Where the grouped matmul takes no zero points, its document still demands the tensor.
        if antiquant.offsets.is_none() && piece.grouped && !family.matmuls.expert_zero_points {
            antiquant.offsets = Some(self.uploader.shared_zeros(self.dtype.into(), &dims)?);
        }
        Ok(Some(Kernel::WeightOnly(antiquant)))
    }

    /// `group` is a power of two, so dividing by it rounds nothing.
    fn shift(&mut self, piece: &Piece, group: usize, scales: &[f32], zero_points: &[f32]) -> Result<Shift> {
        let inputs = piece.weight.columns();
        let groups = inputs / group;
        let mut summing = vec![0.0; inputs * groups];
        for input in 0..inputs {
            summing[input * groups + input / group] = (group as f32).recip();
        }
        let weights: Vec<f32> =
            scales.iter().zip(zero_points).map(|(scale, zero)| -zero * scale * group as f32).collect();
        Ok(Shift {
            summing: self.floats(&[inputs, groups], &summing)?,
            weights: self.floats(&stacked(piece, &[groups, piece.weight.rows()]), &weights)?,
        })
    }

    /// Nothing unless the rows of each block share their scales, which an encoding does not tell.
    pub(super) fn fp8_blocks_kernel(&mut self, piece: &Piece, notes: Notes) -> Result<Option<Kernel>> {
        let groups = piece.form.groups(piece.weight.columns());
        let mut scales = Vec::new();
        for band in notes.scales.chunks(FP8_BLOCK * groups) {
            if band.chunks(groups).any(|row| *row != band[..groups]) {
                return Ok(None);
            }
            scales.extend_from_slice(&band[..groups]);
        }
        let bands = piece.weight.rows() / FP8_BLOCK;
        let bytes: Vec<u8> = groups_first(&scales, bands, groups).into_iter().flat_map(f32::to_le_bytes).collect();
        let scales = self.uploader.constant(DataType::F32, &stacked(piece, &[groups, bands]), &bytes, "the weights")?;
        Ok(Some(Kernel::Fp8Blocks { scales }))
    }

    fn floats(&mut self, dims: &[usize], numbers: &[f32]) -> Result<Constant> {
        self.uploader.constant(self.dtype.into(), dims, &narrow(numbers, self.dtype), "the weights")
    }
}

/// The shape of something that each of a piece's matrices has.
pub(super) fn stacked(piece: &Piece, dims: &[usize]) -> Vec<usize> {
    piece.grouped.then_some(piece.weight.matrices).into_iter().chain(dims.iter().copied()).collect()
}

/// Turns each matrix of `[rows, groups]` round.
fn groups_first(numbers: &[f32], rows: usize, groups: usize) -> Vec<f32> {
    let mut turned = Vec::with_capacity(numbers.len());
    for matrix in numbers.chunks(rows * groups) {
        for group in 0..groups {
            turned.extend(matrix[group..].iter().step_by(groups));
        }
    }
    turned
}
