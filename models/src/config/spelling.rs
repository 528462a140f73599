//! transformers 4 and 5 spell some keys differently. A config and its overrides are each brought to one spelling
//! before they are merged, so an override works whichever of the two either of them uses.

use serde_json::Value;

use crate::Result;
use crate::json::{Fields, Object};

/// `(other spelling, ours)`.
const SYNONYMS: [(&str, &str); 3] =
    [("torch_dtype", "dtype"), ("num_local_experts", "num_experts"), ("compression_config", "quantization_config")];

/// The members of a rope object that hold whether or not it stretches the context. They move to the top level.
const UNSCALED_KEYS: [&str; 3] = ["rope_theta", "partial_rotary_factor", "rope_dim"];

/// Replaces top-level keys of `config`. `rope_theta` is a key of its own, so it outlives a replaced rope object.
pub(crate) fn with_overrides(config: Object, overrides: Object) -> Result<Object> {
    let mut config = respell(config)?;
    config.extend(respell(overrides)?);
    Ok(config)
}

fn respell(mut json: Object) -> Result<Object> {
    for (other, ours) in SYNONYMS {
        if let Some(value) = json.shift_remove(other).filter(|_| Fields(&json).get(ours).is_none()) {
            json.insert(ours.into(), value);
        }
    }
    if !json.contains_key("rope_scaling") && !json.contains_key("rope_parameters") {
        return Ok(json);
    }

    // Both are present where someone followed Qwen's advice on YaRN in a config that transformers 5 had saved.
    let objects = [Fields(&json).object("rope_scaling")?, Fields(&json).object("rope_parameters")?];
    let objects = || objects.into_iter().flatten().filter(|rope| !rope.0.is_empty());
    let scaling = objects().next().filter(|&rope| is_scaled(rope));
    let mut respelled = Object::new();
    respelled.insert("rope_scaling".into(), scaling.map_or(Value::Null, |rope| rope.0.clone().into()));
    for key in UNSCALED_KEYS {
        if let Some(value) = objects().find_map(|rope| rope.get(key)) {
            respelled.insert(key.into(), value.clone());
        }
    }
    json.shift_remove("rope_parameters");
    json.extend(respelled);
    Ok(json)
}

fn is_scaled(rope: Fields) -> bool {
    match rope.get("rope_type").or(rope.get("type")) {
        Some(kind) => kind != "default",
        None => rope.0.keys().any(|key| !UNSCALED_KEYS.contains(&key.as_str())),
    }
}
