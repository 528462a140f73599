//! Qwen3-MoE: Qwen3's attention, with experts in place of some or all of its MLPs.

use std::sync::Arc;

use super::decoder::{Decoder, FeedForward};
use super::{Family, Network};
use crate::Result;
use crate::config::{Config, Conventions, MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH, Window};
use crate::json::Fields;
use crate::layers::{Attention, Experts, Mlp};

pub(super) const FAMILY: Family =
    Family { class: "Qwen3MoeForCausalLM", headless_class: "Qwen3MoeModel", model_type: "qwen3_moe", read };

const CONVENTIONS: Conventions = Conventions { head_dim: None, positions: 32768, sliding_window: Window::AllLayers };

fn read(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, CONVENTIONS)?;
    let bias = json.flag("attention_bias")?.unwrap_or(false);
    let attention = Attention { heads: config.heads, qk_norm: true, qkv_bias: bias, output_bias: bias };
    if json.get("num_experts").is_some_and(|count| count == 0) {
        return Ok(Arc::new(Decoder::dense(config, attention, Mlp::read(json)?)));
    }

    let count = json.required_size("num_experts", MAX_EXPERTS)?;
    let experts = Experts {
        count,
        chosen: json.required_size("num_experts_per_tok", count)?,
        width: json.required_size("moe_intermediate_size", MAX_WIDTH)?,
        renormalise: json.flag("norm_topk_prob")?.unwrap_or(false),
    };
    let sparse_step = json.size("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    let dense_layers = json.indices("mlp_only_layers")?;
    let mut feed_forwards = Vec::new();
    for layer in 0..config.layers {
        if (layer + 1) % sparse_step == 0 && !dense_layers.contains(&layer) {
            feed_forwards.push(FeedForward::Sparse(experts));
        } else {
            feed_forwards.push(FeedForward::Dense(Mlp::read(json)?));
        }
    }
    Ok(Arc::new(Decoder { config, attention, feed_forwards }))
}
