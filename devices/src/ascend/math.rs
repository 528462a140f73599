//! Arithmetic on whole tensors, for what no single operator computes.
//!
//! Operands broadcast, and may be strided. Each result is a dense [temporary](Queue::temporary) of the queue, so a
//! formula reads as one, and can be captured like any other work.

use super::cann::operators::*;
use super::cann::{DataType, Queue, Scalar, Tensor};
use super::family::Family;
use crate::Result;

/// Queues operators on one stream.
pub struct Math<'a> {
    /// The stream, and the memory of the results.
    pub queue: &'a mut Queue,
    family: &'static Family,
}

/// The shape that `operands` broadcast to.
fn common_shape(operands: &[Tensor]) -> Vec<usize> {
    let rank = operands.iter().map(|operand| operand.dims.len()).max().unwrap_or(0);
    let mut shape = vec![1; rank];
    for operand in operands {
        for (size, own) in shape.iter_mut().rev().zip(operand.shape().into_iter().rev()) {
            *size = own.max(*size);
        }
    }
    shape
}

/// The shape of `x` with `length` numbers along its last axis.
fn with_columns(x: Tensor, length: usize) -> Vec<usize> {
    let mut shape = x.shape();
    shape.pop();
    shape.push(length);
    shape
}

impl<'a> Math<'a> {
    /// For a chip of that family.
    pub fn new(queue: &'a mut Queue, family: &'static Family) -> Self {
        Self { queue, family }
    }

    fn compute<O: super::cann::Operator>(
        &mut self,
        dtype: DataType,
        shape: &[usize],
        operator: impl FnOnce(Tensor) -> O,
    ) -> Result<Tensor> {
        let out = self.queue.temporary(dtype, shape)?;
        self.queue.launch(operator(out))?;
        Ok(out)
    }

    /// Does some `work` whose temporaries end with it.
    pub fn briefly(&mut self, work: impl FnOnce(&mut Math) -> Result<()>) -> Result<()> {
        self.queue.briefly(|queue| work(&mut Math::new(queue, self.family)))
    }

    /// Writes `x` over `target`, whose type it takes.
    pub fn store(&mut self, x: Tensor, target: Tensor) -> Result<()> {
        self.queue.launch(InplaceCopy { self_ref: target, src: x })
    }

    /// `x` in another type.
    pub fn cast(&mut self, x: Tensor, dtype: DataType) -> Result<Tensor> {
        self.compute(dtype, &x.shape(), |out| Cast { this: x, dtype, out })
    }

    /// `a + b`.
    pub fn add(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        let shape = common_shape(&[a, b]);
        if self.family.add {
            return self.compute(a.dtype, &shape, |out| Add { this: a, other: b, alpha: Scalar(1), out });
        }
        let pair = self.queue.temporary(a.dtype, &[&[2], &shape[..]].concat())?;
        self.store(a, pair.narrowed(0, 0..1))?;
        self.store(b, pair.narrowed(0, 1..2))?;
        let dtype = a.dtype;
        self.compute(dtype, &shape, |out| ReduceSum { this: pair, dims: [0].into(), keep_dims: false, dtype, out })
    }

    /// `a * b`.
    pub fn mul(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(a.dtype, &common_shape(&[a, b]), |out| Mul { this: a, other: b, out })
    }

    /// `a / b`, which the 310P does not have.
    pub fn div(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(a.dtype, &common_shape(&[a, b]), |out| Div { this: a, other: b, out })
    }

    /// The product of each matrix of `a` with its counterpart in `b`, both in 16 bits.
    pub fn matmuls(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        let shape = with_columns(a, b.size(2));
        self.compute(a.dtype, &shape, |out| BatchMatMul { this: a, mat2: b, out, cube_math_type: KEEP_DTYPE })
    }

    /// The larger of `a` and `b`.
    pub fn maximum(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(a.dtype, &common_shape(&[a, b]), |out| Maximum { this: a, other: b, out })
    }

