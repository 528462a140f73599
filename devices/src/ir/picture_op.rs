//! The ops of a vision tower, and the one by which a text model takes its rows.
//!
//! All but [`PictureOp::Show`] run in a [`Pass`](crate::Pass), and their values have a row for each of its patches or
//! for each of its tokens. The shelf is no [`Resource`](crate::Resource), as all of them run on the main stream.

#![deny(clippy::wildcard_enum_match_arm)]

use crate::{Access, Norm, ValueId, WeightId};

/// An [`Op`](crate::Op) that only models with a vision tower have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PictureOp {
    /// Each patch's [pixels](crate::Pass::pixels). It begins the first part.
    Patches { out: ValueId },
    /// The rows of `table` make a square, which is [stretched](crate::Pass::taps) over the picture. Each patch gets
    /// what then lies under it.
    Locate { table: WeightId, out: ValueId },
    /// Centres and norms every run of numbers as long as the gain, and adds `bias`. `out` may be wider than `x` and
    /// have fewer rows, which joins a token's patches.
    LayerNorm { x: ValueId, norm: Norm, bias: WeightId, out: ValueId },
    /// `out = x · Φ(x)`.
    Gelu { x: ValueId, curve: Curve, out: ValueId },
    /// Leaves each patch's row on the shelf for a later part.
    Keep { x: ValueId },
    /// The rows that were last kept. It begins a part.
    Recall { out: ValueId },
    /// Rotates `k` in place, and leaves it on the shelf with `v`, where they replace those of the layer before.
    WriteKeys { k: ValueId, v: ValueId },
    /// Rotates `q` in place, and attends to all the picture's patches, scaled by `width^-½`.
    Attend { q: ValueId, out: ValueId },
    /// Makes `x` a [level](crate::Tower::levels) of the tokens' rows on the shelf.
    Shelve { x: ValueId, level: usize },
    /// `out = x`, but where a row of the step [shows](crate::Step::shelf_rows) a picture: there level 0 replaces `x`,
    /// and any other is added to it. `x` may be a slice of the tokens, and `slice` then says which.
    Show { x: ValueId, level: usize, slice: usize, out: ValueId },
}

/// How [`PictureOp::Gelu`] computes `Φ`, the normal distribution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    /// Exactly.
    Erf,
    /// As `(1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`.
    Tanh,
}

impl PictureOp {
    /// See [`Op::name`](crate::Op::name).
    pub fn name(&self) -> &'static str {
        match self {
            Self::Patches { .. } => "patches",
            Self::Locate { .. } => "locate",
            Self::LayerNorm { .. } => "layer_norm",
            Self::Gelu { .. } => "gelu",
            Self::Keep { .. } => "keep",
            Self::Recall { .. } => "recall",
            Self::WriteKeys { .. } => "write_keys",
            Self::Attend { .. } => "attend",
            Self::Shelve { .. } => "shelve",
            Self::Show { .. } => "show",
        }
    }

    /// See [`Op::operands_mut`](crate::Op::operands_mut).
    pub fn operands_mut(&mut self) -> Vec<(&mut ValueId, Access)> {
        use Access::{Read, Update, Write};
        match self {
            Self::Patches { out } | Self::Locate { out, .. } | Self::Recall { out } => vec![(out, Write)],
            Self::LayerNorm { x, out, .. } | Self::Gelu { x, out, .. } | Self::Show { x, out, .. } => {
                vec![(x, Read), (out, Write)]
            }
            Self::Keep { x } | Self::Shelve { x, .. } => vec![(x, Read)],
            Self::WriteKeys { k, v } => vec![(v, Read), (k, Update)],
            Self::Attend { q, out } => vec![(q, Update), (out, Write)],
        }
    }

    /// Every weight that the op names.
    pub fn weights_mut(&mut self) -> Vec<&mut WeightId> {
        match self {
            Self::Locate { table, .. } => vec![table],
            Self::LayerNorm { norm, bias, .. } => vec![&mut norm.gain, bias],
            Self::Patches { .. }
            | Self::Gelu { .. }
            | Self::Keep { .. }
            | Self::Recall { .. }
            | Self::WriteKeys { .. }
            | Self::Attend { .. }
            | Self::Shelve { .. }
            | Self::Show { .. } => Vec::new(),
        }
    }
}
