//! From a slab's rows to a panel, and from a panel back to one row.

use std::ops::Range;

use half::{bf16, f16};

use super::fields::{self, Field};
use super::layout::{Kind, MAX_BLOCK, OCTET, PanelLayout, Shift};
use crate::{Slab, fp8_to_f32};

impl PanelLayout {
    /// Writes `rows` of `slab`, at most a panel's worth, into a panel of zeros.
    pub fn pack(&self, slab: &Slab, rows: Range<usize>, panel: &mut [u8]) {
        let number_bytes = self.kind.weight_bits().div_ceil(8);
        let row_of = |row: usize| &slab.data[row * self.columns * number_bytes..][..self.columns * number_bytes];
        let cell = self.kind.cell_bytes();
        let fields = self.fields();
        let codes = self.codes();
        let mut buffer = [0; 4 * MAX_BLOCK];
        let mut coded = [0; MAX_BLOCK];
        for (index, block) in self.each_block().enumerate() {
            let cells = &mut panel[self.block_at(index)..][..self.block_bytes()];
            for (output, row) in rows.clone().enumerate() {
                let mut numbers = &row_of(row)[block.columns.start * number_bytes..block.columns.end * number_bytes];
                let mut padded;
                if block.columns.len() < self.block {
                    padded = [0; 4 * MAX_BLOCK];
                    padded[..numbers.len()].copy_from_slice(numbers);
                    numbers = &padded[..self.block * number_bytes];
                }
                if let Some(fields) = &fields {
                    self.pack_fields(fields, numbers, output, cells);
                    continue;
                }
                if let Some(codes) = &codes {
                    for (code, &number) in coded.iter_mut().zip(numbers) {
                        *code = codes[usize::from(number)];
                    }
                    numbers = &coded[..self.block];
                }
                if let Kind::Integer { bits, .. } = self.kind {
                    numbers = encode_integers(numbers, bits, self.added(), &mut buffer);
                }
                let cells = &mut cells[self.first_cell(output)..];
                match cell {
                    1 => scatter::<1>(numbers, cells, self.width),
                    2 => scatter::<2>(numbers, cells, self.width),
                    _ => scatter::<4>(numbers, cells, self.width),
                }
            }
        }
        if self.kind.is_scaled() {
            for (output, row) in rows.enumerate() {
                // The kernels would read FP8's NaN as an ordinary number.
                let is_nan = self.kind.is_fp8() && row_of(row).iter().map(|byte| byte & 0x7f).max() == Some(0x7f);
                self.pack_scales(slab, row, is_nan, output, panel);
            }
        }
    }

    /// What packing adds to an integer.
    fn added(&self) -> u8 {
        match (self.kind, self.shift, self.table) {
            (Kind::Integer { offset, .. }, Shift::None | Shift::ZeroPoints, None) => offset,
            _ => 0,
        }
    }

    /// For each byte of a slab, its place in the table, if there is one.
    fn codes(&self) -> Option<[u8; 256]> {
        let (Kind::Integer { offset, .. }, Some(table)) = (self.kind, self.table) else { return None };
        let mut codes = [0; 256];
        for (code, level) in (0..).zip(table) {
            codes[usize::from(level.wrapping_sub(offset))] = code;
        }
        Some(codes)
    }

    /// Where one output's cell of a register lies in a block of fields, for the register that holds `column`.
    fn field_cell(&self, field: Field, column: usize, output: usize) -> usize {
        let lanes = self.width / 2;
        (column / fields::COLUMNS * self.kind.weight_bits() + field.register) * lanes + output % lanes
    }

    fn pack_fields(&self, fields: &[[Field; 3]; 8], numbers: &[u8], output: usize, block: &mut [u8]) {
        for (column, cell) in (0..).step_by(4).zip(numbers.as_chunks::<4>().0) {
            let codes = u32::from_le_bytes(cell.map(|number| number.wrapping_add(self.added())));
            let fields = &fields[fields::number(column, 2 * output / self.width)];
            for &field in fields.iter().take_while(|field| field.mask != 0) {
                let at = self.field_cell(field, column, output);
                let bits = (codes & u32::from_le_bytes([field.mask; 4])) << field.shift;
                put(block, at, (u32::from_le_bytes(get(block, at)) | bits).to_le_bytes());
            }
        }
    }

