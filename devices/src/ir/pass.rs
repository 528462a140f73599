//! Cuts a step's work on pictures into passes, and says what each patch of a pass starts from.
//!
//! Patches are numbered token by token, and row by row within a token.

use std::iter::zip;
use std::ops::Range;

use crate::{Encode, Extent, Grid, Picture, PlanId, Program, Purpose, Rope, Shape, Tower};

/// Some tokens of a picture on their way through one part of the [`Tower`].
#[derive(Clone, Debug)]
pub struct Pass<'a> {
    /// The rank's tower.
    pub tower: &'a Tower,
    /// The part's nodes in the tower's plan.
    pub nodes: Range<usize>,
    /// Which of the picture's tokens; never none.
    pub tokens: Range<usize>,
    /// The picture's first row on the shelf.
    pub place: usize,
    /// The picture's size.
    pub grid: Grid,
    plan: PlanId,
    rope: &'a Rope,
    picture: &'a Picture,
}

impl Program {
    /// The passes that do `encodes`, in order. None has more patches than the largest step has rows, unless one token has.
    pub fn passes<'a>(&'a self, encodes: &'a [Encode]) -> Vec<Pass<'a>> {
        let mut passes = Vec::new();
        // Of several stages, only the first has the tower.
        let Some((tower, plan)) = self.tower.as_ref().zip(self.plan_for(Purpose::Tower)) else { return passes };
        for Encode { picture, place, effort } in encodes {
            let rope = &self.plan(plan).rope;
            let grid = Grid::of(picture);
            let most = self.max_extent.rows.div_ceil(tower.patches_per_token());
            let progress = zip(tower.progress(grid, effort.start), tower.progress(grid, effort.end));
            for (nodes, (start, end)) in zip(Tower::parts(&self.plan(plan).nodes), progress) {
                // Equal shares, so that none is too short to be efficient.
                let count = (end - start).div_ceil(most);
                let edge = |pass: usize| start + (end - start) * pass / count;
                for tokens in (0..count).map(|pass| edge(pass)..edge(pass + 1)) {
                    passes.push(Pass { tower, nodes: nodes.clone(), tokens, place: *place, grid, plan, rope, picture });
                }
            }
        }
        passes
    }
}

impl Pass<'_> {
    /// The tower's plan, with a row for each patch.
    pub fn shape(&self) -> Shape {
        Shape { plan: self.plan, rows: self.patches().len(), decode: false }
    }

    /// What decides the sizes of its values.
    pub fn extent(&self) -> Extent {
        Extent { rows: self.patches().len(), outputs: 0 }
    }

    /// Its patches, among the picture's.
    pub fn patches(&self) -> Range<usize> {
        self.patches_of(self.tokens.clone())
    }

    /// Its tokens, as rows of the shelf.
    pub fn shelf_rows(&self) -> Range<usize> {
        self.place + self.tokens.start..self.place + self.tokens.end
    }

    /// Its patches, among those of the whole shelf.
    pub fn shelf_patches(&self) -> Range<usize> {
        self.patches_of(self.shelf_rows())
    }

    /// All the picture's patches, among those of the whole shelf.
    pub fn picture_patches(&self) -> Range<usize> {
        self.patches_of(self.place..self.place + self.grid.tokens())
    }

    /// Writes a patch's numbers to `out`: by channel, by frame, by row and by column. `colours` has the
    /// [number](Tower::colours) for each byte of each channel.
    pub fn pixels<T: Copy>(&self, patch: usize, colours: &[[T; 256]; 3], out: &mut [T]) {
        let Picture { frames, width, .. } = self.picture;
        let side = self.tower.patch;
        let [top, left] = self.position(patch).map(|patches| patches * side);
        for (index, square) in out.chunks_exact_mut(side * side).enumerate() {
            let channel = index / self.tower.frames;
            let frame = &frames[(index % self.tower.frames).min(frames.len() - 1)];
            for (row, line) in (top..).zip(square.chunks_exact_mut(side)) {
                let pixels = frame[3 * (row * width + left)..][..3 * side].as_chunks::<3>().0;
                for (number, pixel) in zip(line, pixels) {
                    *number = colours[channel][usize::from(pixel[channel])];
                }
            }
        }
    }

    /// The four cells of a square of `side` by `side` that lie around a patch, each with its bilinear weight. The
    /// square's corners are on the picture's corner patches.
    pub fn taps(&self, patch: usize, side: usize) -> [(usize, f32); 4] {
        let along = |index: usize, tokens: usize| {
            let at = (index * (side - 1)) as f32 / (tokens * self.tower.merge - 1).max(1) as f32;
            let before = (at as usize).min(side - 1);
            [(before, 1.0 - at.fract()), ((before + 1).min(side - 1), at.fract())]
        };
        let [row, column] = self.position(patch);
        let rows = along(row, self.grid.rows);
        let columns = along(column, self.grid.columns);
        std::array::from_fn(|tap| (rows[tap / 2].0 * side + columns[tap % 2].0, rows[tap / 2].1 * columns[tap % 2].1))
    }

    /// The `(cos, sin)` by which each pair of a patch's query and key turns.
    pub fn angles(&self, patch: usize) -> impl Iterator<Item = (f32, f32)> + '_ {
        let [row, column] = self.position(patch);
        self.rope.at([0, row, column])
    }

    fn patches_of(&self, tokens: Range<usize>) -> Range<usize> {
        let each = self.tower.patches_per_token();
        tokens.start * each..tokens.end * each
    }

    /// A patch's row and column, in patches.
    fn position(&self, patch: usize) -> [usize; 2] {
        let merge = self.tower.merge;
        let token = patch / (merge * merge);
        [token / self.grid.columns * merge + patch / merge % merge, token % self.grid.columns * merge + patch % merge]
    }
}
