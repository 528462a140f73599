//! The gated MLP. Ranks share it by its inner columns.

use jumar_devices::{Axis, ValueId};

use crate::Result;
use crate::builder::{Builder, Linear};
use crate::config::MAX_WIDTH;
use crate::json::Fields;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mlp {
    pub width: usize,
    pub bias: bool,
}

impl Mlp {
    /// The usual one, which has no biases.
    pub fn read(json: Fields) -> Result<Self> {
        Ok(Self { width: json.required_size("intermediate_size", MAX_WIDTH)?, bias: false })
    }

    pub fn build(&self, mut net: Builder, x: ValueId) -> ValueId {
        // Every token reads these weights, so they are warmed during the attention.
        let mut net = net.prefetched();
        let inner = Axis::MlpColumns(self.width);
        let both =
            net.linear("gate_up", x, &[Linear::onto("gate_proj", inner), Linear::onto("up_proj", inner)], self.bias);
        let gated = net.swiglu(both);
        net.linear("down", gated, &[Linear::out_of("down_proj", inner, net.width(x))], self.bias)
    }
}
