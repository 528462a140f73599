//! A folder of safetensors files as a [`WeightSource`].
//!
//! Opening it finds and checks every tensor that the graph names, and accounts for those it does not, so a checkpoint
//! that does not fit its config fails before anything is loaded.

mod bands;
mod biases;
mod codes;
mod formats;
mod matrix;
mod plain;
mod quantized;
pub(crate) mod shards;
mod store;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use jumar_devices::{DType, Encoding, Graph, Role, Slab, Tensor, WeightSource};

use crate::Result;
use crate::error::bail;
pub(crate) use formats::Format;
use formats::Module;
use matrix::Matrix;
pub(crate) use plain::has_own_head;
use quantized::Quantized;
use store::{Store, Stored};

/// Tensors that change nothing if they are not read: caches of rope, and what quantisers note about activations.
const INERT: &[&str] = &[
    ".inv_freq",
    ".cos_cached",
    ".sin_cached",
    "._extra_state",
    ".module.weight",
    ".module.bias",
    ".weight_shape",
    ".weight_scale",
    ".weight_zero_point",
    ".input_scale",
    ".input_offset",
    ".input_zero_point",
    ".deq_scale",
    ".quant_bias",
    ".activation_scale",
    ".output_scale",
    ".kv_scale",
    ".k_scale",
    ".v_scale",
];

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
    pub fn open(folder: &Path, graph: &Graph, format: Option<&Format>, fewer_layers: bool) -> Result<Self> {
        let store = Store::open(folder)?;
        let tensors = || graph.weights.iter().flat_map(|weight| &weight.parts);
        let biased: HashSet<&str> = tensors().filter_map(|tensor| tensor.name.strip_suffix(".bias")).collect();
        let mut entries = HashMap::new();
        for tensor in tensors() {
            let Some(name) = tensor.name.strip_suffix(".weight") else { continue };
            let module = Module { store: &store, name, shape: tensor.shape };
            let format = format.filter(|_| tensor.role != Role::Vector);
            let mut entry = match format.map(|format| format.find(&module)).transpose()?.flatten() {
                Some(quantized) => Entry::Quantized(Box::new(quantized)),
                None => Entry::plain(plain::find(&store, tensor)?)?,
            };
            if let Some(bias) = biases::settle(&module, tensor, &mut entry, biased.contains(name))? {
                entries.insert(format!("{name}.bias").into(), bias);
            }
            entries.insert(tensor.name.clone(), entry);
        }
        store.unused().into_iter().try_for_each(|stored| check_unread(stored, graph.geometry.layers, fewer_layers))?;
        Ok(Self { entries })
    }

    fn entry(&self, tensor: &Tensor) -> Result<&Entry> {
        let Some(entry) = self.entries.get(&tensor.name) else { bail!("the model has no tensor `{}`", tensor.name) };
        Ok(entry)
    }
}

/// Fails if leaving `stored` unread would make the model another than the one that was saved.
fn check_unread(stored: &Arc<Stored>, layers: usize, fewer_layers: bool) -> Result<()> {
    let name = stored.name.as_str();
    let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
    let harmless = match layer {
        Some(layer) if layer >= layers && fewer_layers => true,
        Some(layer) if layer >= layers => {
            return Err(
                stored.error(format_args!("lies beyond the {layers} layers (`num_hidden_layers`) of config.json"))
            );
        }
        // A copy of a tied head, or another task's head.
        None if !matches!(name, "model.norm.bias" | "lm_head.bias") => true,
        // Quantisers give every linear layer and norm a bias, and symmetric weights an offset.
        _ if name.ends_with(".bias") && !name.ends_with(".module.bias") || name.ends_with(".weight_offset") => {
            Matrix::new(stored.clone(), [stored.shape.iter().product(), 1], 0)
                .all_numbers()?
                .iter()
                .all(|&number| number == 0.0)
        }
        _ => INERT.iter().any(|end| name.ends_with(end)),
    };
    match harmless {
        true => Ok(()),
        false => Err(stored.error(
            "has no place in the model that config.json describes, and leaving it out would change the output; check \
             that the two belong together",
        )),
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
            Entry::Quantized(quantized) => quantized.encoding(tensor)?,
            Entry::Derived(_) => Encoding::Float(DType::F32),
        })
    }

    fn read(&self, tensor: &Tensor) -> jumar_devices::Result<Slab> {
        Ok(self.entry(tensor)?.read(tensor)?)
    }

    fn page_in(&self, tensor: &Tensor) {
        match self.entries.get(&tensor.name) {
            Some(Entry::Plain(matrix)) => matrix.page_in(&tensor.rows, &tensor.columns),
            Some(Entry::Quantized(quantized)) => quantized.page_in(tensor),
            Some(Entry::Derived(_)) | None => {}
        }
    }
}
