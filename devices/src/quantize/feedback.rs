//! Rounds a row so that its errors cancel along the trends of the input.
//!
//! Much of a matmul's input follows a few [trends](super::trends), and errors along those add up over a whole row. This
//! is GPTQ's error feedback for inputs whose columns are otherwise independent. It then needs no matrix of the row's
//! size, but only the sum of the errors so far along each trend.

use std::array::from_fn;
use std::iter::zip;

use super::trends::{ByTrend, Moments, TRENDS, add_multiple, dot};

/// What the rows of one matrix have in common.
pub(super) struct Feedback {
    trends: Vec<ByTrend>,
    /// How much of the errors so far each column takes up.
    pulls: Vec<ByTrend>,
    /// What an error in each column costs, once later columns have made up for what they can.
    pub importances: Vec<f32>,
}

impl Feedback {
    /// The input of a column shrinks by the factor by which its weights grow.
    pub fn new(inputs: &[Moments], factors: Option<&[f32]>) -> Self {
        let zeros = || vec![[0.0; TRENDS]; inputs.len()];
        let mut feedback = Self { trends: zeros(), pulls: zeros(), importances: vec![0.0; inputs.len()] };
        // What errors along the trends cost when only the later columns can take them up: at first, their squares.
        let mut costs: [[f64; TRENDS]; TRENDS] = from_fn(|row| from_fn(|column| f64::from(row == column)));
        for (column, input) in inputs.iter().enumerate().rev() {
            let factor = factors.map_or(1.0, |factors| factors[column]);
            let trends = input.trends.map(|strength| strength / factor);
            let along = |numbers: &[f64; TRENDS]| zip(numbers, trends).map(|(a, b)| a * f64::from(b)).sum::<f64>();
            let slopes = costs.each_ref().map(along);
            let importance = f64::from(input.variance / (factor * factor)) + along(&slopes);
            let pulls = slopes.map(|slope| slope / importance);
            for (costs, slope) in zip(&mut costs, slopes) {
                for (cost, pull) in zip(costs, pulls) {
                    *cost -= slope * pull;
                }
            }
            feedback.trends[column] = trends;
            feedback.pulls[column] = pulls.map(|pull| pull as f32);
            feedback.importances[column] = importance as f32;
        }
        feedback
    }

    /// Replaces a row's `numbers` by integers up to `most`, given the scale of each column.
    #[inline(always)]
    pub fn round(&self, numbers: &mut [f32], scales: impl Iterator<Item = f32>, most: f32) {
        let mut errors = [0.0; TRENDS];
        for ((number, scale), (trends, pulls)) in zip(zip(numbers, scales), zip(&self.trends, &self.pulls)) {
            let wanted = if scale == 0.0 { 0.0 } else { (*number - dot(pulls, &errors)) / scale };
            let integer = wanted.round_ties_even().clamp(-most - 1.0, most);
            add_multiple(&mut errors, integer * scale - *number, trends);
            *number = integer;
        }
    }
}
