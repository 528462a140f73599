//! The cases for the ops that only hybrid models have.

use super::cases::Cases;
use crate::{Activation, DType, Decay, DeltaHeads, Encoding, Fusions, Norm, Op, Role, State, Store};

impl Cases {
    pub(super) fn gates(&mut self) {
        let hidden = self.spec.hidden;
        for (name, activation) in [("gate with silu", Activation::Silu), ("gate with sigmoid", Activation::Sigmoid)] {
            let x = self.input(hidden);
            let gate = self.input(hidden);
            let out = self.value(hidden);
            self.finish(name, Op::Gate { x, gate, activation, out }, &[out]);
        }

        let x = self.input(hidden);
        let weight = self.plain(Role::Router, &[1], hidden);
        let gate = self.value(1);
        let out = self.value(hidden);
        self.push(Op::Matmul { x, weight, bias: None, outs: vec![gate] });
        let op = Op::Gate { x, gate, activation: Activation::Sigmoid, out };
        self.finish("matmul into one column, gate of whole rows", op, &[out]);
    }

    /// Gains of `1 + w` arrive in f32 whatever the model's type, which a device's fused norm may not take.
    pub(super) fn wide_gains(&mut self, fusions: Fusions) {
        let hidden = self.spec.hidden;
        let [a, b] = [(); 2].map(|()| self.input(hidden));
        let gain = self.weight(Role::Vector, Encoding::Float(DType::F32), 1, &[hidden], 1);
        let norm = Norm { gain, epsilon: 0.125 };
        let [sum, out] = [(); 2].map(|()| self.value(hidden));
        self.push(if fusions.add_norm { Op::AddRmsNorm { a, b, norm, sum, out } } else { Op::Add { a, b, out: sum } });
        let again = self.value(hidden);
        let checked = if fusions.add_norm { vec![sum, out, again] } else { vec![again] };
        self.finish("norms with f32 gains", Op::RmsNorm { x: sum, norm, out: again }, &checked);
    }

    pub(super) fn delta_net(&mut self, heads: DeltaHeads) {
        let store = self.graph.add_store(Store::PerSequence(State::Convolution { heads, taps: self.spec.taps }));
        let x = self.input(heads.channels());
        let taps = self.plain(Role::Vector, &qkv_widths(heads), self.spec.taps);
        let out = self.value(heads.channels());
        self.finish("convolve", Op::Convolve { x, taps, store, out }, &[out]);

        let store = self.graph.add_store(Store::PerSequence(State::Delta(heads)));
        let qkv = self.input(heads.channels());
        let [a, b] = [(); 2].map(|()| self.input(heads.value));
        let [log_rate, bias] = [(); 2].map(|()| self.plain(Role::Vector, &[heads.value], 1));
        // Some heads remember a whole prompt, or a wrong state would not show, and some forget it in a token or two.
        let log_rates: Vec<f32> = [-4.0, 1.0, -2.0, -5.0].into_iter().cycle().take(heads.value).collect();
        self.overwrite(log_rate, 0, &log_rates);
        let out = self.value(heads.value * heads.value_width);
        self.finish("delta_rule", Op::DeltaRule { qkv, a, b, decay: Decay { log_rate, bias }, store, out }, &[out]);
    }

    /// One output takes three parts, and the two narrow parts are not quantised, as in most checkpoints.
    pub(super) fn delta_projection(&mut self, heads: DeltaHeads, encoding: Encoding) {
        let hidden = self.spec.hidden;
        let [q, k, v] = qkv_widths(heads);
        let x = self.input(hidden);
        let weight = self.weight(Role::Linear, encoding, 1, &[q, k, v, v, heads.value, heads.value], hidden);
        self.leave_unquantised(weight, 4);
        self.leave_unquantised(weight, 5);
        let outs = [heads.channels(), v, heads.value, heads.value].map(|width| self.value(width));
        let op = Op::Matmul { x, weight, bias: None, outs: outs.to_vec() };
        self.finish(&format!("matmul into runs of parts ({encoding})"), op, &outs);
    }
}

fn qkv_widths(heads: DeltaHeads) -> [usize; 3] {
    [heads.key_axis(), heads.key_axis(), heads.value_axis(heads.value_width)].map(|axis| axis.length())
}
