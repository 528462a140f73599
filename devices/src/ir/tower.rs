//! A vision tower: one more graph, which turns a picture into rows of the [shelf](crate::Encode).
//!
//! Every patch attends to all others, so a picture cannot be chunked as a prompt is. The graph is therefore made of
//! *parts*, within which no patch needs another's result. A *pass* takes some of a picture's tokens through one part,
//! and a part begins when all tokens have passed the one before. So any picture can be cut into steps of any length,
//! and the arena need only hold one pass. Between parts, each patch keeps its row, its key and its value on the shelf.

use std::ops::Range;

use crate::{Grid, Heads, Node, Op, PictureOp};

/// What the scheduler and the devices must know of a tower.
#[derive(Clone, Debug, PartialEq)]
pub struct Tower {
    /// The pixels on a patch's side.
    pub patch: usize,
    /// The patches on a token's side.
    pub merge: usize,
    /// The frames in a patch.
    pub frames: usize,
    /// For red, green and blue: a byte enters as `(byte / 255 - mean) / deviation`.
    pub mean: [f32; 3],
    /// See `mean`.
    pub deviation: [f32; 3],
    /// The tokens of the largest picture.
    pub room: usize,
    /// The columns of a patch's row between the layers.
    pub width: usize,
    /// Its attention. In a [`Program`](crate::Program), the rank's share.
    pub heads: Heads,
    /// How many rows it gives each token: one in place of its embedding, and one for each layer with deepstack.
    pub levels: usize,
    /// The columns of those rows.
    pub level_width: usize,
    /// For each part.
    pub costs: Vec<PartCost>,
    /// The multiply-adds of a prompt's row in the text model.
    pub row_cost: usize,
}

/// The multiply-adds of one token in one part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartCost {
    /// In its matmuls; never zero.
    pub own: usize,
    /// In attention, for each token of the picture.
    pub per_token: usize,
}

impl Tower {
    /// The pixels on a token's side.
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    /// The patches that make a token.
    pub fn patches_per_token(&self) -> usize {
        self.merge * self.merge
    }

    /// The numbers of a patch as it enters.
    pub fn patch_numbers(&self) -> usize {
        3 * self.frames * self.patch * self.patch
    }

    /// For red, green and blue, the number that each byte enters as.
    pub fn colours(&self) -> [[f32; 256]; 3] {
        let number = |channel: usize, byte: usize| (byte as f32 / 255.0 - self.mean[channel]) / self.deviation[channel];
        std::array::from_fn(|channel| std::array::from_fn(|byte| number(channel, byte)))
    }

    /// Cuts a tower's nodes into its parts. No value lives from one part to the next.
    pub fn parts(nodes: &[Node]) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        nodes.chunk_by(|_, next| !matches!(next.op, Op::Picture(PictureOp::Recall { .. }))).map(move |part| {
            end += part.len();
            end - part.len()..end
        })
    }

    /// How many rows of a prompt take as many multiply-adds as a picture of that size.
    pub fn effort(&self, grid: Grid) -> usize {
        let all: u128 = self.token_costs(grid).map(|cost| cost * grid.tokens() as u128).sum();
        all.div_ceil(self.row_cost as u128) as usize
    }

    /// For each part, how many tokens have passed it once so much effort has been spent.
    pub fn progress(&self, grid: Grid, effort: usize) -> impl Iterator<Item = usize> {
        let mut left = effort as u128 * self.row_cost as u128;
        self.token_costs(grid).map(move |cost| {
            let passed = (left / cost).min(grid.tokens() as u128);
            left = left.saturating_sub(cost * grid.tokens() as u128);
            passed as usize
        })
    }

    fn token_costs(&self, grid: Grid) -> impl Iterator<Item = u128> {
        self.costs.iter().map(move |cost| cost.own as u128 + cost.per_token as u128 * grid.tokens() as u128)
    }
}
