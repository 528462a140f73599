//! EAGLE-3: a projection of the residual stream at several depths of the model, and a layer or a few whose first
//! attention also reads the next token. It may guess among fewer tokens than the model has.
//!
//! The original format has one flat config. That of the `speculators` library nests the layer's sizes, and has other
//! defaults.

use jumar_devices::{Axis, LogitRows, Role, Split, ValueId, WeightId};

use super::{Guess, Head, Taps};
use crate::Result;
use crate::builder::Builder;
use crate::config::{self, Config, Conventions, MAX_WIDTH, Window};
use crate::error::bail;
use crate::json::{Fields, Object};
use crate::layers::{Attention, Mlp};

/// The norms of the tapped rows, and so the most taps.
const TAP_NORMS: [&str; 8] =
    ["fc_norm.0", "fc_norm.1", "fc_norm.2", "fc_norm.3", "fc_norm.4", "fc_norm.5", "fc_norm.6", "fc_norm.7"];

/// Keys that a model would be refused for. A scale changes no guess, and a head may well see more than its window.
const IDLE_KEYS: [&str; 4] = ["logit_scale", "sliding_window", "use_sliding_window", "layer_types"];

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

#[derive(Debug)]
pub(crate) struct Eagle3 {
    config: Config,
    attention: Attention,
    mlp: Mlp,
    /// The model's layers whose inputs it reads, in rising order. With none it reads the model's output.
    taps: Vec<usize>,
    /// One norm over all the tapped rows together.
    norm_before_fc: bool,
    /// A norm for each of them.
    fc_norm: bool,
    /// The residual stream starts from the normed hidden row.
    norm_before_residual: bool,
    /// The feedback is taken after the last norm.
    norm_output: bool,
    /// How many tokens it guesses among.
    pub draft_vocabulary: usize,
    /// Whether it has an embedding of its own, and a head.
    pub own_table: bool,
    pub own_head: bool,
}

impl Eagle3 {
    /// Reads a head's config, and refuses one that does not fit `model`. It is taken to have no more tensors than it
    /// needs.
    pub fn read(saved: Object, model: &Config) -> Result<Self> {
        let outer = Fields(&saved);
        let nested = outer.object("transformer_layer_config")?;
        let mut layer = config::with_overrides(nested.unwrap_or(outer).0.clone(), Object::new())?;
        layer.retain(|key, _| !IDLE_KEYS.contains(&key.as_str()));
        let json = Fields(&layer);
        let is_qwen3 = match nested {
            Some(_) => json.text("model_type")? == Some("qwen3"),
            None => json.texts("architectures")?.iter().any(|class| class.ends_with("Qwen3ForCausalLM")),
        };
        let conventions =
            Conventions { head_dim: is_qwen3.then_some(128), sliding_window: Window::Leftover, ..Conventions::PLAIN };
        let config = Config::read(json, conventions)?;
        let bias = json.flag("attention_bias")?.unwrap_or(false);

        let none = Object::new();
        let eagle = outer.object("eagle_config")?.unwrap_or(Fields(&none));
        let flag = |key, usual| -> Result<bool> { Ok(eagle.flag(key)?.or(outer.flag(key)?).unwrap_or(usual)) };
        let draft_vocabulary = outer.size("draft_vocab_size", MAX_WIDTH)?.unwrap_or(config.vocab_size);
        let head = Self {
            attention: Attention {
                heads: config.heads,
                qk_norm: is_qwen3,
                gated: false,
                qkv_bias: bias,
                output_bias: bias,
            },
            mlp: Mlp { bias: json.flag("mlp_bias")?.unwrap_or(false), ..Mlp::read(json)? },
            taps: if flag("use_aux_hidden_state", true)? { taps(outer, eagle, model.layers)? } else { Vec::new() },
            norm_before_fc: flag("norm_before_fc", false)?,
            fc_norm: flag("fc_norm", false)?,
            norm_before_residual: flag("norm_before_residual", nested.is_some())?,
            norm_output: flag("norm_output", false)?,
            draft_vocabulary,
            own_table: config.hidden != model.hidden,
            own_head: config.hidden != model.hidden || draft_vocabulary != model.vocab_size,
            config,
        };
        let reads = outer.size("target_hidden_size", MAX_WIDTH)?.filter(|_| !head.taps.is_empty());
        head.check(reads.unwrap_or(head.config.hidden), model)?;
        Ok(head)
    }

