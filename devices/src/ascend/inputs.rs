//! A step's inputs on the device. They have fixed addresses, so a graph finds them where it found the last step's.

use std::sync::Arc;

use super::batch::Batch;
use super::cann::{ALIGNMENT, Buffer, Context, DataType, GUARD_BYTES, Tensor};
use super::model::Model;
use crate::{Error, Result, Step};

/// The vectors, and then the block tables. They stand at the same offsets in pinned and in device memory.
pub struct Inputs {
    buffer: Buffer,
    vector_bytes: usize,
    vectors: usize,
    sequences: usize,
    table_width: usize,
    /// The size of the pool, after which padding has its blocks.
    blocks: usize,
    block_size: usize,
    /// The longest sequence, padding included.
    pub max_length: usize,
}

/// The vectors of a step's inputs, each with room for an `i32` per row.
#[derive(Clone, Copy)]
pub enum Vector {
    /// Each row's position.
    Positions,
    /// Each row's slot in the cache.
    Slots,
    /// The rows that need results.
    Outputs,
    /// Each sequence's length.
    Contexts,
    /// Each row's token as a row of one of the [windows](super::needs::Needs::windows).
    Tokens(usize),
}

impl Inputs {
    /// Allocates for a pool of `blocks`, and sequences of up to `max_length` tokens.
    pub fn new(context: &Arc<Context>, model: &Model, blocks: usize, max_length: usize) -> Result<Self> {
        let rows = model.program.max_extent.rows;
        let block_size = model.block_size;
        let max_length = max_length.max(rows);
        let vector_bytes = (rows * size_of::<i32>() + GUARD_BYTES).next_multiple_of(ALIGNMENT);
        let vectors = 4 + model.needs.windows.len();
        let sequences = rows.min(model.family.max_sequences);
        // Whole units of 64 bytes, so that a call can start at any sequence.
        let table_width = max_length.div_ceil(block_size).next_multiple_of(16);
        let bytes = vectors * vector_bytes + sequences * table_width * size_of::<i32>();
        let buffer = Buffer::new(context, bytes, "the block tables")?;
        Ok(Self { buffer, vector_bytes, vectors, sequences, table_width, blocks, block_size, max_length })
    }

    /// The first `length` numbers of a vector.
    pub fn vector(&self, vector: Vector, length: usize) -> Tensor {
        Tensor::new(self.buffer.address() + self.vector_start(vector), DataType::I32, &[length])
    }

    /// The block tables of a batch.
    pub fn tables(&self, batch: &Batch) -> Tensor {
        let start = self.buffer.address() + self.table_start(0);
        Tensor::new(start, DataType::I32, &[batch.sequences(), self.table_width])
    }

    /// Where the inputs go.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Writes a step's inputs into `host`, and returns the part of it that the device needs.
    pub fn write<'a>(&self, model: &Model, step: &Step, batch: &Batch, host: &'a mut [u8]) -> Result<&'a [u8]> {
        let rows = batch.shape.rows;
        let longest = batch.contexts.iter().max().map_or(0, |&length| length as usize);
        if batch.sequences() > self.sequences || longest > self.max_length {
            let sequences = batch.sequences();
            let limit = self.sequences;
            return Err(Error::Fault(format!(
                "a step has {sequences} sequences of up to {longest} tokens, above the {limit} of {} that were planned",
                self.max_length
            )));
        }
        let padding_slots = self.blocks * self.block_size..;
        put(host, self.vector_start(Vector::Positions), batch.positions());
        put(host, self.vector_start(Vector::Slots), step.slots(self.block_size).chain(padding_slots).take(rows));
        let outputs = step.spans.iter().flat_map(|span| span.output_rows());
        put(host, self.vector_start(Vector::Outputs), outputs.chain(std::iter::repeat(0)).take(rows));
        put(host, self.vector_start(Vector::Contexts), batch.contexts.iter().map(|&length| length as usize));
        for (index, window) in model.needs.windows.iter().enumerate() {
            // The row after a table's last is zeros, and stands for the tokens of other ranks.
            let row = |token: usize| if window.contains(&token) { token - window.start } else { window.len() };
            let tokens = step.tokens.iter().copied().chain(std::iter::repeat(0)).take(rows);
            put(host, self.vector_start(Vector::Tokens(index)), tokens.map(|token| row(token as usize)));
        }
        for (sequence, &length) in batch.contexts.iter().enumerate() {
            let start = self.table_start(sequence);
            let used = (length as usize).div_ceil(self.block_size);
            match step.spans.get(sequence) {
                Some(span) => put(host, start, step.table(span)[..used].iter().map(|block| block.index())),
                None => put(host, start, self.blocks..self.blocks + used),
            }
        }
        Ok(&host[..self.table_start(batch.sequences())])
    }

    fn vector_start(&self, vector: Vector) -> usize {
        let index = match vector {
            Vector::Positions => 0,
            Vector::Slots => 1,
            Vector::Outputs => 2,
            Vector::Contexts => 3,
            Vector::Tokens(window) => 4 + window,
        };
        index * self.vector_bytes
    }

    fn table_start(&self, sequence: usize) -> usize {
        self.vectors * self.vector_bytes + sequence * self.table_width * size_of::<i32>()
    }
}

fn put(host: &mut [u8], start: usize, numbers: impl Iterator<Item = usize>) {
    for (number, place) in numbers.zip(host[start..].as_chunks_mut().0) {
        *place = (number as i32).to_le_bytes();
    }
}
