//! The price of the quantised weights that have no kernel in their own form.

use std::collections::BTreeSet;
use std::iter::zip;

use crate::{Encoding, Tensor};

/// How far rounded numbers are from the exact ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rounding {
    squared_errors: f64,
    squared_numbers: f64,
}

impl Rounding {
    /// Counts these numbers too.
    pub fn note(&mut self, exact: &[f32], rounded: impl IntoIterator<Item = f32>) {
        for (&exact, rounded) in zip(exact, rounded) {
            self.squared_errors += f64::from(exact - rounded).powi(2);
            self.squared_numbers += f64::from(exact).powi(2);
        }
    }

    /// Counts another's too.
    pub fn add(&mut self, other: Self) {
        self.squared_errors += other.squared_errors;
        self.squared_numbers += other.squared_numbers;
    }

    /// The root mean square of the errors, as a share of that of the numbers.
    pub fn error(&self) -> f64 {
        (self.squared_errors / self.squared_numbers.max(f64::MIN_POSITIVE)).sqrt()
    }
}

/// What a rank has converted so far.
#[derive(Debug, Default)]
pub struct Cost {
    /// Of the numbers that were rounded again.
    pub rounding: Rounding,
    conversions: BTreeSet<String>,
    bytes_before: usize,
    bytes_after: usize,
}

impl Cost {
    /// Counts `parts`, which take `bytes` on the device, if any of them was converted.
    pub fn note(&mut self, conversions: Vec<String>, parts: &[Tensor], encodings: &[Encoding], bytes: usize) {
        if conversions.is_empty() {
            return;
        }
        let bits = |(part, encoding): (&Tensor, &Encoding)| part.rows.len() * part.columns.len() * encoding.bits();
        self.bytes_before += zip(parts, encodings).map(bits).sum::<usize>() / 8;
        self.bytes_after += bytes;
        self.conversions.extend(conversions);
    }

    /// A line for the log, if anything was converted.
    pub fn report(&self, family: &str) -> Option<String> {
        let [before, after] = [self.bytes_before, self.bytes_after].map(|bytes| bytes as f64 / f64::from(1 << 20));
        let conversions = Vec::from_iter(self.conversions.iter().cloned()).join("; ");
        let error = 100.0 * self.rounding.error();
        (!conversions.is_empty()).then(|| {
            format!(
                "the Ascend {family} has no kernel for some of this checkpoint's weights, so they were converted: \
                 {conversions}. {before:.1} MiB grew to {after:.1} MiB on each rank, with a rounding error of \
                 {error:.2}% (RMS)"
            )
        })
    }
}
