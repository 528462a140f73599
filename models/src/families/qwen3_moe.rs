//! Qwen3-MoE: Qwen3's attention, with experts in place of some or all of its MLPs.

use std::sync::Arc;

use super::decoder::{Decoder, FeedForward, Mixer};
use super::{Family, Network};
use crate::Result;
use crate::config::{Config, Conventions, MAX_LAYERS, Window};
use crate::json::Fields;
use crate::layers::{Attention, Experts, Mlp};

pub(super) const FAMILY: Family = Family {
    class: "Qwen3MoeForCausalLM",
    headless_class: "Qwen3MoeModel",
    model_type: "qwen3_moe",
    read,
    tower: None,
};

const CONVENTIONS: Conventions = Conventions { sliding_window: Window::AllLayers, ..Conventions::PLAIN };

fn read(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, CONVENTIONS)?;
    let bias = json.flag("attention_bias")?.unwrap_or(false);
    let attention = Attention { heads: config.heads, qk_norm: true, gated: false, qkv_bias: bias, output_bias: bias };
    let experts = || Experts::read(json, json.flag("norm_topk_prob")?.unwrap_or(false));
    let feed_forwards = feed_forwards(json, config.layers, experts)?;
    Ok(Arc::new(Decoder { mixers: vec![Mixer::Attention(attention); config.layers], feed_forwards, config }))
}

/// For each layer, the experts or the MLP, as the config deals them out.
pub(super) fn feed_forwards(
    json: Fields,
    layers: usize,
    experts: impl FnOnce() -> Result<Experts>,
) -> Result<Vec<FeedForward>> {
    if json.get("num_experts").is_some_and(|count| count == 0) {
        return Ok(vec![FeedForward::Dense(Mlp::read(json)?); layers]);
    }
    let experts = experts()?;
    let sparse_step = json.size("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    let dense_layers = json.indices("mlp_only_layers")?;
    let mut feed_forwards = Vec::new();
    for layer in 0..layers {
        if (layer + 1) % sparse_step == 0 && !dense_layers.contains(&layer) {
            feed_forwards.push(FeedForward::Sparse(experts));
        } else {
            feed_forwards.push(FeedForward::Dense(Mlp::read(json)?));
        }
    }
    Ok(feed_forwards)
}
