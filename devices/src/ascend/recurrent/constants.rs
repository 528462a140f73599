//! The fixed operands of the composed delta rule.

use super::schedule::CHUNK;
use crate::ascend::cann::Tensor;
use crate::{DeltaHeads, Result};

/// All are f32. The masks are `[1, CHUNK, CHUNK]`.
pub struct Constants {
    pub zero: Tensor,
    pub half: Tensor,
    /// With this gain, an RMS norm gives a key the length 1.
    pub key_gain: Tensor,
    /// And with this one, it gives a query the length `key_width^-½`.
    pub query_gain: Tensor,
    pub identity: Tensor,
    /// Ones below the diagonal.
    pub earlier: Tensor,
    /// Ones below the diagonal and on it.
    pub causal: Tensor,
    /// For blocks of 2, 4, 8 and so on along the diagonal: -1 in the lower left quarter of each.
    pub corners: Vec<Tensor>,
}

impl Constants {
    /// `place` puts numbers of some shape on the device.
    pub fn new(heads: DeltaHeads, mut place: impl FnMut(&[usize], &[f32]) -> Result<Tensor>) -> Result<Self> {
        let width = heads.key_width;
        let mut mask = |number: f32, holds: &dyn Fn(usize, usize) -> bool| {
            let numbers = (0..CHUNK * CHUNK).map(|at| if holds(at / CHUNK, at % CHUNK) { number } else { 0.0 });
            place(&[1, CHUNK, CHUNK], &numbers.collect::<Vec<_>>())
        };
        let corners = (0..CHUNK.ilog2())
            .map(|level| mask(-1.0, &|row, column| row > column && (row ^ column).ilog2() == level))
            .collect::<Result<_>>()?;
        Ok(Self {
            corners,
            identity: mask(1.0, &|row, column| row == column)?,
            earlier: mask(1.0, &|row, column| row > column)?,
            causal: mask(1.0, &|row, column| row >= column)?,
            zero: place(&[1], &[0.0])?,
            half: place(&[1], &[0.5])?,
            key_gain: place(&[width], &vec![(width as f32).sqrt().recip(); width])?,
            query_gain: place(&[width], &vec![(width as f32).recip(); width])?,
        })
    }
}
