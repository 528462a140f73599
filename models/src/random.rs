//! Models that exist only as a config, for self-checks and benchmarks.

use std::sync::Arc;

use jumar_devices::{Graph, WeightSource};
use serde_json::Value;

use crate::builder::Blueprint;
use crate::dummy::Dummy;
use crate::families::Family;
use crate::json::Fields;
use crate::layers::Ending;
use crate::{Error, Result};

/// The graph of what a `config.json` describes, and random weights for it.
pub fn random_model(config: &Value) -> Result<(Graph, Arc<dyn WeightSource>)> {
    let json = Fields(config.as_object().ok_or_else(|| Error::new("a config is a JSON object"))?);
    let network = (Family::of(json)?.read)(json)?;
    let ending = if network.config().tied_head { Ending::TiedHead } else { Ending::OwnHead };
    let Blueprint { graph, views, .. } = network.blueprint(ending);
    let dummy = Dummy::new(graph.dtype, views.clone());
    Ok((graph, views.over(Arc::new(dummy))))
}
