//! `config.json`, checked and reduced to what decides the computation.
//!
//! A setting that would change the numbers is either computed or refused by name, never ignored.

mod attention;
mod rope;
mod spelling;

use jumar_devices::{DType, Geometry};
use serde_json::Value;

use crate::Result;
use crate::error::bail;
use crate::json::{Fields, required};
pub(crate) use spelling::with_overrides;

/// The key that says whether the embedding is also the head.
pub(crate) const TIED: &str = "tie_word_embeddings";

// Far above any real model, and low enough that a wrong config can neither overflow a size nor exhaust memory.
const MAX_LAYERS: usize = 512;
const MAX_EXPERTS: usize = 1024;
const MAX_HEADS: usize = 4096;
const MAX_WIDTH: usize = 1 << 24;
const MAX_CONTEXT: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

/// Each architecture with its entry in `architectures` and its `model_type`.
const ARCHITECTURES: [(Architecture, &str, &str); 4] = [
    (Architecture::Qwen3, "Qwen3ForCausalLM", "qwen3"),
    (Architecture::Qwen3Moe, "Qwen3MoeForCausalLM", "qwen3_moe"),
    (Architecture::Qwen2, "Qwen2ForCausalLM", "qwen2"),
    (Architecture::Llama, "LlamaForCausalLM", "llama"),
];

/// A decoder-only transformer. The architectures differ only in these fields.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Config {
    pub geometry: Geometry,
    pub hidden: usize,
    /// Each layer's MLP.
    pub mlps: Vec<Mlp>,
    pub epsilon: f32,
    /// Whether each head of Q and K is normed before it is rotated.
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub tied_head: bool,
    /// The most tokens in a sequence.
    pub context: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mlp {
    Dense { width: usize },
    Sparse(Experts),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Experts {
    pub count: usize,
    /// How many each token goes to.
    pub chosen: usize,
    pub width: usize,
    pub renormalise: bool,
}

impl Config {
    /// Reads a config in the one spelling that [`with_overrides`] leaves.
    pub fn parse(json: Fields) -> Result<Self> {
        use Architecture::{Llama, Qwen2, Qwen3, Qwen3Moe};
        let architecture = architecture(json)?;
        let layers = json.required_size("num_hidden_layers", MAX_LAYERS)?;
        let hidden = json.required_size("hidden_size", MAX_WIDTH)?;
        let query_heads = json.required_size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = json.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query_heads);
        if query_heads % kv_heads != 0 {
            bail!("`num_attention_heads` ({query_heads}) is not a multiple of `num_key_value_heads` ({kv_heads})");
        }
        let usual_head_dim = if architecture == Qwen3 { 128 } else { hidden / query_heads };
        let head_dim = json.size("head_dim", MAX_HEADS)?.unwrap_or(usual_head_dim);
        if head_dim % 2 != 0 || !(2..=MAX_HEADS).contains(&head_dim) {
            bail!("`head_dim` is {head_dim}, but rope needs an even number from 2 to {MAX_HEADS}");
        }
        refuse_other_computations(json)?;

        let usual_positions = if architecture == Llama { 2048 } else { 32768 };
        let positions = json.size("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(usual_positions);
        let (rope, context) = rope::parse(json, head_dim, positions)?;
        let context = attention::causal_context(json, architecture, layers, context)?;

        let vocab_size = json.required_size("vocab_size", MAX_WIDTH)?;
        let attention_bias = json.flag("attention_bias")?.unwrap_or(false);
        Ok(Self {
            geometry: Geometry { layers, query_heads, kv_heads, head_dim, vocab_size, rope, dtype: dtype(json)? },
            hidden,
            mlps: mlps(json, architecture, layers)?,
            epsilon: json.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            qk_norm: matches!(architecture, Qwen3 | Qwen3Moe),
            qkv_bias: architecture == Qwen2 || attention_bias,
            output_bias: architecture != Qwen2 && attention_bias,
            mlp_bias: architecture == Llama && json.flag("mlp_bias")?.unwrap_or(false),
            tied_head: json.flag(TIED)?.unwrap_or(false),
            context,
        })
    }
}

fn architecture(json: Fields) -> Result<Architecture> {
    let (classes, model_type) = (json.texts("architectures")?, json.text("model_type")?);
    let known = ARCHITECTURES.iter().find(|(_, class, kind)| match classes.as_slice() {
        [] => model_type == Some(kind),
        // A model that is saved while PyTorch's FSDP shards it has the wrapper's name.
        classes => classes.iter().any(|name| name.trim_start_matches("FSDP") == *class),
    });
    let Some(&(architecture, ..)) = known else {
        let name = required("architectures", classes.first().copied().or(model_type))?;
        let supported = ARCHITECTURES.map(|(_, class, _)| class).join(", ");
        bail!("the architecture \"{name}\" is not supported; Jumar serves {supported}");
    };
    Ok(architecture)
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

fn mlps(json: Fields, architecture: Architecture, layers: usize) -> Result<Vec<Mlp>> {
    let dense = || Ok(Mlp::Dense { width: json.required_size("intermediate_size", MAX_WIDTH)? });
    if architecture != Architecture::Qwen3Moe || json.get("num_experts").and_then(Value::as_u64) == Some(0) {
        return Ok(vec![dense()?; layers]);
    }
    let count = json.required_size("num_experts", MAX_EXPERTS)?;
    let experts = Experts {
        count,
        chosen: json.required_size("num_experts_per_tok", count)?,
        width: json.required_size("moe_intermediate_size", MAX_WIDTH)?,
        renormalise: json.flag("norm_topk_prob")?.unwrap_or(false),
    };
    let step = json.size("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    let dense_layers = json.indices("mlp_only_layers")?;
    let is_sparse = |layer| !dense_layers.contains(&layer) && (layer + 1) % step == 0;
    (0..layers).map(|layer| if is_sparse(layer) { Ok(Mlp::Sparse(experts)) } else { dense() }).collect()
}
