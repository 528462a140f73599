//! Reads rectangles of a stored tensor.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use jumar_devices::{DType, Slab, transpose};
use safetensors::Dtype;

use super::bands::Key;
use super::store::Stored;
use crate::Result;

/// Up to this many unwanted bytes between two rows cost less to copy than another system call does.
const MAX_SKIPPED_BYTES: usize = 4096;
/// How much is read at once where only some columns are kept.
const CHUNK_BYTES: usize = 256 << 10;
/// The size of a band of a transposed tensor, unless that leaves too little of each stored row for a system call.
const BAND_BYTES: usize = 2 << 20;
const MIN_BAND_WIDTH_BYTES: usize = 512;

/// A [`Stored`] tensor, or consecutive rows of one, whose shape has been checked.
#[derive(Clone)]
pub(super) struct Matrix {
    pub stored: Arc<Stored>,
    /// As it is stored.
    shape: [usize; 2],
    first_row: usize,
    /// The stored columns that readers see.
    columns: Range<usize>,
    /// Readers see the stored columns as rows.
    transposed: bool,
}

impl Matrix {
    pub fn new(stored: Arc<Stored>, shape: [usize; 2], first_row: usize) -> Self {
        Self { stored, shape, first_row, columns: 0..shape[1], transposed: false }
    }

    /// So many of the rows that readers see.
    pub fn rows_from(self, first: usize, rows: usize) -> Self {
        if self.transposed {
            let first = self.columns.start + first;
            return Self { columns: first..first + rows, ..self };
        }
        Self { shape: [rows, self.shape[1]], first_row: self.first_row + first, ..self }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// Fails unless it holds numbers of that type.
    pub fn of(self, dtype: Dtype) -> Result<Self> {
        match self.stored.dtype {
            found if found == dtype => Ok(self),
            found => Err(self.stored.error(format_args!("holds {found} where its format has {dtype}"))),
        }
    }

    pub fn float_type(&self) -> Result<DType> {
        match self.stored.dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            other => Err(self.stored.error(format_args!(
                "holds {other} where BF16, F16 or F32 is expected; if it is quantised, the folder does not say how"
            ))),
        }
    }

