//! The lists of numbers by which a step tells the operators which rows and slots to take. All go up in one copy.

use std::ops::Range;

use crate::ascend::cann::{Address, DataType, Tensor};

/// Lists start at multiples of 64 bytes.
pub const LIST_ALIGNMENT: usize = 16;

/// All lists of a step, end to end.
#[derive(Debug, Default)]
pub struct Lists(Vec<u32>);

/// One of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct List {
    start: usize,
    pub len: usize,
}

/// Some rows of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pick {
    /// Consecutive ones, which need no copy.
    Run(Range<usize>),
    Listed(List),
}

impl Lists {
    pub fn indices(&mut self, indices: impl IntoIterator<Item = usize>) -> List {
        self.push(indices.into_iter().map(|index| index as u32))
    }

    pub fn floats(&mut self, floats: impl IntoIterator<Item = f32>) -> List {
        self.push(floats.into_iter().map(f32::to_bits))
    }

    /// `rows` is not empty.
    pub fn pick(&mut self, rows: Vec<usize>) -> Pick {
        let run = rows[0]..rows[0] + rows.len();
        if run.clone().eq(rows.iter().copied()) { Pick::Run(run) } else { Pick::Listed(self.indices(rows)) }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// Fills `host`, which has [`Self::bytes`].
    pub fn write(&self, host: &mut [u8]) {
        for (place, number) in host.as_chunks_mut().0.iter_mut().zip(&self.0) {
            *place = number.to_le_bytes();
        }
    }

    fn push(&mut self, numbers: impl Iterator<Item = u32>) -> List {
        let start = self.0.len().next_multiple_of(LIST_ALIGNMENT);
        self.0.resize(start, 0);
        self.0.extend(numbers);
        List { start, len: self.0.len() - start }
    }
}

impl List {
    /// One that has only a length, to measure scratch with.
    pub fn of_length(len: usize) -> Self {
        Self { start: 0, len }
    }

    /// The list on a device that has all lists at `lists`.
    pub fn at(self, lists: Address, dtype: DataType) -> Tensor {
        Tensor::new(lists + self.start * size_of::<u32>(), dtype, &[self.len])
    }
}
