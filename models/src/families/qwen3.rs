//! Qwen3: a decoder that norms each head of Q and K.

use std::sync::Arc;

use super::decoder::Decoder;
use super::{Family, Network};
use crate::Result;
use crate::config::{Config, Conventions};
use crate::json::Fields;
use crate::layers::{Attention, Mlp};

pub(super) const FAMILY: Family =
    Family { class: "Qwen3ForCausalLM", headless_class: "Qwen3Model", model_type: "qwen3", read, tower: None };

const CONVENTIONS: Conventions = Conventions { head_dim: Some(128), ..Conventions::PLAIN };

fn read(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, CONVENTIONS)?;
    let bias = json.flag("attention_bias")?.unwrap_or(false);
    let attention = Attention { heads: config.heads, qk_norm: true, gated: false, qkv_bias: bias, output_bias: bias };
    Ok(Arc::new(Decoder::dense(config, attention, Mlp::read(json)?)))
}
