//! `/v1/models`, and which of those models a request names.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::error::excerpt;
use super::fields::Fields;
use super::{ApiError, Result, Service};

impl Service {
    /// The answer to `/v1/models`.
    pub fn models(&self) -> Value {
        json!({"object": "list", "data": self.cards()})
    }

    /// The answer to `/v1/models/NAME`.
    pub fn model(&self, name: &str) -> Result<Value> {
        self.cards().into_iter().find(|card| card["id"] == name).ok_or_else(|| self.unknown(name))
    }

    /// One for each name of the model, and then one for each adapter.
    fn cards(&self) -> Vec<Value> {
        let info = self.engine.info();
        let modalities: &[&str] = if info.sees_pictures { &["text", "image", "video"] } else { &["text"] };
        let card = |name: &str, root: &str, parent: Option<&str>| {
            json!({
                "id": name, "object": "model", "created": self.started, "owned_by": "vllm", "root": root,
                "parent": parent, "max_model_len": info.max_model_len, "permission": [], "input_modalities": modalities,
            })
        };
        let own = self.args.served_model_name.iter().map(|name| card(name, &info.model, None));
        let adapters = self.engine.adapters().into_iter();
        own.chain(adapters.map(|adapter| card(&adapter.name, &adapter.source, Some(self.name())))).collect()
    }

    /// The adapter that a request names as its model, unless it names the model itself or nothing.
    pub(super) fn adapter(&self, fields: &Fields) -> Result<Option<String>> {
        let is_other = |name: &String| !name.is_empty() && !self.args.served_model_name.contains(name);
        match fields.take("model")?.filter(is_other) {
            Some(name) if !self.engine.has_adapter(&name) => Err(self.unknown(&name)),
            adapter => Ok(adapter),
        }
    }

    fn unknown(&self, name: &str) -> ApiError {
        let message = format!("The model `{}` does not exist. This server has `{}`.", excerpt(name), self.name());
        ApiError::new(StatusCode::NOT_FOUND, message).about("model")
    }
}
