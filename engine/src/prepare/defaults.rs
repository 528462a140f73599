//! The sampling options that a request gets where it gives none.

use std::ops::Bound::{Excluded, Included};
use std::ops::RangeBounds;

use jumar_devices::sampling::Params;
use jumar_models::Model;
use serde_json::{Map, Value};

use crate::{Error, GenerationConfig, Prompt, Request, Result, Sampling};

/// A lower temperature would only magnify rounding errors.
const MIN_TEMPERATURE: f32 = 0.01;

/// The members of a generation config that count, as in vLLM.
const MEMBERS: [&str; 9] = [
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
    "max_new_tokens",
];

#[derive(Debug)]
pub(crate) struct Defaults {
    sampling: Sampling,
    skip_special_tokens: bool,
    pub max_tokens: Option<usize>,
    /// The operator chose `max_tokens`, so no request gets more. A checkpoint's is only a default.
    pub is_capped: bool,
}

impl Defaults {
    pub fn read(model: &Model, source: &GenerationConfig, overrides: &Map<String, Value>) -> Result<Self> {
        let mut config = match source {
            GenerationConfig::Checkpoint => model.generation_config().clone(),
            GenerationConfig::Folder(folder) => jumar_models::read_json(&folder.join("generation_config.json"))?,
            GenerationConfig::Neutral => Map::new(),
        };
        config.extend(overrides.clone());
        let mut defaults = Self::new(&config).map_err(|error| {
            Error::Startup(format!("in the generation config or its overrides, {error}; override it"))
        })?;
        defaults.is_capped = matches!(source, GenerationConfig::Folder(_)) || overrides.contains_key("max_new_tokens");
        for name in overrides.keys().filter(|name| !MEMBERS.contains(&name.as_str())) {
            tracing::warn!("the generation override {name:?} has no effect; these do: {}", MEMBERS.join(", "));
        }
        Ok(defaults)
    }

    /// A request that starts with the defaults of the fields which cannot be left unset.
    pub fn request(&self, prompt: Prompt) -> Request {
        let mut request = Request::new(prompt);
        request.sampling.presence_penalty = self.sampling.presence_penalty;
        request.sampling.frequency_penalty = self.sampling.frequency_penalty;
        request.skip_special_tokens = self.skip_special_tokens;
        request
    }

    fn new(config: &Map<String, Value>) -> Result<Self> {
        let number = |name: &'static str| {
            let value = config.get(name).filter(|value| !value.is_null());
            value.map(|value| value.as_f64().ok_or_else(|| Error::invalid(name, "must be a number"))).transpose()
        };
        let real = |name| Ok::<_, Error>(number(name)?.map(|number| number as f32));
        // The cast turns -1, which also means "off", into 0.
        let count = |name| Ok::<_, Error>(number(name)?.map(|number| number as usize));
        let sampling = Sampling {
            temperature: real("temperature")?,
            top_p: real("top_p")?,
            top_k: count("top_k")?,
            min_p: real("min_p")?,
            repetition_penalty: real("repetition_penalty")?,
            presence_penalty: real("presence_penalty")?.unwrap_or(0.0),
            frequency_penalty: real("frequency_penalty")?.unwrap_or(0.0),
            ..Sampling::default()
        };
        let skip_special_tokens = match config.get("skip_special_tokens") {
            None | Some(Value::Null) => true,
            Some(value) => {
                value.as_bool().ok_or_else(|| Error::invalid("skip_special_tokens", "must be true or false"))?
            }
        };
        let max_tokens = count("max_new_tokens")?.filter(|&tokens| tokens > 0);
        let defaults = Self { sampling, skip_special_tokens, max_tokens, is_capped: false };
        defaults.fill(&defaults.sampling)?;
        Ok(defaults)
    }

    /// The numbers of the sampling chain, each checked against its range.
    pub fn fill(&self, given: &Sampling) -> Result<Params> {
        let or =
            |field: fn(&Sampling) -> Option<f32>, neutral| field(given).or(field(&self.sampling)).unwrap_or(neutral);
        let temperature = within("temperature", or(|s| s.temperature, 1.0), 0.0..=2.0, "from 0 to 2")?;
        let share = (Excluded(0.0), Included(1.0));
        let positive = (Excluded(0.0), Excluded(f32::INFINITY));
        Ok(Params {
            temperature: if temperature > 0.0 { temperature.max(MIN_TEMPERATURE) } else { 0.0 },
            top_k: given.top_k.or(self.sampling.top_k).unwrap_or(0),
            top_p: within("top_p", or(|s| s.top_p, 1.0), share, "above 0 and at most 1")?,
            min_p: within("min_p", or(|s| s.min_p, 0.0), 0.0..=1.0, "from 0 to 1")?,
            repetition_penalty: within(
                "repetition_penalty",
                or(|s| s.repetition_penalty, 1.0),
                positive,
                "finite and above 0",
            )?,
            presence_penalty: within("presence_penalty", given.presence_penalty, -2.0..=2.0, "from -2 to 2")?,
            frequency_penalty: within("frequency_penalty", given.frequency_penalty, -2.0..=2.0, "from -2 to 2")?,
            ..Params::default()
        })
    }
}

fn within(field: &'static str, value: f32, range: impl RangeBounds<f32>, words: &str) -> Result<f32> {
    if range.contains(&value) {
        Ok(value)
    } else {
        Err(Error::invalid(field, format_args!("must be {words}, not {value}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_wins_over_the_config_and_only_some_members_count() {
        let config =
            json!({"temperature": 0.6, "top_k": 20, "top_p": null, "presence_penalty": 1.5, "do_sample": false});
        let defaults = Defaults::new(config.as_object().unwrap()).unwrap();
        let plain = defaults.fill(&defaults.request("".into()).sampling).unwrap();
        assert_eq!(plain, Params { temperature: 0.6, top_k: 20, presence_penalty: 1.5, ..Params::default() });
        let given =
            defaults.fill(&Sampling { temperature: Some(1e-5), top_k: Some(0), ..Sampling::default() }).unwrap();
        assert_eq!(given, Params { temperature: 0.01, ..Params::default() });
    }

    #[test]
    fn a_bad_default_is_named() {
        for config in [json!({"top_p": 0}), json!({"top_p": "high"})] {
            assert!(Defaults::new(config.as_object().unwrap()).unwrap_err().to_string().contains("top_p"));
        }
    }
}
