//! Llama 2 and 3, and SmolLM2: the plain decoder, which has biases only if its config asks for them.

use std::sync::Arc;

use super::decoder::Decoder;
use super::{Family, Network};
use crate::Result;
use crate::config::{Config, Conventions, Window};
use crate::json::Fields;
use crate::layers::{Attention, Mlp};

pub(super) const FAMILY: Family =
    Family { class: "LlamaForCausalLM", headless_class: "LlamaModel", model_type: "llama", read, tower: None };

const CONVENTIONS: Conventions =
    Conventions { positions: 2048, sliding_window: Window::Leftover, ..Conventions::PLAIN };

fn read(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, CONVENTIONS)?;
    let bias = json.flag("attention_bias")?.unwrap_or(false);
    let attention = Attention { heads: config.heads, qk_norm: false, gated: false, qkv_bias: bias, output_bias: bias };
    let mlp = Mlp { bias: json.flag("mlp_bias")?.unwrap_or(false), ..Mlp::read(json)? };
    Ok(Arc::new(Decoder::dense(config, attention, mlp)))
}
