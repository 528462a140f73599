//! transformers 4 and 5 spell some keys differently. A config and its overrides are each brought to one spelling
//! before they are merged, so an override works whichever of the two either of them uses.
//!
//! That spelling is flat. A model with a vision tower keeps its text model's keys in an object, which is opened.

use serde_json::Value;

use super::TIED;
use crate::Result;
use crate::json::{Fields, Object};

/// `(other spelling, ours)`.
const SYNONYMS: [(&str, &str); 3] =
    [("torch_dtype", "dtype"), ("num_local_experts", "num_experts"), ("compression_config", "quantization_config")];

/// The members of a rope object that hold whether or not it stretches the context. They move to the top level.
const UNSCALED_KEYS: [&str; 5] =
    ["rope_theta", "partial_rotary_factor", "rope_dim", "mrope_section", "mrope_interleaved"];

/// The object that holds the text model's keys.
pub(crate) const TEXT: &str = "text_config";

/// The keys that are about the whole model. Of all others, that object has the last word.
const OUTER_KEYS: [&str; 5] = ["architectures", "model_type", TIED, "eos_token_id", "quantization_config"];

/// Replaces top-level keys of `config`. `rope_theta` is a key of its own, so it outlives a replaced rope object.
pub(crate) fn with_overrides(config: Object, overrides: Object) -> Result<Object> {
    let mut config = flatten(config)?;
    config.extend(flatten(overrides)?);
    Ok(config)
}

/// Whether `overrides` give `key`, for the whole model or for its text model.
pub(crate) fn is_overridden(overrides: &Object, key: &str) -> bool {
    overrides.contains_key(key) || overrides.get(TEXT).is_some_and(|text| text.get(key).is_some())
}

/// A config from [`with_overrides`], with the text model's keys in their object again if `original` has one.
pub(crate) fn nested_like(original: &Object, flat: Object) -> Object {
    let Some(Value::Object(original_text)) = original.get(TEXT) else { return flat };
    let is_outer =
        |key: &str| OUTER_KEYS.contains(&key) || original.contains_key(key) && !original_text.contains_key(key);
    let (mut outer, mut text): (Object, Object) = flat.into_iter().partition(|(key, _)| is_outer(key));
    for key in OUTER_KEYS {
        text.extend(original_text.get(key).map(|value| (key.to_owned(), value.clone())));
    }
    outer.insert(TEXT.into(), text.into());
    outer
}

fn flatten(json: Object) -> Result<Object> {
    let text = Fields(&json).object(TEXT)?.map(|text| text.0.clone()).unwrap_or_default();
    let mut flat = respell(json)?;
    flat.shift_remove(TEXT);
    for (key, value) in respell(text)? {
        let yields = OUTER_KEYS.contains(&key.as_str()) || value.is_null();
        if !yields || Fields(&flat).get(&key).is_none() {
            flat.insert(key, value);
        }
    }
    Ok(flat)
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
