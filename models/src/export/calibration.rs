//! Runs a model on a calibration text, to learn which of its weights must be rounded with most care.

use jumar_devices::TokenId;
use jumar_devices::quantize::{Calibration, calibrate};

use crate::builder::Blueprint;
use crate::error::bail;
use crate::{Model, Result};

/// The tokens that are run as one sequence.
const WINDOW: usize = 512;

/// A longer text is sampled, which bounds the time and the memory.
const MAX_WINDOWS: usize = 32;

/// With fewer, the measurements would mislead.
const MIN_TOKENS: usize = 128;

/// The inputs of `model`'s stored tensors, which are floats.
pub(super) fn measure(model: &Model, blueprint: &Blueprint, tokens: &[TokenId]) -> Result<Calibration> {
    if tokens.len() < MIN_TOKENS {
        bail!("the calibration text has {} tokens, and needs at least {MIN_TOKENS}; give a longer one", tokens.len());
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= model.vocab_size()) {
        bail!("the calibration text has the token {token}, which the model lacks; is the tokenizer the model's own?");
    }
    let Blueprint { graph, views, .. } = blueprint;
    let windows = windows(tokens, WINDOW.min(model.context()));
    let count: usize = windows.iter().map(|window| window.len()).sum();
    let layers = graph.layers();
    let report = |layer: usize| tracing::info!("calibrating on {count} tokens: layer {} of {layers}", layer + 1);
    let found = calibrate(graph, &*model.weights()?, &windows, &report)?;
    let parts = graph.weights.iter().flat_map(|weight| &weight.parts);
    Ok(parts.filter_map(|part| Some((views.stored(part).name.clone(), found.get(&part.name)?.clone()))).collect())
}

/// All of a short text, and evenly spread pieces of a long one.
fn windows(tokens: &[TokenId], length: usize) -> Vec<&[TokenId]> {
    let stride = tokens.len().div_ceil(MAX_WINDOWS).max(length);
    tokens.chunks(stride).map(|piece| &piece[..length.min(piece.len())]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_text_is_used_whole_and_a_long_one_is_sampled_throughout() {
        let tokens: Vec<TokenId> = (0..3200).collect();
        assert_eq!(windows(&tokens[..25], 10), [&tokens[..10], &tokens[10..20], &tokens[20..25]]);
        let sampled = windows(&tokens, 10);
        assert_eq!((sampled.len(), sampled[31]), (MAX_WINDOWS, &tokens[3100..3110]));
    }
}
