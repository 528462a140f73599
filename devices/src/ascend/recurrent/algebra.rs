//! Arithmetic on tensors, from the general operators that each family has.
//!
//! States are too large for [`Math`](crate::ascend::math::Math), whose every result is new memory that grows on demand.
//! Here most work is in place, and the rest is laid out in a buffer of a planned size. Without a queue nothing is
//! launched, so the code that computes an op also measures its scratch.

use crate::ascend::cann::operators::*;
use crate::ascend::cann::{ALIGNMENT, DataType, GUARD_BYTES, List, Operator, Queue, Scalar, Tensor, Workspace};
use crate::ascend::family::Family;
use crate::{Error, Result};

/// Queues arithmetic. Its numbers are f32 unless a type is named, and operands are broadcast.
pub struct Algebra<'a> {
    family: &'a Family,
    queue: Option<&'a mut Queue>,
    /// The number 0.5.
    half: Tensor,
    scratch: Workspace,
    used: usize,
    peak: usize,
}

impl<'a> Algebra<'a> {
    pub fn new(family: &'a Family, queue: Option<&'a mut Queue>, half: Tensor, scratch: Workspace) -> Self {
        Self { family, queue, half, scratch, used: 0, peak: 0 }
    }

    /// The most scratch that was in use at once.
    pub fn peak_bytes(&self) -> usize {
        self.peak
    }

    /// Frees the tensors that `work` makes.
    pub fn scope(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let used = self.used;
        let outcome = work(self);
        self.used = used;
        outcome
    }

    /// An uninitialised tensor.
    pub fn fresh(&mut self, dtype: DataType, dims: &[usize]) -> Tensor {
        let tensor = Tensor::new(self.scratch.address + self.used, dtype, dims);
        self.used += (tensor.bytes() + GUARD_BYTES).next_multiple_of(ALIGNMENT);
        self.peak = self.peak.max(self.used);
        tensor
    }

    pub fn launch(&mut self, operator: impl Operator) -> Result<()> {
        let Some(queue) = &mut self.queue else { return Ok(()) };
        if self.peak > self.scratch.bytes {
            let planned = self.scratch.bytes;
            return Err(Error::Fault(format!("{} bytes of scratch are needed, and {planned} were planned", self.peak)));
        }
        queue.launch(operator)
    }

    /// The two may differ in type and in strides.
    pub fn copy(&mut self, source: Tensor, target: Tensor) -> Result<()> {
        self.launch(InplaceCopy { self_ref: target, src: source })
    }

    /// A dense copy in that type.
    pub fn dense(&mut self, x: Tensor, dtype: DataType) -> Result<Tensor> {
        let out = self.fresh(dtype, &x.shape());
        self.copy(x, out)?;
        Ok(out)
    }

    /// `table[index]`, in the table's type.
    pub fn select(&mut self, table: Tensor, index: Tensor) -> Result<Tensor> {
        let mut dims = table.shape();
        dims[0] = index.size(0);
        let out = self.fresh(table.dtype, &dims);
        self.select_into(table, index, out)?;
        Ok(out)
    }

    pub fn select_into(&mut self, table: Tensor, index: Tensor, out: Tensor) -> Result<()> {
        self.launch(IndexSelect { this: table, dim: 0, index, out })
    }

