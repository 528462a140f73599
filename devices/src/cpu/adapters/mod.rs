//! Adapters, read where they are in the host's memory. So any number of them can take turns at no cost.
//!
//! A task takes a few rows of one adapter through both factors of one change. No task needs another's result, so an op
//! has one barrier, and a step without adapters has none. Rows without an adapter are not touched.

mod kernel;

use std::iter::zip;

use self::kernel::{Factors, Row};
use super::arena::Values;
use super::workers::Pool;
use crate::simd::Level;
use crate::{Adapter, RowBase, Step, ValueId, Weight};

/// The rows of a task. They bring a change into the cache once, and keep it there.
const TASK_ROWS: usize = 24;

/// A step's rows, gathered by their adapters.
pub(super) struct Adapted<'a> {
    tokens: Vec<Group<'a>>,
    outputs: Vec<Group<'a>>,
}

struct Group<'a> {
    adapter: &'a Adapter,
    rows: Vec<usize>,
}

struct Task<'a> {
    factors: Factors<'a>,
    rows: &'a [usize],
    out: ValueId,
    /// Where the tensor's outputs begin in `out`.
    column: usize,
}

impl<'a> Adapted<'a> {
    pub(super) fn new(step: &'a Step) -> Self {
        let gather = |base| {
            let mut groups: Vec<Group> = Vec::new();
            for (adapter, rows) in step.adapted_rows(base) {
                match groups.iter_mut().find(|group| group.adapter == adapter) {
                    Some(group) => group.rows.extend(rows),
                    None => groups.push(Group { adapter, rows: rows.collect() }),
                }
            }
            groups
        };
        Self { tokens: gather(RowBase::Tokens), outputs: gather(RowBase::Outputs) }
    }

    /// Runs an [`Op::Adapt`](crate::Op::Adapt).
    ///
    /// # Safety
    /// No other op runs meanwhile.
    pub(super) unsafe fn run(
        &self,
        (pool, level): (&Pool, Level),
        values: Values,
        x: ValueId,
        weight: &Weight,
        outs: &[ValueId],
    ) {
        let groups = if values.plan.value(x).rows.base == RowBase::Outputs { &self.outputs } else { &self.tokens };
        if groups.is_empty() {
            return;
        }
        let dealt = weight.deal(outs.iter().map(|&out| values.width(out)));
        let mut tasks = Vec::new();
        for Group { adapter, rows } in groups {
            for rows in rows.chunks(TASK_ROWS) {
                for (&out, parts) in zip(outs, &dealt) {
                    let mut column = 0;
                    for tensor in &weight.parts[parts.clone()] {
                        if let Some(change) = adapter.changes.get(&tensor.name) {
                            let factors = Factors { dtype: adapter.dtype, change, tensor };
                            tasks.push(Task { factors, rows, out, column });
                        }
                        column += tensor.rows.len();
                    }
                }
            }
        }
        pool.split(tasks.len(), 1, &|share| {
            for &Task { factors, rows, out, column } in &tasks[share] {
                let row = |&row: &usize| {
                    let first = row * values.width(out) + column;
                    // SAFETY: a row has one adapter, so no other task has these columns of it.
                    let out = unsafe { values.part_mut(out, first..first + factors.tensor.rows.len()) };
                    Row { x: values.row(x, row), out }
                };
                kernel::add_change(level, factors, &mut Vec::from_iter(rows.iter().map(row)));
            }
        });
    }
}
