//! bf16 weights in 12 bits, with nothing lost.
//!
//! The upper byte of a bf16 is its sign and most of its exponent, and takes few values. So a panel starts with a table
//! of its sixteen commonest upper bytes, and a weight is its lower byte and a 4-bit code. The few weights that the
//! table lacks are *strays*: the panel holds a tiny number in their place, and a list mends the sums afterwards.
//!
//! Four columns take three registers: all their codes, and then the lower bytes of two columns in each.

use std::cmp::Reverse;
use std::ops::Range;

use half::bf16;

use super::layout::PanelLayout;
use crate::Slab;

/// Columns that share registers.
pub(super) const COLUMNS: usize = 4;
const SIGN: u8 = 0x80;

/// The bytes of a register, for a panel that is two vectors wide. The table takes one too, which keeps the rest aligned.
pub(super) const fn register_bytes(width: usize) -> usize {
    2 * width
}

/// A weight whose upper byte is not in its panel's table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stray {
    pub column: u32,
    pub output: u8,
    pub weight: bf16,
    /// The weight, less what the panel holds for it.
    pub missing: f32,
}

impl PanelLayout {
    /// Writes `rows` of `slab` into a panel of zeros.
    pub fn pack_compact(&self, slab: &Slab, rows: Range<usize>, panel: &mut [u8]) -> Box<[Stray]> {
        let weights = &slab.data.as_chunks::<2>().0[rows.start * self.columns..rows.end * self.columns];
        let table = common_upper_bytes(weights);
        let mut codes = [None; 256];
        for (code, upper) in (0..).zip(table) {
            codes[usize::from(upper)] = Some(code);
        }
        let register = register_bytes(self.width);
        let (head, cells) = panel.split_at_mut(register);
        head[..table.len()].copy_from_slice(&table);

        let mut strays = Vec::new();
        for (output, row) in weights.chunks_exact(self.columns).enumerate() {
            let places = [0, 1].map(|column| self.place(column, output));
            let turns = row.chunks(COLUMNS).zip(cells.chunks_exact_mut(3 * register));
            for (first, (weights, turn)) in (0..).step_by(COLUMNS).zip(turns) {
                for (column, &[lower, upper]) in weights.iter().enumerate() {
                    let Some(code): Option<u8> = codes[usize::from(upper)] else {
                        let weight = bf16::from_le_bytes([lower, upper]);
                        let missing = weight.to_f32() - bf16::from_le_bytes([0, table[0]]).to_f32();
                        strays.push(Stray { column: (first + column) as u32, output: output as u8, weight, missing });
                        continue;
                    };
                    turn[places[column % 2]] |= code << (column / 2 * 4);
                    turn[(1 + column / 2) * register + places[column % 2]] = lower;
                }
            }
        }
        strays.into()
    }

    /// The weights of one output of a panel.
    pub fn unpack_compact(&self, panel: &[u8], strays: &[Stray], output: usize, out: &mut [f32]) {
        let register = register_bytes(self.width);
        for (column, out) in out.iter_mut().enumerate() {
            let turn = &panel[(1 + column / COLUMNS * 3) * register..];
            let half = column % COLUMNS / 2;
            let code = turn[self.place(column, output)] >> (4 * half) & 0xf;
            let lower = turn[(1 + half) * register + self.place(column, output)];
            *out = bf16::from_le_bytes([lower, panel[usize::from(code)]]).to_f32();
        }
        for stray in strays.iter().filter(|stray| usize::from(stray.output) == output) {
            out[stray.column as usize] = stray.weight.to_f32();
        }
    }

    /// Where a weight's byte lies in a register: so that unpacking bytes yields a column, in the order of plain bf16.
    fn place(&self, column: usize, output: usize) -> usize {
        let word = output % (self.width / 2) * 2 + output / (self.width / 2);
        word / 8 * 16 + column % 2 * 8 + word % 8
    }
}

/// Adds what a panel's strays lack to its sums for one row of input, which is plain floats.
#[inline]
pub(super) fn mend(strays: &[Stray], input: &[u8], sums: &mut [f32]) {
    for stray in strays {
        sums[usize::from(stray.output)] +=
            stray.missing * f32::from_ne_bytes(input.as_chunks().0[stray.column as usize]);
    }
}

/// Eight magnitudes with either sign, the smallest first. If a panel has fewer, the least of all make up the number.
fn common_upper_bytes(weights: &[[u8; 2]]) -> [u8; 16] {
    // Four counts in turn, since neighbours often have the same magnitude and would wait for one another.
    let mut counts = [[0_usize; 4]; SIGN as usize];
    for (index, [_, upper]) in weights.iter().enumerate() {
        counts[usize::from(upper & !SIGN)][index % 4] += 1;
    }
    let mut magnitudes: [u8; SIGN as usize] = std::array::from_fn(|magnitude| magnitude as u8);
    magnitudes.sort_by_cached_key(|&magnitude| Reverse(counts[usize::from(magnitude)].iter().sum::<usize>()));
    magnitudes[..8].sort_unstable();
    std::array::from_fn(|code| magnitudes[code % 8] | if code < 8 { 0 } else { SIGN })
}