    fn unpack_fields(&self, fields: &[[Field; 3]; 8], block: &[u8], column: usize, output: usize) -> u8 {
        let bits =
            |&field: &Field| block[4 * self.field_cell(field, column, output) + column % 4] >> field.shift & field.mask;
        fields[fields::number(column, 2 * output / self.width)].iter().map(bits).sum()
    }

    fn fields(&self) -> Option<[[Field; 3]; 8]> {
        self.kind.has_fields().then(|| fields::fields(self.kind.weight_bits()))
    }

    /// The weights of one output of a panel.
    pub fn unpack(&self, panel: &[u8], output: usize, out: &mut [f32]) {
        let stride = self.width * self.kind.cell_bytes();
        let fields = self.fields();
        for (index, block) in self.each_block().enumerate() {
            let cells = &panel[self.block_at(index) + self.first_cell(output)..];
            let out = &mut out[block.columns];
            for (column, out) in out.iter_mut().enumerate() {
                *out = match self.kind {
                    Kind::F32 => f32::from_le_bytes(get(&cells[column * stride..], 0)),
                    Kind::F16 => f16::from_le_bytes(get(&cells[column * stride..], 0)).to_f32(),
                    Kind::Bf16 => bf16::from_le_bytes(get(&cells[column * stride..], 0)).to_f32(),
                    #[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
                    Kind::Bf16Pairs => bf16::from_le_bytes(get(&cells[column / 2 * stride..], column % 2)).to_f32(),
                    Kind::Compact => unreachable!("it has strays"),
                    Kind::Fp8 => fp8_to_f32(cells[column * stride]),
                    #[cfg(target_arch = "x86_64")]
                    Kind::Fp8Pairs => fp8_to_f32(cells[column / 2 * stride + column % 2]),
                    Kind::Integer { bits, offset, .. } => {
                        let stored = match &fields {
                            Some(fields) => self.unpack_fields(fields, &panel[self.block_at(index)..], column, output),
                            None if bits == 4 => cells[column / 8 * stride + column % 4] >> (column & 4) & 0xf,
                            None => cells[column / 4 * stride + column % 4],
                        };
                        let number = match self.table {
                            Some(table) => table[usize::from(stored)].wrapping_sub(offset),
                            None => stored.wrapping_sub(self.added()),
                        };
                        number.cast_signed().into()
                    }
                };
            }
            if self.kind.is_scaled() {
                self.apply_scales(panel, block.group, output, out);
            }
        }
    }
}

/// Adds `offset` to each integer. Of every eight int4, the first four go into the low halves of a cell's bytes.
fn encode_integers<'a>(numbers: &[u8], bits: usize, offset: u8, buffer: &'a mut [u8]) -> &'a [u8] {
    let encoded = &mut buffer[..numbers.len() * bits / 8];
    if bits == 8 {
        encoded.iter_mut().zip(numbers).for_each(|(byte, number)| *byte = number.wrapping_add(offset));
    } else {
        for (cell, eight) in encoded.as_chunks_mut().0.iter_mut().zip(numbers.as_chunks::<OCTET>().0) {
            let nibbles = (u64::from_le_bytes(*eight) ^ u64::from_le_bytes([offset; 8])) & 0x0f0f_0f0f_0f0f_0f0f;
            *cell = ((nibbles | nibbles >> 28) as u32).to_le_bytes();
        }
    }
    encoded
}

/// Copies each `N` bytes of `from` to every `width`-th place of `to`.
fn scatter<const N: usize>(from: &[u8], to: &mut [u8], width: usize) {
    let from = from.as_chunks::<N>().0;
    let to = to.as_chunks_mut::<N>().0;
    assert!(to.len() > (from.len() - 1) * width);
    for (index, cell) in from.iter().enumerate() {
        // SAFETY: the last index was just checked.
        *unsafe { to.get_unchecked_mut(index * width) } = *cell;
    }
}

pub(super) fn put<const N: usize>(bytes: &mut [u8], index: usize, number: [u8; N]) {
    bytes.as_chunks_mut().0[index] = number;
}

pub(super) fn get<const N: usize>(bytes: &[u8], index: usize) -> [u8; N] {
    bytes.as_chunks().0[index]
}
