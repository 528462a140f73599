//! The micro-kernel's work on weights that have scales, between its runs of the innermost loop.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use super::{Cursor, each};
use crate::cpu::matmul::layout::{Header, PanelLayout, ScaleType, Shift};
use crate::cpu::matmul::scales::Entry;
use crate::cpu::matmul::step::Step;
use crate::cpu::matmul::steps::{F16, F32, Lanes, Widen};
use crate::simd::{Vector, prefetch};

#[allow(clippy::needless_range_loop)]
impl<S: Step, const ROWS: usize, const STREAMS: usize> Cursor<S, ROWS, STREAMS> {
    /// Sums a panel block by block, applying the scales of its weights and input. The totals stay in memory, which
    /// leaves the registers to the innermost loop.
    ///
    /// # Safety
    /// The cursor is at the first of these `blocks` of panels and rows that have this layout.
    #[inline(always)]
    pub(super) unsafe fn scaled_panel(&mut self, layout: &PanelLayout, blocks: Range<usize>, turns: usize) {
        let PanelLayout { blocks_per_group, scale_type, lone_scale, shift, .. } = *layout;
        let panel = self.panel;
        let done_in_group = blocks.start % blocks_per_group;
        let mut scales = self.weights.wrapping_sub(layout.group_header_bytes + done_in_group * layout.block_bytes());
        let mut left_in_group = blocks_per_group - done_in_group;
        // SAFETY: the reads follow the layout, and each row and stream has its outputs.
        unsafe {
            if blocks.start == 0 {
                each!(row, stream => self.set_total(row, stream, [S::Vector::zero(); 2]));
            }
            for block in blocks.clone() {
                if left_in_group == 0 {
                    scales = self.weights;
                    left_in_group = blocks_per_group;
                    self.weights = self.weights.add(layout.group_header_bytes);
                }
                left_in_group -= 1;
                // The turns prefetch only as many bytes as they read, which leaves out the scales.
                for stream in 0..STREAMS {
                    prefetch(self.ahead.wrapping_add(stream * self.ahead_gap).wrapping_sub(1));
                }

                let rows = self.rows;
                let at = self.along;
                let header = |row: usize| rows[row].add(at).cast::<Header>().read_unaligned();
                self.along += size_of::<Header>();
                let mut sums = [[S::start(0); ROWS]; STREAMS];
                each!(row, stream => sums[stream][row] = S::start(header(row).start));
                let sums = self.sum(sums, turns);
                // Or the compiler would carry the totals through that loop, at the cost of its registers.
                compiler_fence(Ordering::SeqCst);
                let units = |entry| panel.add(layout.units_at(block, entry));
                let input_scale = |row: usize| header(row).scale;
                if shift != Shift::None {
                    let weight_scales = self.per_output(scales, scale_type, units(Entry::Scale));
                    let shifts = self.shifts(layout, scales, &weight_scales, units(Entry::Shift));
                    each!(row, stream => {
                        let scale = product(weight_scales[stream], both(input_scale(row)));
                        let total = mul_add(S::finish(sums[stream][row]), scale, self.total(row, stream));
                        self.set_total(row, stream, mul_add(shifts[stream], both(header(row).minus_total), total));
                    });
                } else if lone_scale {
                    each!(row, stream => {
                        let sum = S::finish(sums[stream][row]);
                        self.set_total(row, stream, mul_add(sum, both(input_scale(row)), self.total(row, stream)));
                    });
                } else {
                    let weight_scales = self.per_output(scales, scale_type, units(Entry::Scale));
                    each!(row, stream => {
                        let scale = product(weight_scales[stream], both(input_scale(row)));
                        let sum = S::finish(sums[stream][row]);
                        self.set_total(row, stream, mul_add(sum, scale, self.total(row, stream)));
                    });
                }
            }
            if blocks.end == layout.blocks {
                let factors = self.per_output(self.weights, ScaleType::F32, panel);
                each!(row, stream => self.set_total(row, stream, product(self.total(row, stream), factors[stream])));
            }
        }
    }

    /// What a group with these `scales` subtracts from the scaled numbers of each output of each stream.
    ///
    /// # Safety
    /// The group's header lies at `header` in the first stream, and the units of its shifts at `units`.
    #[inline(always)]
    unsafe fn shifts(
        &self,
        layout: &PanelLayout,
        header: *const u8,
        scales: &[[S::Vector; 2]; STREAMS],
        units: *const u8,
    ) -> [[S::Vector; 2]; STREAMS] {
        let PanelLayout { scale_type, shift, .. } = *layout;
        let stored = if shift == Shift::ZeroPoints { ScaleType::F16 } else { scale_type };
        // SAFETY: as the caller vouches.
        let mut shifts =
            unsafe { self.per_output(header.add(2 * S::Vector::LANES * scale_type.bytes()), stored, units) };
        let minus_centre = both(-0.5 * (1_u64 << S::KIND.weight_bits()) as f32);
        for stream in 0..STREAMS {
            match shift {
                Shift::ZeroPoints => shifts[stream] = product(shifts[stream], scales[stream]),
                Shift::Offsets { centred: true } => {
                    shifts[stream] = mul_add(scales[stream], minus_centre, shifts[stream]);
                }
                Shift::Offsets { centred: false } | Shift::None => {}
            }
        }
        shifts
    }

    /// Reads a number for each output of each stream.
    ///
    /// # Safety
    /// They lie at `from` in the first stream, and if they are steps, their units lie at `units`.
    #[inline(always)]
    unsafe fn per_output(&self, from: *const u8, stored: ScaleType, units: *const u8) -> [[S::Vector; 2]; STREAMS] {
        let mut numbers = [[S::Vector::zero(); 2]; STREAMS];
        for stream in 0..STREAMS {
            let from = from.wrapping_add(self.gap(stream));
            // SAFETY: the caller vouches for two vectors in each stream.
            numbers[stream] = unsafe {
                match stored {
                    ScaleType::F32 => F32::widen(from),
                    ScaleType::F16 => F16::widen(from),
                    ScaleType::Steps => {
                        let steps = [S::Vector::read_i8(from), S::Vector::read_i8(from.add(S::Vector::LANES))];
                        product(steps, F16::widen(units.add(self.gap(stream))))
                    }
                }
            };
        }
        numbers
    }
}

#[inline(always)]
fn both<V: Vector>(x: f32) -> [V; 2] {
    [V::splat(x); 2]
}

#[inline(always)]
fn product<V: Vector>(a: [V; 2], b: [V; 2]) -> [V; 2] {
    [a[0] * b[0], a[1] * b[1]]
}

#[inline(always)]
fn mul_add<V: Vector>(a: [V; 2], b: [V; 2], c: [V; 2]) -> [V; 2] {
    [a[0].mul_add(b[0], c[0]), a[1].mul_add(b[1], c[1])]
}