    /// The bytes of a rectangle, row by row.
    pub fn read(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<u8>> {
        let (down, across) = if self.transposed { (columns, rows) } else { (rows, columns) };
        if down.end > self.shape[0] || across.end > self.columns.len() {
            return Err(self.stored.error(format_args!("has no rows {down:?} and columns {across:?}")));
        }
        let across = &(self.columns.start + across.start..self.columns.start + across.end);
        match self.transposed {
            _ if rows.is_empty() || columns.is_empty() || self.item_bytes() == 0 => Ok(Vec::new()),
            true => self.read_transposed(down, across),
            false => self.read_stored(down, across),
        }
    }

    /// A rectangle of floats, or of the integers that formats keep offsets and indices in.
    pub fn numbers(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<f32>> {
        let bytes = self.read(rows, columns)?;
        Ok(match self.stored.dtype {
            Dtype::I8 => bytes.iter().map(|byte| byte.cast_signed().into()).collect(),
            Dtype::I32 => bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word) as f32).collect(),
            Dtype::I64 => bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word) as f32).collect(),
            _ => Slab::floats(self.float_type()?, rows.len(), columns.len(), bytes).to_f32(),
        })
    }

    /// All the numbers of a small tensor, as they are stored.
    pub fn all_numbers(&self) -> Result<Vec<f32>> {
        Self { transposed: false, ..self.clone() }.numbers(&(0..self.shape[0]), &(0..self.shape[1]))
    }

    /// All the bytes of a small tensor, as they are stored.
    pub fn all_bytes(&self) -> Result<Vec<u8>> {
        Self { transposed: false, ..self.clone() }.read(&(0..self.shape[0]), &(0..self.shape[1]))
    }

    /// Asks the kernel to read ahead the stored rows that a rectangle touches.
    pub fn page_in(&self, rows: &Range<usize>, columns: &Range<usize>) {
        let down = if self.transposed { columns } else { rows };
        let position = |row: usize| self.position(row.min(self.shape[0]), 0);
        read_ahead(&self.stored.shard.file, position(down.start)..position(down.end));
    }

    fn read_stored(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<u8>> {
        let pitch = self.shape[1] * self.item_bytes();
        let wanted = columns.len() * self.item_bytes();
        let fill = |buffer: &mut [u8], row| {
            let read = self.stored.shard.file.read_exact_at(buffer, self.position(row, columns.start));
            read.map_err(|error| self.stored.error(format_args!("cannot be read: {error}")))
        };
        let mut data = vec![0; rows.len() * wanted];
        if wanted == pitch {
            fill(&mut data, rows.start)?;
            return Ok(data);
        }

        let at_once = if pitch - wanted > MAX_SKIPPED_BYTES { 1 } else { CHUNK_BYTES.div_ceil(pitch) };
        let mut chunk = vec![0; at_once.min(rows.len()) * pitch];
        for (kept, row) in data.chunks_mut(at_once * wanted).zip(rows.clone().step_by(at_once)) {
            fill(&mut chunk[..(kept.len() / wanted - 1) * pitch + wanted], row)?;
            for (to, from) in kept.chunks_mut(wanted).zip(chunk.chunks(pitch)) {
                to.copy_from_slice(&from[..wanted]);
            }
        }
        Ok(data)
    }

    /// Stored `columns`, one after the other.
    fn read_transposed(&self, rows: &Range<usize>, columns: &Range<usize>) -> Result<Vec<u8>> {
        let width = MIN_BAND_WIDTH_BYTES.max(BAND_BYTES / rows.len()) / self.item_bytes();
        let column_bytes = rows.len() * self.item_bytes();
        let mut data = Vec::with_capacity(columns.len() * column_bytes);
        for first in (columns.start / width * width..columns.end).step_by(width) {
            let held = first..self.shape[1].min(first + width);
            let stored_rows = self.first_row + rows.start..self.first_row + rows.end;
            let key = Key { tensor: Arc::as_ptr(&self.stored).addr(), rows: stored_rows, first_column: first };
            let band = self.stored.shard.bands.get(key, held.len() * column_bytes, || {
                let band = self.read_stored(rows, &held)?;
                match self.item_bytes() {
                    2 => Ok(transpose::<2>(&band, held.len())),
                    4 => Ok(transpose::<4>(&band, held.len())),
                    _ => Err(self.stored.error(format_args!("holds {}, which is unexpected", self.stored.dtype))),
                }
            })?;
            let wanted = columns.start.max(first) - first..columns.end.min(held.end) - first;
            data.extend_from_slice(&band[wanted.start * column_bytes..wanted.end * column_bytes]);
        }
        Ok(data)
    }

    fn item_bytes(&self) -> usize {
        self.stored.dtype.bitsize() / 8
    }

    fn position(&self, row: usize, column: usize) -> u64 {
        self.stored.start + (((self.first_row + row) * self.shape[1] + column) * self.item_bytes()) as u64
    }
}

#[cfg(target_os = "linux")]
pub(crate) fn read_ahead(file: &File, bytes: Range<u64>) {
    use rustix::fs::{Advice, fadvise};
    // Linux cuts each request down to the disk's own read-ahead size, which is seldom less than this.
    const REQUEST: u64 = 128 << 10;
    for start in bytes.clone().step_by(REQUEST as usize) {
        let length = std::num::NonZero::new(REQUEST.min(bytes.end - start));
        // Advice that is not taken only costs time.
        let _ = fadvise(file, start, length, Advice::WillNeed);
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn read_ahead(_file: &File, _bytes: Range<u64>) {}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;
    use crate::checkpoint::store::Store;

    /// Wide enough for every way of reading: whole rows, chunks of rows, row by row, and several bands.
    #[test]
    fn any_rectangle_of_a_large_tensor_is_read_either_way_round() {
        let ([height, width], folder) = ([400, 1500], tempfile::tempdir().unwrap());
        let bytes: Vec<u8> = (0..height * width).flat_map(|index| (index as i32).to_le_bytes()).collect();
        let view = TensorView::new(Dtype::I32, vec![height, width], &bytes).unwrap();
        safetensors::serialize_to_file([("counting", view)], None, &folder.path().join("model.safetensors")).unwrap();
        let matrix = Store::open(folder.path()).unwrap().get("counting").unwrap().matrix([height, width]).unwrap();

        for (rows, columns) in [(3..70, 0..1500), (1..69, 7..1400), (0..400, 1200..1500), (69..70, 127..129)] {
            let at = |row: usize, column: usize| (row * width + column) as f32;
            let straight: Vec<_> = rows.clone().flat_map(|row| columns.clone().map(move |it| at(row, it))).collect();
            let turned: Vec<_> =
                columns.clone().flat_map(|column| rows.clone().map(move |it| at(it, column))).collect();
            assert!(matrix.numbers(&rows, &columns).unwrap() == straight);
            assert!(matrix.clone().transposed().numbers(&columns, &rows).unwrap() == turned);
        }
        assert!(matrix.read(&(0..401), &(0..1)).is_err());
    }
}
