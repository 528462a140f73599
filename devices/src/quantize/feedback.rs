//! Rounds a row so that its errors cancel on the mean input.
//!
//! Much of a matmul's input is the same for every token, and an error along it shifts every output alike. This is
//! GPTQ's error feedback for inputs whose columns have a mean and a variance and are otherwise independent. It then
//! needs no matrix, but only the sum of the errors so far, each times its column's mean.

use std::iter::zip;

use super::calibrate::Moments;

/// What the rows of one matrix have in common.
pub(super) struct Feedback {
    means: Vec<f32>,
    /// How much of the error so far each column takes up.
    pulls: Vec<f32>,
    /// What an error in each column costs, once later columns have made up for what they can.
    pub importances: Vec<f32>,
}

impl Feedback {
    /// The input of a column shrinks by the factor by which its weights grow.
    pub fn new(inputs: &[Moments], factors: Option<&[f32]>) -> Self {
        let zeros = || vec![0.0; inputs.len()];
        let mut feedback = Self { means: zeros(), pulls: zeros(), importances: zeros() };
        // How much more cheaply the later columns can take up an error than it can be left.
        let mut room = 1.0;
        for (column, input) in inputs.iter().enumerate().rev() {
            let factor = factors.map_or(1.0, |factors| factors[column]);
            let mean = input.mean / factor;
            let variance = input.variance / (factor * factor);
            let importance = variance + mean * mean / room;
            feedback.means[column] = mean;
            feedback.pulls[column] = mean / room / importance;
            feedback.importances[column] = importance;
            room += mean * mean / variance;
        }
        feedback
    }

    /// Replaces a row's `numbers` by integers up to `most`, given the scale of each column.
    pub fn round(&self, numbers: &mut [f32], scales: impl Iterator<Item = f32>, most: f32) {
        let mut error = 0.0;
        for ((number, scale), (mean, pull)) in zip(zip(numbers, scales), zip(&self.means, &self.pulls)) {
            let wanted = if scale == 0.0 { 0.0 } else { (*number - pull * error) / scale };
            let integer = wanted.round_ties_even().clamp(-most - 1.0, most);
            error += mean * (integer * scale - *number);
            *number = integer;
        }
    }
}
