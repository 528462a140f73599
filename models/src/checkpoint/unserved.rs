//! The parts of a checkpoint beside its text model, for a copy of the model to keep as they are.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use jumar_devices::{Role, Tensor};

use super::matrix::Matrix;
use super::store::Store;
use super::{Checkpoint, Entry, Names};
use crate::Result;

/// The tensors of a vision tower and of a head that drafts.
pub(crate) struct Unserved {
    pub source: Checkpoint,
    /// Each as a matrix, and its shape in the file.
    pub tensors: Vec<(Tensor, Vec<usize>)>,
}

impl Unserved {
    pub fn open(folder: &Path, names: Names) -> Result<Self> {
        let mut store = Store::open(folder)?;
        store.open_text_model(names);
        let mut entries = HashMap::new();
        let mut tensors = Vec::new();
        for (name, stored) in store.unused() {
            let numbers: usize = stored.shape.iter().product();
            if numbers > 0 && names.unserved.iter().any(|part| name.starts_with(part)) {
                let columns = stored.shape.last().copied().unwrap_or(1);
                let shape = [numbers / columns, columns];
                entries.insert(Arc::from(name), Entry::plain(Matrix::new(stored.clone(), shape, 0))?);
                tensors.push((Tensor::whole(name, Role::Vector, shape), stored.shape.clone()));
            }
        }
        Ok(Self { source: Checkpoint { entries }, tensors })
    }
}
