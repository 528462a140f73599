//! The case for adapters, and its steps.

use std::iter::repeat_with;
use std::sync::Arc;

use fastrand::Rng;

use super::cases::Cases;
use crate::{Adapter, AdapterRoom, Change, DType, Digest, Op, Role, Rows, Step, Tensor, Value};

const RANK: usize = 16;

impl Cases {
    /// An output of one tensor, one of two, and one of a single column; then the same on the rows that need results.
    pub(super) fn adapters(&mut self) {
        let hidden = self.spec.hidden;
        let inner = self.spec.inner;
        let weight = self.plain(Role::Linear, &[hidden, inner, inner, 1], hidden);
        let tokens = self.input(hidden);
        let selected = self.graph.add_value(Value::floats("selected", Rows::OUTPUTS, hidden));
        let mut checked = Vec::new();
        for (x, rows) in [(tokens, Rows::TOKENS), (selected, Rows::OUTPUTS)] {
            let outs = [hidden, 2 * inner, 1].map(|width| self.graph.add_value(Value::floats("x", rows, width)));
            if x == selected {
                self.push(Op::Select { x: tokens, out: selected });
            }
            self.push(Op::Matmul { x, weight, bias: None, outs: outs.to_vec() });
            self.push(Op::Adapt { x, weight, outs: outs.to_vec() });
            checked.extend(outs);
        }

        let parts = self.parts(weight).to_vec();
        let tensors = parts.iter().map(|part| part.name.clone()).collect();
        self.room = Some(AdapterRoom { slots: 2, rank: RANK, tensors });
        self.adapters = vec![
            random(0, DType::BF16, RANK, &parts),
            random(1, DType::F16, 5, &parts[1..3]),
            random(2, DType::BF16, 1, &parts[2..]),
        ];
        let out = self.value(hidden);
        self.finish("adapt", Op::Add { a: tokens, b: tokens, out }, &checked);
    }
}

/// An adapter that changes a product by about its own size.
fn random(seed: u8, dtype: DType, rank: usize, tensors: &[Tensor]) -> Arc<Adapter> {
    let rng = &mut Rng::with_seed(seed.into());
    let mut numbers = |count: usize, terms: usize| -> Vec<f32> {
        repeat_with(|| (2.0 * rng.f32() - 1.0) * 2.0 / (terms as f32).sqrt()).take(count).collect()
    };
    let change = |tensor: &Tensor| {
        let [outputs, inputs] = tensor.shape;
        let down = numbers(rank * inputs, inputs);
        (tensor.name.clone(), Change::new(dtype, rank, &down, &numbers(rank * outputs, rank)))
    };
    Arc::new(Adapter { digest: Digest([seed; 32]), dtype, changes: tensors.iter().map(change).collect() })
}

/// The same steps, each with two of the `adapters` and rows that have none. Every step brings a new one, so that a
/// device with two slots must replace one and keep the other.
pub(super) fn steps(plain: &[Step], adapters: &[Arc<Adapter>]) -> Vec<Step> {
    let mut steps = plain.to_vec();
    for (number, step) in steps.iter_mut().enumerate() {
        let choices = [Some(number + 1), Some(number), None].into_iter().cycle();
        for (span, choice) in step.spans.iter_mut().zip(choices) {
            span.adapter = choice.and_then(|index| adapters.iter().cycle().nth(index)).cloned();
        }
    }
    steps
}
