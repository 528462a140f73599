//! The device memory that depends on the pool's size: the KV cache, the rope tables and a step's inputs.
//!
//! All of it has fixed addresses, so a graph finds each step's inputs where it found the last one's. The blocks after
//! the pool belong to padding: every padding row writes a slot of its own there, and reads no other block.

use std::sync::Arc;

use super::batch::Batch;
use super::cann::operators::Embedding;
use super::cann::{ALIGNMENT, Buffer, Context, DataType, GUARD_BYTES, Queue, Tensor};
use super::model::Model;
use super::weights::{Constant, Uploader, narrow};
use crate::{Error, Result, Step};

/// The caches and the inputs.
pub struct Cache {
    /// Keys and values by layer, as `[blocks, block size, heads * head size]`. ATB stores each block as NZ.
    layers: Vec<[Constant; 2]>,
    /// Cosines and sines by position, and room for those of a step's rows.
    angles: Vec<(Constant, Constant)>,
    inputs: Buffer,
    layout: Layout,
    blocks: usize,
    block_size: usize,
    /// The longest sequence, padding included.
    pub max_length: usize,
}

/// The vectors of a step's inputs, each with room for an `i32` per row.
#[derive(Clone, Copy)]
pub enum Input {
    /// Each row's position.
    Positions,
    /// Each row's slot in the cache.
    Slots,
    /// The rows that need logits.
    Outputs,
    /// Each sequence's length.
    Contexts,
    /// Each row's token as a row of one of the [windows](super::needs::Needs::windows).
    Tokens(usize),
}

/// Where the inputs stand, the same in pinned and in device memory: the vectors, then the block tables.
struct Layout {
    vector_bytes: usize,
    vectors: usize,
    sequences: usize,
    table_width: usize,
}

impl Layout {
    fn start(&self, input: Input) -> usize {
        let index = match input {
            Input::Positions => 0,
            Input::Slots => 1,
            Input::Outputs => 2,
            Input::Contexts => 3,
            Input::Tokens(window) => 4 + window,
        };
        index * self.vector_bytes
    }

    fn table_start(&self, sequence: usize) -> usize {
        self.vectors * self.vector_bytes + sequence * self.table_width * size_of::<i32>()
    }
}

impl Cache {
    /// Blocks that padding needs, as a step may be all padding.
    pub fn padding_blocks(model: &Model) -> usize {
        model.program.max_extent.rows.div_ceil(model.block_size)
    }

    /// Allocates everything for a pool of `blocks`.
    pub fn new(model: &Model, uploader: &mut Uploader, blocks: usize, max_length: usize) -> Result<Self> {
        let context = &uploader.context();
        let (geometry, rows, block_size) = (&model.program.geometry, model.program.max_extent.rows, model.block_size);
        let max_length = max_length.max(rows);
        let dims = [blocks + Self::padding_blocks(model), block_size, geometry.kv_heads * geometry.head_dim];
        if dims[0].saturating_mul(block_size) > i32::MAX as usize {
            return Err(Error::Unsupported(format!(
                "an NPU cannot address {blocks} blocks: ask for a smaller KV cache"
            )));
        }
        // Kernels load whole blocks and mask afterwards, which would not stop a NaN that was left in memory.
        let zeroed = |_| uploader.zeros(model.float(), &dims, "the KV cache");
        let layers = (0..if model.needs.attends { geometry.layers } else { 0 })
            .map(|layer| Ok([zeroed(layer)?, zeroed(layer)?]))
            .collect::<Result<_>>()?;

        let layout = Layout {
            vector_bytes: (rows * size_of::<i32>() + GUARD_BYTES).next_multiple_of(ALIGNMENT),
            vectors: 4 + model.needs.windows.len(),
            sequences: rows.min(model.family.max_sequences),
            // Whole units of 64 bytes, so that a call can start at any sequence.
            table_width: max_length.div_ceil(block_size).next_multiple_of(16),
        };
        let inputs = Buffer::new(context, layout.table_start(layout.sequences), "the block tables")?;
        let angles = if model.needs.rotates { angle_tables(model, context, uploader, max_length)? } else { Vec::new() };
        Ok(Self { layers, angles, inputs, layout, blocks, block_size, max_length })
    }

    /// The keys and the values of a layer.
    pub fn layer(&self, layer: usize) -> [Tensor; 2] {
        self.layers[layer].each_ref().map(|cache| cache.tensor)
    }

