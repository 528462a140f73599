//! The part of `config.json` that all families have, checked and reduced to what decides the computation.
//!
//! A setting that would change the numbers is either computed or refused by name, never ignored.

mod attention;
mod rope;
mod spelling;

use jumar_devices::{DType, Heads, Rope};

use crate::Result;
use crate::error::bail;
use crate::json::Fields;
pub(crate) use attention::Window;
pub(crate) use spelling::{TEXT, is_overridden, nested_like, with_overrides};

/// The key that says whether the embedding is also the head.
pub(crate) const TIED: &str = "tie_word_embeddings";

// Far above any real model, and low enough that a wrong config can neither overflow a size nor exhaust memory.
pub(crate) const MAX_LAYERS: usize = 512;
pub(crate) const MAX_EXPERTS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 4096;
pub(crate) const MAX_WIDTH: usize = 1 << 24;
const MAX_CONTEXT: usize = 1 << 30;

/// What a family takes for granted, and its configs need not say.
#[derive(Clone, Copy)]
pub(crate) struct Conventions {
    /// The columns of a head. With none, the heads share the hidden size.
    pub head_dim: Option<usize>,
    /// `max_position_embeddings`.
    pub positions: usize,
    pub sliding_window: Window,
    /// `partial_rotary_factor`. With none, the family rotates whole heads whatever its config says.
    pub rotated_share: Option<f64>,
    /// Whether `layer_types` may list "linear_attention".
    pub linear_attention: bool,
    pub gains: Gains,
}

impl Conventions {
    /// Qwen2's, from which the other families depart.
    pub const PLAIN: Self = Self {
        head_dim: None,
        positions: 32768,
        sliding_window: Window::LaterLayers,
        rotated_share: None,
        linear_attention: false,
        gains: Gains::Whole,
    };
}

/// What a checkpoint stores for the gain of a norm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Gains {
    #[default]
    Whole,
    /// One less, so that zeros change nothing.
    LessOne,
}

/// The sizes of a transformer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub layers: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub vocab_size: usize,
    pub rope: Rope,
    pub epsilon: f32,
    pub gains: Gains,
    pub dtype: DType,
    pub tied_head: bool,
    /// The most tokens in a sequence.
    pub context: usize,
}

impl Config {
    /// Reads a config in the one spelling that [`with_overrides`] leaves.
    pub fn read(json: Fields, conventions: Conventions) -> Result<Self> {
        let layers = json.required_size("num_hidden_layers", MAX_LAYERS)?;
        let hidden = json.required_size("hidden_size", MAX_WIDTH)?;
        let query_heads = json.required_size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = json.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query_heads);
        if query_heads % kv_heads != 0 {
            bail!("`num_attention_heads` ({query_heads}) is not a multiple of `num_key_value_heads` ({kv_heads})");
        }
        let usual_head_dim = conventions.head_dim.unwrap_or(hidden / query_heads);
        let head_dim = json.size("head_dim", MAX_HEADS)?.unwrap_or(usual_head_dim);
        if head_dim % 2 != 0 || !(2..=MAX_HEADS).contains(&head_dim) {
            bail!("`head_dim` is {head_dim}, but rope needs an even number from 2 to {MAX_HEADS}");
        }
        refuse_other_computations(json)?;

        let positions = json.size("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(conventions.positions);
        let rotated = rope::rotated_width(json, head_dim, conventions.rotated_share)?;
        let (rope, context) = rope::parse(json, rotated, positions)?;
        let context = attention::causal_context(json, conventions, layers, context)?;

        Ok(Self {
            layers,
            hidden,
            heads: Heads { query: query_heads, kv: kv_heads, width: head_dim },
            vocab_size: json.required_size("vocab_size", MAX_WIDTH)?,
            rope,
            epsilon: json.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            gains: conventions.gains,
            dtype: dtype(json)?,
            tied_head: json.flag(TIED)?.unwrap_or(false),
            context,
        })
    }
}

fn refuse_other_computations(json: Fields) -> Result<()> {
    if let Some(activation) = json.text("hidden_act")?.filter(|name| !matches!(*name, "silu" | "swish")) {
        bail!("`hidden_act` is \"{activation}\", but the only activation that Jumar computes is \"silu\"");
    }
    if let Some(scale) = json.positive("logit_scale")?.filter(|&scale| scale != 1.0) {
        bail!("`logit_scale` is {scale}, but Jumar does not scale logits");
    }
    if json.object("per_layer_config")?.is_some_and(|layers| !layers.0.is_empty()) {
        bail!("`per_layer_config` gives some layers settings of their own, which Jumar does not compute");
    }
    Ok(())
}

fn dtype(json: Fields) -> Result<DType> {
    let dtype = json.read("dtype", "\"bfloat16\", \"float16\" or \"float32\"", |value| {
        match value.as_str()?.trim_start_matches("torch.") {
            "bfloat16" | "auto" => Some(DType::BF16),
            "float16" | "half" => Some(DType::F16),
            "float32" | "float" => Some(DType::F32),
            _ => None,
        }
    })?;
    Ok(dtype.unwrap_or(DType::BF16))
}
