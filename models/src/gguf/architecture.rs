//! The families of models, as GGUF files name them.

use super::Gguf;
use crate::Result;
use crate::error::bail;
use crate::json::required;

/// A family, as llama.cpp names and stores it.
#[derive(Clone, Copy)]
pub(super) struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    pub has_experts: bool,
    /// It has delta nets, and gates on its attention.
    pub is_hybrid: bool,
    /// The two rows of Q and K that rope turns together are neighbours, and not half a head apart.
    pub pairs_neighbours: bool,
    /// The first value head of every key head comes before any second one.
    pub tiles_value_heads: bool,
}

const QWEN2: Architecture = Architecture {
    name: "qwen2",
    model_type: "qwen2",
    has_experts: false,
    is_hybrid: false,
    pairs_neighbours: false,
    tiles_value_heads: false,
};
const QWEN3_5: Architecture =
    Architecture { name: "qwen35", model_type: "qwen3_5_text", is_hybrid: true, tiles_value_heads: true, ..QWEN2 };

const ARCHITECTURES: [Architecture; 9] = [
    Architecture { name: "qwen3", model_type: "qwen3", ..QWEN2 },
    Architecture { name: "qwen3moe", model_type: "qwen3_moe", has_experts: true, ..QWEN2 },
    Architecture { name: "qwen3next", model_type: "qwen3_next", has_experts: true, is_hybrid: true, ..QWEN2 },
    QWEN3_5,
    Architecture { name: "qwen35moe", model_type: "qwen3_5_moe_text", has_experts: true, ..QWEN3_5 },
    // Without pictures, the three coordinates of their rope are equal, and they are Qwen3's text models.
    Architecture { name: "qwen3vl", model_type: "qwen3", ..QWEN2 },
    Architecture { name: "qwen3vlmoe", model_type: "qwen3_moe", has_experts: true, ..QWEN2 },
    QWEN2,
    Architecture { name: "llama", model_type: "llama", pairs_neighbours: true, ..QWEN2 },
];

impl Gguf {
    pub(super) fn architecture(&self) -> Result<Architecture> {
        let fields = self.metadata.fields();
        if let Some(kind) = fields.text("general.type")?.filter(|&kind| kind != "model") {
            bail!("is no model: its `general.type` is \"{kind:.80}\"");
        }
        if self.metadata.scalars.keys().any(|key| key.starts_with("prism.hadamard.")) {
            bail!("has weights that need a Hadamard rotation (`prism.hadamard`), which Jumar does not compute");
        }
        let name = required("general.architecture", fields.text("general.architecture")?)?;
        let Some(architecture) = ARCHITECTURES.into_iter().find(|known| known.name == name) else {
            let supported = ARCHITECTURES.map(|known| known.name).join(", ");
            bail!("the architecture \"{name:.80}\" is not supported; Jumar serves {supported}");
        };
        Ok(architecture)
    }
}
