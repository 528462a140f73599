//! Matrices as they lie in memory, row-major or FRACTAL_NZ, and products with them.

use std::iter::zip;

use super::add_scaled;
use super::dtype::DType;
use super::products::{aligned, products, vectorised};

/// The rows of an NZ tile.
pub const TILE_ROWS: usize = 16;
/// The bytes in one row of an NZ tile.
pub const TILE_BYTES: usize = 32;

/// The storage shape of a row-major `[rows, columns]` in FRACTAL_NZ.
pub fn nz_shape(rows: usize, columns: usize, dtype: DType) -> [usize; 4] {
    let tile_columns = TILE_BYTES / dtype.size();
    [columns.div_ceil(tile_columns), rows.div_ceil(TILE_ROWS), TILE_ROWS, tile_columns]
}

/// Converts row-major bytes to FRACTAL_NZ, padded with zeros.
pub fn pack_nz(bytes: &[u8], rows: usize, row_bytes: usize) -> Vec<u8> {
    let padded_rows = rows.next_multiple_of(TILE_ROWS);
    let mut packed = vec![0; padded_rows * row_bytes.next_multiple_of(TILE_BYTES)];
    for (row, bytes) in bytes.chunks(row_bytes).enumerate() {
        for (strip, piece) in bytes.chunks(TILE_BYTES).enumerate() {
            packed[(strip * padded_rows + row) * TILE_BYTES..][..piece.len()].copy_from_slice(piece);
        }
    }
    packed
}

#[derive(Clone, Copy)]
pub enum Storage {
    /// Row-major, with this many elements, or pairs of 4 bits, from one row to the next.
    Rows(usize),
    Nz,
}

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub bytes: &'a [u8],
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub storage: Storage,
}

/// Gets the number and the values of each stored row before they are multiplied.
pub type Adjust<'a> = &'a dyn Fn(usize, &mut [f32]);

impl Matrix<'_> {
    /// Decodes `values.len()` elements of a row. In NZ, `column` starts a tile.
    #[inline(always)]
    pub fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        let size = self.dtype.size();
        match self.storage {
            Storage::Rows(pitch) => {
                let len = values.len() / self.dtype.packing() * size;
                self.dtype.decode(&self.bytes[(row * pitch + column) * size..][..len], values);
            }
            Storage::Nz => {
                let padded_rows = self.rows.next_multiple_of(TILE_ROWS);
                let first = column * size / TILE_BYTES;
                for (strip, values) in values.chunks_mut(TILE_BYTES / size).enumerate() {
                    let start = ((first + strip) * padded_rows + row) * TILE_BYTES;
                    self.dtype.decode(&self.bytes[start..][..values.len() * size], values);
                }
            }
        }
    }

    /// The cube unit multiplies whole tiles, so anything but zeros in their padding would spoil a product.
    pub fn padding_is_zero(&self) -> bool {
        let Storage::Nz = self.storage else { return true };
        let padded_rows = self.rows.next_multiple_of(TILE_ROWS);
        let row_bytes = self.columns * self.dtype.size();
        let zero = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        let strips = self.bytes.chunks(padded_rows * TILE_BYTES).take(row_bytes.div_ceil(TILE_BYTES));
        strips.enumerate().all(|(at, strip)| {
            let used = row_bytes - at * TILE_BYTES;
            zero(&strip[self.rows * TILE_BYTES..])
                && (used >= TILE_BYTES || strip.chunks(TILE_BYTES).all(|row| zero(&row[used..])))
        })
    }

    /// `x` times this matrix, or times its transpose.
    pub fn multiply(&self, x: &[f32], transposed: bool, adjust: Adjust) -> Vec<f32> {
        vectorised(
            #[inline(always)]
            || self.product(x, transposed, adjust),
        )
    }

    #[inline(always)]
    fn product(&self, x: &[f32], transposed: bool, adjust: Adjust) -> Vec<f32> {
        let (inputs, outputs) = if transposed { (self.columns, self.rows) } else { (self.rows, self.columns) };
        let mut y = vec![0.0; x.len() / inputs * outputs];
        let [mut x_room, mut panel_room] = [Vec::new(), Vec::new()];
        let x_copy = aligned(&mut x_room, x.len());
        x_copy.copy_from_slice(x);
        let x_rows = Vec::from_iter(x_copy.chunks(inputs));
        let panel = aligned(&mut panel_room, TILE_ROWS * self.columns);
        let mut untiled = Vec::new();
        for first in (0..self.rows).step_by(TILE_ROWS) {
            let panel = &mut panel[..TILE_ROWS.min(self.rows - first) * self.columns];
            let (rows, start) = match self.storage {
                Storage::Rows(_) => (*self, first),
                Storage::Nz => (self.untile(first, &mut untiled), 0),
            };
            for (row, values) in panel.chunks_mut(self.columns).enumerate() {
                rows.read(start + row, 0, values);
                adjust(first + row, values);
            }
            if transposed {
                products(
                    &x_rows,
                    &Vec::from_iter(panel.chunks(inputs)),
                    y.get_mut(first..).unwrap_or_default(),
                    outputs,
                );
                continue;
            }
            for (x, y) in zip(x.chunks(inputs), y.chunks_mut(outputs)) {
                for (&x, weights) in zip(&x[first..], panel.chunks(self.columns)) {
                    add_scaled(y, x, weights);
                }
            }
        }
        y
    }

    /// Copies one row of NZ tiles into row-major order, which decodes in long runs.
    #[inline(always)]
    fn untile<'b>(&self, first: usize, buffer: &'b mut Vec<[u8; TILE_BYTES]>) -> Matrix<'b> {
        let [strips, tiles, _, tile_columns] = nz_shape(self.rows, self.columns, self.dtype);
        let pieces = self.bytes.as_chunks::<TILE_BYTES>().0;
        buffer.resize(TILE_ROWS * strips, [0; TILE_BYTES]);
        for strip in 0..strips {
            let tile = &pieces[strip * tiles * TILE_ROWS + first..][..TILE_ROWS];
            for (row, piece) in buffer.chunks_exact_mut(strips).zip(tile) {
                row[strip] = *piece;
            }
        }
        let storage = Storage::Rows(strips * tile_columns);
        Matrix { bytes: buffer.as_flattened(), dtype: self.dtype, rows: TILE_ROWS, columns: self.columns, storage }
    }
}
