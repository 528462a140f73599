//! Declares weights, and notes which of the checkpoint's tensors they are read from.

use jumar_devices::{Axis, Role, Split, Tensor, Weight, WeightId};

use super::linear::Part;
use super::{Builder, Linear};
use crate::config::Gains;
use crate::views::View;

impl Builder<'_> {
    /// The weight of a module.
    pub fn matrix(&mut self, module: &'static str, role: Role, shape: [usize; 2], split: Split) -> WeightId {
        let tensor = self.tensor(&format!("{module}.weight"), role, shape, split);
        self.weight(module, vec![tensor], 1)
    }

    /// A tensor of the scope's own, with a number for each place along `axis`.
    pub fn vector(&mut self, name: &'static str, axis: Axis) -> WeightId {
        let tensor = self.tensor(name, Role::Vector, [axis.length(), 1], Split::Rows(axis));
        self.weight(name, vec![tensor], 1)
    }

    /// A norm's gain.
    pub(super) fn gain(&mut self, module: &'static str, width: usize) -> WeightId {
        let tensor = self.tensor(&format!("{module}.weight"), Role::Vector, [width, 1], Split::Whole);
        if self.scope.gains == Gains::LessOne {
            self.draft.blueprint.views.insert(tensor.name.clone(), View::PlusOne);
        }
        self.weight(module, vec![tensor], 1)
    }

    /// A norm's bias.
    pub(super) fn shift(&mut self, module: &'static str, width: usize) -> WeightId {
        let tensor = self.tensor(&format!("{module}.bias"), Role::Vector, [width, 1], Split::Whole);
        self.weight("bias", vec![tensor], 1)
    }

    /// The modules' weights as one matrix, and their biases as one vector.
    pub(super) fn stack(
        &mut self,
        name: &'static str,
        parts: &[Linear],
        inputs: usize,
        bias: bool,
    ) -> (WeightId, Option<WeightId>) {
        let weights = parts.iter().map(|&part| self.tensor_of(part, "weight", inputs)).collect();
        let weight = self.weight(name, weights, 1);
        let bias = bias.then(|| {
            let biases = parts.iter().map(|part| self.tensor_of(part.bias(), "bias", 1)).collect();
            self.weight("bias", biases, 1)
        });
        (weight, bias)
    }

    /// The modules' weights for one expert after another. This scope lists the experts by number.
    pub(super) fn expert_stack(
        &mut self,
        name: &'static str,
        parts: &[Linear],
        inputs: usize,
        count: usize,
    ) -> WeightId {
        let mut tensors = Vec::new();
        for expert in 0..count {
            for &Linear { module, outputs, split, .. } in parts {
                tensors.push(self.tensor(&format!("{expert}.{module}.weight"), Role::Expert, [outputs, inputs], split));
            }
        }
        self.weight(name, tensors, count)
    }

    /// A module's tensor of that name, or a view of it if `linear` is only a part of the module.
    fn tensor_of(&mut self, linear: Linear, name: &str, columns: usize) -> Tensor {
        let Linear { module, outputs, split, role, part } = linear;
        let name = format!("{module}.{name}");
        let Some(Part { name: part, runs, module_outputs }) = part else {
            return self.tensor(&name, role, [outputs, columns], split);
        };
        let stored = self.tensor(&name, role, [module_outputs, columns], Split::Whole);
        let view = Tensor { split, ..Tensor::whole(format!("{}[{part}]", stored.name), role, [outputs, columns]) };
        self.draft.blueprint.views.insert(view.name.clone(), View::Rows(stored, runs));
        view
    }

    fn tensor(&mut self, name: &str, role: Role, shape: [usize; 2], split: Split) -> Tensor {
        let tensor = Tensor { split, ..Tensor::whole(format!("{}{name}", self.scope.prefix), role, shape) };
        if self.draft.named.insert(tensor.name.clone()) {
            self.draft.blueprint.stored.push(tensor.clone());
        }
        tensor
    }

    fn weight(&mut self, name: &'static str, parts: Vec<Tensor>, matrices: usize) -> WeightId {
        self.graph().add_weight(Weight { name, parts, matrices })
    }
}