    /// The first `length` numbers of an input.
    pub fn input(&self, input: Input, length: usize) -> Tensor {
        Tensor::new(self.inputs.address() + self.layout.start(input), DataType::I32, &[length])
    }

    /// The block tables of a batch.
    pub fn tables(&self, batch: &Batch) -> Tensor {
        let start = self.inputs.address() + self.layout.table_start(0);
        Tensor::new(start, DataType::I32, &[batch.sequences(), self.layout.table_width])
    }

    /// The cosines and the sines of a step's rows, once [`Self::look_up_angles`] has run.
    pub fn angles(&self, rows: usize) -> [Tensor; 2] {
        [0, 1].map(|which| self.angles[which].1.tensor.narrowed(0, 0..rows))
    }

    /// Queues the look-up that all layers' rotations share.
    pub fn look_up_angles(&self, queue: &mut Queue, rows: usize) -> Result<()> {
        self.angles.iter().filter(|_| rows > 0).try_for_each(|(table, step)| {
            let indices = self.input(Input::Positions, rows);
            queue.launch(Embedding { weight: table.tensor, indices, out: step.tensor.narrowed(0, 0..rows) })
        })
    }

    /// Where the inputs go.
    pub fn inputs(&self) -> &Buffer {
        &self.inputs
    }

    /// Writes a step's inputs into `host`, and returns the part of it that the device needs.
    pub fn write_inputs<'a>(&self, model: &Model, step: &Step, batch: &Batch, host: &'a mut [u8]) -> Result<&'a [u8]> {
        let (layout, rows) = (&self.layout, batch.shape.rows);
        let longest = batch.contexts.iter().max().map_or(0, |&length| length as usize);
        if batch.sequences() > layout.sequences || longest > self.max_length {
            let (sequences, limit) = (batch.sequences(), layout.sequences);
            return Err(Error::Fault(format!(
                "a step has {sequences} sequences of up to {longest} tokens, above the {limit} of {} that were planned",
                self.max_length
            )));
        }
        let padding_slots = self.blocks * self.block_size..;
        put(host, layout.start(Input::Positions), batch.positions());
        put(host, layout.start(Input::Slots), step.slots(self.block_size).chain(padding_slots).take(rows));
        let outputs = step.spans.iter().flat_map(|span| span.output_rows());
        put(host, layout.start(Input::Outputs), outputs.chain(std::iter::repeat(0)).take(rows));
        put(host, layout.start(Input::Contexts), batch.contexts.iter().map(|&length| length as usize));
        for (index, window) in model.needs.windows.iter().enumerate() {
            // The row after a table's last is zeros, and stands for the tokens of other ranks.
            let row = |token: usize| if window.contains(&token) { token - window.start } else { window.len() };
            let tokens = step.tokens.iter().copied().chain(std::iter::repeat(0)).take(rows);
            put(host, layout.start(Input::Tokens(index)), tokens.map(|token| row(token as usize)));
        }
        for (sequence, &length) in batch.contexts.iter().enumerate() {
            let (start, used) = (layout.table_start(sequence), (length as usize).div_ceil(self.block_size));
            match step.spans.get(sequence) {
                Some(span) => put(host, start, step.table(span)[..used].iter().map(|block| block.index())),
                None => put(host, start, self.blocks..self.blocks + used),
            }
        }
        Ok(&host[..layout.table_start(batch.sequences())])
    }
}

fn put(host: &mut [u8], start: usize, numbers: impl Iterator<Item = usize>) {
    for (number, place) in numbers.zip(host[start..].as_chunks_mut().0) {
        *place = (number as i32).to_le_bytes();
    }
}

/// The operator wants rows as wide as a head, with the angles twice.
fn angle_tables(
    model: &Model,
    context: &Arc<Context>,
    uploader: &mut Uploader,
    positions: usize,
) -> Result<Vec<(Constant, Constant)>> {
    let (geometry, rows) = (&model.program.geometry, model.program.max_extent.rows);
    let mut tables = [Vec::new(), Vec::new()];
    for position in 0..positions {
        let (cos, sin): (Vec<f32>, Vec<f32>) = geometry.rope.at(position).unzip();
        for (table, half) in tables.iter_mut().zip([cos, sin]) {
            table.extend(narrow(&half, model.dtype).repeat(2));
        }
    }
    let tables = tables.iter().map(|table| {
        let table = uploader.constant(model.float(), &[positions, geometry.head_dim], table, "the rope table")?;
        Ok((table, Constant::new(context, model.float(), &[rows, geometry.head_dim], "a step's angles")?))
    });
    tables.collect()
}
