//! A linear layer's bias, which ModelSlim may have changed.
//!
//! To centre a layer's input, it can give the norm before it a bias `b` and subtract `W b` from the layer's own. Our
//! norms have no bias, so that is undone here: `W (x + b) + bias = W x + (W b + bias)`.

use std::iter::zip;

use jumar_devices::{InputScale, Slab, Tensor};

use super::Entry;
use super::formats::Module;
use super::quantized::Kind;
use crate::Result;

/// Rows that are read at once, and that suffice to see that two biases cancel.
const ROWS: usize = 64;
/// What may be left of `W b` in a layer that had no bias. Rounding `W` to int8 leaves about 1%.
const MAX_REMAINDER: f32 = 0.1;

/// Gives the bias of `weight` if the model `has_bias` there, and otherwise checks that it needs none.
pub(super) fn settle(module: &Module, weight: &Tensor, entry: &mut Entry, has_bias: bool) -> Result<Option<Entry>> {
    let [outputs, inputs] = weight.shape;
    let norm = norm_before(module.name).and_then(|norm| module.store.find(&format!("{norm}.bias")));
    let shift = norm.map(|norm| norm.matrix([inputs, 1])?.all_numbers()).transpose()?;
    let Some((norm, shift)) = norm.zip(shift).filter(|(_, shift)| shift.iter().any(|&bias| bias != 0.0)) else {
        return has_bias.then(|| stored(module, weight, entry)).transpose();
    };

    let rows = if has_bias { outputs } else { outputs.min(ROWS) };
    let moved = each_row(weight, entry, rows, |slab| {
        slab.to_f32().chunks(inputs).map(|row| zip(row, &shift).map(|(w, b)| w * b).sum()).collect()
    })?;
    let own = match module.has("bias") {
        true => module.get("bias")?.matrix([outputs, 1])?.all_numbers()?,
        false => folded(module, weight, entry, rows)?.unwrap_or_else(|| vec![0.0; rows]),
    };
    let bias: Vec<f32> = zip(&moved, own).map(|(moved, own)| moved + own).collect();
    // The calibrated range was that of the centred input.
    if let Entry::Quantized(quantized) = entry
        && let Kind::Integer { input: input @ InputScale::Static { .. }, .. } = &mut quantized.kind
    {
        *input = InputScale::Dynamic;
    }
    let length = |vector: &[f32]| vector.iter().map(|x| x * x).sum::<f32>().sqrt();
    if !has_bias && length(&bias) > MAX_REMAINDER * length(&moved) {
        return Err(norm.error(format_args!(
            "is a norm's bias that `{}` does not cancel, which Jumar does not compute; quantise with symmetric smoothing",
            module.name
        )));
    }
    Ok(has_bias.then_some(Entry::Derived(bias)))
}

fn stored(module: &Module, weight: &Tensor, entry: &Entry) -> Result<Entry> {
    let rows = weight.shape[0];
    match if module.has("bias") { None } else { folded(module, weight, entry, rows)? } {
        Some(bias) => Ok(Entry::Derived(bias)),
        None => Entry::plain(module.get("bias")?.matrix([rows, 1])?),
    }
}

/// The bias within static W8A8's `quant_bias = bias / deq_scale - input_offset * Σ weight`.
fn folded(module: &Module, weight: &Tensor, entry: &Entry, rows: usize) -> Result<Option<Vec<f32>>> {
    let (Entry::Quantized(quantized), Some(quant_bias)) = (entry, module.find("quant_bias")) else { return Ok(None) };
    let Kind::Integer { input: InputScale::Static { scale, offset }, .. } = quantized.kind else { return Ok(None) };
    let mut steps = quant_bias.matrix([weight.shape[0], 1])?.all_numbers()?.into_iter();
    let bias = each_row(weight, entry, rows, |slab| {
        let sums =
            slab.data.chunks(slab.columns).map(|row| row.iter().map(|&w| i64::from(w.cast_signed())).sum::<i64>());
        let terms = zip(sums, &slab.scales).zip(&mut steps);
        terms.map(|((sum, row_scale), steps)| (steps + offset * sum as f32) * scale * row_scale).collect()
    });
    bias.map(Some)
}

/// A number for each of the first `rows` rows.
fn each_row(
    weight: &Tensor,
    entry: &Entry,
    rows: usize,
    mut numbers: impl FnMut(Slab) -> Vec<f32>,
) -> Result<Vec<f32>> {
    let mut all = Vec::with_capacity(rows);
    for first in (0..rows).step_by(ROWS) {
        all.extend(numbers(entry.read(&weight.stored(first..rows.min(first + ROWS)))?));
    }
    Ok(all)
}

/// The norm whose output is the input of a module.
fn norm_before(module: &str) -> Option<String> {
    let (layer, norm) = match module.rsplit_once('.')?.1 {
        "q_proj" | "k_proj" | "v_proj" => (module.split_once(".self_attn.")?.0, "input_layernorm"),
        name if name.starts_with("in_proj_") => (module.split_once(".linear_attn.")?.0, "input_layernorm"),
        "gate" | "shared_expert_gate" | "gate_proj" | "up_proj" => {
            (module.split_once(".mlp.")?.0, "post_attention_layernorm")
        }
        _ => return None,
    };
    Some(format!("{layer}.{norm}"))
}
