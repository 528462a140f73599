//! Where the numbers of a few tokens of one KV head lie.
//!
//! A strip has a half for the keys and a half for the values. Each starts with a scale for every token. The keys follow
//! as `[column][token]`, so that a vector's lanes are tokens, and the values as `[token][column]`. Where a lane takes
//! two numbers at once, two columns of a key lie side by side, and so do two tokens' values.

use super::format::{Format, Side};

/// Tokens in a whole strip.
pub(super) const STRIP: usize = 16;

/// The bytes of a whole strip's scales, in each half.
pub(super) const SCALES: usize = STRIP * size_of::<f32>();

/// The geometry of a strip.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub(super) format: Format,
    pub(super) tokens: usize,
    pub(super) width: usize,
}

/// Where a token's key or value lies in a strip, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub(super) scale: usize,
    first: usize,
    /// From an even column to the next column, and to the one after.
    to_odd: usize,
    to_even: usize,
}

impl Line {
    #[inline(always)]
    pub(super) fn column(self, column: usize) -> usize {
        self.first + column / 2 * self.to_even + column % 2 * self.to_odd
    }
}

impl Strip {
    pub(super) fn bytes(self) -> usize {
        2 * self.half_bytes()
    }

    #[inline(always)]
    pub(super) fn half_bytes(self) -> usize {
        self.tokens * (size_of::<f32>() + self.width * self.format.cell.bytes())
    }

    pub(super) fn line(self, side: Side, token: usize) -> Line {
        let depth = self.format.depth();
        let (first, to_odd, to_even) = match side {
            Side::Key if depth == 2 => (2 * token, 1, 2 * self.tokens),
            Side::Key => (token, self.tokens, 2 * self.tokens),
            Side::Value if depth == 2 && self.tokens > 1 => (token / 2 * 2 * self.width + token % 2, 2, 4),
            Side::Value => (token * self.width, 1, 2),
        };
        let half = side as usize * self.half_bytes();
        let cell = self.format.cell.bytes();
        Line {
            scale: half + token * size_of::<f32>(),
            first: half + self.tokens * size_of::<f32>() + first * cell,
            to_odd: to_odd * cell,
            to_even: to_even * cell,
        }
    }
}
