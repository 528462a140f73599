//! Accounts for every tensor of a checkpoint that its graph does not read.

use std::sync::Arc;

use super::matrix::Matrix;
use super::store::Stored;
use crate::Result;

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
    ".scale_bias",
    ".activation_scale",
    ".output_scale",
    ".kv_scale",
    ".k_scale",
    ".v_scale",
];

/// What the names of a family's tensors start with.
#[derive(Clone, Copy)]
pub(crate) struct Names {
    /// All but the heads. A model that is saved without its head leaves this out.
    pub body: &'static str,
    /// What follows `body` in a model that also has a vision tower. A graph's names leave it out.
    pub text_model: &'static str,
    /// The whole name of the embedding.
    pub table: &'static str,
    /// The layers, each of which goes on with its number.
    pub layers: &'static str,
    /// The head that makes logits. It is unread if it is a copy of the embedding, or if the graph pools.
    pub head: &'static str,
    /// Heads for other tasks, which only read what the body computes.
    pub other_heads: &'static [&'static str],
    /// The parts that text is generated without: a vision tower, and a head that drafts tokens.
    pub unserved: &'static [&'static str],
}

impl Names {
    /// Whether a tensor belongs to a head of any kind, or to an unserved part.
    pub(super) fn is_beside_body(&self, name: &str) -> bool {
        name.starts_with(self.head) || self.other_heads.iter().chain(self.unserved).any(|part| name.starts_with(part))
    }

    /// What a tensor of the body is called in a model that also has a vision tower. Other names stay as they are.
    pub fn within_text_model(&self, name: &str) -> String {
        name.strip_prefix(self.body).map_or(name.into(), |rest| format!("{}{}{rest}", self.body, self.text_model))
    }
}

/// What a graph may leave unread.
pub(super) struct Guard {
    pub names: Names,
    pub layers: usize,
    /// The user has asked for only the first of the checkpoint's layers.
    pub fewer_layers: bool,
}

impl Guard {
    /// Fails if leaving the tensor `name` unread would make the model another than the one that was saved.
    pub fn check(&self, name: &str, stored: &Arc<Stored>) -> Result<()> {
        let Self { names, layers, fewer_layers } = *self;
        let layer = name.strip_prefix(names.layers).and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        if layer.is_some_and(|layer| layer >= layers) {
            if fewer_layers {
                return Ok(());
            }
            return Err(
                stored.error(format_args!("lies beyond the {layers} layers (`num_hidden_layers`) of config.json"))
            );
        }
        if self.is_harmless(name, stored)? {
            return Ok(());
        }
        Err(stored.error(
            "has no place in the model that config.json describes, and leaving it out would change the output; check \
             that the two belong together",
        ))
    }

    fn is_harmless(&self, name: &str, stored: &Arc<Stored>) -> Result<bool> {
        // The logits would need their head's bias.
        if self.names.is_beside_body(name) && name.strip_prefix(self.names.head) != Some("bias") {
            return Ok(true);
        }
        // Quantisers give every linear layer and norm a bias, and symmetric weights an offset.
        let is_offset = name.ends_with(".weight_offset") || name.ends_with(".weight_offset_second");
        if is_offset || name.ends_with(".bias") && !name.ends_with(".module.bias") {
            let numbers = Matrix::new(stored.clone(), [stored.shape.iter().product(), 1], 0).all_numbers()?;
            return Ok(numbers.iter().all(|&number| number == 0.0));
        }
        Ok(INERT.iter().any(|end| name.ends_with(end)))
    }
}
