//! Unquantised tensors, under each of the names that transformers has saved them by.

use std::path::Path;

use jumar_devices::{Role, Tensor};
use safetensors::Dtype;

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
    let stored = store.get(&tensor.name)?;
    match stored.shape[..] {
        // A convolution whose stride is its size, over three colours, is a matrix.
        [rows, 3, frames, height, width] if [rows, 3 * frames * height * width] == tensor.shape => {
            Ok(Matrix::new(stored.clone(), tensor.shape, 0))
        }
        _ => stored.matrix(tensor.shape),
    }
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

/// An expert's projection within a tensor that holds all the layer's experts: `[experts, parts * rows, columns]`, or
/// in Qwen3-VL `[experts, columns, parts * rows]`.
struct Fused {
    experts: String,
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
        let experts = format!("{mlp}.experts");
        Some(Self { name: format!("{experts}.{fused}"), experts, expert: expert.parse().ok()?, part, parts })
    }

    fn matrix(&self, store: &Store, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        let stored = store.get(&self.name)?;
        if !matches!(stored.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            return Err(stored.error(format_args!(
                "holds all of a layer's experts in {}, but Jumar reads fused experts only as floats of 16 or 32 bits; \
                 serve the unquantised checkpoint with --quantization w8a8",
                stored.dtype
            )));
        }
        if self.is_transposed(store, if self.parts == 2 { [rows, columns] } else { [columns, rows] }) {
            let stack = stored.stacked(self.expert, [columns, self.parts * rows])?;
            return Ok(stack.transposed().rows_from(self.part * rows, rows));
        }
        Ok(stored.stacked(self.expert, [self.parts * rows, columns])?.rows_from(self.part * rows, rows))
    }

    /// One of the layer's two tensors may be square, but never both.
    fn is_transposed(&self, store: &Store, [inner, hidden]: [usize; 2]) -> bool {
        let has = |name: &str, matrix: [usize; 2]| {
            store.find(&format!("{}.{name}", self.experts)).is_some_and(|stored| stored.shape.ends_with(&matrix))
        };
        has("gate_up_proj", [hidden, 2 * inner]) && has("down_proj", [inner, hidden])
    }
}
