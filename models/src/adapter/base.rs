//! Checkpoints whose quantiser has moved scales from the norms into the matrices, as AWQ and SmoothQuant do.
//!
//! Their layers get other inputs than the original's, and the factors are not saved. So an adapter that was trained on
//! the original cannot be made to fit.

use std::path::Path;

use crate::error::bail;
use crate::json::Fields;
use crate::{Model, Result};

/// Where llm-compressor notes what it has done.
pub(crate) const RECIPE: &str = "recipe.yaml";
/// Its steps that change the inputs of the layers, and what they are known as.
const MODIFIERS: [(&str, &str); 4] = [
    ("SmoothQuantModifier", "SmoothQuant"),
    ("LogarithmicEqualizationModifier", "SmoothQuant"),
    ("AWQModifier", "AWQ"),
    ("SpinQuantModifier", "SpinQuant"),
];
const TRAINED_ON: &str = "base_model_name_or_path";

/// A checkpoint that is known to be one of those.
pub(super) struct Rescaled {
    method: &'static str,
    /// The last word of its hub id or of its folder.
    name: String,
}

impl Rescaled {
    /// Warns where the files do not tell.
    pub fn of(model: &Model) -> Option<Self> {
        let folder = model.location().path();
        let recipe = std::fs::read_to_string(folder.join(RECIPE)).ok();
        let noted = MODIFIERS.iter().find(|(step, _)| recipe.as_ref().is_some_and(|recipe| recipe.contains(step)));
        let method = match (noted, model.format()) {
            (Some(&(_, method)), _) => method,
            (None, Some("awq")) => "AWQ",
            (None, Some(format @ ("ascend" | "compressed-tensors"))) if recipe.is_none() => {
                tracing::warn!(
                    "This {format} checkpoint does not say whether its columns were rescaled, as SmoothQuant does. If \
                     they were, an adapter that was trained on the unquantised model fits it only roughly"
                );
                return None;
            }
            (None, _) => return None,
        };
        Some(Self { method, name: name_of(&std::path::absolute(folder).unwrap_or_else(|_| folder.into())) })
    }

    /// Refuses an adapter unless its `config` says that it was trained on this very checkpoint.
    pub fn check(&self, config: Fields) -> Result<()> {
        let Self { method, name } = self;
        let base = config.text(TRAINED_ON)?.unwrap_or_default();
        if name_of(Path::new(base)).eq_ignore_ascii_case(name) {
            return Ok(());
        }
        bail!(
            "the adapter was trained on \"{base:.200}\", but {method} has changed the inputs of this checkpoint's layers \
             in a way that it does not record; serve the original with --quantization w8a8 or w4a8. If the adapter \
             was trained on this very checkpoint, set its `{TRAINED_ON}` to \"{name}\""
        )
    }
}

/// The last word of a hub id or of a folder. Hugging Face's cache has it in `models--OWNER--NAME/snapshots/COMMIT`.
fn name_of(path: &Path) -> String {
    let words: Vec<_> = path.iter().map(|word| word.to_string_lossy()).collect();
    let cached = words.iter().rev().find_map(|word| word.strip_prefix("models--")?.rsplit("--").next());
    cached.or(words.last().map(|word| &**word)).unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_has_one_name_as_a_hub_id_in_a_cache_and_as_a_folder() {
        for path in ["Qwen/Qwen3-8B-AWQ", "/hub/models--Qwen--Qwen3-8B-AWQ/snapshots/1f", "./Qwen3-8B-AWQ/"] {
            assert_eq!(name_of(Path::new(path)), "Qwen3-8B-AWQ");
        }
    }
}
