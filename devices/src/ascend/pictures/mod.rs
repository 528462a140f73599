//! The shelf, and what the host prepares for the tower and for the rows that show pictures.
//!
//! A tower's shapes follow its pictures, so its ops are launched one by one, and never recorded.

mod attention;
mod ops;
mod staging;

use self::attention::PatchAttention;
pub use self::staging::Staged;
use super::Shared;
use super::cann::{DataType, Tensor};
use super::footprint::FLOAT_BYTES;
use super::model::Model;
use super::weights::{Constant, Uploader, narrow};
use crate::{Program, Purpose, Result, Tower};

/// What a rank keeps for pictures.
pub struct Shelf {
    /// In tokens.
    room: usize,
    /// For each level, a row for each token, and then one of zeros for the rows of text.
    levels: Vec<Constant>,
    /// A row for each patch.
    kept: Constant,
    /// Each patch's cosines and its sines, as the rope takes them.
    angles: [Constant; 2],
    attention: PatchAttention,
    /// The activation for each byte of each channel.
    colours: [[[u8; FLOAT_BYTES]; 256]; 3],
    /// For a pass: the four cells around each patch, as `[4, patches]`, and their weights.
    taps: [Constant; 2],
    /// For a step: its [`Sights`], end to end.
    sights: Constant,
}

/// What pictures mean for each row of a step. These have fixed addresses for a number of rows, as a recording needs.
pub struct Sights {
    /// `[3, rows]`: by how much each coordinate exceeds the time.
    pub offsets: Tensor,
    /// The row of the shelf, or the row of zeros.
    rows: Tensor,
    /// `[rows, 1]`: whether it shows a picture.
    shows: Tensor,
}

impl Shelf {
    /// Allocates `room` for so many tokens.
    pub fn new(shared: &Shared, model: &Model, tower: &Tower, uploader: &mut Uploader, room: usize) -> Result<Self> {
        let patches = room * tower.patches_per_token();
        let in_pass = pass_patches(&model.program, tower);
        let attention = PatchAttention::new(shared, model, tower, uploader, [patches, in_pass])?;
        let floats = |dims: &[usize]| uploader.zeros(model.float(), dims, "the pictures");
        let indices = |count: usize| uploader.zeros(DataType::I32, &[count], "the pictures");
        let halves = |numbers: [f32; 256]| narrow(&numbers, model.dtype).as_chunks().0.try_into().expect("as many");
        Ok(Self {
            room,
            levels: (0..tower.levels).map(|_| floats(&[room + 1, tower.level_width])).collect::<Result<_>>()?,
            kept: floats(&[patches, tower.width])?,
            angles: [floats(&[patches, tower.heads.width])?, floats(&[patches, tower.heads.width])?],
            attention,
            colours: tower.colours().map(halves),
            taps: [indices(4 * in_pass)?, floats(&[4 * in_pass])?],
            sights: indices(Self::sight_layout(model.program.max_extent.rows)[2] / size_of::<i32>())?,
        })
    }

    /// What one token takes.
    pub fn token_bytes(tower: &Tower) -> usize {
        let patch = tower.width + 2 * tower.heads.width + 2 * PatchAttention::padded_numbers(tower);
        (tower.levels * tower.level_width + tower.patches_per_token() * patch) * FLOAT_BYTES
    }

    /// A bound on the temporaries of one of the tower's ops, by the hungriest: a bias that the 310P adds, the four taps
    /// and their products, or attention.
    pub fn scratch_bytes(program: &Program) -> usize {
        let Some((tower, plan)) = program.tower.as_ref().zip(program.plan_for(Purpose::Tower)) else { return 0 };
        let largest = program.plan(plan).values.iter().map(|value| value.bytes(program.max_extent, FLOAT_BYTES)).max();
        let patches = pass_patches(program, tower);
        let rows = 10 * patches * tower.width.max(PatchAttention::padded_numbers(tower)) * FLOAT_BYTES;
        rows.max(3 * largest.unwrap_or(0)).max(PatchAttention::scratch_bytes(tower, patches))
    }

    /// Those of a step with so many rows, padding included.
    pub fn sights(&self, rows: usize) -> Sights {
        let [after_offsets, after_rows, _] = Self::sight_layout(rows);
        let address = self.sights.tensor.address;
        Sights {
            offsets: Tensor::new(address, DataType::I32, &[3, rows]),
            rows: Tensor::new(address + after_offsets, DataType::I32, &[rows]),
            shows: Tensor::new(address + after_rows, DataType::Bool, &[rows, 1]),
        }
    }

    /// Where each of the [`Sights`] ends, with the gap that aligns the next.
    fn sight_layout(rows: usize) -> [usize; 3] {
        let mut end = 0;
        [3 * size_of::<i32>(), size_of::<i32>(), 1].map(|bytes| {
            end += (rows * bytes).next_multiple_of(64);
            end
        })
    }
}

/// The most patches in a pass.
fn pass_patches(program: &Program, tower: &Tower) -> usize {
    program.max_extent.rows.next_multiple_of(tower.patches_per_token())
}
