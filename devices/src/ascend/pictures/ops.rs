//! Each of the ops for pictures as calls of CANN's operators.

use super::{Shelf, Staged};
use crate::ascend::cann::operators::*;
use crate::ascend::cann::{DataType, Scalar, Tensor};
use crate::ascend::math::Math;
use crate::ascend::ops::{Launcher, compose_rope};
use crate::{Curve, Error, Norm, Op, Pass, PictureOp, Result, ValueId, WeightId};

impl<'a> Launcher<'a> {
    /// Queues a pass. The launcher has its shape and its extent.
    pub fn run_pass(&mut self, pass: &Pass, staged: &mut Staged) -> Result<()> {
        for node in &self.plan().nodes[pass.nodes.clone()] {
            match node.op {
                Op::Picture(op) => {
                    self.queue.recycle();
                    self.tower_op(op, pass, staged).map_err(|error| Self::blame(&node.op, error))?;
                }
                _ => self.run(&node.op)?,
            }
        }
        Ok(())
    }

    /// Queues an op of the text model.
    pub fn show(&mut self, op: PictureOp) -> Result<()> {
        let PictureOp::Show { x, level, slice, out } = op else {
            return Err(Error::Fault("it runs outside the tower".into()));
        };
        let shelf = self.shelf()?;
        let sights = shelf.sights(self.extent.rows);
        let [x, out] = [x, out].map(|id| self.value(id));
        let first = slice * x.size(0);
        let [rows, condition] = [sights.rows, sights.shows].map(|all| all.narrowed(0, first..first + x.size(0)));
        let pictures = self.math().select(shelf.levels[level].tensor, rows)?;
        if level == 0 {
            self.queue.launch(SWhere { condition, this: pictures, other: x, out })
        } else {
            self.add(x, pictures, out)
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn tower_op(&mut self, op: PictureOp, pass: &Pass, staged: &mut Staged) -> Result<()> {
        let shelf = self.shelf()?;
        let dtype = self.model.dtype;
        let stream = &self.queue.stream;
        let kept = shelf.kept.tensor.address + pass.shelf_patches().start * pass.tower.width * dtype.bytes();
        match op {
            PictureOp::Patches { out } => shelf.upload_patches(pass, (self.value(out).address, dtype), staged, stream),
            PictureOp::Locate { table, out } => {
                let table = self.model.weight(table)?.plain()?;
                // A table has one more row, of zeros.
                shelf.upload_taps(pass, ((table.size(0) - 1).isqrt(), dtype), staged, stream)?;
                self.locate(table, self.value(out))
            }
            PictureOp::LayerNorm { x, norm, bias, out } => self.layer_norm(self.value(x), norm, bias, self.value(out)),
            PictureOp::Gelu { x, curve, out } => {
                let approximate = (curve == Curve::Tanh).into();
                let [x, y] = [x, out].map(|id| self.value(id));
                self.queue.launch(GeluV2 { x, approximate, y })
            }
            PictureOp::Keep { x } => stream.copy(self.value(x).address, kept, self.value(x).bytes()),
            PictureOp::Recall { out } => stream.copy(kept, self.value(out).address, self.value(out).bytes()),
            PictureOp::WriteKeys { k, v } => {
                let k = self.rotate_patches(pass, k)?;
                let v = self.value(v).reshaped(&k.shape());
                shelf.attention.write(&mut self.math(), pass, k, v)
            }
            PictureOp::Attend { q, out } => {
                let q = self.rotate_patches(pass, q)?;
                let out = self.value(out).reshaped(&q.shape());
                shelf.attention.attend(&mut self.math(), pass, q, out)
            }
            PictureOp::Shelve { x, level } => {
                let first = pass.shelf_rows().start * pass.tower.level_width * dtype.bytes();
                stream.copy(self.value(x).address, shelf.levels[level].tensor.address + first, self.value(x).bytes())
            }
            PictureOp::Show { .. } => self.show(op),
        }
    }

    fn shelf(&self) -> Result<&'a Shelf> {
        self.shelf.ok_or_else(|| Error::Fault("the program has no tower".into()))
    }

    fn math(&mut self) -> Math<'_> {
        Math::new(self.queue, self.model.family)
    }

    fn locate(&mut self, table: Tensor, out: Tensor) -> Result<()> {
        let patches = out.size(0);
        let [cells, weights] = self.shelf()?.taps.each_ref().map(|taps| taps.tensor.narrowed(0, 0..4 * patches));
        let around = self.math().select(table, cells)?.reshaped(&[4, patches, out.size(1)]);
        let this = self.math().mul(around, weights.reshaped(&[4, patches, 1]))?;
        self.queue.launch(ReduceSum { this, dims: [0].into(), keep_dims: false, dtype: out.dtype, out })
    }

    fn layer_norm(&mut self, x: Tensor, norm: Norm, bias: WeightId, out: Tensor) -> Result<()> {
        let gamma = self.model.weight(norm.gain)?.plain()?;
        let beta = self.model.weight(bias)?.plain()?;
        let runs = [x.elements() / gamma.size(0), gamma.size(0)];
        let [input, out] = [x, out].map(|tensor| tensor.reshaped(&runs));
        let epsilon = norm.epsilon.into();
        if self.model.family.layer_norm {
            let normalized_shape = [gamma.dims[0]].into();
            let [weight, bias] = [gamma, beta].map(Some);
            return self.queue.launch(LayerNorm {
                input,
                normalized_shape,
                weight,
                bias,
                eps: epsilon,
                out,
                ..Default::default()
            });
        }
        // CANN lists no aclnnLayerNorm for the 310P, so the fused one adds zeros.
        let x2 = self.queue.temporary(x.dtype, &runs)?;
        let x_out = self.queue.temporary(x.dtype, &runs)?;
        let mean_out = self.queue.temporary(DataType::F32, &[runs[0], 1])?;
        let rstd_out = self.queue.temporary(DataType::F32, &[runs[0], 1])?;
        self.queue.launch(Muls { this: input, other: Scalar(0), out: x2 })?;
        self.queue.launch(AddLayerNorm {
            x1: input,
            x2,
            gamma,
            beta,
            epsilon,
            y_out: out,
            mean_out,
            rstd_out,
            x_out,
            ..Default::default()
        })
    }

    /// Rotates a value in place, and gives it as `[patches, heads, head size]`.
    fn rotate_patches(&mut self, pass: &Pass, x: ValueId) -> Result<Tensor> {
        let heads = pass.tower.heads;
        let patches = pass.shelf_patches();
        let dims = [patches.len(), heads.kv, heads.width];
        let x = self.value(x);
        let angles = self.shelf()?.angles.each_ref().map(|table| table.tensor.narrowed(0, patches.clone()));
        let angles = angles.map(|rows| rows.reshaped(&[1, dims[0], 1, dims[2]]));
        compose_rope(&mut self.math(), x.reshaped(&[1, dims[0], dims[1], dims[2]]), angles)?;
        self.queue.recycle();
        Ok(x.reshaped(&dims))
    }
}
