//! Where each number lies in a packed panel and in a prepared row of input.
//!
//! The columns of a weight fall into *groups* that share a scale, and each group into *blocks* of one length, padded
//! with zeros. Quantised input has a scale for each block, so a block never straddles two groups.
//!
//! ```text
//! float panel:    block, block, ...
//! scaled panel:   [units], (scales, [shifts], block, block, ...) for each group, then a last factor for each output
//! block:          a cell for each output, then the next cell for each output, ...
//! float input:    block, block, ...
//! scaled input:   header, block, header, block, ...
//! ```
//!
//! A *cell* is what one lane takes from one load: a float, two bf16, four int8 or eight int4. Integers of other widths
//! lie in [fields](super::fields).

use std::ops::Range;

use super::scales::Entry;
use super::{compact, fields};
use crate::{Blocks, Encoding, Grouping, Levels};

/// The length of every block is a multiple of this.
pub(super) const BLOCK_UNIT: usize = 16;

/// Columns in a step of an integer kernel: two cells of int8, or one of int4.
pub(super) const OCTET: usize = 8;

/// The longest block of any kind.
pub(super) const MAX_BLOCK: usize = 128;

/// The longest block of quantised input. With VNNI, 128 makes an int8 product 13% quicker, but costs SmolLM2 half as
/// much perplexity again.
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
    /// bf16 in [12 bits](super::compact).
    Compact,
    /// A cell is two bf16, and the input is rounded to bf16.
    #[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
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
    /// For up to 6 bits: in two 16-bit halves of each lane for a whole block, with wrap-around.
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
            Kind::Compact => 12,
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
            #[cfg(any(test, target_arch = "x86_64", target_arch = "aarch64"))]
            Kind::Bf16Pairs => 2,
            _ => 4,
        }
    }

    /// Whether its weights lie in [fields](super::fields).
    pub const fn has_fields(self) -> bool {
        matches!(self, Kind::Integer { bits: 2 | 3 | 5 | 6, .. })
    }

    /// The lengths that a block can have: whole turns of a kernel, in which [`Arithmetic::Shorts`] cannot overflow.
    fn block_lengths(self) -> impl Iterator<Item = usize> {
        let turn = if self.has_fields() { fields::COLUMNS } else { 2 * BLOCK_UNIT };
        let longest = match self {
            Kind::Integer { bits: 5, .. } => INTEGER_BLOCK / 2,
            Kind::Integer { bits: 6, .. } => INTEGER_BLOCK / 4,
            Kind::Integer { .. } => INTEGER_BLOCK,
            _ => MAX_BLOCK,
        };
        (turn..=longest).step_by(turn)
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
    /// The negated sum of the block's inputs, for a [`Shift`].
    pub minus_total: f32,
}

/// How a group's scales are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScaleType {
    F32,
    /// Relative to the output's last factor.
    F16,
    /// An `i8` each, which counts the f16 unit of a run of groups.
    Steps,
}

impl ScaleType {
    fn of(encoding: Encoding, groups: usize) -> Self {
        match encoding {
            Encoding::Blocks(Blocks { run: Some(_), .. }) => Self::Steps,
            Encoding::Blocks(_) => Self::F16,
            Encoding::Integer { group: Grouping::Columns(..LONG_GROUP), .. } if groups > 1 => Self::F16,
            _ => Self::F32,
        }
    }

    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
            Self::Steps => 1,
        }
    }
}

/// What a group subtracts from each of its scaled numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shift {
    None,
    /// An f16 times the scale.
    ZeroPoints,
    /// Its negated offset, which is stored like the scale. If `centred`, the kernel took the kind's offset from numbers
    /// that never had it added, to keep its sums small, and has to put that back.
    Offsets {
        centred: bool,
    },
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
    pub scale_type: ScaleType,
    /// Whether the only scale is in the last factor.
    pub lone_scale: bool,
    pub shift: Shift,
    /// What each 4-bit code stands for, with the kind's offset added.
    pub table: Option<[u8; 16]>,
    /// The binary logarithm of the blocks that share units.
    run_bits: u32,
    /// The size of one run's units.
    run_bytes: usize,
    /// The size of what precedes the first group: all units, or a table.
    head_bytes: usize,
    /// The size of a group's scales and shifts.
    pub group_header_bytes: usize,
    pub panel_bytes: usize,
}

