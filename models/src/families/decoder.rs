//! The decoder that every family is: pre-norm layers, each of which mixes tokens and then transforms each by itself.

use jumar_devices::{Graph, ValueId};

use super::{Mtp, Network};
use crate::builder::{Blueprint, Builder, build_over};
use crate::checkpoint::Names;
use crate::config::Config;
use crate::layers::{Attention, DeltaNet, Ending, Experts, Mlp, Vocabulary};

#[derive(Debug)]
pub(super) struct Decoder {
    pub config: Config,
    /// One for each layer.
    pub mixers: Vec<Mixer>,
    /// Likewise.
    pub feed_forwards: Vec<FeedForward>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

impl Decoder {
    /// One with the same attention and the same MLP in every layer.
    pub fn dense(config: Config, attention: Attention, mlp: Mlp) -> Self {
        let mixers = vec![Mixer::Attention(attention); config.layers];
        Self { feed_forwards: vec![FeedForward::Dense(mlp); config.layers], mixers, config }
    }
}

impl Network for Decoder {
    fn config(&self) -> &Config {
        &self.config
    }

    fn names(&self) -> Names {
        Names {
            body: "model.",
            text_model: "language_model.",
            table: "model.embed_tokens.weight",
            layers: "model.layers.",
            head: "lm_head.",
            other_heads: &["score.", "classifier.", "v_head.", "value_head."],
            unserved: &["model.visual.", "mtp."],
        }
    }

    fn mtp(&self) -> Mtp {
        Mtp::of(self)
    }

    fn blueprint_over(&self, base: Graph, ending: Ending) -> Blueprint {
        build_over(base, &self.config, |mut net| {
            let mut model = net.at("model");
            let vocabulary = Vocabulary::new(&mut model, "embed_tokens", &self.config, ending);
            let mut hidden = model.embed(vocabulary.table);

            for (index, (mixer, feed_forward)) in self.mixers.iter().zip(&self.feed_forwards).enumerate() {
                hidden = layer(model.layer("layers", index), *mixer, *feed_forward, hidden);
            }

            let wanted = model.select(hidden);
            let x = model.norm("norm", wanted);
            vec![vocabulary.logits_or_rows(&mut net, "lm_head", x)]
        })
    }
}

/// One layer, from the residual stream that enters it to the one that leaves.
pub(super) fn layer(mut net: Builder, mixer: Mixer, feed_forward: FeedForward, hidden: ValueId) -> ValueId {
    let x = net.norm("input_layernorm", hidden);
    let mixed = match mixer {
        Mixer::Attention(attention) => attention.build(net.at("self_attn"), x),
        Mixer::DeltaNet(delta_net) => delta_net.build(net.at("linear_attn"), x),
    };
    let hidden = net.add(hidden, mixed);

    let x = net.norm("post_attention_layernorm", hidden);
    let transformed = match feed_forward {
        FeedForward::Dense(mlp) => mlp.build(net.at("mlp"), x),
        FeedForward::Sparse(experts) => experts.build(net.at("mlp"), x),
    };
    net.add(hidden, transformed)
}
