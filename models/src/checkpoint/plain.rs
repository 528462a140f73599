//! Unquantised tensors, under each of the names that transformers has saved them by.

use std::path::Path;

use jumar_devices::{Role, Tensor};

use super::Names;
use super::matrix::Matrix;
use super::store::Store;
use crate::Result;

const HEAD: &str = "lm_head.weight";
/// How many rows of a head are compared with the embedding at a time: few enough to stay in a core's cache.
const COMPARED_ROWS: usize = 32;

pub(super) fn find(store: &Store, tensor: &Tensor) -> Result<Matrix> {
    if !store.has(&tensor.name) {
        // Of two tied tensors a writer keeps one, and not always the embedding.
        if tensor.role == Role::TiedTable && store.has(HEAD) {
            return store.get(HEAD)?.matrix(tensor.shape);
        }
        if tensor.role == Role::Head {
            return Err(store.missing(HEAD, "if the head is the embedding, set `tie_word_embeddings` to true"));
        }
        if let Some(fused) = Fused::of(&tensor.name).filter(|fused| store.has(&fused.name)) {
            return fused.matrix(store, tensor.shape);
        }
    }
    store.get(&tensor.name)?.matrix(tensor.shape)
}

/// Whether the checkpoint holds a head of floats that is no copy of its embedding. Both have `shape`.
pub(crate) fn has_own_head(folder: &Path, names: Names, shape: [usize; 2]) -> Result<bool> {
    let mut store = Store::open(folder)?;
    store.open_text_model(names);
    if !store.has(HEAD) {
        return Ok(false);
    }
    let head = store.get(HEAD)?.matrix(shape)?;
    let table = store.get(names.table)?.matrix(shape)?;
    if head.float_type()? != table.float_type()? {
        return Ok(true);
    }
    // Training may have changed only the rows of a few tokens, anywhere.
    let [rows, columns] = shape;
    for first in (0..rows).step_by(COMPARED_ROWS) {
        let compared = first..rows.min(first + COMPARED_ROWS);
        if head.read(&compared, &(0..columns))? != table.read(&compared, &(0..columns))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// An expert's projection within a tensor that holds all the layer's experts: `[experts, parts * rows, columns]`.
struct Fused {
    name: String,
    expert: usize,
    part: usize,
    parts: usize,
}

impl Fused {
    fn of(name: &str) -> Option<Self> {
        let (mlp, rest) = name.split_once(".experts.")?;
        let (expert, projection) = rest.split_once('.')?;
        let (fused, part, parts) = match projection {
            "gate_proj.weight" => ("gate_up_proj", 0, 2),
            "up_proj.weight" => ("gate_up_proj", 1, 2),
            "down_proj.weight" => ("down_proj", 0, 1),
            _ => return None,
        };
        Some(Self { name: format!("{mlp}.experts.{fused}"), expert: expert.parse().ok()?, part, parts })
    }

    fn matrix(&self, store: &Store, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        let stack = store.get(&self.name)?.stacked(self.expert, [self.parts * rows, columns])?;
        Ok(stack.rows_from(self.part * rows, rows))
    }
}