    /// `a & b`.
    pub fn and(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(a.dtype, &common_shape(&[a, b]), |out| BitwiseAndTensor { this: a, other: b, out })
    }

    /// `a > b`.
    pub fn greater(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(DataType::Bool, &common_shape(&[a, b]), |out| GtTensor { this: a, other: b, out })
    }

    /// `a >= b`.
    pub fn at_least(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(DataType::Bool, &common_shape(&[a, b]), |out| GeTensor { this: a, other: b, out })
    }

    /// `a` where the `condition` holds, and `b` elsewhere.
    pub fn choose(&mut self, condition: Tensor, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.compute(a.dtype, &common_shape(&[condition, a, b]), |out| SWhere { condition, this: a, other: b, out })
    }

    /// The entries of `x` at `indices`, along its first axis.
    pub fn select(&mut self, x: Tensor, indices: Tensor) -> Result<Tensor> {
        let mut shape = x.shape();
        shape[0] = indices.elements();
        self.compute(x.dtype, &shape, |out| IndexSelect { this: x, dim: 0, index: indices.flat(), out })
    }

    /// The sum of each row, as a column of that type.
    pub fn sum(&mut self, x: Tensor, dtype: DataType) -> Result<Tensor> {
        let dims = [-1].into();
        self.compute(dtype, &with_columns(x, 1), |out| ReduceSum { this: x, dims, keep_dims: true, dtype, out })
    }

    /// The largest number of each row, as a column.
    pub fn max(&mut self, x: Tensor) -> Result<Tensor> {
        self.compute(x.dtype, &with_columns(x, 1), |out| Amax { this: x, dim: [-1].into(), keep_dim: true, out })
    }

    /// Each number plus all that follow it in its row.
    pub fn tail_sums(&mut self, x: Tensor) -> Result<Tensor> {
        self.compute(x.dtype, &x.shape(), |out| CumsumV2 { this: x, dim: -1, exclusive: false, reverse: true, out })
    }

    /// The softmax of each row.
    pub fn softmax(&mut self, x: Tensor) -> Result<Tensor> {
        self.compute(x.dtype, &x.shape(), |out| Softmax { this: x, dim: -1, out })
    }

    /// Its logarithm.
    pub fn log_softmax(&mut self, x: Tensor) -> Result<Tensor> {
        self.compute(x.dtype, &x.shape(), |out| LogSoftmax { this: x, dim: -1, out })
    }

    /// The log-sum-exp of each row, as a column: its largest number, less the logarithm of that one's share.
    pub fn log_sum_exp(&mut self, x: Tensor) -> Result<Tensor> {
        let largest = self.max(x)?;
        let log_shares = self.log_softmax(x)?;
        let log_share = self.max(log_shares)?;
        let negated =
            self.compute(x.dtype, &log_share.shape(), |out| Muls { this: log_share, other: Scalar(-1), out })?;
        self.add(largest, negated)
    }

    /// The `count` largest numbers of each row, largest first, and their columns. Equal numbers come in any order.
    pub fn largest(&mut self, x: Tensor, count: usize) -> Result<[Tensor; 2]> {
        let [values_out, indices_out] = self.values_and_columns(x, count)?;
        let k = count as i64;
        self.queue.launch(Topk { this: x, k, dim: -1, largest: true, sorted: true, values_out, indices_out })?;
        Ok([values_out, indices_out])
    }

    /// Each row in order, and the columns that its numbers came from. Equal numbers keep their order.
    pub fn sort(&mut self, x: Tensor, descending: bool) -> Result<[Tensor; 2]> {
        let [values_out, indices_out] = self.values_and_columns(x, x.size(x.dims.len() - 1))?;
        self.queue.launch(Sort { this: x, stable: true, dim: -1, descending, values_out, indices_out })?;
        Ok([values_out, indices_out])
    }

    fn values_and_columns(&mut self, x: Tensor, count: usize) -> Result<[Tensor; 2]> {
        let shape = with_columns(x, count);
        Ok([self.queue.temporary(x.dtype, &shape)?, self.queue.temporary(DataType::I64, &shape)?])
    }
}
