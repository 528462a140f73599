//! The blocks of numbers that sampling moves between the host and the device, each in one copy.
//!
//! A block's fields stand at the same offsets on both sides. They depend on the number of rows, so a small slice moves
//! few bytes.

use crate::ascend::cann::{Address, DataType, Tensor};

/// A tensor within a block.
#[derive(Clone, Copy)]
pub struct Field {
    /// On the device.
    pub tensor: Tensor,
    offset: usize,
}

impl Field {
    /// Fills it in the host's copy of its block.
    pub fn write<const N: usize>(&self, block: &mut [u8], numbers: impl IntoIterator<Item = [u8; N]>) {
        let places = block[self.offset..][..self.tensor.bytes()].as_chunks_mut().0;
        for (place, number) in places.iter_mut().zip(numbers) {
            *place = number;
        }
    }

    /// One of its rows in the host's copy of its block.
    pub fn row<'a>(&self, block: &'a [u8], row: usize) -> &'a [[u8; 4]] {
        let width = self.tensor.size(1);
        &block[self.offset..].as_chunks().0[row * width..][..width]
    }
}

/// Lays fields out one after another.
struct Block {
    start: Address,
    bytes: usize,
}

impl Block {
    fn at(start: Address) -> Self {
        Self { start, bytes: 0 }
    }

    fn field(&mut self, dtype: DataType, dims: &[usize]) -> Field {
        let field = Field { tensor: Tensor::new(self.start + self.bytes, dtype, dims), offset: self.bytes };
        // The least spacing that CANN allows within an allocation.
        self.bytes += (field.tensor.bytes().next_multiple_of(32) + 32).next_multiple_of(64);
        field
    }
}

/// How the rows of a slice are sampled.
pub struct Controls {
    /// Each row's place among the step's logits.
    pub sources: Field,
    /// Where each row starts among the slice's ranked logits, laid end to end.
    pub ranked_starts: Field,
    /// Where it starts among whole rows.
    pub whole_starts: Field,
    /// The place of its last ranked logit that top-k keeps, ties aside.
    pub last_kept: Field,
    /// One over the temperature.
    pub scale: Field,
    pub min_p: Field,
    /// One less top-p.
    pub beyond_top_p: Field,
    /// The random number, and one less that. Each is exact where it is small.
    pub chance: Field,
    pub counter_chance: Field,
    /// For each place at which a token is kept: whether the slice draws that token, and in which row.
    pub draws: Field,
    pub drawn_in: Field,
    pub bytes: usize,
}

impl Controls {
    pub fn new(start: Address, rows: usize, places: usize) -> Self {
        let mut block = Block::at(start);
        let [sources, ranked_starts, whole_starts, last_kept] =
            [(); 4].map(|()| block.field(DataType::I32, &[rows, 1]));
        let [scale, min_p, beyond_top_p, chance, counter_chance] =
            [(); 5].map(|()| block.field(DataType::F32, &[rows, 1]));
        Self {
            sources,
            ranked_starts,
            whole_starts,
            last_kept,
            scale,
            min_p,
            beyond_top_p,
            chance,
            counter_chance,
            draws: block.field(DataType::Bool, &[places]),
            drawn_in: block.field(DataType::I32, &[places]),
            bytes: block.bytes,
        }
    }
}

/// A list of [`Edit`](crate::sampling::Edit)s, to any rows of a slice.
pub struct Edits {
    /// Among the slice's logits, laid end to end.
    pub places: Field,
    pub bias: Field,
    pub repetition: Field,
    /// Minus the penalty.
    pub offset: Field,
    pub bytes: usize,
}

impl Edits {
    pub fn new(start: Address, length: usize) -> Self {
        let mut block = Block::at(start);
        let places = block.field(DataType::I32, &[length]);
        let [bias, repetition, offset] = [(); 3].map(|()| block.field(DataType::F32, &[length]));
        Self { places, bias, repetition, offset, bytes: block.bytes }
    }
}

/// What comes of each row of a slice.
pub struct Results {
    /// The sum of its raw logits, which is finite if they all are.
    pub checksum: Field,
    /// Its largest logit after all changes: minus infinity if no token is allowed.
    pub peak: Field,
    /// The probability of its last ranked token, which is zero unless the filters reach that far.
    pub last_weight: Field,
    pub token: Field,
    /// The size of the fields so far, which are all that a slice without log-probabilities fills.
    pub unscored_bytes: usize,
    /// The token's log-probability, and how many tokens have a higher one.
    pub logprob: Field,
    pub likelier: Field,
    /// The likeliest tokens, and their log-probabilities.
    pub top_tokens: Field,
    pub top_logprobs: Field,
    pub bytes: usize,
}

impl Results {
    pub fn new(start: Address, rows: usize, listed: usize) -> Self {
        let mut block = Block::at(start);
        Self {
            checksum: block.field(DataType::F32, &[rows, 1]),
            peak: block.field(DataType::F32, &[rows, 1]),
            last_weight: block.field(DataType::F32, &[rows, 1]),
            token: block.field(DataType::I32, &[rows, 1]),
            unscored_bytes: block.bytes,
            logprob: block.field(DataType::F32, &[rows, 1]),
            likelier: block.field(DataType::I32, &[rows, 1]),
            top_tokens: block.field(DataType::I32, &[rows, listed]),
            top_logprobs: block.field(DataType::F32, &[rows, listed]),
            bytes: block.bytes,
        }
    }
}
