//! Low-rank adapters (LoRA): small changes to a model's matrices, which each sequence chooses for itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::{DType, Digest, RowBase, Span, Step, Tensor, Weight};

/// The adapters that a program can apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdapterRoom {
    /// The most different adapters in one step.
    pub slots: usize,
    /// The largest rank of a change; at most [`Change::MAX_RANK`].
    pub rank: usize,
    /// The tensors that they may change, by name.
    pub tensors: BTreeSet<Arc<str>>,
}

impl AdapterRoom {
    /// Whether they may change any part of a weight.
    pub fn covers(&self, weight: &Weight) -> bool {
        weight.parts.iter().any(|part| self.tensors.contains(&part.name))
    }
}

/// An adapter in the host's memory, which all ranks share. Two are equal if their numbers are.
pub struct Adapter {
    /// Of all its numbers, and of where they apply.
    pub digest: Digest,
    /// The type of its numbers, which has 16 bits.
    pub dtype: DType,
    /// By the name of the tensor that each is added to.
    pub changes: BTreeMap<Arc<str>, Change>,
}

impl Adapter {
    /// The number that some bits of a [`Change`] stand for.
    pub fn number(&self, bits: u16) -> f32 {
        if self.dtype == DType::F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() }
    }
}

impl PartialEq for Adapter {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Adapter {}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adapter").field(&self.digest).finish()
    }
}

/// The matrix `upᵀ · down`, which has the shape of a whole tensor. Any scale is already in `up`.
pub struct Change {
    /// The rows of both factors.
    pub rank: usize,
    /// `[rank, inputs]`.
    pub down: Box<[u16]>,
    /// `[rank, outputs]`.
    pub up: Box<[u16]>,
}

impl Change {
    /// The largest rank that any device takes.
    pub const MAX_RANK: usize = 512;

    /// Rounds the factors to `dtype`.
    pub fn new(dtype: DType, rank: usize, down: &[f32], up: &[f32]) -> Self {
        let bits = |&number: &f32| {
            if dtype == DType::F16 { f16::from_f32(number).to_bits() } else { bf16::from_f32(number).to_bits() }
        };
        Self { rank, down: down.iter().map(bits).collect(), up: up.iter().map(bits).collect() }
    }

    /// A row of `down`, as far as it meets the wanted columns of `tensor`.
    pub fn down_row(&self, tensor: &Tensor, row: usize) -> &[u16] {
        &self.down[row * tensor.shape[1]..][tensor.columns.clone()]
    }

    /// A row of `up`, as far as it meets the wanted rows of `tensor`.
    pub fn up_row(&self, tensor: &Tensor, row: usize) -> &[u16] {
        &self.up[row * tensor.shape[0]..][tensor.rows.clone()]
    }
}

impl Step {
    /// The adapter of each span that has one, with the span's rows in a value that counts `base`.
    pub fn adapted_rows(&self, base: RowBase) -> impl Iterator<Item = (&Adapter, Range<usize>)> {
        let count = move |span: &Span| if base == RowBase::Outputs { span.outputs } else { span.rows.len() };
        let mut end = 0;
        self.spans.iter().filter_map(move |span| {
            end += count(span);
            Some((span.adapter.as_deref()?, end - count(span)..end))
        })
    }
}
