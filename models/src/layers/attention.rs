//! Grouped-query attention with rotary positions. Ranks share it by heads.

use jumar_devices::{Heads, ValueId};

use crate::builder::{Builder, Linear};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    pub heads: Heads,
    /// Whether each head of Q and K is normed before it is rotated.
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

impl Attention {
    pub fn build(&self, mut net: Builder, x: ValueId) -> ValueId {
        let queries = self.heads.query_axis();
        let keys = self.heads.kv_axis();
        let qkv = [Linear::onto("q_proj", queries), Linear::onto("k_proj", keys), Linear::onto("v_proj", keys)];
        let [mut q, mut k, v] = net.linears("qkv", x, qkv, self.qkv_bias, ["q", "k", "v"]);
        // Attention reads the cache and no weights, so later ones can be warmed meanwhile.
        net.prefetch_point();
        if self.qk_norm {
            // The two norms are independent, so one runs beside the other.
            q = net.forked().norm_heads("q_norm", q, self.heads.width);
            k = net.norm_heads("k_norm", k, self.heads.width);
        }
        net.rope(q, k, self.heads.width);
        let attended = net.attend(self.heads, q, k, v);
        net.linear("o", attended, &[Linear::out_of("o_proj", queries, net.width(x))], self.output_bias)
    }
}
