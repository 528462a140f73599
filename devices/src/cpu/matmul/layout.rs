//! Where each number lies in a packed panel and in a prepared row of input.
//!
//! The columns of a weight fall into *groups* that share a scale, and each group into *blocks* of one length, padded
//! with zeros. Quantised input has a scale for each block, so a block never straddles two groups.
//!
//! ```text
//! float panel:    block, block, ...
//! scaled panel:   (scales, [zero points], block, block, ...) for each group, then a last factor for each output
//! block:          a cell for each output, then the next cell for each output, ...
//! float input:    block, block, ...
//! scaled input:   header, block, header, block, ...
//! ```
//!
//! A *cell* is what one lane takes from one load: a float, two bf16, four int8 or eight int4.

use std::ops::Range;

use crate::Encoding;

/// The length of every block is a multiple of this.
pub(super) const BLOCK_UNIT: usize = 32;

/// Columns in a step of an integer kernel: two cells of int8, or one of int4.
pub(super) const OCTET: usize = 8;

/// The longest block of any kind.
pub(super) const MAX_BLOCK: usize = 128;

/// The longest block of quantised input. Sums of [`Arithmetic::Shorts`] would overflow in a longer one. With VNNI, 128
/// makes an int8 product 13% quicker, but costs SmolLM2 half as much perplexity again.
const INTEGER_BLOCK: usize = 64;

/// Scaling a block's sums takes about as long as so many columns of it.
const BLOCK_COST: usize = 16;

/// Integer groups shorter than this have 16-bit scales, since 32 would be a large share of the bytes.
const LONG_GROUP: usize = 128;

/// The form of a kernel's weights and input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    F32,
    F16,
    /// The panel's two vectors are interleaved, so that a shift yields one and a mask the other.
    Bf16,
    /// A cell is two bf16, and the input is rounded to bf16.
    #[cfg(any(test, target_arch = "x86_64"))]
    Bf16Pairs,
    /// Widened as the upper bits of an f16.
    Fp8,
    /// A cell is two FP8, interleaved like [`Kind::Bf16`]. Shifts make them floats that are 2¹²⁰ times too small.
    #[cfg(target_arch = "x86_64")]
    Fp8Pairs,
    /// Weights are stored with `offset` added, for instructions that want one side unsigned.
    Integer {
        bits: usize,
        offset: u8,
        arithmetic: Arithmetic,
    },
}

/// How a kernel sums products of bytes, which decides how its input is quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arithmetic {
    /// In 32 bits.
    Exact,
    /// For int4: in two 16-bit halves of each lane for a whole block, with wrap-around.
    #[cfg(any(test, target_arch = "x86_64"))]
    Shorts,
    /// For int8: four products in 16 bits, then in 32. The input's scale leaves room for that.
    #[cfg(any(test, target_arch = "x86_64"))]
    Quads,
}

impl Kind {
    pub const fn weight_bits(self) -> usize {
        match self {
            Kind::F32 => 32,
            _ if self.is_fp8() => 8,
            Kind::Integer { bits, .. } => bits,
            _ => 16,
        }
    }

    pub const fn cell_bytes(self) -> usize {
        match self {
            Kind::Fp8 => 1,
            Kind::F16 | Kind::Bf16 => 2,
            #[cfg(target_arch = "x86_64")]
            Kind::Fp8Pairs => 2,
            _ => 4,
        }
    }

    /// The size of one number of prepared input.
    pub const fn input_bytes(self) -> usize {
        match self {
            Kind::Integer { .. } => 1,
            #[cfg(any(test, target_arch = "x86_64"))]
            Kind::Bf16Pairs => 2,
            _ => 4,
        }
    }

    pub const fn is_scaled(self) -> bool {
        self.is_fp8() || matches!(self, Kind::Integer { .. })
    }

    pub const fn is_fp8(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Kind::Fp8Pairs => true,
            _ => matches!(self, Kind::Fp8),
        }
    }
}

/// What precedes each block of a scaled kernel's input.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Header {
    /// Multiplies the block's sum.
    pub scale: f32,
    /// What each lane of the sum starts from, to cancel the weights' offset.
    pub start: i32,
    /// The negated sum of the block's inputs, for zero points.
    pub minus_total: f32,
}

