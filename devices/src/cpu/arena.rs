//! The values of a step, as rows in one mapping.

use std::ops::Range;
use std::sync::Arc;

use super::memory::Mapping;
use crate::{Access, Error, Extent, Plan, Program, Resource, Result, ValueId};

/// Values start on cache lines.
pub(super) const ALIGNMENT: usize = 64;

/// The types of [`Element`](crate::Element), for which any bits are a value.
pub(super) trait Number: Copy {}
impl Number for f32 {}
impl Number for i32 {}
impl Number for i64 {}

/// Where a plan's values are in one step.
///
/// Reading is safe because writers must prove that they are alone: [`check`] keeps an op's outputs apart from its
/// other operands, the plan checker keeps the ops of a phase apart, and the pool gives each row to one worker.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub(super) arena: &'a Arc<Mapping>,
    pub(super) plan: &'a Plan,
    pub(super) extent: Extent,
}

impl<'a> Values<'a> {
    /// A value's rows in this step.
    pub(super) fn height(&self, id: ValueId) -> usize {
        self.plan.value(id).rows.count(self.extent)
    }

    pub(super) fn width(&self, id: ValueId) -> usize {
        self.plan.value(id).width
    }

    pub(super) fn all<T: Number>(&self, id: ValueId) -> &'a [T] {
        self.rows(id, 0..self.height(id))
    }

    pub(super) fn row<T: Number>(&self, id: ValueId, row: usize) -> &'a [T] {
        self.rows(id, row..row + 1)
    }

    pub(super) fn rows<T: Number>(&self, id: ValueId, rows: Range<usize>) -> &'a [T] {
        self.part(id, rows.start * self.width(id)..rows.end * self.width(id))
    }

    /// Some numbers of a value, counted row after row.
    pub(super) fn part<T: Number>(&self, id: ValueId, numbers: Range<usize>) -> &'a [T] {
        // SAFETY: `locate` stays within the arena, and whoever writes has vouched that nobody reads.
        unsafe { &*self.locate(id, numbers) }
    }

    /// # Safety
    /// Nothing else reads or writes these rows while the result lives.
    pub(super) unsafe fn rows_mut<T: Number>(&self, id: ValueId, rows: Range<usize>) -> &'a mut [T] {
        // SAFETY: the caller's promise covers these numbers.
        unsafe { self.part_mut(id, rows.start * self.width(id)..rows.end * self.width(id)) }
    }

    /// Some numbers of a value, counted row after row.
    ///
    /// # Safety
    /// Nothing else reads or writes them while the result lives.
    pub(super) unsafe fn part_mut<T: Number>(&self, id: ValueId, numbers: Range<usize>) -> &'a mut [T] {
        // SAFETY: `locate` stays within the arena, and the caller is alone.
        unsafe { &mut *self.locate(id, numbers) }
    }

    /// Some numbers of a value, counted row after row: aligned, and within both the value and the arena.
    pub(super) fn locate<T: Number>(&self, id: ValueId, numbers: Range<usize>) -> *mut [T] {
        let offset = self.plan.offsets[id.index()];
        let bytes = self.plan.value(id).bytes(self.extent, size_of::<f32>());
        assert!(numbers.start <= numbers.end && numbers.end * size_of::<T>() <= bytes, "outside the value");
        assert!(offset.is_multiple_of(ALIGNMENT) && offset + bytes <= self.arena.len(), "outside the arena");
        let start = self.arena.as_ptr().wrapping_add(offset).cast::<T>();
        std::ptr::slice_from_raw_parts_mut(start.wrapping_add(numbers.start), numbers.len())
    }
}

/// Refuses a program in which an op writes memory that another of its operands uses.
pub(super) fn check(program: &Program) -> Result<()> {
    for plan in &program.plans {
        let bytes = |id: ValueId| {
            let offset = plan.offsets[id.index()];
            offset..offset + plan.value(id).bytes(program.max_extent, size_of::<f32>())
        };
        for node in &plan.nodes {
            let operands = node.op.accesses().into_iter().filter_map(|(resource, access)| match resource {
                Resource::Value(id) => Some((bytes(id), access != Access::Read)),
                Resource::Store(_) => None,
            });
            let operands: Vec<_> = operands.collect();
            let clashes = |(index, (a, writes_a)): (usize, &(Range<usize>, bool))| {
                let overlaps = |b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
                operands[..index].iter().any(|(b, writes_b)| (*writes_a || *writes_b) && overlaps(b))
            };
            if operands.iter().enumerate().any(clashes) {
                return Err(Error::Fault(format!("in plan {}, the operands of {:?} overlap", plan.name, node.op)));
            }
        }
    }
    Ok(())
}
