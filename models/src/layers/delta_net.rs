//! The gated delta net, which stands in for attention with a state of fixed size. Ranks share it by key heads.

use jumar_devices::{Activation, Decay, DeltaHeads, ValueId};

use crate::Result;
use crate::builder::{Builder, Linear};
use crate::config::{Gains, MAX_HEADS};
use crate::error::bail;
use crate::json::Fields;

/// Far more than any real convolution has.
const MAX_TAPS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeltaNet {
    heads: DeltaHeads,
    taps: usize,
    /// Of the gate on its output.
    activation: Activation,
    projections: Projections,
}

/// How a checkpoint stores the six projections of a delta net's input.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Projections {
    /// `in_proj_qkv` has all queries, all keys and all values. The others have a module each.
    ByKind,
    /// `in_proj_qkvz` and `in_proj_ba` have all that belongs to one key head, and then the next head's.
    ByKeyHead,
}

impl DeltaNet {
    pub fn read(json: Fields, projections: Projections) -> Result<Self> {
        let size = |key, usual| json.size(key, MAX_HEADS).map(|size| size.unwrap_or(usual));
        let key = size("linear_num_key_heads", 16)?;
        let value = size("linear_num_value_heads", 32)?;
        if value % key != 0 {
            bail!("`linear_num_value_heads` ({value}) is not a multiple of `linear_num_key_heads` ({key})");
        }
        let key_width = size("linear_key_head_dim", 128)?;
        let value_width = size("linear_value_head_dim", 128)?;
        let taps = json.size("linear_conv_kernel_dim", MAX_TAPS)?.unwrap_or(4);
        if taps == 1 {
            bail!("`linear_conv_kernel_dim` is 1, but Jumar computes only convolutions over two tokens or more");
        }
        let activation =
            json.read("output_gate_type", "\"silu\", \"swish\" or \"sigmoid\"", |kind| match kind.as_str()? {
                "silu" | "swish" => Some(Activation::Silu),
                "sigmoid" => Some(Activation::Sigmoid),
                _ => None,
            })?;
        let heads = DeltaHeads { key, value, key_width, value_width };
        Ok(Self { heads, taps, activation: activation.unwrap_or(Activation::Silu), projections })
    }

    pub fn build(&self, mut net: Builder, x: ValueId) -> ValueId {
        let heads = self.heads;
        let keys = heads.key_axis();
        let values = heads.value_axis(heads.value_width);
        let each_head = heads.value_axis(1);
        let channels = [("q", keys), ("k", keys), ("v", values)];

        let ([q, k, v, z], [b, a]) = match self.projections {
            Projections::ByKind => {
                let [q, k, v] = Linear::parts("in_proj_qkv", 1, channels);
                let steering = ["in_proj_b", "in_proj_a"].map(|module| Linear::onto(module, each_head));
                ([q, k, v, Linear::onto("in_proj_z", values)], steering)
            }
            Projections::ByKeyHead => (
                Linear::parts("in_proj_qkvz", heads.key, [("q", keys), ("k", keys), ("v", values), ("z", values)]),
                Linear::parts("in_proj_ba", heads.key, [("b", each_head), ("a", each_head)]),
            ),
        };
        let outputs = [("qkv", &[q, k, v][..]), ("z", &[z]), ("a", &[a.steering()]), ("b", &[b.steering()])];
        let [qkv, z, a, b] = net.linears("qkvzab", x, outputs, false);
        // The next ops read states and few weights, so later weights can be warmed meanwhile.
        net.prefetch_point();

        let mixed = net.convolve(heads, qkv, &Linear::parts("conv1d", 1, channels), self.taps);
        let decay = Decay { log_rate: net.vector("A_log", each_head), bias: net.vector("dt_bias", each_head) };
        let recalled = net.delta_rule(heads, mixed, a, b, decay);
        let normed = net.with_gains(Gains::Whole).norm_heads("norm", recalled, heads.value_width);
        let gated = net.gate(normed, z, self.activation);
        net.linear("out", gated, &[Linear::out_of("out_proj", values, net.width(x))], false)
    }
}
