//! Rearranges a row-major matrix on the host.

use crate::ascend::cann::DataType;
use crate::transpose;

/// How a matrix of `[outputs, inputs]` is arranged before it is copied to the device.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    /// As `[inputs, outputs]`.
    pub transposed: bool,
    /// In the NZ layout: strips that are 32 bytes wide, one after another, with the rows padded to a multiple of 16.
    pub tiled: bool,
}

impl Packing {
    /// Packs `rows` rows of elements. Those of four bits arrive in a byte each.
    pub fn apply(self, mut bytes: Vec<u8>, mut rows: usize, element: DataType) -> Vec<u8> {
        let element_bytes = element.bytes();
        if self.transposed {
            let columns = bytes.len() / element_bytes / rows;
            bytes = if element_bytes == 1 { transpose::<1>(&bytes, columns) } else { transpose::<2>(&bytes, columns) };
            rows = columns;
        }
        if element == DataType::I4 {
            bytes = bytes.as_chunks().0.iter().map(|&[even, odd]| even & 0xf | odd << 4).collect();
        }
        if self.tiled { tile(&bytes, rows) } else { bytes }
    }
}

fn tile(bytes: &[u8], rows: usize) -> Vec<u8> {
    let row_bytes = bytes.len() / rows;
    let padded_rows = rows.next_multiple_of(16);
    let mut target = vec![[0; 32]; row_bytes.div_ceil(32) * padded_rows];
    for (row, line) in bytes.chunks_exact(row_bytes).enumerate() {
        let (whole, rest) = line.as_chunks::<32>();
        for (strip, piece) in whole.iter().enumerate() {
            target[strip * padded_rows + row] = *piece;
        }
        if !rest.is_empty() {
            target[whole.len() * padded_rows + row][..rest.len()].copy_from_slice(rest);
        }
    }
    target.into_flattened()
}

#[cfg(test)]
mod tests {
    use super::DataType::{F16, I8};
    use super::*;

    #[test]
    fn every_element_lands_where_the_nz_formula_says() {
        let rows = 37;
        let columns = 70;
        for (element, transposed) in [(I8, false), (I8, true), (F16, false), (F16, true)] {
            let size = element.bytes();
            let source: Vec<u8> = (0..rows * columns * size).map(|index| (index % 251 + 1) as u8).collect();
            let packed = Packing { transposed, tiled: true }.apply(source.clone(), rows, element);
            let width = 32 / size;
            let height = if transposed { columns } else { rows }.next_multiple_of(16);
            for (index, element) in source.chunks(size).enumerate() {
                let (r, c) =
                    if transposed { (index % columns, index / columns) } else { (index / columns, index % columns) };
                assert_eq!(&packed[((c / width * height + r) * width + c % width) * size..][..size], element);
            }
            assert_eq!(packed.iter().filter(|&&byte| byte != 0).count(), source.len(), "the padding is zeros");
        }
    }
}
