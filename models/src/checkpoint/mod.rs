//! A folder of safetensors files as a [`WeightSource`].

mod plain;
pub(crate) mod shards;
mod store;

use std::path::Path;

use jumar_devices::{Encoding, Graph, Slab, Tensor, WeightSource};

use crate::Result;
use store::Store;

pub(crate) struct Checkpoint {
    store: Store,
}

impl Checkpoint {
    pub fn open(folder: &Path, graph: &Graph) -> Result<Self> {
        let checkpoint = Self { store: Store::open(folder)? };
        for tensor in graph.weights.iter().flat_map(|weight| &weight.parts) {
            checkpoint.encoding(tensor)?;
        }
        Ok(checkpoint)
    }
}

impl WeightSource for Checkpoint {
    fn encoding(&self, tensor: &Tensor) -> jumar_devices::Result<Encoding> {
        Ok(Encoding::Float(plain::find(&self.store, tensor)?.float_type()?))
    }

    fn read(&self, tensor: &Tensor) -> jumar_devices::Result<Slab> {
        let matrix = plain::find(&self.store, tensor)?;
        let data = matrix.read(&tensor.rows, &tensor.columns)?;
        Ok(Slab::floats(matrix.float_type()?, tensor.rows.len(), tensor.columns.len(), data))
    }

    fn page_in(&self, tensor: &Tensor) {
        if let Ok(matrix) = plain::find(&self.store, tensor) {
            matrix.page_in(&tensor.rows);
        }
    }
}
