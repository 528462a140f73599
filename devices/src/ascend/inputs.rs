//! A step's inputs on the device. They have fixed addresses, so a graph finds them where it found the last step's.

use super::batch::Batch;
use super::cann::{ALIGNMENT, Address, DataType, GUARD_BYTES, Pinned, Stream, Tensor};
use super::model::Model;
use super::weights::{Constant, Uploader};
use crate::{CacheSize, Error, Rank, Result, SamplerId, Step};

/// The most guesses that the device keeps for a sequence.
pub const MOST_GUESSES: usize = 16;

/// The vectors, and then the block tables. They stand at the same offsets in pinned and in device memory.
pub struct Inputs {
    buffer: Constant,
    vector_bytes: usize,
    /// How many vectors' room [`Vector::Latest`] takes.
    written_vectors: usize,
    samplers: usize,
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
    /// The tokens that the device writes itself, by their [`Source`]. A step's upload starts after them.
    Latest,
    /// Each row's token, as far as the host knows it.
    Tokens,
    /// Each row's place among the [`sources`](Inputs::sources).
    Sources,
    /// Each row's position, as the rope counts time.
    Positions,
    /// Each row's slot in the cache.
    Slots,
    /// The rows that need results.
    Outputs,
    /// Each sequence's length.
    Contexts,
}

const VECTORS: usize = Vector::Contexts as usize + 1;

/// A token that only the device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A sampler's latest.
    Latest(SamplerId),
    /// With a drafter: the one that was drawn from this output row of the latest step.
    Drawn(usize),
    /// With a drafter: its guess for that place in a draft, from this output row of its pass.
    Guess { depth: usize, output: usize },
}

/// The room that the sampled tokens take if there is a drafter, whose guesses come after them.
const SAMPLED_VECTORS: usize = 2;

