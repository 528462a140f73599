//! The rope's cosines and sines. A step looks its rows' angles up once, and all its layers share them.

use super::cann::operators::Embedding;
use super::cann::{Queue, Tensor};
use super::model::Model;
use super::weights::{Constant, Uploader, narrow};
use crate::{Input, Plan, Result, Rope};

/// The angles of one rope.
pub struct Angles {
    rope: Rope,
    /// The cosines, then the sines.
    tables: [Table; 2],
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
        Ok(Self { rope: rope.clone(), tables: [upload(&cosines)?, upload(&sines)?] })
    }

    /// Queues the look-up for a step's `positions`.
    pub fn look_up(&self, queue: &mut Queue, positions: Tensor) -> Result<()> {
        for Table { by_position, by_row } in &self.tables {
            let out = by_row.tensor.narrowed(0, 0..positions.size(0));
            queue.launch(Embedding { weight: by_position.tensor, indices: positions, out })?;
        }
        Ok(())
    }

    /// The cosines and the sines of a step's rows, once [`Self::look_up`] has run.
    pub fn of_rows(&self, rows: usize) -> [Tensor; 2] {
        self.tables.each_ref().map(|table| table.by_row.tensor.narrowed(0, 0..rows))
    }
}