/// One block of a [`PanelLayout`].
pub(super) struct Block {
    pub group: usize,
    pub columns: Range<usize>,
}

impl PanelLayout {
    pub fn new(mut kind: Kind, width: usize, encoding: Encoding, columns: usize) -> Self {
        let group = encoding.group_columns(columns).unwrap_or(columns).min(columns);
        let groups = columns.div_ceil(group);
        let cost = |block: &usize| group.div_ceil(*block) * (block + BLOCK_COST);
        let block = kind.block_lengths().min_by_key(cost).expect("every kind has a length");
        let blocks_per_group = group.div_ceil(block);
        let blocks = (groups - 1) * blocks_per_group + (columns - (groups - 1) * group).div_ceil(block);

        let scale_type = ScaleType::of(encoding, groups);
        let mut shift = Shift::None;
        let mut table = None;
        let mut run_bits = 0;
        match (encoding, &mut kind) {
            (Encoding::Integer { zero_points: true, .. }, _) => shift = Shift::ZeroPoints,
            (Encoding::Blocks(Blocks { levels, group, run }), Kind::Integer { offset, .. }) => {
                run_bits = (run.unwrap_or(group) / group * blocks_per_group).ilog2();
                match levels {
                    Levels::Signed(_) => {}
                    Levels::Unsigned(5..) => shift = Shift::Offsets { centred: true },
                    Levels::Unsigned(_) => {
                        shift = Shift::Offsets { centred: false };
                        *offset = 0;
                    }
                    Levels::Table(levels) => table = Some(levels.map(|level| offset.wrapping_add_signed(level))),
                }
            }
            _ => {}
        }

        let shift_bytes = match shift {
            Shift::None => 0,
            Shift::ZeroPoints => 2,
            Shift::Offsets { .. } => scale_type.bytes(),
        };
        let scaled_outputs = if kind.is_scaled() { width } else { 0 };
        let group_header_bytes = scaled_outputs * (scale_type.bytes() + shift_bytes);
        let run_bytes = if scale_type == ScaleType::Steps { 2 * group_header_bytes } else { 0 };
        let head_bytes =
            if kind == Kind::Compact { compact::register_bytes(width) } else { encoding.runs(columns) * run_bytes };
        let numbers_bytes = blocks * block * width * kind.weight_bits() / 8;
        Self {
            kind,
            width,
            columns,
            group,
            groups,
            block,
            blocks,
            blocks_per_group,
            scale_type,
            lone_scale: groups == 1 && scale_type == ScaleType::F32,
            shift,
            table,
            run_bits,
            run_bytes,
            head_bytes,
            group_header_bytes,
            panel_bytes: head_bytes + groups * group_header_bytes + numbers_bytes + 4 * scaled_outputs,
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
        self.head_bytes + (block / self.blocks_per_group + 1) * self.group_header_bytes + block * self.block_bytes()
    }

    /// Where a group's scales or shifts start.
    pub fn entry_at(&self, group: usize, entry: Entry) -> usize {
        let group_bytes = self.group_header_bytes + self.blocks_per_group * self.block_bytes();
        self.head_bytes + group * group_bytes + entry as usize * self.width * self.scale_type.bytes()
    }

    /// The run of units that a block lies in.
    #[inline(always)]
    pub fn run_of(&self, block: usize) -> usize {
        block >> self.run_bits
    }

    /// Where the units of a block's scales or shifts start.
    #[inline(always)]
    pub fn units_at(&self, block: usize, entry: Entry) -> usize {
        self.run_of(block) * self.run_bytes + entry as usize * 2 * self.width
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