impl Inputs {
    /// Allocates for pools of that size.
    pub fn new(model: &Model, uploader: &Uploader, size: CacheSize, rank: Rank) -> Result<Self> {
        let rows = model.program.max_extent.rows;
        let block_size = model.cut.block_size;
        let max_length = size.max_length.max(rows);
        let vector_bytes = (rows * size_of::<i32>() + GUARD_BYTES).next_multiple_of(ALIGNMENT);
        let sequences = rows.min(model.family.max_sequences);
        // Whole units of 64 bytes, so that a call can start at any sequence.
        let table_width = max_length.div_ceil(block_size).next_multiple_of(16);
        let written_vectors = if model.program.drafter.is_some() { SAMPLED_VECTORS + MOST_GUESSES } else { 1 };
        let numbers = (written_vectors - 1 + VECTORS) * vector_bytes / size_of::<i32>() + sequences * table_width;
        Ok(Self {
            buffer: uploader.zeros(DataType::I32, &[numbers], "the block tables")?,
            vector_bytes,
            written_vectors,
            samplers: model.program.max_spans,
            follows: model.keeps_tokens() && rank.shard > 0,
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

    /// Where a token stands among the [`Self::sources`].
    pub fn place(&self, source: Source) -> usize {
        match source {
            Source::Latest(sampler) => sampler.index(),
            Source::Drawn(output) => self.samplers + output,
            Source::Guess { depth, output } => {
                (SAMPLED_VECTORS + depth) * self.vector_bytes / size_of::<i32>() + output
            }
        }
    }

    /// So many guesses, from the first at that depth on.
    pub fn guesses(&self, depth: usize, count: usize) -> Tensor {
        let first = self.place(Source::Guess { depth, output: 0 });
        self.sources().narrowed(0, first..first + count)
    }

    /// The block tables of a batch.
    pub fn tables(&self, batch: &Batch) -> Tensor {
        Tensor::new(self.address() + self.table_start(0), DataType::I32, &[batch.sequences(), self.table_width])
    }

    /// The size of the host's copy.
    pub fn bytes(&self) -> usize {
        self.buffer.tensor.bytes()
    }

    /// The size of the part of it that a batch needs.
    pub fn bytes_of(&self, batch: &Batch) -> usize {
        self.table_start(batch.sequences())
    }

    /// Queues the copy of a step's inputs, by way of `host`. The first rows may have `sources` other than the step.
    ///
    /// # Safety
    /// `host` must be left alone until the stream has passed the copy.
    pub unsafe fn upload(
        &self,
        model: &Model,
        step: &Step,
        sources: &[Option<Source>],
        batch: &Batch,
        host: &mut Pinned,
        stream: &Stream,
    ) -> Result<()> {
        let start = self.vector_start(Vector::Tokens);
        self.write(step, batch, host.bytes_mut())?;
        self.write_tokens(model, step, sources, batch.shape.rows, host.bytes_mut());
        // SAFETY: the caller's promise.
        unsafe { stream.upload(&host.bytes()[start..self.bytes_of(batch)], self.address() + start) }
    }

    fn address(&self) -> Address {
        self.buffer.tensor.address
    }

    /// Writes all of a step's inputs but its tokens into `host`.
    fn write(&self, step: &Step, batch: &Batch, host: &mut [u8]) -> Result<()> {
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
        let times = step.coordinates().map(|[time, ..]| time);
        put(host, self.vector_start(Vector::Positions), times.chain(batch.positions().skip(step.tokens.len())));
        put(host, self.vector_start(Vector::Slots), step.slots(self.block_size).chain(padding_slots).take(rows));
        let outputs = step.spans.iter().flat_map(|span| span.output_rows());
        put(host, self.vector_start(Vector::Outputs), outputs.chain(std::iter::repeat(0)).take(rows));
        put(host, self.vector_start(Vector::Contexts), batch.contexts.iter().map(|&length| length as usize));
        for (sequence, &length) in batch.contexts.iter().enumerate() {
            let start = self.table_start(sequence);
            let used = (length as usize).div_ceil(self.block_size);
            match step.spans.get(sequence) {
                Some(span) => put(host, start, step.table(span)[..used].iter().map(|block| block.index())),
                None => put(host, start, self.blocks..self.blocks + used),
            }
        }
        Ok(())
    }

    fn write_tokens(&self, model: &Model, step: &Step, sources: &[Option<Source>], rows: usize, host: &mut [u8]) {
        let known = if self.follows { &[][..] } else { &step.tokens };
        let tokens = known.iter().map(|&token| model.needs.tokens.min(token as usize));
        put(host, self.vector_start(Vector::Tokens), tokens.chain(std::iter::repeat(0)).take(rows));

        let start = self.vector_start(Vector::Sources);
        put(host, start, (self.vector_start(Vector::Tokens) / size_of::<i32>()..).take(rows));
        let pending = step.spans.iter().filter(|span| span.pending);
        let pending = pending.map(|span| (span.rows.start, Source::Latest(span.sampling.sampler)));
        let given = sources.iter().enumerate().filter_map(|(row, &source)| Some((row, source?)));
        for (row, source) in pending.chain(given) {
            put(host, start + row * size_of::<i32>(), std::iter::once(self.place(source)));
        }
    }

    fn vector_start(&self, vector: Vector) -> usize {
        match vector as usize {
            0 => 0,
            index => (self.written_vectors - 1 + index) * self.vector_bytes,
        }
    }

    fn table_start(&self, sequence: usize) -> usize {
        (self.written_vectors - 1 + VECTORS) * self.vector_bytes + sequence * self.table_width * size_of::<i32>()
    }
}

/// Writes `numbers` as `i32` from the byte at `start` on.
pub fn put(host: &mut [u8], start: usize, numbers: impl Iterator<Item = usize>) {
    for (number, place) in numbers.zip(host[start..].as_chunks_mut().0) {
        *place = (number as i32).to_le_bytes();
    }
}
