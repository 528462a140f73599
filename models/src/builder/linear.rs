//! Projections, as a layer describes them.

use jumar_devices::{Axis, Role, Split};

use crate::views::Runs;

/// A linear module of the checkpoint, or a part of one, and how ranks share it.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    pub(super) module: &'static str,
    pub(super) outputs: usize,
    pub(super) split: Split,
    pub(super) role: Role,
    pub(super) part: Option<Part>,
}

/// Which of its module's outputs a [`Linear`] is.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub name: &'static str,
    pub runs: Runs,
    pub module_outputs: usize,
}

impl Linear {
    /// Its outputs are `axis`, and each rank computes its share of them.
    pub fn onto(module: &'static str, axis: Axis) -> Self {
        Self { module, outputs: axis.length(), split: Split::Rows(axis), role: Role::Linear, part: None }
    }

    /// Its inputs are `axis`. Each rank reads its share of them, and the ranks add up what they get.
    pub fn out_of(module: &'static str, axis: Axis, outputs: usize) -> Self {
        Self { module, outputs, split: Split::Columns(axis), role: Role::Linear, part: None }
    }

    /// Every rank computes all of it.
    pub fn whole(module: &'static str, outputs: usize) -> Self {
        Self { module, outputs, split: Split::Whole, role: Role::Linear, part: None }
    }

    /// The named projections that one module holds. Its outputs come in `groups` equal groups, and each group has its
    /// share of one projection after another.
    pub fn parts<const N: usize>(module: &'static str, groups: usize, parts: [(&'static str, Axis); N]) -> [Self; N] {
        let module_outputs: usize = parts.iter().map(|(_, axis)| axis.length()).sum();
        let mut first = 0;
        parts.map(|(name, axis)| {
            let runs = Runs { first, length: axis.length() / groups, stride: module_outputs / groups };
            first += runs.length;
            Self { part: Some(Part { name, runs, module_outputs }), ..Self::onto(module, axis) }
        })
    }

    /// It is narrow and steers much else, so quantising it would save little and cost accuracy.
    pub fn steering(self) -> Self {
        Self { role: Role::Router, ..self }
    }

    /// It is a vision tower's, and so stays floats.
    pub fn in_tower(self) -> Self {
        Self { role: Role::Vision, ..self }
    }

    pub(super) fn bias(self) -> Self {
        let split = match self.split {
            Split::Rows(_) => self.split,
            Split::Whole | Split::Columns(_) => Split::Whole,
        };
        Self { split, role: Role::Vector, ..self }
    }
}
