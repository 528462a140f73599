//! The small numbers of a quantised tensor, however a format packs them, read as a byte each.

use std::ops::Range;

use super::matrix::Matrix;
use crate::Result;
use crate::gguf::DOUBLED_FP4;

pub(super) enum Codes {
    /// Stored as they are read.
    Bytes(Matrix),
    /// Unsigned fields of 32-bit words. They are read as signed, less half their range.
    Packed(Matrix, Packing),
    /// Signed halves of bytes: an even row in the low halves, and the next row in the high ones.
    RowPairs(Matrix),
    /// FP4 (e2m1), with an even column in the low half of each byte. Twice its value is a whole number of 5 bits.
    DoubledFp4(Matrix),
    /// Floats that are whole numbers.
    Floats(Matrix),
}

#[derive(Clone, Copy)]
pub(super) struct Packing {
    /// 4 or 8.
    pub bits: u8,
    pub along: Axis,
    /// A word holds its even numbers first, then its odd ones.
    pub interleaved: bool,
    /// What the format subtracted from each number before packing it.
    pub less: u8,
}

/// The direction, as the numbers are read, in which neighbours share a word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Axis {
    Outputs,
    Inputs,
}

impl Codes {
    pub fn matrix(&self) -> &Matrix {
        let (Codes::Bytes(matrix)
        | Codes::Packed(matrix, _)
        | Codes::RowPairs(matrix)
        | Codes::DoubledFp4(matrix)
        | Codes::Floats(matrix)) = self;
        matrix
    }

    pub fn read(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<u8>> {
        let (word_rows, word_columns) = self.covering(rows, columns);
        if rows.is_empty() || columns.is_empty() {
            return Ok(Vec::new());
        }
        let bytes = || self.matrix().read(&word_rows, &word_columns);
        let (bytes, packing) = match self {
            Codes::Bytes(_) => return bytes(),
            Codes::RowPairs(_) => return Ok(from_row_pairs(&bytes()?, rows, columns.len())),
            Codes::DoubledFp4(_) => return Ok(doubled_fp4(&bytes()?, word_columns.len(), columns)),
            Codes::Floats(matrix) => return whole_numbers(matrix, rows, columns),
            Codes::Packed(_, packing) => (bytes()?, packing),
        };
        let per_word = packing.per_word();
        let mut codes = Vec::with_capacity(rows.len() * columns.len());
        let mut word_rows = bytes.chunks_exact(4 * word_columns.len());
        match packing.along {
            Axis::Outputs => {
                let mut words = word_rows.next();
                for row in rows.clone() {
                    let shift = packing.shift(row % per_word);
                    let fields = words.unwrap_or_default().as_chunks().0.iter();
                    codes.extend(fields.map(|&word| (u32::from_le_bytes(word) >> shift) as u8));
                    if (row + 1) % per_word == 0 {
                        words = word_rows.next();
                    }
                }
            }
            // No format interleaves along the inputs, and words are little-endian, so the bytes are in order.
            Axis::Inputs => {
                let mut halves = Vec::new();
                for mut fields in word_rows {
                    if packing.bits == 4 {
                        halves.clear();
                        halves.extend(fields.iter().map(|&byte| [byte, byte >> 4]));
                        fields = halves.as_flattened();
                    }
                    codes.extend_from_slice(&fields[columns.start % per_word..][..columns.len()]);
                }
            }
        }
        let mask = u8::MAX >> (8 - packing.bits);
        let half = 1 << (packing.bits - 1);
        let less = packing.less;
        for code in &mut codes {
            *code = (code.wrapping_add(less) & mask).wrapping_sub(half);
        }
        Ok(codes)
    }

    pub fn page_in(&self, rows: &Range<usize>, columns: &Range<usize>) {
        let (rows, columns) = self.covering(rows, columns);
        self.matrix().page_in(&rows, &columns);
    }

    /// The rectangle of the matrix that holds a rectangle of numbers.
    fn covering(&self, rows: &Range<usize>, columns: &Range<usize>) -> (Range<usize>, Range<usize>) {
        let packing = match self {
            Codes::Bytes(_) | Codes::Floats(_) => return (rows.clone(), columns.clone()),
            Codes::RowPairs(_) => return (rows.start / 2..rows.end.div_ceil(2), columns.clone()),
            Codes::DoubledFp4(_) => return (rows.clone(), columns.start / 2..columns.end.div_ceil(2)),
            Codes::Packed(_, packing) => packing,
        };
        let words =
            |numbers: &Range<usize>| numbers.start / packing.per_word()..numbers.end.div_ceil(packing.per_word());
        match packing.along {
            Axis::Outputs => (words(rows), columns.clone()),
            Axis::Inputs => (rows.clone(), words(columns)),
        }
    }
}

/// `pairs` begins with the pair that holds the first of `rows`.
fn from_row_pairs(pairs: &[u8], rows: &Range<usize>, columns: usize) -> Vec<u8> {
    let mut codes = Vec::with_capacity(rows.len() * columns);
    for row in rows.clone() {
        let pair = &pairs[(row / 2 - rows.start / 2) * columns..][..columns];
        let up = if row % 2 == 0 { 4 } else { 0 };
        codes.extend(pair.iter().map(|byte| ((byte << up).cast_signed() >> 4).cast_unsigned()));
    }
    codes
}

/// Each row of `pairs` has `width` bytes, and begins with the one that holds the first of `columns`.
fn doubled_fp4(pairs: &[u8], width: usize, columns: &Range<usize>) -> Vec<u8> {
    let mut codes = Vec::with_capacity(pairs.len() / width * columns.len());
    for row in pairs.chunks(width) {
        let halves = row.iter().flat_map(|byte| [byte & 0xf, byte >> 4]).skip(columns.start % 2).take(columns.len());
        codes.extend(halves.map(|half| DOUBLED_FP4[usize::from(half)].cast_unsigned()));
    }
    codes
}

fn whole_numbers(matrix: &Matrix, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<u8>> {
    let code = |number: f32| {
        let problem = || matrix.stored.error(format_args!("holds {number}, which is not an integer of 8 bits"));
        (f32::from(number as i8) == number).then_some((number as i8).cast_unsigned()).ok_or_else(problem)
    };
    matrix.numbers(rows, columns)?.into_iter().map(code).collect()
}

impl Packing {
    /// Numbers in their natural order.
    pub fn plain(bits: u8, along: Axis) -> Self {
        Self { bits, along, interleaved: false, less: 0 }
    }

    /// The shape in words of a matrix of numbers.
    pub fn words(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        match self.along {
            Axis::Outputs => [rows.div_ceil(self.per_word()), columns],
            Axis::Inputs => [rows, columns.div_ceil(self.per_word())],
        }
    }

    fn per_word(self) -> usize {
        32 / usize::from(self.bits)
    }

    fn shift(self, index: usize) -> usize {
        let field = if self.interleaved { index / 2 + index % 2 * self.per_word() / 2 } else { index };
        field * usize::from(self.bits)
    }
}
