//! The few encodings in which a device receives weights, whichever format a checkpoint has.

use std::fmt;

use crate::DType;

/// How the numbers of a [`Slab`] are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// Little-endian floats.
    Float(DType),
    /// An `i8` each, within the signed range of `bits` (4, 5 or 8). It means `(number - zero point) * scale`.
    Integer {
        /// The width that a device should keep them at.
        bits: u8,
        /// Columns that share a scale and a zero point.
        group: Grouping,
        /// Whether there are zero points; otherwise they are all zero.
        zero_points: bool,
        /// How the checkpoint quantises this matmul's input.
        input: InputScale,
    },
    /// A byte of FP8 (e4m3fn) each. It means `number * scale`.
    Fp8 {
        /// Columns that share a scale.
        group: Grouping,
    },
    /// An `i8` each, in the short groups of GGUF's quantised types. It means `number * scale + offset`.
    Blocks(Blocks),
}

/// The form of [`Encoding::Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// The values that a number can have.
    pub levels: Levels,
    /// Columns that share a scale and an offset, from the slab's first column. It is a power of two, up to 32.
    pub group: usize,
    /// Columns that share [units](crate::Slab::units), a power of two from `group` up. If there are none, every
    /// scale and offset is an f16, or a power of two.
    pub run: Option<usize>,
}

/// The values that the numbers of [`Blocks`] can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// The signed range of so many bits, from 2 to 6.
    Signed(u8),
    /// Their unsigned range. Only these levels come with offsets.
    Unsigned(u8),
    /// Any sixteen values.
    Table(&'static [i8; 16]),
}

impl Levels {
    /// The bits that tell them apart.
    pub fn bits(self) -> u8 {
        match self {
            Levels::Signed(bits) | Levels::Unsigned(bits) => bits,
            Levels::Table(_) => 4,
        }
    }

    /// The value that has this place among them. Only the lowest [`Self::bits`] of `code` count.
    pub fn value(self, code: u8) -> i8 {
        let code = code & ((1 << self.bits()) - 1);
        match self {
            Levels::Signed(bits) => code.cast_signed() - (1 << (bits - 1)),
            Levels::Unsigned(_) => code.cast_signed(),
            Levels::Table(table) => table[usize::from(code)],
        }
    }
}

/// Which columns of a row share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// All of them.
    Row,
    /// Runs of this many, from the slab's first column. The last may be short.
    Columns(usize),
}

/// How the input of an integer matmul becomes int8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputScale {
    /// As the device sees fit, from the input at hand.
    Dynamic,
    /// The checkpoint leaves the input in floats. A device may still round it, as for [`Self::Dynamic`].
    Float,
    /// Calibrated as `round(x / scale + offset)`. A device may still choose its own scale from the input.
    Static {
        /// The size of one integer step.
        scale: f32,
        /// The integer that stands for zero.
        offset: f32,
    },
}

impl Encoding {
    /// Bits that one number takes in memory, without its share of the scales.
    pub fn bits(self) -> usize {
        match self {
            Encoding::Float(dtype) => 8 * dtype.bytes(),
            Encoding::Integer { bits, .. } => bits.into(),
            Encoding::Fp8 { .. } => 8,
            Encoding::Blocks(blocks) => blocks.levels.bits().into(),
        }
    }

    /// How many of a row's `columns` share a scale; none for floats.
    pub fn group_columns(self, columns: usize) -> Option<usize> {
        match self {
            Encoding::Float(_) => None,
            Encoding::Integer { group, .. } | Encoding::Fp8 { group } => Some(match group {
                Grouping::Row => columns,
                Grouping::Columns(group) => group,
            }),
            Encoding::Blocks(blocks) => Some(blocks.group),
        }
    }

    /// Scales in a row of `columns`.
    pub fn groups(self, columns: usize) -> usize {
        self.group_columns(columns).map_or(0, |group| columns.div_ceil(group))
    }

    /// Whether each group has an offset.
    pub fn has_offsets(self) -> bool {
        matches!(self, Encoding::Blocks(Blocks { levels: Levels::Unsigned(_), .. }))
    }

    /// Pairs of [units](crate::Slab::units) in a row of `columns`.
    pub fn runs(self, columns: usize) -> usize {
        match self {
            Encoding::Blocks(Blocks { run: Some(run), .. }) => columns.div_ceil(run),
            _ => 0,
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let group = match *self {
            Encoding::Float(dtype) => return f.write_str(&format!("{dtype:?}").to_lowercase()),
            Encoding::Fp8 { group } => {
                f.write_str("fp8")?;
                group
            }
            Encoding::Integer { bits, group, zero_points, input } => {
                let kind = match input {
                    InputScale::Dynamic => "",
                    InputScale::Float => "weight-only ",
                    InputScale::Static { .. } => "static ",
                };
                let symmetry = if zero_points { "asymmetric " } else { "" };
                write!(f, "{kind}{symmetry}int{bits}")?;
                group
            }
            Encoding::Blocks(Blocks { levels, group, .. }) => {
                match levels {
                    Levels::Signed(bits) => write!(f, "int{bits}")?,
                    Levels::Unsigned(bits) => write!(f, "uint{bits} with offsets")?,
                    Levels::Table(_) => f.write_str("4-bit codes")?,
                }
                Grouping::Columns(group)
            }
        };
        match group {
            Grouping::Row => Ok(()),
            Grouping::Columns(columns) => write!(f, " in groups of {columns}"),
        }
    }
}
