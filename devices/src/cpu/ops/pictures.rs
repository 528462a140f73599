//! The ops of a vision tower, and the one that shows its rows to the text model.

use std::iter::zip;

use super::Frame;
use super::rows::GRAIN;
use crate::cpu::kernels;
use crate::cpu::workers::Pool;
use crate::{PictureOp, ValueId};

impl Frame<'_> {
    /// # Safety
    /// No other op runs meanwhile.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) unsafe fn picture_op(&self, pool: &Pool, op: PictureOp) {
        let level = self.crew.level;
        let values = &self.values;
        let shelf = self.shelf.expect("a program with a tower has a shelf");
        let pass = || self.pass.expect("a tower's ops run in a pass");
        let each_row = |id: ValueId, work: &(dyn Fn(usize) + Sync)| {
            pool.split(values.height(id), GRAIN.div_ceil(values.width(id)), &|rows| rows.for_each(work));
        };
        let input = |id, row| values.row::<f32>(id, row);
        // SAFETY: here and below, the op has everything to itself, and the pool gives each row to one worker.
        let output = |id, row| unsafe { values.rows_mut::<f32>(id, row..row + 1) };
        let rotated = |id, row| {
            let heads = output(id, row);
            kernels::rope(level, heads, pass().tower.heads.width, shelf.angles.row(pass().shelf_patches().start + row));
            &*heads
        };
        match op {
            PictureOp::Patches { out } => each_row(out, &|row| {
                let patch = pass().patches().start + row;
                let kept = pass().shelf_patches().start + row;
                pass().pixels(patch, &shelf.colours, output(out, row));
                // SAFETY: as above.
                let angles = unsafe { shelf.angles.rows_mut(kept..kept + 1) };
                let (cosines, sines) = angles.split_at_mut(angles.len() / 2);
                for ((cos, sin), angle) in zip(cosines, sines).zip(pass().angles(patch)) {
                    (*cos, *sin) = angle;
                }
            }),
            PictureOp::Locate { table, out } => each_row(out, &|row| {
                let table = self.weights.matrix(table);
                let out = output(out, row);
                let mut cell = vec![0.0; out.len()];
                out.fill(0.0);
                for (index, weight) in pass().taps(pass().patches().start + row, table.outputs(0).isqrt()) {
                    table.row(index, &mut cell);
                    kernels::add_scaled(level, out, weight, &cell);
                }
            }),
            PictureOp::LayerNorm { x, norm, bias, out } => each_row(out, &|row| {
                let x = values.part(x, row * values.width(out)..(row + 1) * values.width(out));
                let [gain, bias] = [norm.gain, bias].map(|vector| self.weights.vector(vector));
                kernels::layer_norm(level, x, gain, bias, norm.epsilon, output(out, row));
            }),
            PictureOp::Gelu { x, curve, out } => {
                each_row(out, &|row| kernels::gelu(level, input(x, row), curve, output(out, row)));
            }
            PictureOp::Keep { x } => each_row(x, &|row| {
                let kept = pass().shelf_patches().start + row;
                // SAFETY: as above.
                unsafe { shelf.kept.rows_mut(kept..kept + 1) }.copy_from_slice(input(x, row));
            }),
            PictureOp::Recall { out } => each_row(out, &|row| {
                output(out, row).copy_from_slice(shelf.kept.row(pass().shelf_patches().start + row));
            }),
            PictureOp::WriteKeys { k, v } => each_row(k, &|row| {
                let width = pass().tower.heads.width;
                for (head, (key, value)) in zip(rotated(k, row).chunks(width), input(v, row).chunks(width)).enumerate()
                {
                    // SAFETY: as above.
                    unsafe { shelf.keys.write(head, pass().shelf_patches().start + row, key, value) };
                }
            }),
            PictureOp::Attend { q, out } => {
                each_row(q, &|row| _ = rotated(q, row));
                // SAFETY: passed on from the caller.
                unsafe { shelf.keys.attend(pool, pass().picture_patches(), *values, [q, out]) };
            }
            PictureOp::Shelve { x, level } => {
                // SAFETY: passed on from the caller.
                unsafe { shelf.levels[level].rows_mut(pass().shelf_rows()) }.copy_from_slice(values.all(x));
            }
            PictureOp::Show { x, level: which, slice, out } => {
                let first = slice * values.plan.value(x).rows.count(values.extent);
                let shown: Vec<_> = self.step.shelf_rows().skip(first).collect();
                each_row(out, &|row| match shown.get(row).copied().flatten().map(|at| shelf.levels[which].row(at)) {
                    None => output(out, row).copy_from_slice(input(x, row)),
                    Some(picture) if which == 0 => output(out, row).copy_from_slice(picture),
                    Some(picture) => kernels::sum(level, &[input(x, row), picture], 0, output(out, row)),
                });
            }
        }
    }
}
