//! How numbers of 2, 3, 5 or 6 bits share bytes.
//!
//! Eight such numbers fill as many bytes as each has bits. Every byte starts with the whole numbers that fit it, and
//! the bits that are left at the top of the bytes make up the other numbers. A kernel does this to whole registers, so
//! a shift and a mask yield a field of one cell for each of half a panel's outputs.

use super::layout::OCTET;

/// Columns whose numbers share registers: two steps.
pub(super) const COLUMNS: usize = 2 * OCTET;

/// Some bits of a number.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub register: usize,
    /// How far above their place in the number they are stored.
    pub shift: u32,
    /// Their place in the number. It is zero for a field that the number does not need.
    pub mask: u8,
}

/// Which of the eight numbers holds a column of an output in the first or the second `half` of a panel.
pub(super) const fn number(column: usize, half: usize) -> usize {
    column % COLUMNS / 4 * 2 + half
}

/// The fields of each of the eight numbers.
pub(super) const fn fields(bits: usize) -> [[Field; 3]; 8] {
    let whole = 8 / bits;
    let spare = 8 % bits;
    let mut all = [[Field { register: 0, shift: 0, mask: 0 }; 3]; 8];
    let mut index = 0;
    while index < 8 * bits {
        let number = index / bits;
        let bit = index % bits;
        let (register, stored_at) = match index.checked_sub(whole * bits * bits) {
            None => (number / whole, number % whole * bits + bit),
            Some(left_over) => (left_over / spare, whole * bits + left_over % spare),
        };
        let field = if bit == 0 { 0 } else { register - all[number][0].register };
        let mask = all[number][field].mask | 1 << bit;
        all[number][field] = Field { register, shift: (stored_at - bit) as u32, mask };
        index += 1;
    }
    all
}
