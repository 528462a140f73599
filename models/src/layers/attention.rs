//! Grouped-query attention with rotary positions. Ranks share it by heads.

use jumar_devices::{Activation, Heads, ValueId};

use crate::builder::{Builder, Linear};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    pub heads: Heads,
    /// Whether each head of Q and K is normed before it is rotated.
    pub qk_norm: bool,
    /// Whether `q_proj` has a gate after each head's query, which scales what that head attends to.
    pub gated: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

impl Attention {
    pub fn build(&self, net: Builder, x: ValueId) -> ValueId {
        let width = net.width(x);
        self.build_onto(net, x, width)
    }

    /// With a result of `width` columns, whatever `x` has.
    pub fn build_onto(&self, mut net: Builder, x: ValueId, width: usize) -> ValueId {
        let queries = self.heads.query_axis();
        let keys = self.heads.kv_axis();
        let [k, v] = ["k_proj", "v_proj"].map(|module| Linear::onto(module, keys));
        let ([mut q, mut k, v], gate) = if self.gated {
            let [q, gate] = Linear::parts("q_proj", self.heads.query, [("q", queries), ("gate", queries)]);
            let outputs = [("q", &[q][..]), ("k", &[k]), ("v", &[v]), ("gate", &[gate])];
            let [q, k, v, gate] = net.linears("qkv", x, outputs, self.qkv_bias);
            ([q, k, v], Some(gate))
        } else {
            let q = Linear::onto("q_proj", queries);
            (net.linears("qkv", x, [("q", &[q]), ("k", &[k]), ("v", &[v])], self.qkv_bias), None)
        };
        // Attention reads the cache and no weights, so later ones can be warmed meanwhile.
        net.prefetch_point();
        if self.qk_norm {
            // The two norms are independent, so one runs beside the other.
            q = net.forked().norm_heads("q_norm", q, self.heads.width);
            k = net.norm_heads("k_norm", k, self.heads.width);
        }
        net.rope(q, k, self.heads.width);
        let mut attended = net.attend(self.heads, q, k, v);
        if let Some(gate) = gate {
            attended = net.gate(attended, gate, Activation::Sigmoid);
        }
        net.linear("o", attended, &[Linear::out_of("o_proj", queries, width)], self.output_bias)
    }
}