/// The geometry of one part of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PanelLayout {
    pub kind: Kind,
    /// Outputs in a panel.
    pub width: usize,
    pub columns: usize,
    /// Columns in a group, and how many groups there are.
    pub group: usize,
    pub groups: usize,
    /// Columns in a block, padding included, and how many blocks there are.
    pub block: usize,
    pub blocks: usize,
    /// The last group may have fewer.
    pub blocks_per_group: usize,
    /// Whether scales are f16, relative to the output's last factor, rather than f32.
    pub narrow_scales: bool,
    /// Whether there are zero points, which are f16.
    pub zero_points: bool,
    /// The size of a group's scales and zero points.
    pub group_header_bytes: usize,
    pub panel_bytes: usize,
}

/// One block of a [`PanelLayout`].
pub(super) struct Block {
    pub group: usize,
    pub columns: Range<usize>,
}

impl PanelLayout {
    pub fn new(kind: Kind, width: usize, encoding: Encoding, columns: usize) -> Self {
        let integer = matches!(kind, Kind::Integer { .. });
        let group = encoding.group_columns(columns).unwrap_or(columns).min(columns);
        let groups = columns.div_ceil(group);
        let longest = if integer { INTEGER_BLOCK } else { MAX_BLOCK };
        let cost = |block: &usize| group.div_ceil(*block) * (block + BLOCK_COST);
        let block = (BLOCK_UNIT..=longest).step_by(BLOCK_UNIT).min_by_key(cost).unwrap_or(longest);
        let blocks_per_group = group.div_ceil(block);
        let blocks = (groups - 1) * blocks_per_group + (columns - (groups - 1) * group).div_ceil(block);
        let narrow_scales = integer && groups > 1 && group < LONG_GROUP;
        let zero_points = matches!(encoding, Encoding::Integer { zero_points: true, .. });
        let scaled_outputs = if kind.is_scaled() { width } else { 0 };
        let group_header_bytes = scaled_outputs * (if narrow_scales { 2 } else { 4 } + 2 * usize::from(zero_points));
        let panel_bytes =
            groups * group_header_bytes + blocks * block * width * kind.weight_bits() / 8 + 4 * scaled_outputs;
        Self {
            kind,
            width,
            columns,
            group,
            groups,
            block,
            blocks,
            blocks_per_group,
            narrow_scales,
            zero_points,
            group_header_bytes,
            panel_bytes,
        }
    }

    pub fn input_bytes(&self) -> usize {
        self.blocks * self.input_block_bytes()
    }

    pub fn input_block_bytes(&self) -> usize {
        self.block * self.kind.input_bytes() + if self.kind.is_scaled() { size_of::<Header>() } else { 0 }
    }

    pub fn block_bytes(&self) -> usize {
        self.block * self.kind.weight_bits() / 8 * self.width
    }

    /// Where a block starts in a panel.
    pub fn block_at(&self, block: usize) -> usize {
        (block / self.blocks_per_group + 1) * self.group_header_bytes + block * self.block_bytes()
    }

    pub fn scales_at(&self, group: usize) -> usize {
        group * (self.group_header_bytes + self.blocks_per_group * self.block_bytes())
    }

    pub fn zero_points_at(&self, group: usize) -> usize {
        self.scales_at(group) + self.width * if self.narrow_scales { 2 } else { 4 }
    }

    pub fn factors_at(&self) -> usize {
        self.panel_bytes - 4 * self.width
    }

    /// Where in a block an output's first cell lies.
    pub fn first_cell(&self, output: usize) -> usize {
        let lanes = self.width / 2;
        let interleaved = self.kind.cell_bytes() == 2 && self.kind != Kind::F16;
        let place = if interleaved { output % lanes * 2 + output / lanes } else { output };
        place * self.kind.cell_bytes()
    }

    pub fn each_block(&self) -> impl Iterator<Item = Block> {
        let mut group = 0;
        let mut start = 0;
        (0..self.blocks).map(move |_| {
            let group_end = self.columns.min((group + 1) * self.group);
            let block = Block { group, columns: start..group_end.min(start + self.block) };
            start = block.columns.end;
            group += usize::from(start == group_end);
            block
        })
    }
}
