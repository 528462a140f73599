//! Qwen2 and Qwen2.5: a decoder with biases on Q, K and V.

use std::sync::Arc;

use super::decoder::Decoder;
use super::{Family, Network};
use crate::Result;
use crate::config::{Config, Conventions};
use crate::json::Fields;
use crate::layers::{Attention, Mlp};

pub(super) const FAMILY: Family =
    Family { class: "Qwen2ForCausalLM", headless_class: "Qwen2Model", model_type: "qwen2", read, tower: None };

fn read(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, Conventions::PLAIN)?;
    let attention = Attention { heads: config.heads, qk_norm: false, gated: false, qkv_bias: true, output_bias: false };
    Ok(Arc::new(Decoder::dense(config, attention, Mlp::read(json)?)))
}
