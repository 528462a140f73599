//! The pictures of a step: those that it encodes, and those that its spans show.
//!
//! Each rank has a *shelf* with a row for each token of some pictures. The scheduler gives a picture a place there,
//! the tower fills that place over one step or many, and from then on any span may show any of its rows.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Picture, Placed, Span, Step};

/// A picture's size in tokens, which follow one another row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid {
    /// From top to bottom.
    pub rows: usize,
    /// From left to right.
    pub columns: usize,
}

/// A share of the work on one picture. It is done before the step's plan runs.
#[derive(Clone, Debug)]
pub struct Encode {
    /// What is encoded.
    pub picture: Arc<Picture>,
    /// Its first row on the shelf, a multiple of [`Grid::ALIGNMENT`]. It has [`Grid::room`] rows from there.
    pub place: usize,
    /// A part of its [effort](crate::Tower::effort), which starts at 0 or where the last part ended. No bit of the
    /// result depends on where the parts end.
    pub effort: Range<usize>,
}

/// What pictures mean for one span. The default is that of a sequence without any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sight {
    /// The [lags](Grid::lag) of the pictures that end before the span's first row, added up.
    pub lag: usize,
    /// Those that have a token in the span, in order. Each has been encoded to its end.
    pub pictures: Vec<Shown>,
}

/// A picture of a sequence that is on the shelf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shown {
    /// The position of its first token, which may be before the span's.
    pub start: usize,
    /// Its size.
    pub grid: Grid,
    /// Its first row on the shelf.
    pub place: usize,
}

impl Grid {
    /// Places on the shelf are multiples of this, so that kernels can take a picture's patches in whole blocks.
    pub const ALIGNMENT: usize = 16;

    /// That of `picture`.
    pub fn of(picture: &Picture) -> Self {
        Self { rows: picture.height / picture.tile, columns: picture.width / picture.tile }
    }

    /// How many tokens it has.
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    /// How many rows of the shelf it takes.
    pub fn room(self) -> usize {
        self.tokens().next_multiple_of(Self::ALIGNMENT)
    }

    /// How far it makes the rope fall behind the positions in the cache: to the rope, it is as long as its longer side.
    pub fn lag(self) -> usize {
        self.tokens() - self.rows.max(self.columns)
    }
}

impl Sight {
    /// For a span at `positions` of a sequence with these `pictures`. `place` is asked for those that the span shows.
    pub fn of(pictures: &[Placed], positions: Range<usize>, mut place: impl FnMut(&Placed) -> usize) -> Self {
        let mut sight = Self::default();
        for placed in pictures.iter().take_while(|placed| placed.position < positions.end) {
            let grid = Grid::of(&placed.picture);
            if placed.position + grid.tokens() <= positions.start {
                sight.lag += grid.lag();
            } else {
                sight.pictures.push(Shown { start: placed.position, grid, place: place(placed) });
            }
        }
        sight
    }

    /// The [coordinates](crate::Coordinate) of the token at a position of the span, or after it.
    pub fn coordinates(&self, position: usize) -> [usize; 3] {
        let mut lag = self.lag;
        for Shown { start, grid, .. } in self.pictures.iter().take_while(|shown| shown.start <= position) {
            let token = position - start;
            if token < grid.tokens() {
                let time = start - lag;
                return [time, time + token / grid.columns, time + token % grid.columns];
            }
            lag += grid.lag();
        }
        [position - lag; 3]
    }

    /// The row of the shelf that the token at a position shows, if it is a picture's.
    pub fn shelf_row(&self, position: usize) -> Option<usize> {
        let shown = self.pictures.iter().rfind(|shown| shown.start <= position)?;
        let token = position - shown.start;
        (token < shown.grid.tokens()).then_some(shown.place + token)
    }
}

impl Step {
    /// Every row's [coordinates](crate::Coordinate), by which it is rotated.
    pub fn coordinates(&self) -> impl Iterator<Item = [usize; 3]> + '_ {
        self.sights().map(|(sight, position)| sight.coordinates(position))
    }

    /// For every row, the row of the shelf that it shows, if any.
    pub fn shelf_rows(&self) -> impl Iterator<Item = Option<usize>> + '_ {
        self.sights().map(|(sight, position)| sight.shelf_row(position))
    }

    fn sights(&self) -> impl Iterator<Item = (&Sight, usize)> {
        self.spans.iter().flat_map(|span: &Span| (span.position..span.end()).map(move |at| (&span.sight, at)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Digest;

    #[test]
    fn a_token_has_the_same_coordinates_and_row_however_its_prompt_is_chunked() {
        let placed = |position, height, width| {
            let picture = Picture { digest: Digest([0; 32]), width, height, tile: 1, frames: Vec::new() };
            Placed { position, picture: Arc::new(picture) }
        };
        let pictures = [placed(1, 2, 3), placed(7, 2, 1), placed(10, 2, 2)];
        let first = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]];
        let third = [[7, 7, 7], [7, 7, 8], [7, 8, 7], [7, 8, 8]];
        let coordinates = [&[[0; 3]][..], &first, &[[4, 4, 4], [4, 5, 4], [6; 3]], &third, &[[9; 3]]].concat();
        let rows = [0, 100, 101, 102, 103, 104, 105, 700, 701, 0, 1000, 1001, 1002, 1003, 0];
        for start in 0..rows.len() {
            for end in start + 1..=rows.len() {
                let sight = Sight::of(&pictures, start..end, |placed| 100 * placed.position);
                for at in start..end {
                    assert_eq!((sight.coordinates(at), sight.shelf_row(at).unwrap_or(0)), (coordinates[at], rows[at]));
                }
            }
        }
    }
}