    /// `table[index] = rows`. Where an index repeats, any of its rows may win.
    pub fn put(&mut self, table: Tensor, index: Tensor, rows: Tensor) -> Result<()> {
        if self.family.scatters {
            return self.launch(InplaceIndexCopy { self_ref: table, dim: 0, index, source: rows });
        }
        // CANN lists no such operator for the 310P. This is the one that vllm-ascend writes its states with there.
        let indices = List(index);
        self.launch(IndexPutImpl { self_ref: table, indices, values: rows, accumulate: false, r#unsafe: false })
    }

    /// `a * b`, which have the same number of axes. `a` may have 16 bits.
    pub fn product(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        let dims: Vec<usize> = (0..a.dims.len()).map(|axis| a.size(axis).max(b.size(axis))).collect();
        let out = self.fresh(DataType::F32, &dims);
        self.launch(Mul { this: a, other: b, out })?;
        Ok(out)
    }

    /// `x *= factor`.
    pub fn scale(&mut self, x: Tensor, factor: Tensor) -> Result<()> {
        self.launch(Mul { this: x, other: factor, out: x })
    }

    fn scale_by(&mut self, x: Tensor, factor: i64) -> Result<()> {
        self.launch(Muls { this: x, other: Scalar(factor), out: x })
    }

    /// `x += term`.
    pub fn add(&mut self, x: Tensor, term: Tensor) -> Result<()> {
        if self.family.add {
            return self.launch(Add { this: x, other: term, alpha: Scalar(1), out: x });
        }
        self.launch(Lerp { this: x, end: term, weight: self.half, out: x })?;
        self.scale_by(x, 2)
    }

    /// `x -= term`. Afterwards `term` is unspecified.
    pub fn subtract(&mut self, x: Tensor, term: Tensor) -> Result<()> {
        if self.family.add {
            return self.launch(Add { this: x, other: term, alpha: Scalar(-1), out: x });
        }
        self.scale_by(term, -1)?;
        self.add(x, term)
    }

    /// `x += a * b`.
    pub fn add_product(&mut self, x: Tensor, a: Tensor, b: Tensor) -> Result<()> {
        if self.family.full_math {
            return self.launch(Addcmul { this: x, tensor1: a, tensor2: b, value: Scalar(1), out: x });
        }
        self.scope(|algebra| {
            let product = algebra.product(a, b)?;
            algebra.add(x, product)
        })
    }

    /// In place.
    pub fn exp(&mut self, x: Tensor) -> Result<()> {
        if self.family.full_math {
            return self.launch(Exp { this: x, out: x });
        }
        self.launch(Expm1 { this: x, out: x })?;
        self.launch(Adds { this: x, other: Scalar(1), alpha: Scalar(1), out: x })
    }

    /// `ln(1 + eˣ)`, in place.
    pub fn softplus(&mut self, x: Tensor) -> Result<()> {
        /// From here on the result is `x` to the last bit.
        const LINEAR: i64 = 20;
        if self.family.softplus {
            return self.launch(Softplus { this: x, beta: Scalar(1), threshold: Scalar(LINEAR), out: x });
        }
        self.scale_by(x, -1)?;
        self.launch(LogSigmoid { this: x, out: x })?;
        self.scale_by(x, -1)
    }

    /// Each row of `x` over the root of its mean square plus `epsilon`, times `gain`, in the type of `x`.
    pub fn norm(&mut self, x: Tensor, gain: Tensor, epsilon: f32) -> Result<Tensor> {
        let rows = [x.elements() / gain.size(0), gain.size(0)];
        let y_out = self.fresh(x.dtype, &rows);
        let rstd_out = self.fresh(DataType::F32, &[rows[0], 1]);
        self.launch(RmsNorm { x: x.reshaped(&rows), gamma: gain, epsilon: epsilon.into(), y_out, rstd_out })?;
        Ok(y_out.reshaped(&x.shape()))
    }

    /// `out` has the shape of `x`, but with one element along `axis`.
    pub fn sum_into(&mut self, x: Tensor, axis: i64, out: Tensor) -> Result<()> {
        self.launch(ReduceSum { this: x, dims: [axis].into(), keep_dims: true, dtype: DataType::F32, out })
    }

    /// Each element is added to those before it along `axis`.
    pub fn running_sum(&mut self, x: Tensor, axis: i64) -> Result<Tensor> {
        let out = self.fresh(DataType::F32, &x.shape());
        self.launch(Cumsum { this: x, dim: axis, dtype: DataType::F32, out })?;
        Ok(out)
    }

    /// The products of two stacks of matrices.
    pub fn matmul(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        let out = self.fresh(DataType::F32, &[a.size(0), a.size(1), b.size(2)]);
        self.matmul_into(a, b, out)?;
        Ok(out)
    }

    /// The 310P rounds the factors to float16.
    pub fn matmul_into(&mut self, a: Tensor, b: Tensor, out: Tensor) -> Result<()> {
        const USE_FP16: i8 = 2;
        let cube_math_type = if self.family.full_math { KEEP_DTYPE } else { USE_FP16 };
        self.launch(BatchMatMul { this: a, mat2: b, out, cube_math_type })
    }

    /// Multiplies `[n, rows, columns]` by `[n, 1, columns]` into `[n, rows, 1]`, and rounds nothing on any family.
    pub fn apply(&mut self, matrices: Tensor, vectors: Tensor, out: Tensor) -> Result<()> {
        if self.family.full_math {
            return self.matmul_into(matrices, vectors.reshaped(&[vectors.size(0), vectors.size(2), 1]), out);
        }
        self.scope(|algebra| {
            let terms = algebra.product(matrices, vectors)?;
            algebra.sum_into(terms, 2, out)
        })
    }
}
