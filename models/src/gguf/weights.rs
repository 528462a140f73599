//! A GGUF model as a [`WeightSource`].
//!
//! Opening it finds and checks every tensor that the graph names, and accounts for those it does not. That needs only
//! the headers, so it can be done before the weights are downloaded.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jumar_devices::{DType, Encoding, Graph, Heads, Slab, State, Store, Tensor, Weight, WeightSource};

use super::Gguf;
use super::config::ROPE_DIVISORS;
use super::matrix::Matrix;
use super::places::Places;
use crate::error::{At, bail};
use crate::{Error, Result};

/// Tensors that change nothing if they are not read. A graph leaves out the head only if it pools, or on request.
const INERT: [&str; 4] = [ROPE_DIVISORS, "output.weight", "cls.output.weight", "cls.output.bias"];

pub(crate) struct Weights {
    entries: HashMap<Arc<str>, Entry>,
}

struct Entry {
    matrix: Matrix,
    negated_exponential: bool,
}

impl Weights {
    /// `heads` are those of the graph's attention.
    pub fn open(gguf: &Gguf, graph: &Graph, heads: Heads) -> Result<Self> {
        let delta_heads = graph.stores.iter().find_map(|store| match store {
            Store::PerSequence(State::Delta(heads)) => Some(*heads),
            _ => None,
        });
        let places = Places { gguf, architecture: gguf.architecture().at(&gguf.path)?, heads, delta_heads };
        let (weights, used) = Self::find(&places, &graph.weights)?;

        // Those of a draft head, and those that the user has asked to leave out.
        let spare_layers = graph.layers()..gguf.block_count().at(&gguf.path)?;
        for (name, stored) in gguf.tensors.iter().filter(|(name, _)| !used.contains(*name)) {
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
            if !INERT.contains(&name.as_str()) && !layer.is_some_and(|layer| spare_layers.contains(&layer)) {
                return Err(stored.error(
                    "has no place in the model that the metadata describes, and leaving it out would change the output",
                ));
            }
        }
        Ok(weights)
    }

    /// Only the `weights` of the file's MTP head.
    pub fn of_head(gguf: &Gguf, weights: &[Weight], heads: Heads) -> Result<Self> {
        let places = Places { gguf, architecture: gguf.architecture().at(&gguf.path)?, heads, delta_heads: None };
        Ok(Self::find(&places, weights)?.0)
    }

    /// Finds and checks the tensors of `weights`, and also gives the file's names for them.
    fn find(places: &Places, weights: &[Weight]) -> Result<(Self, HashSet<String>)> {
        let gguf = places.gguf;
        let mut entries = HashMap::new();
        let mut used = HashSet::new();
        for weight in weights {
            for Tensor { name, shape, .. } in &weight.parts {
                let unknown = || Error::at(&gguf.path, format_args!("GGUF has no place for the tensor `{name}`"));
                let place = places.find(name, shape[0], weight.matrices).ok_or_else(unknown)?;
                let matrix = Matrix::new(gguf.tensor(&place.name)?, *shape, &place)?;
                entries.insert(name.clone(), Entry { matrix, negated_exponential: place.negated_exponential });
                used.insert(place.name);
            }
        }
        Ok((Self { entries }, used))
    }

    fn entry(&self, tensor: &Tensor) -> Result<&Entry> {
        let Some(entry) = self.entries.get(&tensor.name) else { bail!("the model has no tensor `{}`", tensor.name) };
        Ok(entry)
    }
}

impl WeightSource for Weights {
    fn encoding(&self, tensor: &Tensor) -> jumar_devices::Result<Encoding> {
        let entry = self.entry(tensor)?;
        let stored = entry.matrix.encoding(&tensor.columns)?;
        Ok(if entry.negated_exponential { Encoding::Float(DType::F32) } else { stored })
    }

    fn read(&self, tensor: &Tensor) -> jumar_devices::Result<Slab> {
        let entry = self.entry(tensor)?;
        let slab = entry.matrix.read(&tensor.rows, &tensor.columns)?;
        if !entry.negated_exponential {
            return Ok(slab);
        }
        let logarithms: Vec<f32> = slab.to_f32().iter().map(|stored| (-stored).ln()).collect();
        if logarithms.iter().any(|logarithm| logarithm.is_nan()) {
            return Err(entry.matrix.error("holds a rate of decay that is not negative").into());
        }
        Ok(Slab::from_f32(&logarithms, 1, DType::F32))
    }

    fn page_in(&self, tensor: &Tensor) {
        if let Ok(entry) = self.entry(tensor) {
            entry.matrix.page_in(&tensor.rows);
        }
    }
}
