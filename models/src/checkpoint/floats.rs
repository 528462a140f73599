//! Small tensors of floats that no graph names: an adapter's, or a reranker's head.

use std::path::Path;

use super::store::Store;
use crate::Result;

/// Tensors that are read whole, by the names that their files give them.
pub(crate) struct Floats(Store);

impl Floats {
    /// Those of a checkpoint.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        Store::open(folder).map(Self)
    }

    /// Those of one file.
    pub fn of_file(folder: &Path, name: &str) -> Result<Self> {
        Store::of_files(folder, vec![name.to_owned()]).map(Self)
    }

    /// The names of those that have not been read, in order.
    pub fn names(&self) -> Vec<&str> {
        self.0.unused().into_iter().map(|(name, _)| name).collect()
    }

    /// A tensor that must have exactly this shape, row by row.
    pub fn read(&self, name: &str, shape: [usize; 2]) -> Result<Vec<f32>> {
        let stored = self.0.find(name).ok_or_else(|| self.0.missing(name, "check that the files are complete"))?;
        if stored.shape != shape {
            let found = &stored.shape;
            return Err(stored.error(format_args!(
                "has the shape {found:?} where {shape:?} is expected; check that it belongs to this model"
            )));
        }
        let matrix = stored.matrix(shape)?;
        matrix.float_type()?;
        matrix.all_numbers()
    }
}
