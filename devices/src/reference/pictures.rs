//! What each of the ops for pictures means.

use std::collections::BTreeMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::iter::zip;

use super::ops::{Context, Matrix, accumulate, dot, softmax, turn};
use crate::{Curve, Error, Pass, PictureOp, Result, ValueId};

unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
}

/// What has been written of the shelf.
#[derive(Default)]
pub(super) struct Shelf(BTreeMap<(Kind, usize), Vec<f32>>);

/// A level is numbered by tokens, and the others by patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Kept,
    Key,
    Value,
    Level(usize),
}

impl Shelf {
    fn put(&mut self, kind: Kind, first: usize, rows: Matrix) {
        self.0.extend(zip((first..).map(|index| (kind, index)), rows));
    }

    fn get(&self, kind: Kind, rows: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        let unwritten = |row| Error::Fault(format!("{kind:?} {row} of the shelf was read, but never written"));
        rows.into_iter().map(|row| self.0.get(&(kind, row)).cloned().ok_or_else(|| unwritten(row))).collect()
    }
}

impl Context<'_> {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn picture_op(&mut self, op: PictureOp) -> Result<()> {
        let pass = self.pass.ok_or_else(|| Error::Fault(format!("{} runs outside the tower", op.name())));
        match op {
            PictureOp::Patches { out } => self.write(out, patches(pass?)),
            PictureOp::Locate { table, out } => {
                let pass = pass?;
                let cells: Vec<&[f32]> = self.rows(table, 0).collect();
                let locate = |patch| {
                    let mut row = vec![0.0; cells[0].len()];
                    for (cell, weight) in pass.taps(patch, cells.len().isqrt()) {
                        accumulate(&mut row, weight, cells[cell]);
                    }
                    row
                };
                let rows = pass.patches().map(locate).collect();
                self.write(out, rows);
            }
            PictureOp::LayerNorm { x, norm, bias, out } => {
                let bias = &self.state.weights[bias.index()];
                let centre = |run: &[f32]| {
                    let mean = dot(run, &vec![1.0; run.len()]) / run.len() as f32;
                    run.iter().map(|x| x - mean).collect()
                };
                let mut runs = self.norm(self.read(x).concat().chunks(bias.len()).map(centre).collect(), norm);
                for run in &mut runs {
                    accumulate(run, 1.0, bias);
                }
                self.write(out, runs.concat().chunks(self.plan.value(out).width).map(<[f32]>::to_vec).collect());
            }
            PictureOp::Gelu { x, curve, out } => {
                self.write(out, self.read(x).iter().map(|row| row.iter().map(|&x| gelu(curve, x)).collect()).collect());
            }
            PictureOp::Keep { x } => self.shelve(Kind::Kept, pass?.shelf_patches().start, x),
            PictureOp::Recall { out } => self.write(out, self.state.shelf.get(Kind::Kept, pass?.shelf_patches())?),
            PictureOp::WriteKeys { k, v } => {
                let pass = pass?;
                self.write(k, rotate(pass, self.read(k)));
                self.shelve(Kind::Key, pass.shelf_patches().start, k);
                self.shelve(Kind::Value, pass.shelf_patches().start, v);
            }
            PictureOp::Attend { q, out } => {
                let pass = pass?;
                self.write(q, rotate(pass, self.read(q)));
                let keys = self.state.shelf.get(Kind::Key, pass.picture_patches())?;
                let values = self.state.shelf.get(Kind::Value, pass.picture_patches())?;
                let rows = self.read(q).iter().map(|row| attend(row, &keys, &values, pass.tower.heads.width)).collect();
                self.write(out, rows);
            }
            PictureOp::Shelve { x, level } => {
                let rows = self.read(x).concat();
                let rows = rows.chunks(pass.clone()?.tower.level_width).map(<[f32]>::to_vec).collect();
                self.state.shelf.put(Kind::Level(level), pass?.shelf_rows().start, rows);
            }
            PictureOp::Show { x, level, slice, out } => self.write(out, self.show(x, level, slice)?),
        }
        Ok(())
    }

    fn shelve(&mut self, kind: Kind, first: usize, x: ValueId) {
        let rows = self.read(x);
        self.state.shelf.put(kind, first, rows);
    }

    fn show(&self, x: ValueId, level: usize, slice: usize) -> Result<Matrix> {
        let mut rows = self.read(x);
        let first = slice * rows.len();
        for (row, shown) in zip(&mut rows, self.step.shelf_rows().skip(first)) {
            for picture in self.state.shelf.get(Kind::Level(level), shown)? {
                if level == 0 {
                    *row = picture;
                } else {
                    accumulate(row, 1.0, &picture);
                }
            }
        }
        Ok(rows)
    }
}

fn patches(pass: &Pass) -> Matrix {
    let colours = pass.tower.colours();
    let mut rows = vec![vec![0.0; pass.tower.patch_numbers()]; pass.patches().len()];
    for (patch, row) in zip(pass.patches(), &mut rows) {
        pass.pixels(patch, &colours, row);
    }
    rows
}

fn gelu(curve: Curve, x: f32) -> f32 {
    let x = f64::from(x);
    let odd = match curve {
        Curve::Erf => erf(x * FRAC_1_SQRT_2),
        Curve::Tanh => (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh(),
    };
    (x * (1.0 + odd) / 2.0) as f32
}

fn rotate(pass: &Pass, mut x: Matrix) -> Matrix {
    for (row, patch) in zip(&mut x, pass.patches()) {
        for head in row.chunks_mut(pass.tower.heads.width) {
            turn(head, pass.angles(patch));
        }
    }
    x
}

fn attend(queries: &[f32], keys: &Matrix, values: &Matrix, width: usize) -> Vec<f32> {
    let mut out = vec![0.0; queries.len()];
    for (head, mix) in out.chunks_mut(width).enumerate() {
        let columns = head * width..(head + 1) * width;
        let score = |key: &Vec<f32>| dot(&queries[columns.clone()], &key[columns.clone()]) / (width as f32).sqrt();
        for (share, value) in zip(softmax(&keys.iter().map(score).collect::<Vec<_>>()), values) {
            accumulate(mix, share, &value[columns.clone()]);
        }
    }
    out
}
