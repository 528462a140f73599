//! A folder of safetensors files as a [`WeightSource`].
//!
//! Opening it finds and checks every tensor that the graph names, and accounts for those it does not, so a checkpoint
//! that does not fit its config fails before anything is loaded.

mod bands;
mod biases;
mod codes;
mod floats;
mod formats;
mod head;
mod matrix;
mod plain;
mod quantized;
pub(crate) mod shards;
mod store;
mod unread;
mod unserved;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use jumar_devices::{DType, Encoding, GraphResult, Role, Slab, Tensor, WeightSource};

use crate::builder::Blueprint;
use crate::error::bail;
use crate::{Error, Result};
pub(crate) use floats::Floats;
pub(crate) use formats::Format;
use formats::Module;
pub(crate) use head::HeadFiles;
use matrix::Matrix;
pub(crate) use matrix::read_ahead;
pub(crate) use plain::has_own_head;
use quantized::Quantized;
use store::Store;
use unread::Guard;
pub(crate) use unread::Names;
pub(crate) use unserved::Unserved;

/// What is said of a model that cannot generate.
pub(crate) const HEADLESS: &str = "a model without a head, which can embed texts but not generate them";

pub(crate) struct Checkpoint {
    entries: HashMap<Arc<str>, Entry>,
}

enum Entry {
    Plain(Matrix),
    Quantized(Box<Quantized>),
    /// A vector that is not stored as such.
    Derived(Vec<f32>),
}

impl Checkpoint {
    /// With `fewer_layers`, the user has asked for only the first of the checkpoint's layers.
    pub fn open(
        folder: &Path,
        Blueprint { graph, stored, .. }: &Blueprint,
        names: Names,
        format: Option<&Format>,
        fewer_layers: bool,
    ) -> Result<Self> {
        let mut store = Store::open(folder)?;
        let has_bare = |name: &str| name.strip_prefix(names.body).is_some_and(|bare| store.has(bare));
        let is_bare = |tensor: &Tensor| has_bare(&tensor.name) || has_bare(&names.within_text_model(&tensor.name));
        if !store.has_any_under(names.body) && stored.iter().any(is_bare) {
            if graph.results.iter().any(|result| matches!(result, GraphResult::Logits(_))) {
                return Err(Error::at(
                    folder,
                    format_args!("holds {HEADLESS}: no tensor's name starts with `{}`", names.body),
                ));
            }
            store.move_under(names.body, |name| !names.is_beside_body(name));
        }
        store.open_text_model(names);
        let checkpoint = Self::find(&store, stored, format)?;
        let guard = Guard { names, layers: graph.layers(), fewer_layers };
        for (name, stored) in store.unused() {
            guard.check(name, stored)?;
        }
        Ok(checkpoint)
    }

    /// Finds and checks these tensors, and no others.
    fn find(store: &Store, stored: &[Tensor], format: Option<&Format>) -> Result<Self> {
        let biased: HashSet<&str> = stored.iter().filter_map(|tensor| tensor.name.strip_suffix(".bias")).collect();
        let mut entries = HashMap::new();
        // A bias is settled with its weight.
        for tensor in stored.iter().filter(|tensor| !tensor.name.ends_with(".bias")) {
            let Some(name) = tensor.name.strip_suffix(".weight") else {
                entries.insert(tensor.name.clone(), Entry::plain(plain::find(store, tensor)?)?);
                continue;
            };
            let module = Module { store, name, shape: tensor.shape };
            let format = format.filter(|_| tensor.role != Role::Vector);
            let mut entry = match format.map(|format| format.find(&module)).transpose()?.flatten() {
                Some(quantized) => Entry::Quantized(Box::new(quantized)),
                None => Entry::plain(plain::find(store, tensor)?)?,
            };
            if let Some(bias) = biases::settle(&module, tensor, &mut entry, biased.contains(name))? {
                entries.insert(format!("{name}.bias").into(), bias);
            }
            entries.insert(tensor.name.clone(), entry);
        }
        Ok(Self { entries })
    }

    /// Checks that a folder holds these tensors. Files that cannot be read are left for [`Self::open`] to report.
    pub fn check_part(folder: &Path, tensors: &[Tensor], format: Option<&Format>) -> Result<()> {
        Store::open(folder).map_or(Ok(()), |store| Self::find(&store, tensors, format).map(drop))
    }

    fn entry(&self, tensor: &Tensor) -> Result<&Entry> {
        let Some(entry) = self.entries.get(&tensor.name) else { bail!("the model has no tensor `{}`", tensor.name) };
        Ok(entry)
    }
}

impl Entry {
    fn plain(matrix: Matrix) -> Result<Self> {
        matrix.float_type().map(|_| Entry::Plain(matrix))
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let Tensor { rows, columns, .. } = tensor;
        Ok(match self {
            Entry::Plain(matrix) => {
                Slab::floats(matrix.float_type()?, rows.len(), columns.len(), matrix.read(rows, columns)?)
            }
            Entry::Quantized(quantized) => quantized.read(tensor)?,
            Entry::Derived(vector) => Slab::from_f32(&vector[rows.clone()], 1, DType::F32),
        })
    }
}

impl WeightSource for Checkpoint {
    fn encoding(&self, tensor: &Tensor) -> jumar_devices::Result<Encoding> {
        Ok(match self.entry(tensor)? {
            Entry::Plain(matrix) => Encoding::Float(matrix.float_type()?),
            Entry::Quantized(_) if tensor.role == Role::Vision => Encoding::Float(DType::BF16),
            Entry::Quantized(quantized) => quantized.encoding(tensor)?,
            Entry::Derived(_) => Encoding::Float(DType::F32),
        })
    }

    fn read(&self, tensor: &Tensor) -> jumar_devices::Result<Slab> {
        match self.entry(tensor)? {
            Entry::Quantized(quantized) if tensor.role == Role::Vision => Ok(quantized.read_as_floats(tensor)?),
            entry => Ok(entry.read(tensor)?),
        }
    }

    fn page_in(&self, tensor: &Tensor) {
        match self.entries.get(&tensor.name) {
            Some(Entry::Plain(matrix)) => matrix.page_in(&tensor.rows, &tensor.columns),
            Some(Entry::Quantized(quantized)) => quantized.page_in(tensor),
            Some(Entry::Derived(_)) | None => {}
        }
    }
}