    /// For a head that reads rows of `width`.
    fn check(&self, width: usize, model: &Config) -> Result<()> {
        const ADVICE: &str = "use a head that was trained for this model";
        let Config { hidden, vocab_size, .. } = *model;
        if width != hidden {
            bail!("the head reads hidden rows of {width}, but the model's `hidden_size` is {hidden}; {ADVICE}");
        }
        if self.config.vocab_size != vocab_size {
            bail!("the head's `vocab_size` is {}, but the model's is {vocab_size}; {ADVICE}", self.config.vocab_size);
        }
        if self.draft_vocabulary > vocab_size {
            bail!("`draft_vocab_size` is {}, but the model has only {vocab_size} tokens", self.draft_vocabulary);
        }
        if self.norm_before_fc && self.fc_norm {
            bail!("`norm_before_fc` and `fc_norm` are both true, but Jumar computes only one or the other");
        }
        Ok(())
    }

    fn by_tokens(&self, net: &mut Builder, module: &'static str, role: Role, tokens: usize) -> WeightId {
        net.matrix(module, role, [tokens, self.config.hidden], Split::Rows(Axis::Vocabulary(tokens)))
    }
}

/// The layers whose inputs a head reads, for a model with so many.
fn taps(outer: Fields, eagle: Fields, layers: usize) -> Result<Vec<usize>> {
    // Within `eagle_config`, the longer key names the layers whose outputs are read.
    let after: Vec<usize> = eagle.indices(TAPS)?.iter().map(|layer| layer + 1).collect();
    let usual = vec![2, layers / 2, layers.saturating_sub(3)];
    let lists = [outer.indices(TAPS)?, eagle.indices("layer_ids")?, after];
    let mut taps = lists.into_iter().find(|list| !list.is_empty()).unwrap_or(usual);
    taps.sort_unstable();
    if taps.len() > TAP_NORMS.len() {
        bail!("`{TAPS}` lists {} layers, but Jumar reads at most {}", taps.len(), TAP_NORMS.len());
    }
    if taps.iter().any(|&tap| tap > layers) {
        bail!("the head reads the inputs of layers {taps:?}, but the model has only {layers} layers");
    }
    Ok(taps)
}

impl Head for Eagle3 {
    fn config(&self) -> &Config {
        &self.config
    }

    fn deepest_tap(&self, layers: usize) -> usize {
        self.taps.last().copied().unwrap_or(layers)
    }

    fn tap(&self, net: &mut Builder, model: &Taps) -> ValueId {
        let mut joined = None;
        for (&layer, norm) in self.taps.iter().zip(TAP_NORMS) {
            let (stream, _) = model.streams[layer];
            let x = if self.fc_norm { net.norm(norm, stream) } else { stream };
            joined = Some(joined.map_or(x, |earlier| net.join(earlier, x)));
        }
        let Some(mut x) = joined else { return model.output(net) };
        if self.norm_before_fc {
            x = net.norm("input_norm", x);
        }
        let fc = net.matrix("fc", Role::Linear, [self.config.hidden, net.width(x)], Split::Whole);
        net.matmul("tapped", x, fc, None)
    }

    fn guess(&self, net: &mut Builder, model: &Taps, mut hidden: ValueId) -> Guess {
        let own_table = self.own_table.then(|| self.by_tokens(net, "embed_tokens", Role::Table, model.vocabulary));
        let token = net.embed(own_table.unwrap_or(model.table));

        for index in 0..self.config.layers {
            let mut layer = net.layer("layers", index);
            let x = if index == 0 {
                let token = layer.norm("input_layernorm", token);
                let normed = layer.norm("hidden_norm", hidden);
                if self.norm_before_residual {
                    hidden = normed;
                }
                layer.join(token, normed)
            } else {
                layer.norm("input_layernorm", hidden)
            };
            let mixed = self.attention.build_onto(layer.at("self_attn"), x, self.config.hidden);
            hidden = layer.add(hidden, mixed);
            let x = layer.norm("post_attention_layernorm", hidden);
            let transformed = self.mlp.build(layer.at("mlp"), x);
            hidden = layer.add(hidden, transformed);
        }

        let wanted = net.select(hidden);
        let x = net.norm("norm", wanted);
        let logits = if self.own_head {
            let head = self.by_tokens(net, "lm_head", Role::Head, self.draft_vocabulary);
            LogitRows { value: net.matmul("logits", x, head, None), vocabulary: self.draft_vocabulary }
        } else {
            model.logits(net, x)
        };
        Guess { logits, feedback: if self.norm_output { x } else { wanted } }
    }
}
