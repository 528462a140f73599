//! A tensor in the hands of an operator: the checks of the first phase, and the loads and stores of its kernel.

use std::borrow::Cow;
use std::ops::Deref;

use super::Tensor;
use crate::error::Result;
use crate::runtime::Span;

#[derive(Clone)]
pub(crate) struct Operand {
    pub name: &'static str,
    /// Its place in [`Memory`].
    pub(super) index: usize,
    pub tensor: Tensor,
}

impl Deref for Operand {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl Operand {
    pub fn shape<const N: usize>(&self) -> Result<[usize; N]> {
        let wrong = |_| error!(BAD_ARGUMENT, "{} is {:?}; it must have {N} dimensions", self.name, self.dims);
        self.dims.as_slice().try_into().map_err(wrong)
    }

    pub fn shaped(self, dims: &[usize]) -> Result<Self> {
        check!(self.dims == dims, "{} is {:?}; it must be {dims:?}", self.name, self.dims);
        Ok(self)
    }

    pub fn contiguous(self) -> Result<Self> {
        check!(self.is_contiguous(), "{} must be contiguous, but has strides {:?}", self.name, self.strides);
        Ok(self)
    }

    /// Whether its matrices have no gaps when they are read by rows, or if `transposed` by columns.
    pub fn is_dense(&self, transposed: bool) -> bool {
        if transposed { self.clone().axis_last(self.dims.len() - 2).is_contiguous() } else { self.is_contiguous() }
    }

    /// Resolves a dimension that may count from the end.
    pub fn axis(&self, dim: i64) -> Result<usize> {
        let rank = self.dims.len() as i64;
        check!((-rank..rank).contains(&dim), "{} is {:?} and has no dimension {dim}", self.name, self.dims);
        Ok(dim.rem_euclid(rank) as usize)
    }

    /// This shape with `axis` of another length, or without it.
    pub fn dims_with(&self, axis: usize, len: Option<usize>) -> Vec<usize> {
        let mut dims = self.dims.clone();
        dims.splice(axis..=axis, len);
        dims
    }

    /// The same elements, viewed with `axis` last.
    pub fn axis_last(mut self, axis: usize) -> Self {
        self.tensor.dims[axis..].rotate_left(1);
        self.tensor.strides[axis..].rotate_left(1);
        self
    }

    /// The same elements, viewed with `axis` first.
    pub fn axis_first(mut self, axis: usize) -> Self {
        self.tensor.dims[..=axis].rotate_right(1);
        self.tensor.strides[..=axis].rotate_right(1);
        self
    }

    pub fn broadcast(mut self, dims: &[usize]) -> Result<Self> {
        let fits = self.dims.iter().rev().zip(dims.iter().rev()).all(|(&own, &dim)| own == dim || own == 1);
        check!(fits && self.dims.len() <= dims.len(), "{} {:?} does not broadcast to {dims:?}", self.name, self.dims);
        let mut strides = vec![0; dims.len() - self.dims.len()];
        strides.extend(self.dims.iter().zip(&self.strides).map(|(&dim, &stride)| if dim == 1 { 0 } else { stride }));
        self.tensor.dims = dims.to_vec();
        self.tensor.strides = strides;
        Ok(self)
    }

    /// Checks an index that a kernel read from this operand.
    pub fn index_below(&self, value: i64, limit: usize) -> Result<usize> {
        require!((0..limit as i64).contains(&value), CORE_FAULT, "{} holds {value}, outside 0..{limit}", self.name);
        Ok(value as usize)
    }
}

/// The memory of a launch's operands, each from its first element. An empty tensor has none.
pub(crate) struct Memory(pub(super) Vec<Option<Span>>);

impl Memory {
    /// The operand's memory as it lies.
    pub fn raw(&self, operand: &Operand) -> &[u8] {
        self.0[operand.index].as_ref().map_or(&[], Span::bytes)
    }

    /// Writes at a byte offset into the operand's memory.
    pub fn write(&self, operand: &Operand, offset: usize, bytes: &[u8]) {
        if let Some(span) = &self.0[operand.index] {
            span.write(offset, bytes);
        }
    }

    /// The view's elements in row-major order.
    pub fn bytes(&self, operand: &Operand) -> Cow<'_, [u8]> {
        let raw = self.raw(operand);
        let len = operand.count() * operand.dtype.size();
        if operand.is_contiguous() {
            return Cow::Borrowed(&raw[..len]);
        }
        let mut bytes = Vec::with_capacity(len);
        operand.for_each_run(|offset, len| bytes.extend_from_slice(&raw[offset..][..len]));
        Cow::Owned(bytes)
    }

    pub fn floats(&self, operand: &Operand) -> Vec<f32> {
        operand.dtype.floats(&self.bytes(operand))
    }

    pub fn integers(&self, operand: &Operand) -> Vec<i64> {
        operand.dtype.integers(&self.bytes(operand))
    }

    pub fn numbers(&self, operand: &Operand) -> Vec<f64> {
        operand.dtype.numbers(&self.bytes(operand))
    }

    pub fn put_numbers(&self, operand: &Operand, values: &[f64]) -> Result {
        let exact = operand.dtype.is_float() || values.iter().all(|value| value.abs() < (1u64 << 53) as f64);
        require!(exact, CORE_FAULT, "{} would hold integers beyond 2^53, which are not emulated", operand.name);
        self.put_bytes(operand, &operand.dtype.encode_numbers(values));
        Ok(())
    }

    /// Stores the view's first elements, in row-major order, and leaves any others alone.
    pub fn put_bytes(&self, operand: &Operand, mut bytes: &[u8]) {
        operand.for_each_run(|offset, len| {
            let (run, rest) = bytes.split_at(len.min(bytes.len()));
            self.write(operand, offset, run);
            bytes = rest;
        });
    }

    pub fn put_floats(&self, operand: &Operand, values: &[f32]) {
        self.put_bytes(operand, &operand.dtype.encode_floats(values));
    }

    pub fn put_integers(&self, operand: &Operand, values: &[i64]) {
        self.put_bytes(operand, &operand.dtype.encode_integers(values));
    }

    /// Poisons an output whose content the vendor leaves undefined.
    pub fn spoil(&self, operand: &Operand) {
        self.put_bytes(operand, &vec![crate::runtime::POISON; operand.count() * operand.dtype.size()]);
    }
}
