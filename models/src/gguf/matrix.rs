//! Reads rectangles of a stored tensor, in the order of rows and columns that transformers has.
//!
//! A rectangle may start within a block, where ranks share a row. Its groups and runs are then made short enough to
//! start there too, and repeat the block's scales, so that every weight keeps its value.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use jumar_devices::{Blocks, Encoding, Grouping, Slab};

use super::Stored;
use super::places::{Order, Place};
use super::types::{self, Type};
use crate::checkpoint::read_ahead;
use crate::{Error, Result};

/// Shorter groups would spend more bits on scales than on numbers.
const MIN_GROUP: usize = 16;
/// How much is read at once.
const CHUNK_BYTES: usize = 256 << 10;

/// A graph's tensor within a [`Stored`] one, whose type and shape have been checked.
pub(super) struct Matrix {
    stored: Arc<Stored>,
    stored_type: &'static Type,
    shape: [usize; 2],
    /// Among the rows of all the matrices in the stored tensor.
    first_row: usize,
    rows: Order,
    columns: Order,
}

impl Matrix {
    pub fn new(stored: &Arc<Stored>, shape: [usize; 2], place: &Place) -> Result<Self> {
        let type_id = stored.listed.type_id;
        let stored_type = Type::with_id(type_id).ok_or_else(|| stored.error(types::refusal(type_id)))?;
        let height = place.height.unwrap_or(shape[0]);
        let found = &stored.listed.shape;
        let mut expected = [place.matrices, height, shape[1]].map(|size| size as u64).to_vec();
        expected.retain(|&size| size != 1);
        if !found.iter().filter(|&&size| size != 1).eq(&expected) {
            return Err(stored.error(format_args!("has the shape {found:?} where the metadata implies {expected:?}")));
        }
        if !shape[1].is_multiple_of(stored_type.block_columns) {
            return Err(stored.error(format_args!("holds {} where floats are expected", stored_type.name)));
        }
        let first_row = place.matrix * height + place.first_row;
        Ok(Self { stored: stored.clone(), stored_type, shape, first_row, rows: place.rows, columns: place.columns })
    }

    pub fn encoding(&self, columns: &Range<usize>) -> Result<Encoding> {
        let Type { encoding, block_columns, name, .. } = *self.stored_type;
        let grain = power_of_two_in(columns.start | self.columns.grain() | block_columns);
        if !self.stored_type.is_float() && power_of_two_in(grain | columns.end) < MIN_GROUP {
            return Err(self.stored.error(format_args!(
                "holds {name}, which can be cut only at every {MIN_GROUP}th of its {} columns, but the columns \
                 {columns:?} are wanted; use a smaller --tensor-parallel-size, or --enable-expert-parallel if it is an \
                 expert's",
                self.shape[1]
            )));
        }
        Ok(match encoding {
            Encoding::Integer { bits, zero_points, input, .. } => {
                Encoding::Integer { bits, group: Grouping::Columns(grain), zero_points, input }
            }
            Encoding::Blocks(Blocks { levels, group, run }) => {
                Encoding::Blocks(Blocks { levels, group: group.min(grain), run: run.and(Some(grain)) })
            }
            Encoding::Float(_) | Encoding::Fp8 { .. } => encoding,
        })
    }

    pub fn read(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Slab> {
        if rows.end > self.shape[0] || columns.end > self.shape[1] {
            return Err(self.stored.error(format_args!("has no rows {rows:?} and columns {columns:?}")));
        }
        let encoding = self.encoding(columns)?;
        let data = Vec::with_capacity(rows.len() * columns.len() * encoding.bits().div_ceil(8));
        let mut slab = Slab::new(encoding, rows.len(), columns.len(), data);
        let pieces = self.columns.stored(columns);
        let mut bytes = Vec::new();
        for stretch in self.rows.stored(rows) {
            let at_once = CHUNK_BYTES.div_ceil(self.row_bytes());
            for first in stretch.clone().step_by(at_once) {
                self.read_rows(first..stretch.end.min(first + at_once), &mut bytes)?;
                for row in bytes.chunks(self.row_bytes()) {
                    pieces.iter().for_each(|piece| self.append(row, piece, &mut slab));
                }
            }
        }
        if !slab.scales.iter().chain(&slab.offsets).all(|scale| scale.is_finite()) {
            return Err(self.stored.error("holds a scale that is not finite; download the file again"));
        }
        Ok(slab)
    }

    /// Asks the kernel to read ahead the stored rows that hold `rows`.
    pub fn page_in(&self, rows: &Range<usize>) {
        let stretches = self.rows.stored(rows);
        let first = stretches.iter().map(|stretch| stretch.start).min();
        let end = stretches.iter().map(|stretch| stretch.end).max();
        if let (Some(file), Some(first), Some(end)) = (&self.stored.part.file, first, end) {
            read_ahead(file, self.position(first)..self.position(end));
        }
    }

    pub fn error(&self, problem: &str) -> Error {
        self.stored.error(problem)
    }

    /// Appends some `columns` of a stored `row`.
    fn append(&self, row: &[u8], columns: &Range<usize>, slab: &mut Slab) {
        let Type { encoding, block_columns, block_bytes, decode, .. } = *self.stored_type;
        let blocks = columns.start / block_columns..columns.end.div_ceil(block_columns);
        let bytes = &row[blocks.start * block_bytes..blocks.end * block_bytes];
        if slab.encoding == encoding && columns.len() == blocks.len() * block_columns {
            return decode(bytes, slab);
        }

        let mut whole = Slab::new(encoding, 1, blocks.len() * block_columns, Vec::new());
        decode(bytes, &mut whole);
        let skipped = blocks.start * block_columns;
        let wanted = columns.start - skipped..columns.end - skipped;
        let group_of = |encoding: Encoding| encoding.group_columns(block_columns).expect("it is quantised");
        for column in wanted.clone().step_by(group_of(slab.encoding)) {
            slab.scales.push(whole.scales[column / group_of(encoding)]);
            slab.offsets.extend(whole.offsets.get(column / group_of(encoding)));
        }
        if let Encoding::Blocks(Blocks { run: Some(run), .. }) = slab.encoding {
            slab.units.extend(wanted.clone().step_by(run).map(|column| whole.units[column / block_columns]));
        }
        slab.data.extend_from_slice(&whole.data[wanted]);
    }

    fn read_rows(&self, rows: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        let file = self.stored.part.file.as_ref().ok_or_else(|| self.stored.error("has not been downloaded"))?;
        bytes.resize(rows.len() * self.row_bytes(), 0);
        let read = file.read_exact_at(bytes, self.position(rows.start));
        read.map_err(|error| self.stored.error(format_args!("cannot be read: {error}")))
    }

    fn row_bytes(&self) -> usize {
        self.shape[1] / self.stored_type.block_columns * self.stored_type.block_bytes
    }

    fn position(&self, row: usize) -> u64 {
        self.stored.listed.start + ((self.first_row + row) * self.row_bytes()) as u64
    }
}

/// The largest that divides `number`. Of several numbers that are or-ed together, it divides each.
fn power_of_two_in(number: usize) -> usize {
    1 << number.trailing_zeros()
}
