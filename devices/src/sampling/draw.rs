//! Temperature, min-p, top-p and the draw itself.

use std::ops::RangeInclusive;

use super::{Params, row};
use crate::TokenId;
use crate::simd::Level;

/// The random numbers of one position: SplitMix64, written out so that no upgrade changes what a seed means.
pub(super) struct Dice(u64);

impl Dice {
    pub(super) fn new(seed: u64, position: usize) -> Self {
        Self(Self(Self(seed).bits() ^ position as u64).bits())
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    /// A number from 0 up to, but not including, 1.
    pub(super) fn chance(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// An index, as likely as its share of the weights. A weight of 0 is never drawn, and one is above it.
    fn pick(&mut self, weights: impl Iterator<Item = f32> + Clone) -> usize {
        let mut left = self.chance() * total(weights.clone());
        let mut picked = 0;
        for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
            (picked, left) = (index, left - f64::from(weight));
            if left < 0.0 {
                break;
            }
        }
        picked
    }
}

fn total(weights: impl Iterator<Item = f32>) -> f64 {
    weights.map(f64::from).sum()
}

/// Draws from the survivors of top-k, of which there is at least one. Their order does not matter.
pub(super) fn from_list(params: &Params, tokens: &mut Vec<(TokenId, f32)>, mut dice: Dice) -> TokenId {
    tokens.sort_unstable_by(row::likeliest_first);
    let (likeliest, peak) = tokens[0];
    if params.is_greedy() {
        return likeliest;
    }
    for (_, logit) in tokens.iter_mut() {
        *logit = ((*logit - peak) / params.temperature).exp();
    }
    tokens.retain(|&(_, weight)| weight >= params.min_p);
    let weights = tokens.iter().map(|&(_, weight)| weight);
    let mut left = f64::from(params.top_p) * total(weights.clone());
    let crossing = weights.clone().position(|weight| {
        left -= f64::from(weight);
        left <= 0.0
    });
    tokens[dice.pick(weights.take(crossing.map_or(usize::MAX, |last| last + 1)))].0
}

/// Draws from those of a row's logits that lie in `kept`, which ends at the largest.
///
/// Top-p needs no sort. A token is in the nucleus if the likelier ones weigh less than `top_p` together. One is drawn
/// and tested; if it fails, so would all that are less likely, and the next is drawn from the rest. Each round keeps
/// the whole nucleus and, on average, halves the weight outside it.
pub(super) fn from_row(
    level: Level,
    params: &Params,
    row: &mut [f32],
    kept: RangeInclusive<f32>,
    mut dice: Dice,
    sums: &mut Vec<f32>,
) -> TokenId {
    let (floor, peak) = kept.into_inner();
    let floor = floor.max(peak + params.temperature * params.min_p.ln());
    row::weigh(level, row, floor, peak, params.temperature, sums);
    let nucleus = f64::from(params.top_p) * total(sums.iter().copied());
    loop {
        let start = dice.pick(sums.iter().copied()) * row::BLOCK;
        let token = start + dice.pick(row[start..].iter().take(row::BLOCK).copied());
        if params.top_p < 1.0 {
            row::keep_likelier(level, row, token, sums);
            let likelier = total(sums.iter().copied());
            if likelier > 0.0 && likelier >= nucleus {
                continue;
            }
        }
        return token as TokenId;
    }
}
