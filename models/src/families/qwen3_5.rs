//! Qwen3.5 and the later models that have its classes: hybrids, with an MLP or with experts in every layer.
//!
//! Each is published with a vision tower, and may be saved again as its text model alone.

use std::sync::Arc;

use super::decoder::{Decoder, FeedForward};
use super::{Family, Network, TowerConventions, hybrid};
use crate::Result;
use crate::config::Config;
use crate::json::Fields;
use crate::layers::{Experts, Mlp, Projections};

pub(super) const DENSE: Family = Family {
    class: "Qwen3_5ForConditionalGeneration",
    headless_class: "Qwen3_5Model",
    model_type: "qwen3_5",
    read: read_dense,
    tower: Some(TowerConventions { sections: [11, 11, 10], deepstack: None }),
};

pub(super) const DENSE_TEXT: Family = Family {
    class: "Qwen3_5ForCausalLM",
    headless_class: "Qwen3_5TextModel",
    model_type: "qwen3_5_text",
    tower: None,
    ..DENSE
};

pub(super) const MOE: Family = Family {
    class: "Qwen3_5MoeForConditionalGeneration",
    headless_class: "Qwen3_5MoeModel",
    model_type: "qwen3_5_moe",
    read: read_moe,
    ..DENSE
};

pub(super) const MOE_TEXT: Family = Family {
    class: "Qwen3_5MoeForCausalLM",
    headless_class: "Qwen3_5MoeTextModel",
    model_type: "qwen3_5_moe_text",
    tower: None,
    ..MOE
};

fn read_dense(json: Fields) -> Result<Arc<dyn Network>> {
    read(json, FeedForward::Dense(Mlp::read(json)?))
}

/// The weights of the chosen experts always sum to one, whatever `norm_topk_prob` says.
fn read_moe(json: Fields) -> Result<Arc<dyn Network>> {
    read(json, FeedForward::Sparse(Experts::read(json, true)?.with_shared(json)?))
}

fn read(json: Fields, feed_forward: FeedForward) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, hybrid::CONVENTIONS)?;
    let mixers = hybrid::mixers(json, &config, Projections::ByKind)?;
    Ok(Arc::new(Decoder { feed_forwards: vec![feed_forward; config.layers], mixers, config }))
}
