//! What Qwen3-Next and its successors share: most layers have a gated delta net, and the rest have gated attention
//! that rotates only a part of each head.

use super::decoder::Mixer;
use crate::Result;
use crate::config::{Config, Conventions, Gains, MAX_LAYERS, Window};
use crate::error::bail;
use crate::json::Fields;
use crate::layers::{Attention, DeltaNet, Projections};

pub(super) const CONVENTIONS: Conventions = Conventions {
    head_dim: Some(256),
    positions: 32768,
    sliding_window: Window::Leftover,
    rotated_share: Some(0.25),
    linear_attention: true,
    gains: Gains::LessOne,
};

/// One for each layer.
pub(super) fn mixers(json: Fields, config: &Config, projections: Projections) -> Result<Vec<Mixer>> {
    let bias = json.flag("attention_bias")?.unwrap_or(false);
    let gated = json.flag("attn_output_gate")?.unwrap_or(true);
    let attention = Attention { heads: config.heads, qk_norm: true, gated, qkv_bias: bias, output_bias: bias };
    let delta_net = DeltaNet::read(json, projections)?;

    let attends = attending_layers(json, config.layers)?;
    if !attends.contains(&true) {
        bail!(
            "none of the {} layers (`num_hidden_layers`) has \"full_attention\", and Jumar needs at least one",
            config.layers
        );
    }
    let mixer = |attends| if attends { Mixer::Attention(attention) } else { Mixer::DeltaNet(delta_net) };
    Ok(attends.into_iter().map(mixer).collect())
}

/// Whether each layer has attention. A list of kinds may be too long, as the user may ask for only the first layers.
fn attending_layers(json: Fields, layers: usize) -> Result<Vec<bool>> {
    let kinds = json.texts("layer_types")?;
    if kinds.is_empty() {
        let interval = json.size("full_attention_interval", MAX_LAYERS)?.unwrap_or(4);
        return Ok((1..=layers).map(|layer| layer % interval == 0).collect());
    }
    if kinds.len() < layers {
        bail!("`layer_types` lists {} layers, but `num_hidden_layers` is {layers}", kinds.len());
    }
    Ok(kinds[..layers].iter().map(|&kind| kind != "linear_attention").collect())
}
