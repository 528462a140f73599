//! Multi-token prediction, as Qwen3-Next and its successors ship it: one more layer with attention, under `mtp.` in
//! the model's own checkpoint. It shares the model's embedding and head.

use jumar_devices::{Role, Split, ValueId};

use super::{Guess, Head, Taps};
use crate::builder::Builder;
use crate::config::Config;
use crate::families::decoder::{Decoder, FeedForward, Mixer, layer};
use crate::layers::Attention;

#[derive(Debug)]
pub(crate) struct Mtp {
    config: Config,
    attention: Attention,
    feed_forward: FeedForward,
}

impl Mtp {
    /// What the names of its tensors start with.
    pub const SCOPE: &str = "mtp.";

    /// A layer of the kinds that the model has.
    pub(in crate::families) fn of(model: &Decoder) -> Self {
        let attention = model.mixers.iter().find_map(|mixer| match *mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::DeltaNet(_) => None,
        });
        let attention = attention.expect("every family attends in some layer");
        Self { config: model.config.clone(), attention, feed_forward: model.feed_forwards[0] }
    }
}

impl Head for Mtp {
    fn config(&self) -> &Config {
        &self.config
    }

    fn deepest_tap(&self, layers: usize) -> usize {
        layers
    }

    fn tap(&self, net: &mut Builder, model: &Taps) -> ValueId {
        model.output(net)
    }

    fn guess(&self, net: &mut Builder, model: &Taps, hidden: ValueId) -> Guess {
        let mut net = net.at("mtp");
        let width = self.config.hidden;
        let token = net.embed(model.table);
        let token = net.norm("pre_fc_norm_embedding", token);
        let hidden = net.norm("pre_fc_norm_hidden", hidden);
        let both = net.join(token, hidden);
        let fc = net.matrix("fc", Role::Linear, [width, 2 * width], Split::Whole);
        let hidden = net.matmul("hidden", both, fc, None);

        let hidden = layer(net.layer("layers", 0), Mixer::Attention(self.attention), self.feed_forward, hidden);
        let wanted = net.select(hidden);
        let feedback = net.norm("norm", wanted);
        Guess { logits: model.logits(&mut net, feedback), feedback }
    }
}
