//! The rope's cosines and sines. A step looks its rows' angles up once, and all its layers share them.

use super::cann::Tensor;
use super::cann::operators::{Embedding, ReduceSum};
use super::math::Math;
use super::model::Model;
use super::weights::{Constant, Uploader, narrow};
use crate::{Input, Plan, Result, Rope};

/// The angles of one rope.
pub struct Angles {
    rope: Rope,
    /// The cosines, then the sines.
    tables: [Table; 2],
    /// If some pairs do not turn by time: `[3, 1, width]`, with a one where a column follows that coordinate.
    axes: Option<Constant>,
}

struct Table {
    by_position: Constant,
    /// Room for the rows of a step.
    by_row: Constant,
}

impl Angles {
    /// Uploads the angles of the first `positions` positions, once for each rope by which a plan rotates.
    pub fn all(model: &Model, uploader: &mut Uploader, positions: usize) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for plan in &model.program.plans {
            let rotates = plan.nodes.iter().any(|node| node.op.inputs().contains(&Input::Positions));
            if rotates && Self::of(&all, plan).is_none() {
                all.push(Self::new(model, &plan.rope, uploader, positions)?);
            }
        }
        Ok(all)
    }

    /// Those among `all` that `plan` uses.
    pub fn of<'a>(all: &'a [Self], plan: &Plan) -> Option<&'a Self> {
        all.iter().find(|angles| angles.rope == plan.rope)
    }

    fn new(model: &Model, rope: &Rope, uploader: &mut Uploader, positions: usize) -> Result<Self> {
        let mut cosines = Vec::new();
        let mut sines = Vec::new();
        for position in 0..positions {
            let (cos, sin): (Vec<f32>, Vec<f32>) = rope.at([position; 3]).unzip();
            // The operator wants rows as wide as a head, with the angles twice.
            cosines.extend(narrow(&cos, model.dtype).repeat(2));
            sines.extend(narrow(&sin, model.dtype).repeat(2));
        }
        let step_dims = [model.program.max_extent.rows, rope.width()];
        let mut upload = |bytes: &[u8]| -> Result<Table> {
            Ok(Table {
                by_position: uploader.constant(model.float(), &[positions, rope.width()], bytes, "the rope table")?,
                by_row: Constant::new(&uploader.context(), model.float(), &step_dims, "a step's angles")?,
            })
        };
        let tables = [upload(&cosines)?, upload(&sines)?];
        let follows = |axis: usize| rope.axes.repeat(2).into_iter().map(move |own| f32::from(own as usize == axis));
        let ones = narrow(&(0..3).flat_map(follows).collect::<Vec<_>>(), model.dtype);
        let axes = (!ones.is_empty())
            .then(|| uploader.constant(model.float(), &[3, 1, rope.width()], &ones, "the rope table"));
        Ok(Self { rope: rope.clone(), tables, axes: axes.transpose()? })
    }

    /// Queues the look-up for a step's `positions`. With `offsets`, which are `[3, rows]`, each coordinate has its own.
    pub fn look_up(&self, math: &mut Math, positions: Tensor, offsets: Option<Tensor>) -> Result<()> {
        let rows = positions.size(0);
        let apart = self.axes.as_ref().zip(offsets);
        let apart =
            apart.map(|(axes, offsets)| math.add(offsets, positions).map(|all| (axes.tensor, all))).transpose()?;
        for Table { by_position, by_row } in &self.tables {
            let out = by_row.tensor.narrowed(0, 0..rows);
            let Some((axes, coordinates)) = apart else {
                math.queue.launch(Embedding { weight: by_position.tensor, indices: positions, out })?;
                continue;
            };
            let by_each = math.select(by_position.tensor, coordinates)?.reshaped(&[3, rows, out.size(1)]);
            let this = math.mul(by_each, axes)?;
            math.queue.launch(ReduceSum { this, dims: [0].into(), keep_dims: false, dtype: out.dtype, out })?;
        }
        Ok(())
    }

    /// The cosines and the sines of a step's rows, once [`Self::look_up`] has run.
    pub fn of_rows(&self, rows: usize) -> [Tensor; 2] {
        self.tables.each_ref().map(|table| table.by_row.tensor.narrowed(0, 0..rows))
    }
}
