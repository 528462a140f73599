//! The decoder that Qwen3, Qwen3-MoE, Qwen2 and Llama all are: pre-norm layers of attention and a feed-forward.

use jumar_devices::Graph;

use super::Network;
use crate::builder::build;
use crate::checkpoint::Names;
use crate::config::Config;
use crate::layers::{Attention, Ending, Experts, Mlp, Vocabulary};

#[derive(Debug)]
pub(super) struct Decoder {
    pub config: Config,
    pub attention: Attention,
    /// One for each layer.
    pub feed_forwards: Vec<FeedForward>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

impl Decoder {
    /// One with the same MLP in every layer.
    pub fn dense(config: Config, attention: Attention, mlp: Mlp) -> Self {
        Self { feed_forwards: vec![FeedForward::Dense(mlp); config.layers], config, attention }
    }
}

impl Network for Decoder {
    fn config(&self) -> &Config {
        &self.config
    }

    fn names(&self) -> Names {
        Names {
            body: "model.",
            table: "model.embed_tokens.weight",
            layers: "model.layers.",
            head: "lm_head.",
            other_heads: &["score.", "classifier.", "v_head.", "value_head.", "mtp."],
        }
    }

    fn graph(&self, ending: Ending) -> Graph {
        build(&self.config, |mut net| {
            let mut model = net.at("model");
            let vocabulary = Vocabulary::new(&mut model, "embed_tokens", &self.config, ending);
            let mut hidden = model.embed(vocabulary.table);

            for (index, feed_forward) in self.feed_forwards.iter().enumerate() {
                let mut layer = model.layer("layers", index);
                let x = layer.norm("input_layernorm", hidden);
                let attended = self.attention.build(layer.at("self_attn"), x);
                hidden = layer.add(hidden, attended);

                let x = layer.norm("post_attention_layernorm", hidden);
                let transformed = match feed_forward {
                    FeedForward::Dense(mlp) => mlp.build(layer.at("mlp"), x),
                    FeedForward::Sparse(experts) => experts.build(layer.at("mlp"), x),
                };
                hidden = layer.add(hidden, transformed);
            }

            let wanted = model.select(hidden);
            let x = model.norm("norm", wanted);
            vec![vocabulary.logits_or_rows(&mut net, "lm_head", x)]
        })
    }
}
