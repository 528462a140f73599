//! A step's inputs on the device. They have fixed addresses, so a graph finds them where it found the last step's.

use super::batch::Batch;
use super::cann::{ALIGNMENT, Address, DataType, GUARD_BYTES, Pinned, Stream, Tensor};
use super::model::Model;
use super::weights::{Constant, Uploader};
use crate::{CacheSize, Error, Rank, Result, Step};

/// The vectors, and then the block tables. They stand at the same offsets in pinned and in device memory.
pub struct Inputs {
    buffer: Constant,
    vector_bytes: usize,
    /// The rank is given the tokens by the first shard.
    follows: bool,
    sequences: usize,
    table_width: usize,
    /// The size of the pool, after which padding has its blocks.
    pub blocks: usize,
    block_size: usize,
    /// The longest sequence, padding included.
    pub max_length: usize,
}

/// The vectors of a step's inputs, each with room for an `i32` per row.
#[derive(Clone, Copy)]
pub enum Vector {
    /// Each sampler's latest token. Sampling writes it, and a step's upload starts after it.
    Latest,
    /// Each row's token, as far as the host knows it.
    Tokens,
    /// Each row's place among the [`sources`](Inputs::sources).
    Sources,
    /// Each row's position.
    Positions,
    /// Each row's slot in the cache.
    Slots,
    /// The rows that need results.
    Outputs,
    /// Each sequence's length.
    Contexts,
}

const VECTORS: usize = Vector::Contexts as usize + 1;

impl Inputs {
    /// Allocates for pools of that size.
    pub fn new(model: &Model, uploader: &Uploader, size: CacheSize, rank: Rank) -> Result<Self> {
        let rows = model.program.max_extent.rows;
        let block_size = model.block_size;
        let max_length = size.max_length.max(rows);
        let vector_bytes = (rows * size_of::<i32>() + GUARD_BYTES).next_multiple_of(ALIGNMENT);
        let sequences = rows.min(model.family.max_sequences);
        // Whole units of 64 bytes, so that a call can start at any sequence.
        let table_width = max_length.div_ceil(block_size).next_multiple_of(16);
        let numbers = VECTORS * vector_bytes / size_of::<i32>() + sequences * table_width;
        Ok(Self {
            buffer: uploader.zeros(DataType::I32, &[numbers], "the block tables")?,
            vector_bytes,
            follows: model.chained && rank.shard > 0,
            sequences,
            table_width,
            blocks: size.blocks,
            block_size,
            max_length,
        })
    }

    /// The first `length` numbers of a vector.
    pub fn vector(&self, vector: Vector, length: usize) -> Tensor {
        Tensor::new(self.address() + self.vector_start(vector), DataType::I32, &[length])
    }

    /// What a row's token is taken from: [`Vector::Latest`], and then [`Vector::Tokens`].
    pub fn sources(&self) -> Tensor {
        self.vector(Vector::Latest, self.vector_start(Vector::Sources) / size_of::<i32>())
    }

    /// The block tables of a batch.
    pub fn tables(&self, batch: &Batch) -> Tensor {
        Tensor::new(self.address() + self.table_start(0), DataType::I32, &[batch.sequences(), self.table_width])
    }

    /// The size of the host's copy.
    pub fn bytes(&self) -> usize {
        self.buffer.tensor.bytes()
    }

    /// Queues the copy of a step's inputs, by way of `host`.
    ///
    /// # Safety
    /// `host` must be left alone until the stream has passed the copy.
    pub unsafe fn upload(
        &self,
        model: &Model,
        step: &Step,
        batch: &Batch,
        host: &mut Pinned,
        stream: &Stream,
    ) -> Result<()> {
        let start = self.vector_start(Vector::Tokens);
        let written = self.write(model, step, batch, host.bytes_mut())?;
        // SAFETY: the caller's promise.
        unsafe { stream.upload(&written[start..], self.address() + start) }
    }

    fn address(&self) -> Address {
        self.buffer.tensor.address
    }

    /// Writes a step's inputs into `host`, and returns the part of it that the device needs.
    fn write<'a>(&self, model: &Model, step: &Step, batch: &Batch, host: &'a mut [u8]) -> Result<&'a [u8]> {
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
        self.write_tokens(model, step, rows, host);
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

    fn write_tokens(&self, model: &Model, step: &Step, rows: usize, host: &mut [u8]) {
        let known = if self.follows { &[][..] } else { &step.tokens };
        let tokens = known.iter().map(|&token| model.needs.tokens.min(token as usize));
        put(host, self.vector_start(Vector::Tokens), tokens.chain(std::iter::repeat(0)).take(rows));

        let sources = self.vector_start(Vector::Sources);
        put(host, sources, (self.vector_start(Vector::Tokens) / size_of::<i32>()..).take(rows));
        for span in step.spans.iter().filter(|span| span.pending) {
            put(host, sources + span.rows.start * size_of::<i32>(), std::iter::once(span.sampling.sampler.index()));
        }
    }

    fn vector_start(&self, vector: Vector) -> usize {
        vector as usize * self.vector_bytes
    }

    fn table_start(&self, sequence: usize) -> usize {
        VECTORS * self.vector_bytes + sequence * self.table_width * size_of::<i32>()
    }
}

fn put(host: &mut [u8], start: usize, numbers: impl Iterator<Item = usize>) {
    for (number, place) in numbers.zip(host[start..].as_chunks_mut().0) {
        *place = (number as i32).to_le_bytes();
    }
}
