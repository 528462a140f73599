//! The vectors that operators take in f32, or in another form than the checkpoint's.

use half::bf16;

use super::{Constant, Loader};
use crate::{DType, Result, Weight};

/// What such a vector is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wide {
    /// A norm's gain. It is f32 only if bfloat16 would round it, as it does most of a gain of `1 + w`.
    Gain,
    /// A convolution's taps, as `[taps, channels]`.
    Taps,
    /// A delta rule's `log_rate`, as `-exp(log_rate)`.
    Rate,
    /// Its bias.
    Bias,
}

impl Loader<'_> {
    /// None if the activations' type serves the vector as well.
    pub(super) fn wide_vector(&mut self, weight: &Weight, purpose: Wide) -> Result<Option<Constant>> {
        let numbers = weight.to_f32(self.source)?;
        let mut dims = vec![numbers.len()];
        let is_rounded = |&number: &f32| bf16::from_f32(number).to_f32() != number;
        let numbers = match purpose {
            Wide::Gain if self.dtype != DType::BF16 || !numbers.iter().any(is_rounded) => return Ok(None),
            Wide::Gain | Wide::Bias => numbers,
            Wide::Rate => numbers.iter().map(|log_rate| -log_rate.exp()).collect(),
            Wide::Taps => {
                let taps = weight.columns();
                dims = vec![taps, weight.rows()];
                (0..taps).flat_map(|tap| numbers[tap..].iter().step_by(taps).copied()).collect()
            }
        };
        self.uploader.floats(&dims, &numbers, "the weights").map(Some)
    }
}
