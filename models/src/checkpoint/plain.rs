//! Unquantised tensors, under each of the names that transformers has saved them by.

use std::path::Path;

use jumar_devices::{Role, Tensor};

use super::matrix::Matrix;
use super::store::Store;
use crate::Result;

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// Rows at each end of the vocabulary in which a head is compared with the embedding. Training a head changes every
/// row, and training an embedding those of the commonest tokens and of added ones.
const COMPARED_ROWS: usize = 1024;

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
pub(crate) fn has_own_head(folder: &Path, shape: [usize; 2]) -> Result<bool> {
    let (store, [rows, columns]) = (Store::open(folder)?, shape);
    let ends = |name| {
        let matrix = store.get(name)?.matrix(shape)?;
        matrix.float_type()?;
        let ends = [0..rows.min(COMPARED_ROWS), rows.saturating_sub(COMPARED_ROWS)..rows];
        ends.iter().map(|rows| matrix.read(rows, &(0..columns))).collect::<Result<Vec<_>>>()
    };
    Ok(store.has(HEAD) && ends(HEAD)? != ends(TABLE)?)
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
