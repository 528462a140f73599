//! Qwen3-VL: the text models of Qwen3 and Qwen3-MoE behind a vision tower with deepstack.

use std::sync::Arc;

use super::decoder::{Decoder, FeedForward, Mixer};
use super::{Family, Network, TowerConventions, qwen3_moe};
use crate::Result;
use crate::config::{Config, Conventions, Window};
use crate::json::{Fields, required};
use crate::layers::{Attention, Experts, Mlp};

pub(super) const DENSE: Family = Family {
    class: "Qwen3VLForConditionalGeneration",
    headless_class: "Qwen3VLModel",
    model_type: "qwen3_vl",
    read: read_dense,
    tower: Some(TowerConventions { sections: [24, 20, 20], deepstack: Some(&[8, 16, 24]) }),
};

pub(super) const MOE: Family = Family {
    class: "Qwen3VLMoeForConditionalGeneration",
    headless_class: "Qwen3VLMoeModel",
    model_type: "qwen3_vl_moe",
    read: read_moe,
    ..DENSE
};

const CONVENTIONS: Conventions =
    Conventions { positions: 128_000, sliding_window: Window::Leftover, ..Conventions::PLAIN };

fn read_dense(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, Conventions { head_dim: Some(128), ..CONVENTIONS })?;
    let feed_forwards = vec![FeedForward::Dense(Mlp::read(json)?); config.layers];
    read(json, config, feed_forwards)
}

/// The weights of the chosen experts always sum to one, whatever `norm_topk_prob` says.
fn read_moe(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, CONVENTIONS)?;
    let feed_forwards = qwen3_moe::feed_forwards(json, config.layers, || Experts::read(json, true))?;
    read(json, config, feed_forwards)
}

fn read(json: Fields, config: Config, feed_forwards: Vec<FeedForward>) -> Result<Arc<dyn Network>> {
    // Its default differs from that of all other families.
    required("rope_theta", json.get("rope_theta"))?;
    let bias = json.flag("attention_bias")?.unwrap_or(false);
    let attention = Attention { heads: config.heads, qk_norm: true, gated: false, qkv_bias: bias, output_bias: bias };
    Ok(Arc::new(Decoder { mixers: vec![Mixer::Attention(attention); config.layers], feed_forwards, config }))
}
