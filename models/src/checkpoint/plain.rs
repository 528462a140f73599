//! Unquantised tensors, under each of the names that transformers has saved them by.

use jumar_devices::{Role, Tensor};

use super::matrix::Matrix;
use super::store::Store;
use crate::Result;

const HEAD: &str = "lm_head.weight";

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
