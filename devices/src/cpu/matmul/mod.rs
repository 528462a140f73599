//! Matrix products on repacked weights.
//!
//! A weight is cut into *panels* of two vectors' worth of outputs, stored in the order in which a kernel reads them
//! ([`layout`]). A SIMD lane is an output, so each output is summed in one fixed order along its inputs: no bit of it
//! depends on the number of rows, on the tile that a row falls into, or on who computes which panels.
//!
//! There are no threads here. Filling a [`Matrix`], preparing its input and multiplying all come in independent pieces
//! for the caller's workers.

mod compact;
mod epilogue;
mod fields;
mod input;
mod integers;
mod isa;
mod kernel;
mod layout;
mod multiply;
mod pack;
mod scales;
mod step;
mod steps;
mod stretch;
#[cfg(test)]
mod tests;
mod tiling;

use std::ops::Range;
use std::sync::OnceLock;

use super::memory::Mapping;
use crate::cpu::lines::CACHE_LINE;
use crate::simd::Level;
use crate::{Encoding, Error, Result, Tensor, Weight, WeightSource};
use compact::Stray;
pub use epilogue::Epilogue;
use isa::{Kernel, Kernels};
use layout::{Kind, PanelLayout};
pub use multiply::Product;

/// Numbers that one task reads and packs, so that its slab is still in the L2 cache when it is packed.
const SLAB_NUMBERS: usize = 64 << 10;

/// A [`Weight`], packed: every part of every matrix.
#[derive(Debug)]
pub struct Matrix {
    level: Level,
    memory: Mapping,
    /// The parts of one matrix after another.
    parts: Vec<Part>,
    parts_per_matrix: usize,
    /// The forms in which the parts want their input, with the place of each in a prepared row. There is just one
    /// unless the checkpoint mixes encodings.
    inputs: Vec<(PanelLayout, usize)>,
    input_bytes: usize,
    fill_tasks: usize,
}

#[derive(Debug)]
struct Part {
    tensor: Tensor,
    encoding: Encoding,
    layout: PanelLayout,
    kernel: Kernel,
    /// Its panels, within the matrix's memory.
    bytes: Range<usize>,
    /// Where its form of the input starts in a prepared row.
    input: usize,
    first_task: usize,
    /// For each panel, if the weights are [`Kind::Compact`].
    strays: Vec<OnceLock<Box<[Stray]>>>,
}

impl Part {
    fn outputs(&self) -> usize {
        self.tensor.rows.len()
    }

    fn strays(&self, panel: usize) -> &[Stray] {
        self.strays.get(panel).and_then(OnceLock::get).map_or(&[], |strays| strays)
    }

    fn outputs_per_task(&self) -> usize {
        (SLAB_NUMBERS / self.layout.columns).max(1).next_multiple_of(self.layout.width)
    }
}

impl Matrix {
    /// Makes room for `weight`, which is all zeros until [`Self::fill`] has run.
    pub fn new(level: Level, weight: &Weight, source: &dyn WeightSource) -> Result<Self> {
        assert!(level.is_available(), "this CPU cannot run {level}");
        Self::with_kernels(level, isa::kernels(level), weight, source)
    }

    fn with_kernels(level: Level, kernels: Kernels, weight: &Weight, source: &dyn WeightSource) -> Result<Self> {
        let mut parts = Vec::new();
        let mut inputs = Vec::<(PanelLayout, usize)>::new();
        // A kernel may read just before a panel.
        let mut bytes = CACHE_LINE;
        let mut input_bytes = 0;
        let mut fill_tasks = 0;
        for tensor in &weight.parts {
            let encoding = source.encoding(tensor)?;
            let kernel = kernels.for_encoding(encoding).ok_or_else(|| {
                Error::Unsupported(format!("the CPU has no kernel for {}, which is {encoding:?}", tensor.name))
            })?;
            let layout = PanelLayout::new(kernel.kind, kernel.width, encoding, tensor.columns.len());
            let input = inputs.iter().find(|(known, _)| *known == layout).map_or(input_bytes, |&(_, at)| at);
            if input == input_bytes {
                inputs.push((layout, input));
                input_bytes += layout.input_bytes().next_multiple_of(CACHE_LINE);
            }
            let panels = tensor.rows.len().div_ceil(layout.width);
            let end = bytes + panels * layout.panel_bytes;
            let strays = vec![OnceLock::new(); if layout.kind == Kind::Compact { panels } else { 0 }];
            let tensor = tensor.clone();
            let part =
                Part { tensor, encoding, layout, kernel, bytes: bytes..end, input, first_task: fill_tasks, strays };
            fill_tasks += part.outputs().div_ceil(part.outputs_per_task());
            bytes = end.next_multiple_of(CACHE_LINE);
            parts.push(part);
        }
        // An odd number of lines, so that the rows of a tile fall into different sets of the cache.
        let input_bytes = input_bytes | CACHE_LINE;
        let parts_per_matrix = parts.len() / weight.matrices;
        Ok(Self { level, memory: Mapping::huge(bytes)?, parts, parts_per_matrix, inputs, input_bytes, fill_tasks })
    }

