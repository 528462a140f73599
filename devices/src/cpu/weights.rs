//! A rank's weights, in the forms that the kernels read.

use super::matmul::Matrix;
use super::workers::Pool;
use crate::simd::Level;
use crate::{Result, Role, Weight, WeightId, WeightSource};

/// An entry for each of [`Program::weights`](crate::Program::weights).
pub(super) struct Weights(Vec<Loaded>);

enum Loaded {
    NotYet,
    /// One column after another.
    Vector(Vec<f32>),
    Matrix(Matrix),
}

impl Weights {
    pub(super) fn new(count: usize) -> Self {
        Self((0..count).map(|_| Loaded::NotYet).collect())
    }

    /// Reads and packs a weight on all workers.
    pub(super) fn load(
        &mut self,
        (pool, level): (&Pool, Level),
        id: WeightId,
        weight: &Weight,
        source: &dyn WeightSource,
    ) -> Result<()> {
        self.0[id.index()] = if weight.role() == Role::Vector {
            let rows = weight.to_f32(source)?;
            let column = |column: usize| rows[column..].iter().copied().step_by(weight.columns());
            Loaded::Vector((0..weight.columns()).flat_map(column).collect())
        } else {
            let matrix = Matrix::new(level, weight, source)?;
            // SAFETY: nobody else has the matrix yet, and the pool runs each task once.
            pool.try_split(matrix.fill_tasks(), &|task| unsafe { matrix.fill(task, source) })?;
            Loaded::Matrix(matrix)
        };
        Ok(())
    }

    pub(super) fn vector(&self, id: WeightId) -> &[f32] {
        let Loaded::Vector(vector) = &self.0[id.index()] else { panic!("{id:?} is not a loaded vector") };
        vector
    }

    pub(super) fn matrix(&self, id: WeightId) -> &Matrix {
        let Loaded::Matrix(matrix) = &self.0[id.index()] else { panic!("{id:?} is not a loaded matrix") };
        matrix
    }
}
