//! Qwen3-Next: a hybrid with Qwen3-MoE's choice of sparse layers, and a shared expert beside the routed ones.

use std::sync::Arc;

use super::decoder::Decoder;
use super::{Family, Network, hybrid, qwen3_moe};
use crate::Result;
use crate::config::Config;
use crate::json::Fields;
use crate::layers::{Experts, Projections};

pub(super) const FAMILY: Family = Family {
    class: "Qwen3NextForCausalLM",
    headless_class: "Qwen3NextModel",
    model_type: "qwen3_next",
    read,
    tower: None,
};

fn read(json: Fields) -> Result<Arc<dyn Network>> {
    let config = Config::read(json, hybrid::CONVENTIONS)?;
    let mixers = hybrid::mixers(json, &config, Projections::ByKeyHead)?;
    let experts = || Experts::read(json, json.flag("norm_topk_prob")?.unwrap_or(true))?.with_shared(json);
    let feed_forwards = qwen3_moe::feed_forwards(json, config.layers, experts)?;
    Ok(Arc::new(Decoder { config, mixers, feed_forwards }))
}