    /// How many calls of [`Self::fill`] load the weight. They follow the order of its memory.
    pub fn fill_tasks(&self) -> usize {
        self.fill_tasks
    }

    /// Reads one slab and packs it.
    ///
    /// # Safety
    /// Nothing runs on this matrix meanwhile but `fill` with other tasks.
    pub unsafe fn fill(&self, task: usize, source: &dyn WeightSource) -> Result<()> {
        assert!(task < self.fill_tasks);
        let part = &self.parts[self.parts.partition_point(|part| part.first_task <= task) - 1];
        let layout = &part.layout;
        let outputs = part.outputs_per_task();
        let first = (task - part.first_task) * outputs;
        let slab = part.tensor.read(source, first..part.outputs().min(first + outputs))?;
        if slab.encoding != part.encoding || slab.columns != layout.columns {
            return Err(Error::Checkpoint(format!("{} changed while it was being read", part.tensor.name)));
        }
        for row in (0..slab.rows).step_by(layout.width) {
            let index = (first + row) / layout.width;
            let start = part.bytes.start + index * layout.panel_bytes;
            // SAFETY: the panel lies within the part, and belongs to this task alone.
            let panel = unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().add(start), layout.panel_bytes) };
            let rows = row..slab.rows.min(row + layout.width);
            if layout.kind == Kind::Compact {
                part.strays[index].get_or_init(|| layout.pack_compact(&slab, rows, panel));
            } else {
                layout.pack(&slab, rows, panel);
            }
        }
        Ok(())
    }

    /// The weights of one output of the first part: a token's embedding.
    pub fn row(&self, row: usize, out: &mut [f32]) {
        let part @ Part { layout, bytes, .. } = &self.parts[0];
        let index = row / layout.width;
        let panel = &self.memory.bytes()[bytes.clone()][index * layout.panel_bytes..];
        if layout.kind == Kind::Compact {
            layout.unpack_compact(panel, part.strays(index), row % layout.width, out);
        } else {
            layout.unpack(panel, row % layout.width, out);
        }
    }

    /// The packed bytes of one matrix.
    pub fn bytes(&self, matrix: usize) -> &[u8] {
        let first = self.part(matrix, 0);
        let last = self.part(matrix, self.parts_per_matrix - 1);
        &self.memory.bytes()[first.bytes.start..last.bytes.end]
    }

    /// The size of one prepared row of input, a multiple of 64.
    pub fn input_bytes(&self) -> usize {
        self.input_bytes
    }

    /// How each part was encoded in the checkpoint.
    pub fn encodings(&self) -> impl Iterator<Item = Encoding> {
        self.parts.iter().map(|part| part.encoding)
    }

    /// Turns one row of input into the [`Self::input_bytes`] that every part of every matrix multiplies by.
    pub fn prepare(&self, x: &[f32], prepared: &mut [u8]) {
        for (layout, at) in &self.inputs {
            layout.prepare(self.level, x, &mut prepared[*at..][..layout.input_bytes()]);
        }
    }

    /// Outputs in a panel. A part's last panel may have fewer.
    pub fn panel_width(&self) -> usize {
        self.parts[0].layout.width
    }

    /// Parts of each matrix.
    pub fn parts(&self) -> usize {
        self.parts_per_matrix
    }

    /// Outputs of a part.
    pub fn outputs(&self, part: usize) -> usize {
        self.part(0, part).outputs()
    }

    /// Panels of a part.
    pub fn panels(&self, part: usize) -> usize {
        self.outputs(part).div_ceil(self.panel_width())
    }

    fn part(&self, matrix: usize, part: usize) -> &Part {
        &self.parts[matrix * self.parts_per_matrix..][..self.parts_per_matrix][part]
    }
}
