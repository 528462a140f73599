//! Makes a `config.json` of a GGUF file's metadata, and of what only its list of tensors tells.

use serde_json::{Value, json};

use super::Gguf;
use super::architecture::Architecture;
use super::matrix::Matrix;
use super::places::Place;
use crate::config::{MAX_HEADS, MAX_LAYERS, MAX_WIDTH, TIED};
use crate::error::{At, bail};
use crate::json::{Fields, Object, required};
use crate::{Pooling, Result};

/// llama.cpp's converter stores Llama 3's rope as the number that divides each frequency.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// `(ours, the file's)`, for the settings that every file must have.
const REQUIRED: [(&str, &str); 4] = [
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("num_attention_heads", "attention.head_count"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
];
const REQUIRED_OF_EXPERTS: [(&str, &str); 3] = [
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
];
const REQUIRED_OF_HYBRIDS: [(&str, &str); 4] = [
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
];
const OPTIONAL: [(&str, &str); 11] = [
    ("intermediate_size", "feed_forward_length"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("is_causal", "attention.causal"),
    ("sliding_window", "attention.sliding_window"),
    ("rope_theta", "rope.freq_base"),
    ("rope_dim", "rope.dimension_count"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("full_attention_interval", "full_attention_interval"),
    ("hidden_act", "hidden_activation"),
    ("logit_scale", "logit_scale"),
];
const OF_YARN: [(&str, &str); 4] = [
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
];

/// Settings that Jumar does not compute, each with the values at which it changes nothing.
const REFUSED: [(&str, &[f64]); 16] = [
    ("embedding_scale", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("num_loops", &[1.0]),
    ("expert_count", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("attention.scale", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.rope_pattern", &[]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
];
/// Settings that are read elsewhere, that the tensors tell better, or that concern only pictures.
const PASSED_OVER: [&str; 5] =
    ["pooling_type", "n_deepstack_layers", "vocab_size", "rope.dimension_sections", "rope.scaling.finetuned"];

impl Gguf {
    /// The layers that it holds, with those of a draft head.
    pub(super) fn block_count(&self) -> Result<usize> {
        self.metadata.fields().required_size(&format!("{}.block_count", self.architecture()?.name), MAX_LAYERS)
    }

    /// What `config.json` would hold.
    pub(crate) fn config(&self) -> Result<Object> {
        let architecture = self.architecture().at(&self.path)?;
        let table = self.tensor("token_embd.weight")?;
        let mut translation = Translation::new(self, architecture);
        translation.set("vocab_size", table.listed.shape.first().copied());
        translation.run().at(&self.path)?;
        if let Some(divisors) = self.rope_divisors()? {
            let scaling = json!({"rope_type": "divisors", "divisors": divisors});
            if translation.config.insert("rope_scaling".into(), scaling).is_some() {
                return Err(self.tensor(ROPE_DIVISORS)?.error("stretches a rope that the metadata stretches too"));
            }
        }
        Ok(translation.config)
    }

    /// None if only the header is at hand. They change no size, so a plan can do without them.
    fn rope_divisors(&self) -> Result<Option<Vec<f32>>> {
        let Some(stored) = self.tensors.get(ROPE_DIVISORS).filter(|it| it.part.file.is_some()) else { return Ok(None) };
        let pairs = stored.listed.shape.first().map_or(1, |&pairs| pairs.min(MAX_HEADS as u64) as usize);
        let matrix = Matrix::new(stored, [pairs, 1], &Place::whole(ROPE_DIVISORS))?;
        Ok(Some(matrix.read(&(0..pairs), &(0..1))?.to_f32()))
    }

    /// How its rows become an embedding, if it says so.
    pub(crate) fn pooling(&self) -> Result<Option<Pooling>> {
        let key = format!("{}.pooling_type", self.architecture()?.name);
        let mode = match self.metadata.fields().indices(&key)?[..] {
            [] | [0] => return Ok(None),
            [3] => return Ok(Some(Pooling::USUAL)),
            [1] => "the mean",
            [2] => "the first token",
            [4] => "a ranking head",
            _ => "an unknown method",
        };
        bail!("`{key}` asks for pooling by {mode}, but Jumar pools only by the last token");
    }
}

/// Moves an architecture's settings into a config one by one, so that those which are left can be accounted for.
struct Translation<'a> {
    gguf: &'a Gguf,
    architecture: Architecture,
    /// By their whole keys, which start with the architecture's name.
    settings: Object,
    config: Object,
}

impl<'a> Translation<'a> {
    fn new(gguf: &'a Gguf, architecture: Architecture) -> Self {
        let prefix = format!("{}.", architecture.name);
        let scalars = gguf.metadata.scalars.iter().filter(|(key, _)| key.starts_with(&prefix));
        let mut settings: Object = scalars.map(|(key, value)| (key.clone(), value.clone())).collect();
        for (key, list) in gguf.metadata.numbers.iter().filter(|(key, _)| key.starts_with(&prefix)) {
            settings.insert(key.clone(), list.iter().take(MAX_LAYERS).copied().collect());
        }
        Self { gguf, architecture, settings, config: Object::new() }
    }

    fn run(&mut self) -> Result<()> {
        self.set("model_type", self.architecture.model_type);
        self.set(TIED, !self.gguf.has("output.weight"));
        // The converter drops this setting, and llama.cpp always does so.
        self.set("norm_topk_prob", true);
        self.require(&REQUIRED)?;
        for (ours, key) in OPTIONAL {
            if let Some(value) = self.take(key) {
                self.set(ours, value);
            }
        }
        self.layers()?;
        let head_width = self.head_width()?;
        if self.architecture.has_experts {
            self.require(&REQUIRED_OF_EXPERTS)?;
        }
        if self.architecture.is_hybrid {
            self.delta_nets(head_width)?;
        }
        self.rope_scaling();
        self.account_for_the_rest()
    }

    fn layers(&mut self) -> Result<()> {
        let blocks = required(&self.key("block_count"), self.take_size("block_count", MAX_LAYERS)?)?;
        let drafting = self.take_as("nextn_predict_layers", |fields, key| fields.indices(key))?;
        let layers = blocks.saturating_sub(drafting.first().copied().unwrap_or(0));
        let having = |tensor: &str| -> Vec<usize> {
            (0..layers).filter(|layer| self.gguf.has(&format!("blk.{layer}.{tensor}"))).collect()
        };
        let dense_layers = having("ffn_down.weight");
        let attention_bias = !having("attn_output.bias").is_empty();
        let mlp_bias = !having("ffn_down.bias").is_empty();
        self.set("num_hidden_layers", layers);
        self.set("attention_bias", attention_bias);
        self.set("mlp_bias", mlp_bias);
        if self.architecture.has_experts {
            self.set("mlp_only_layers", dense_layers);
        }
        Ok(())
    }

    fn head_width(&mut self) -> Result<usize> {
        let config = Fields(&self.config);
        let hidden = config.required_size("hidden_size", MAX_WIDTH)?;
        let usual = hidden / config.required_size("num_attention_heads", MAX_HEADS)?;
        let keys = self.take_size("attention.key_length", MAX_HEADS)?.unwrap_or(usual);
        let values = self.take_size("attention.value_length", MAX_HEADS)?.unwrap_or(keys);
        if keys != values {
            bail!("its keys have {keys} columns and its values {values}, but Jumar needs heads of one width");
        }
        self.set("head_dim", keys);
        Ok(keys)
    }

    fn delta_nets(&mut self, head_width: usize) -> Result<()> {
        self.require(&REQUIRED_OF_HYBRIDS)?;
        let heads = Fields(&self.config).required_size("linear_num_value_heads", MAX_HEADS)?;
        let values = required(&self.key("ssm.inner_size"), self.take_size("ssm.inner_size", MAX_WIDTH)?)?;
        self.set("linear_value_head_dim", values as f64 / heads as f64);
        let rotated = Fields(&self.config).size("rope_dim", MAX_HEADS)?.unwrap_or(head_width);
        self.set("partial_rotary_factor", rotated as f64 / head_width as f64);

        let recurrent = self.take_as("attention.recurrent_layers", |fields, key| fields.indices(key))?;
        let kind = |&recurrent: &usize| if recurrent == 0 { "full_attention" } else { "linear_attention" };
        self.set("layer_types", recurrent.iter().map(kind).collect::<Value>());
        Ok(())
    }

    fn rope_scaling(&mut self) {
        let kind = self.take("rope.scaling.type").unwrap_or("linear".into());
        let old_factor = self.take("rope.scale_linear");
        let factor = self.take("rope.scaling.factor").or(old_factor).filter(|factor| factor.as_f64() != Some(0.0));
        let mut scaling = json!({"rope_type": kind, "factor": factor});
        for (ours, key) in OF_YARN {
            scaling[ours] = self.take(key).into();
        }
        // The converter writes this for `attention_factor`, which sharpens, and for an `attn_factor` below 1, which
        // transformers and llama.cpp pass over.
        let sharpening = self.take("rope.scaling.yarn_attn_factor").filter(|factor| factor.as_f64() >= Some(1.0));
        scaling["attention_factor"] = sharpening.into();
        if kind != "none" && (kind != "linear" || factor.is_some()) {
            self.set("rope_scaling", scaling);
        }
    }

    fn account_for_the_rest(&mut self) -> Result<()> {
        for (key, harmless) in REFUSED {
            if let Some(value) = self.take(key).filter(|it| !it.as_f64().is_some_and(|it| harmless.contains(&it))) {
                let value = value.to_string();
                bail!("`{}` is {value:.80}, which Jumar does not compute in this architecture", self.key(key));
            }
        }
        for key in PASSED_OVER {
            self.take(key);
        }
        for key in self.settings.keys() {
            tracing::warn!("{}: the setting {key:.80?} is unknown, and has no effect", self.gguf.path.display());
        }
        Ok(())
    }

    fn require(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        for (ours, key) in settings {
            let value = required(&self.key(key), self.take(key))?;
            self.set(ours, value);
        }
        Ok(())
    }

    fn take_size(&mut self, key: &str, most: usize) -> Result<Option<usize>> {
        self.take_as(key, |fields, key| fields.size(key, most))
    }

    fn take_as<T>(&mut self, key: &str, read: impl Fn(Fields, &str) -> Result<T>) -> Result<T> {
        let value = read(Fields(&self.settings), &self.key(key));
        self.take(key);
        value
    }

    fn take(&mut self, key: &str) -> Option<Value> {
        self.settings.swap_remove(&self.key(key))
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture.name)
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config.insert(key.into(), value.into());
    }
}
