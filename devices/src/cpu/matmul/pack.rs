//! From a slab's rows to a panel, and from a panel back to one row.

use std::ops::Range;

use half::{bf16, f16};

use super::layout::{Kind, MAX_BLOCK, OCTET, PanelLayout};
use crate::{Slab, fp8_to_f32};

impl PanelLayout {
    /// Writes `rows` of `slab`, at most a panel's worth, into a panel of zeros.
    pub fn pack(&self, slab: &Slab, rows: Range<usize>, panel: &mut [u8]) {
        let number_bytes = self.kind.weight_bits().div_ceil(8);
        let row_of = |row: usize| &slab.data[row * self.columns * number_bytes..][..self.columns * number_bytes];
        let cell = self.kind.cell_bytes();
        let mut buffer = [0; 4 * MAX_BLOCK];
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
                if let Kind::Integer { bits, offset, .. } = self.kind {
                    numbers = encode_integers(numbers, bits, offset, &mut buffer);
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

    fn pack_scales(&self, slab: &Slab, row: usize, is_nan: bool, output: usize, panel: &mut [u8]) {
        let scales = &slab.scales[row * self.groups..][..self.groups];
        let (scales, factor) = match scales {
            &[only] => (&[1.0][..], only),
            _ => (scales, if self.narrow_scales { common_factor(scales) } else { 1.0 }),
        };
        for (group, scale) in scales.iter().enumerate() {
            if self.narrow_scales {
                put(&mut panel[self.scales_at(group)..], output, f16::from_f32(scale / factor).to_le_bytes());
            } else {
                put(&mut panel[self.scales_at(group)..], output, scale.to_le_bytes());
            }
            if self.zero_points {
                let zero = f16::from(slab.zero_points[row * self.groups + group]);
                put(&mut panel[self.zero_points_at(group)..], output, zero.to_le_bytes());
            }
        }
        put(&mut panel[self.factors_at()..], output, if is_nan { f32::NAN } else { factor }.to_le_bytes());
    }

    /// The weights of one output of a panel.
    pub fn unpack(&self, panel: &[u8], output: usize, out: &mut [f32]) {
        let stride = self.width * self.kind.cell_bytes();
        for (index, block) in self.each_block().enumerate() {
            let cells = &panel[self.block_at(index) + self.first_cell(output)..];
            let out = &mut out[block.columns];
            for (column, out) in out.iter_mut().enumerate() {
                *out = match self.kind {
                    Kind::F32 => f32::from_le_bytes(get(&cells[column * stride..], 0)),
                    Kind::F16 => f16::from_le_bytes(get(&cells[column * stride..], 0)).to_f32(),
                    Kind::Bf16 => bf16::from_le_bytes(get(&cells[column * stride..], 0)).to_f32(),
                    #[cfg(any(test, target_arch = "x86_64"))]
                    Kind::Bf16Pairs => bf16::from_le_bytes(get(&cells[column / 2 * stride..], column % 2)).to_f32(),
                    Kind::Fp8 => fp8_to_f32(cells[column * stride]),
                    #[cfg(target_arch = "x86_64")]
                    Kind::Fp8Pairs => fp8_to_f32(cells[column / 2 * stride + column % 2]),
                    Kind::Integer { bits, offset, .. } => {
                        let stored = match bits {
                            4 => cells[column / 8 * stride + column % 4] >> (column & 4) & 0xf,
                            _ => cells[column / 4 * stride + column % 4],
                        };
                        stored.wrapping_sub(offset).cast_signed().into()
                    }
                };
            }
            if self.kind.is_scaled() {
                let (scale, zero) = self.unpack_scale(panel, block.group, output);
                out.iter_mut().for_each(|number| *number = (*number - zero) * scale);
            }
        }
    }

    fn unpack_scale(&self, panel: &[u8], group: usize, output: usize) -> (f32, f32) {
        let narrow = |at: usize| f16::from_le_bytes(get(&panel[at..], output)).to_f32();
        let wide = |at: usize| f32::from_le_bytes(get(&panel[at..], output));
        let scale = if self.narrow_scales { narrow(self.scales_at(group)) } else { wide(self.scales_at(group)) };
        (scale * wide(self.factors_at()), if self.zero_points { narrow(self.zero_points_at(group)) } else { 0.0 })
    }
}

/// The power of two that lifts the largest of `scales` to the top of f16's range. Scales that were f16 or bf16 in the
/// checkpoint then stay exact.
fn common_factor(scales: &[f32]) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    let largest = scales.iter().map(|scale| scale.to_bits() & EXPONENT).max().unwrap_or(0);
    (f32::from_bits(largest) / 16384.0).max(f32::MIN_POSITIVE)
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

fn put<const N: usize>(bytes: &mut [u8], index: usize, number: [u8; N]) {
    bytes.as_chunks_mut().0[index] = number;
}

fn get<const N: usize>(bytes: &[u8], index: usize) -> [u8; N] {
    bytes.as_chunks().0[index]
}
