//! The settings that decide which tokens attend to which. Jumar computes one pattern: each token attends to itself
//! and to all before it.

use super::{Conventions, MAX_CONTEXT};
use crate::Result;
use crate::error::bail;
use crate::json::Fields;

/// What a family means by the `sliding_window` of its configs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Window {
    /// It has no window, so the key is left over from a conversion.
    Leftover,
    /// With `use_sliding_window`, the layers from `max_window_layers` on slide it, or those that `layer_types` names.
    LaterLayers,
    /// With `use_sliding_window`, every layer slides it.
    AllLayers,
}

/// How much of `context` the model covers with that pattern. Fails if it is meant to use another.
pub(super) fn causal_context(json: Fields, conventions: Conventions, layers: usize, context: usize) -> Result<usize> {
    if json.flag("is_causal")? == Some(false) {
        bail!("`is_causal` is false, which lets tokens attend to later ones, but Jumar computes only causal attention");
    }
    let kinds = json.texts("layer_types")?;
    let other_kind = if conventions.linear_attention { "linear_attention" } else { "sliding_attention" };
    // "attention" is the older name of "full_attention".
    if let Some(kind) = kinds.iter().find(|kind| !["full_attention", "attention", other_kind].contains(kind)) {
        bail!("`layer_types` lists \"{kind}\", which Jumar does not compute in this architecture");
    }

    let rule = conventions.sliding_window;
    let mut context = context.min(length_without_dual_chunks(json)?.unwrap_or(context));
    if rule == Window::Leftover {
        if let Some(window) = leftover_window(json)?.filter(|&window| window < context) {
            tracing::warn!("the context ends at the `sliding_window` of {window} tokens, as Jumar slides no window");
            context = window;
        }
    } else if let Some(window) = switched_window(json, rule, layers, &kinds)?.filter(|&window| window < context) {
        bail!("`use_sliding_window` is true with a `sliding_window` of {window}, {}", advice_to_fit(window));
    }
    if let Some(chunk) = json.size("attention_chunk_size", MAX_CONTEXT)?.filter(|&chunk| chunk < context) {
        bail!("`attention_chunk_size` is {chunk}, {}", advice_to_fit(chunk));
    }
    Ok(context)
}

fn advice_to_fit(length: usize) -> String {
    format!(
        "which Jumar does not compute; to serve sequences of up to that length, pass --hf-overrides \
         '{{\"max_position_embeddings\": {length}}}'"
    )
}

/// Qwen's models for a million tokens get there by dual chunk attention. Plain attention serves them up to the length
/// that they were trained on.
fn length_without_dual_chunks(json: Fields) -> Result<Option<usize>> {
    let Some(chunks) = json.object("dual_chunk_attention_config")? else { return Ok(None) };
    Ok(chunks.size("original_max_position_embeddings", MAX_CONTEXT)?.or(chunks.size("chunk_size", MAX_CONTEXT)?))
}

/// Llama has no window, but a model that was converted to Llama may keep one in its config. vLLM and transformers'
/// cache then slide it, and transformers' mask does not. Within the window they all agree.
fn leftover_window(json: Fields) -> Result<Option<usize>> {
    let is_zero = json.get("sliding_window").is_some_and(|window| window == 0);
    if is_zero || json.flag("use_sliding_window")? == Some(false) {
        return Ok(None);
    }
    json.size("sliding_window", MAX_CONTEXT)
}

/// The window, if it is switched on and some layer uses it.
fn switched_window(json: Fields, rule: Window, layers: usize, kinds: &[&str]) -> Result<Option<usize>> {
    if json.flag("use_sliding_window")? != Some(true) {
        return Ok(None);
    }
    let used = match (rule, kinds) {
        (Window::AllLayers, _) => true,
        (_, []) => json.indices("max_window_layers")?.first().copied().unwrap_or(28) < layers,
        (_, kinds) => kinds.contains(&"sliding_attention"),
    };
    // In transformers an absent window has a default, and a null one is none.
    let default = (!json.0.contains_key("sliding_window")).then_some(4096);
    Ok(json.size("sliding_window", MAX_CONTEXT)?.or(default).filter(|_| used))
}
