//! Evens out the columns of a matrix, so that those which share a scale are about as large as one another.
//!
//! Training leaves small weights in the columns whose inputs are large. Those are the weights that rounding harms
//! most, and their errors count most. So each column is multiplied by a factor that brings it to the usual size, and
//! whatever makes its input is divided by the same factor. The model computes what it did before, and no text is needed.

use std::collections::HashMap;
use std::iter::zip;
use std::sync::{Arc, OnceLock};

use crate::{Result, Role, Tensor, WeightSource};

/// The rows of one matrix that its columns are measured on.
const SAMPLE_ROWS: usize = 256;

/// The same for all matrices of a junction together, though each gives at least one run.
const JUNCTION_ROWS: usize = 4 * SAMPLE_ROWS;

/// Rows that are read together.
const RUN: usize = 8;

/// The bits of a positive float grow by this much when it doubles. They serve as a logarithm that is the same on
/// every CPU, which the C library's is not.
const OCTAVE: i64 = 1 << 23;

/// An input may grow by 2 and shrink by 8. More growth could overflow a device that computes in f16.
const FACTOR_OCTAVES: [i64; 2] = [-OCTAVE, 3 * OCTAVE];

/// A value whose columns can be rescaled without changing what a model computes.
#[derive(Clone, Debug)]
pub struct Junction {
    /// The tensors whose rows each scale one column of the value: a norm's gain, or an up projection and its bias.
    pub feeders: Vec<Feeder>,
    /// All matrices that multiply the value, whole.
    pub readers: Vec<Tensor>,
}

/// A tensor that scales the columns of a [`Junction`].
#[derive(Clone, Debug)]
pub struct Feeder {
    /// What the source calls it.
    pub name: Arc<str>,
    /// How much less than its value is stored.
    pub less: f32,
}

/// A model's junctions. Each is measured when one of its tensors is first read.
#[derive(Default)]
pub(super) struct Balance {
    junctions: Vec<Measured>,
    feeders: HashMap<Arc<str>, (usize, f32)>,
    readers: HashMap<Arc<str>, usize>,
}

struct Measured {
    readers: Vec<Tensor>,
    factors: OnceLock<Result<Vec<f32>>>,
}

impl Balance {
    pub fn new(junctions: Vec<Junction>) -> Self {
        let mut balance = Self::default();
        for (index, Junction { feeders, readers }) in junctions.into_iter().enumerate() {
            balance.feeders.extend(feeders.into_iter().map(|Feeder { name, less }| (name, (index, less))));
            balance.readers.extend(readers.iter().map(|reader| (reader.name.clone(), index)));
            balance.junctions.push(Measured { readers, factors: OnceLock::new() });
        }
        balance
    }

    pub fn changes(&self, name: &str) -> bool {
        self.feeders.contains_key(name) || self.readers.contains_key(name)
    }

    /// What each column of a tensor is multiplied by.
    pub fn factors(&self, name: &str, source: &dyn WeightSource) -> Result<Option<&[f32]>> {
        self.readers.get(name).map(|&index| self.measured(index, source)).transpose()
    }

    /// What each row of a tensor is divided by, and its [`Feeder::less`].
    pub fn divisors(&self, name: &str, source: &dyn WeightSource) -> Result<Option<(&[f32], f32)>> {
        self.feeders.get(name).map(|&(index, less)| Ok((self.measured(index, source)?, less))).transpose()
    }

    fn measured(&self, index: usize, source: &dyn WeightSource) -> Result<&[f32]> {
        let Measured { readers, factors } = &self.junctions[index];
        factors.get_or_init(|| measure(readers, source)).as_deref().map_err(Clone::clone)
    }
}

/// For each column, its relative mean square to the power -⅔, as a geometric mean over the matrices to be rounded.
/// The power -½ would make all columns equal, but on SmolLM2 it pays to go further.
fn measure(readers: &[Tensor], source: &dyn WeightSource) -> Result<Vec<f32>> {
    let rounded: Vec<&Tensor> = readers.iter().filter(|reader| reader.role != Role::Router).collect();
    let count = rounded.len().max(1);
    let runs = (JUNCTION_ROWS / count).min(SAMPLE_ROWS).div_ceil(RUN).max(1);
    let mut totals = vec![0; readers[0].shape[1]];
    for matrix in rounded {
        let logarithms: Vec<i64> =
            squares(matrix, runs, source)?.iter().map(|square| square.abs().to_bits().into()).collect();
        let median = *logarithms.clone().select_nth_unstable(logarithms.len() / 2).1;
        for (total, logarithm) in zip(&mut totals, logarithms) {
            // One matrix's column of zeros must not outvote all the others.
            *total += (median - logarithm).clamp(-8 * OCTAVE, 8 * OCTAVE);
        }
    }
    let [least, most] = FACTOR_OCTAVES;
    let factor = |total: i64| {
        let octaves = (2 * total / (3 * count as i64)).clamp(least, most);
        f32::from_bits((i64::from(1f32.to_bits()) + octaves) as u32)
    };
    Ok(totals.into_iter().map(factor).collect())
}

/// The sum of each column's squares, over so many runs of rows, spread evenly.
fn squares(matrix: &Tensor, runs: usize, source: &dyn WeightSource) -> Result<Vec<f32>> {
    let [rows, columns] = matrix.shape;
    let mut sums = vec![0.0; columns];
    for first in (0..rows).step_by(rows.div_ceil(runs).max(RUN)) {
        for row in source.read(&matrix.stored(first..first + RUN))?.to_f32().chunks(columns) {
            for (sum, number) in zip(&mut sums, row) {
                *sum += number * number;
            }
        }
    }
    Ok(sums)
}
