//! peft's `adapter_config.json`. Which modules an adapter changes is read from its tensors, and not from here.

use regex::Regex;
use serde_json::Value;

use crate::error::bail;
use crate::json::Fields;
use crate::{Error, Result};

/// Far more than any real adapter has. The limit of the server is checked where the module is known.
const MAX_RANK: usize = 1 << 16;

/// Settings with which peft computes something other than `x Aᵀ Bᵀ`, and what they are known as.
const VARIANTS: [(&str, &str); 7] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("lora_bias", "a bias of its own"),
    ("trainable_token_indices", "added tokens"),
    ("layer_replication", "repeated layers"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("target_parameters", "changes to stacked parameters, such as routed experts"),
];

/// peft switches each of its variants on by a `use_*` or a `*_config`. These are applied here, or concern only training.
const UNDERSTOOD: [&str; 8] = [
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "velora_config",
];

/// The ways to start training that leave the base model as it is.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// What decides each module's rank and scale.
pub(super) struct Config {
    ranks: ByModule<usize>,
    alphas: ByModule<f64>,
    /// The scale is divided by the root of the rank, and not by the rank.
    stabilised: bool,
}

/// A setting with exceptions, of which the first that matches counts.
struct ByModule<T> {
    usual: T,
    exceptions: Vec<(Regex, T)>,
}

impl Config {
    pub fn read(json: Fields) -> Result<Self> {
        refuse_variants(json)?;
        let alpha = |json: Fields, key: &str| json.read(key, "a number", Value::as_f64);
        Ok(Self {
            ranks: ByModule::read(json, ["r", "rank_pattern"], 8, |json, key| json.size(key, MAX_RANK))?,
            alphas: ByModule::read(json, ["lora_alpha", "alpha_pattern"], 8.0, alpha)?,
            stabilised: json.flag("use_rslora")?.unwrap_or(false),
        })
    }

    /// For a module as the adapter names it.
    pub fn rank_and_scale(&self, module: &str) -> (usize, f32) {
        let rank = self.ranks.of(module);
        let divisor = if self.stabilised { (rank as f64).sqrt() } else { rank as f64 };
        (rank, (self.alphas.of(module) / divisor) as f32)
    }
}

impl<T: Copy> ByModule<T> {
    fn read(
        json: Fields,
        [usual, patterns]: [&str; 2],
        default: T,
        value: impl Fn(Fields, &str) -> Result<Option<T>>,
    ) -> Result<Self> {
        let mut exceptions = Vec::new();
        if let Some(listed) = json.object(patterns)? {
            for pattern in listed.0.keys() {
                // As in peft, a pattern matches the end of a name, from a dot on.
                let unreadable =
                    |_| Error::new(format_args!("`{patterns}` has {pattern:?}, which is no pattern that Jumar reads"));
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(unreadable)?;
                exceptions.extend(value(listed, pattern)?.map(|value| (regex, value)));
            }
        }
        Ok(Self { usual: value(json, usual)?.unwrap_or(default), exceptions })
    }

    fn of(&self, module: &str) -> T {
        self.exceptions.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |&(_, value)| value)
    }
}

fn refuse_variants(json: Fields) -> Result<()> {
    const WAY_OUT: &str = "which Jumar does not apply; merge the adapter into the model with peft, and serve that";
    if let Some(kind) = json.text("peft_type")?.filter(|&kind| kind != "LORA") {
        bail!("`peft_type` is {kind:?}, {WAY_OUT}");
    }
    for (key, _) in json.0.iter().filter(|(_, value)| is_set(value)) {
        if let Some((_, variant)) = VARIANTS.iter().find(|(known, _)| known == key) {
            bail!("`{key}` asks for {variant}, {WAY_OUT}");
        }
        if (key.starts_with("use_") || key.ends_with("_config")) && !UNDERSTOOD.contains(&key.as_str()) {
            bail!("`{key}` asks for a variant of LoRA {WAY_OUT}");
        }
    }
    if let Some(Value::String(start)) = json.get("init_lora_weights")
        && !PLAIN_STARTS.contains(&start.to_lowercase().as_str())
    {
        bail!(
            "`init_lora_weights` is {start:?}, so the adapter belongs to a model that peft has changed; save it with \
             peft's `path_initial_model_for_weight_conversion`, or set this to true if you serve the changed model"
        );
    }
    Ok(())
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(on) => *on,
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        Value::Number(_) | Value::String(_) => true,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(json: Value) -> Result<Config> {
        Config::read(Fields(json.as_object().unwrap()))
    }

    #[test]
    fn the_first_pattern_that_ends_a_name_from_a_dot_decides() {
        let patterns = json!({"^model.layers.1.mlp.up_proj": 2, "1.mlp.(up|gate)_proj": 16, "proj": 1});
        let config = read(json!({"r": 4, "lora_alpha": 8, "use_rslora": true, "rank_pattern": patterns})).unwrap();
        let modules = ["1.mlp.up_proj", "1.mlp.gate_proj", "11.mlp.gate_proj"];
        let found = modules.map(|module| config.rank_and_scale(&format!("model.layers.{module}")));
        assert_eq!(found, [(2, 32f32.sqrt()), (16, 2.0), (4, 4.0)]);
    }

    #[test]
    fn a_variant_is_named_even_if_it_is_newer_than_this_code() {
        for (key, value) in [
            ("use_dora", json!(true)),
            ("trainable_token_indices", json!([5])),
            ("peft_type", json!("IA3")),
            ("init_lora_weights", json!("pissa_niter_4")),
            ("init_lora_weights", json!("lora_ga")),
            ("tomorrow_config", json!({"a": 1})),
            ("alpha_pattern", json!({"(": 1})),
        ] {
            assert!(read(json!({key: value})).err().unwrap().to_string().contains(key), "{key}");
        }
        assert!(read(json!({"use_dora": false, "loftq_config": {}, "init_lora_weights": "Gaussian"})).is_ok());
    }
}
