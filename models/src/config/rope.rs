//! Rotary frequencies, and the ways of stretching them over a longer context.

use std::f64::consts::TAU;

use jumar_devices::Rope;

use super::MAX_CONTEXT;
use crate::error::bail;
use crate::json::{Fields, required};
use crate::{Error, Result};

/// The context before it was stretched. It stands beside the rope object, or else in it.
const ORIGINAL: &str = "original_max_position_embeddings";

/// How many of a head's columns are rotated. Only a family that has a `usual_share` may leave some out.
pub(super) fn rotated_width(config: Fields, head_dim: usize, usual_share: Option<f64>) -> Result<usize> {
    let share = config.positive("partial_rotary_factor")?.or(usual_share).unwrap_or(1.0);
    if usual_share.is_none() && share != 1.0 {
        bail!("`partial_rotary_factor` is {share}, but this architecture rotates whole heads only");
    }
    let width = (head_dim as f64 * share) as usize;
    if !width.is_multiple_of(2) || !(2..=head_dim).contains(&width) {
        bail!("`partial_rotary_factor` is {share}, but rope needs an even number of a head's {head_dim} columns");
    }
    if let Some(other) = config.size("rope_dim", MAX_CONTEXT)?.filter(|&other| other != width) {
        bail!("`rope_dim` is {other}, but this architecture rotates {width} columns of each head");
    }
    Ok(width)
}

/// The rotation of `width` columns, and the context that it covers in a model of `positions` positions.
pub(super) fn parse(config: Fields, width: usize, positions: usize) -> Result<(Rope, usize)> {
    let theta = config.positive("rope_theta")?.unwrap_or(10_000.0);
    // In f32, as in training: a frequency's last bit is a hundredth of a radian at position 100,000.
    let frequency = |pair| 1.0 / (theta as f32).powf((2 * pair) as f32 / width as f32);
    let mut rope = Rope::new((0..width / 2).map(frequency).collect());
    let original = config.size(ORIGINAL, MAX_CONTEXT)?;
    let context = match config.object("rope_scaling")? {
        Some(scaling) => stretch(&mut rope, scaling, theta, positions, original)
            .map_err(|error| Error::new(format_args!("in `rope_scaling` or `rope_parameters`, {error}")))?,
        None => positions,
    };
    Ok((rope, context.clamp(1, MAX_CONTEXT)))
}

fn stretch(rope: &mut Rope, scaling: Fields, theta: f64, positions: usize, original: Option<usize>) -> Result<usize> {
    let original = original.or(scaling.size(ORIGINAL, MAX_CONTEXT)?).unwrap_or(positions) as f64;
    let factor = || required("factor", scaling.positive("factor")?);
    match required("rope_type", scaling.text("rope_type")?.or(scaling.text("type")?))? {
        "linear" => {
            slow_down(rope, factor()?, |_, _| 1.0);
            Ok(positions.max((original * factor()?) as usize))
        }
        "llama3" => {
            let low = required("low_freq_factor", scaling.positive("low_freq_factor")?)?;
            let high = required("high_freq_factor", scaling.positive("high_freq_factor")?)?;
            if high < low {
                bail!("`high_freq_factor` ({high}) is below `low_freq_factor` ({low})");
            }
            let turns = |frequency| original * frequency / TAU;
            slow_down(rope, factor()?, |_, frequency| (high - turns(frequency)) / (high - low).max(f64::EPSILON));
            Ok(positions)
        }
        // A GGUF file has Llama 3's rope only in this form.
        "divisors" => {
            let list = scaling.read("divisors", "a positive number for each frequency", |list| {
                let divisors = list.as_array()?.iter().map(|divisor| divisor.as_f64().filter(|&it| it > 0.0));
                divisors.collect::<Option<Vec<_>>>().filter(|divisors| divisors.len() == rope.frequencies.len())
            })?;
            for (frequency, divisor) in rope.frequencies.iter_mut().zip(required("divisors", list)?) {
                *frequency /= divisor as f32;
            }
            Ok(positions)
        }
        "yarn" => {
            let factor = scaling.positive("factor")?.unwrap_or(positions as f64 / original);
            yarn(rope, scaling, theta, original, factor)?;
            Ok(positions.max((original * factor) as usize))
        }
        other => bail!("the rope type \"{other}\" is not supported; Jumar computes default, linear, llama3 and yarn"),
    }
}

/// YaRN (Peng et al., 2023): pairs that turn often within the original context stay, slow ones are interpolated, and
/// attention is sharpened.
fn yarn(rope: &mut Rope, scaling: Fields, theta: f64, original: f64, factor: f64) -> Result<()> {
    if theta <= 1.0 {
        bail!("`rope_theta` is {theta}, but YaRN needs more than 1");
    }
    let pairs = rope.frequencies.len() as f64;
    let pair_that_turns = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
    let mut first = pair_that_turns(scaling.positive("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(scaling.positive("beta_slow")?.unwrap_or(1.0));
    if scaling.flag("truncate")?.unwrap_or(true) {
        first = first.floor();
        last = last.ceil();
    }
    let first = first.max(0.0);
    let last = last.min(2.0 * pairs - 1.0);
    let ramp = if first == last { 0.001 } else { last - first };
    slow_down(rope, factor, |pair, _| (pair as f64 - first) / ramp);

    let sharpening = |strength: f64| 0.1 * strength * factor.max(1.0).ln() + 1.0;
    let strength = |key| Ok::<_, Error>(scaling.read(key, "a number", |x| x.as_f64())?.filter(|&x| x > 0.0));
    let derived = match (strength("mscale")?, strength("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => sharpening(rotated) / sharpening(all),
        _ => sharpening(1.0),
    };
    rope.scale = scaling.positive("attention_factor")?.unwrap_or(derived) as f32;
    Ok(())
}

/// Moves each frequency towards a `factor`-th of itself, by the `share` from 0 to 1 given for its pair and frequency.
fn slow_down(rope: &mut Rope, factor: f64, share: impl Fn(usize, f64) -> f64) {
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let plain = f64::from(*frequency);
        let share = share(pair, plain).clamp(0.0, 1.0);
        *frequency = (plain * (1.0 - share) + plain / factor * share) as f32;
    }
}
