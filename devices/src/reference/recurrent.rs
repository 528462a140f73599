//! What the ops mean that carry a state from token to token.

use std::iter::zip;

use super::ops::{Context, Matrix, accumulate, activate, dot};
use crate::{Activation, Decay, DeltaHeads, Error, Result, State, StoreId, ValueId, WeightId};

impl Context<'_> {
    /// Its state is the latest rows of `x`, oldest first.
    pub(super) fn convolve(&mut self, x: ValueId, taps: WeightId, store: StoreId) -> Result<Matrix> {
        let Some(State::Convolution { heads, taps: count }) = self.program.stores[store.index()].state() else {
            panic!("{store:?} is no store for a convolution");
        };
        let x = self.read(x);
        let taps = self.state.weights[taps.index()].clone();
        self.scan(store, [count - 1, heads.channels()], |window, row| {
            window.push(x[row].clone());
            let sums = taps.chunks(count).enumerate().map(|(channel, taps)| {
                let inputs: Vec<f32> = window.iter().map(|row| row[channel]).collect();
                dot(taps, &inputs)
            });
            let out = sums.map(|sum| activate(Activation::Silu, sum)).collect();
            window.remove(0);
            out
        })
    }

    /// Its state is the matrices of the value heads, one below the other.
    pub(super) fn delta_rule(&mut self, inputs: [ValueId; 3], decay: Decay, store: StoreId) -> Result<Matrix> {
        let Some(State::Delta(heads)) = self.program.stores[store.index()].state() else {
            panic!("{store:?} is no store for the delta rule");
        };
        let DeltaHeads { key_width, value_width, .. } = heads;
        let [qkv, a, b] = inputs.map(|value| self.read(value));
        let [log_rates, biases] = [decay.log_rate, decay.bias].map(|weight| self.state.weights[weight.index()].clone());
        self.scan(store, [heads.value * value_width, key_width], |matrices, row| {
            let (queries, rest) = qkv[row].split_at(heads.key * key_width);
            let (keys, values) = rest.split_at(heads.key * key_width);
            let mut out = Vec::new();
            for (head, (matrix, v)) in zip(matrices.chunks_mut(value_width), values.chunks(value_width)).enumerate() {
                let [q, k] = [queries, keys].map(|all| unit(&all[head / heads.group() * key_width..][..key_width]));
                let kept = (-log_rates[head].exp() * softplus(a[row][head] + biases[head])).exp();
                let strength = activate(Activation::Sigmoid, b[row][head]);
                for (memory, v) in zip(matrix, v) {
                    for number in memory.iter_mut() {
                        *number *= kept;
                    }
                    let surprise = v - dot(memory, &k);
                    accumulate(memory, strength * surprise, &k);
                    out.push(dot(memory, &q) / (key_width as f32).sqrt());
                }
            }
            out
        })
    }

    /// Takes each span's state through its rows with `advance`, which gives a row's result.
    fn scan(
        &mut self,
        store: StoreId,
        [height, width]: [usize; 2],
        advance: impl Fn(&mut Matrix, usize) -> Vec<f32>,
    ) -> Result<Matrix> {
        let saved = &mut self.state.stores.lock().saved;
        let unwritten = || Error::Fault("a span started from a state that was never saved".into());
        let mut out = Matrix::new();
        for span in &self.step.spans {
            let mut state = match span.state.from {
                Some(slot) => saved.get(&(store, slot)).cloned().ok_or_else(unwritten)?,
                None => vec![vec![0.0; width]; height],
            };
            for (row, taken) in zip(span.rows.clone(), 1..) {
                out.push(advance(&mut state, row));
                for save in span.state.saves.iter().filter(|save| save.rows == taken) {
                    saved.insert((store, save.slot), state.clone());
                }
            }
        }
        Ok(out)
    }
}

fn unit(x: &[f32]) -> Vec<f32> {
    let length = (dot(x, x) + DeltaHeads::EPSILON).sqrt();
    x.iter().map(|x| x / length).collect()
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
