//! Models that exist only as a config, for self-checks and benchmarks.

use std::sync::Arc;

use jumar_devices::{Graph, WeightSource};
use serde_json::Value;

use crate::config::Config;
use crate::dummy::Dummy;
use crate::json::Fields;
use crate::{Error, Result, decoder};

/// The graph of what a `config.json` describes, and random weights for it.
pub fn random_model(config: &Value) -> Result<(Graph, Arc<dyn WeightSource>)> {
    let config = Config::parse(Fields(config.as_object().ok_or_else(|| Error::new("a config is a JSON object"))?))?;
    Ok((decoder::graph(&config), Arc::new(Dummy::new(config.geometry.dtype))))
}
