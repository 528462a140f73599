//! The micro-kernel: a few rows of input times a run of panels, with the sums in registers.
//!
//! It is written once. What differs between kinds of weight and instruction sets is a [`Step`].

use half::f16;

use super::layout::{Header, Kind, Layout};
use crate::cpu::simd::{Vector, prefetch};

/// One step along the columns: how to load a panel's weights, and multiply them by one row of input.
pub(super) trait Step {
    /// Half a panel's outputs.
    type Vector: Vector;
    /// One step's weights, in registers.
    type Weights: Copy;
    /// The running sums of one row.
    type Sums: Copy;

    /// The form of the weights and input.
    const KIND: Kind;
    /// Columns in a step.
    const COLUMNS: usize;
    /// Steps in a turn of the loop. A turn's columns divide every block.
    const UNROLL: usize;

    /// Sums that begin at a [`Header::start`].
    fn start(start: i32) -> Self::Sums;

    /// # Safety
    /// `from` is valid for one step of a panel.
    unsafe fn load(from: *const u8) -> Self::Weights;

    /// # Safety
    /// `x` is valid for one step of prepared input.
    unsafe fn add(sums: Self::Sums, weights: Self::Weights, x: *const u8) -> Self::Sums;

    fn finish(sums: Self::Sums) -> [Self::Vector; 2];
}

/// The work of one call.
pub(super) struct Tile<'a> {
    pub layout: &'a Layout,
    /// The first of `panels` in a row.
    pub weights: *const u8,
    pub panels: usize,
    /// The first prepared row, and the bytes from one to the next.
    pub x: *const u8,
    pub x_stride: usize,
    /// Receives `[rows, panels * width]`.
    pub out: *mut f32,
    /// Where to start prefetching, and how many bytes to ask for during each panel.
    pub ahead: *const u8,
    pub ahead_per_panel: usize,
}

/// [`multiply`] for some number of rows, compiled for some instruction set.
pub(super) type TileFn = unsafe fn(&Tile);

/// Multiplies `ROWS` rows. With few of them, `STREAMS` panels from distant parts of the run advance together, so that
/// enough sums and cache misses are in flight.
///
/// # Safety
/// The tile's pointers are valid for `ROWS` rows and its panels, and its layout is of the kind and width of `S`.
#[inline(always)]
pub(super) unsafe fn multiply<S: Step, const ROWS: usize, const STREAMS: usize>(tile: &Tile) {
    let (layout, lanes) = (tile.layout, S::Vector::LANES);
    let (panel_bytes, turns) = (layout.panel_bytes(), layout.block / (S::COLUMNS * S::UNROLL));
    let pace = tile.ahead_per_panel.div_ceil(layout.blocks * turns);
    let per_stream = tile.panels.div_ceil(STREAMS);
    for index in 0..per_stream {
        // Streams that have run out repeat the last panel.
        let panels: [usize; STREAMS] = std::array::from_fn(|stream| (stream * per_stream + index).min(tile.panels - 1));
        let mut cursor = Cursor {
            weights: tile.weights.wrapping_add(index * panel_bytes),
            gaps: panels.map(|panel| (panel - index) * panel_bytes),
            x: tile.x,
            x_stride: tile.x_stride,
            ahead: tile.ahead.wrapping_add(index * tile.ahead_per_panel),
            pace,
        };
        // SAFETY: the cursor is at the start of the tile's rows and of some of its panels, and the outputs of these
        // lie within `out`.
        unsafe {
            let totals = if S::KIND.is_scaled() {
                cursor.scaled_panel::<S, ROWS>(layout, turns)
            } else {
                cursor.sum::<S, ROWS>([0; ROWS], layout.blocks * turns)
            };
            for stream in 0..STREAMS {
                for (row, total) in totals[stream].iter().enumerate() {
                    let out = tile.out.add((row * tile.panels + panels[stream]) * 2 * lanes);
                    total[0].write(out);
                    total[1].write(out.add(lanes));
                }
            }
        }
    }
}

type Totals<S, const ROWS: usize, const STREAMS: usize> = [[[<S as Step>::Vector; 2]; ROWS]; STREAMS];

/// A place along the columns, in every panel and row at once.
struct Cursor<const STREAMS: usize> {
    weights: *const u8,
    /// Bytes from the first stream to each.
    gaps: [usize; STREAMS],
    x: *const u8,
    x_stride: usize,
    ahead: *const u8,
    /// Bytes by which `ahead` advances in a turn.
    pace: usize,
}

// Closures would not inherit the caller's instruction set, so vectors are handled in indexed loops.
#[allow(clippy::needless_range_loop)]
impl<const STREAMS: usize> Cursor<STREAMS> {
    /// The innermost loop.
    ///
    /// # Safety
    /// `turns` turns of weights and input follow the cursor.
    #[inline(always)]
    unsafe fn sum<S: Step, const ROWS: usize>(
        &mut self,
        starts: [i32; ROWS],
        turns: usize,
    ) -> Totals<S, ROWS, STREAMS> {
        let step_bytes = S::COLUMNS * S::KIND.weight_bits() * 2 * S::Vector::LANES / 8;
        let mut sums = [[S::start(0); ROWS]; STREAMS];
        for row in 0..ROWS {
            for stream in 0..STREAMS {
                sums[stream][row] = S::start(starts[row]);
            }
        }
        for _ in 0..turns {
            for stream in 0..STREAMS {
                for line in 0..(step_bytes * S::UNROLL).div_ceil(64) {
                    prefetch(self.ahead.wrapping_add(self.gap(stream) + 64 * line));
                }
            }
            self.ahead = self.ahead.wrapping_add(self.pace);
            for _ in 0..S::UNROLL {
                // SAFETY: the caller vouches for this step.
                unsafe {
                    for stream in 0..STREAMS {
                        let weights = S::load(self.weights.add(self.gap(stream)));
                        for row in 0..ROWS {
                            sums[stream][row] = S::add(sums[stream][row], weights, self.x.add(row * self.x_stride));
                        }
                    }
                    self.weights = self.weights.add(step_bytes);
                    self.x = self.x.add(S::COLUMNS * S::KIND.input_bytes());
                }
            }
        }
        let mut totals = [[[S::Vector::zero(); 2]; ROWS]; STREAMS];
        for stream in 0..STREAMS {
            for row in 0..ROWS {
                totals[stream][row] = S::finish(sums[stream][row]);
            }
        }
        totals
    }

    /// Sums a panel block by block, applying the scales of its weights and input.
    ///
    /// # Safety
    /// The cursor is at the start of panels and rows that have this layout.
    #[inline(always)]
    unsafe fn scaled_panel<S: Step, const ROWS: usize>(
        &mut self,
        layout: &Layout,
        turns: usize,
    ) -> Totals<S, ROWS, STREAMS> {
        let mut totals = [[[S::Vector::zero(); 2]; ROWS]; STREAMS];
        let mut scales = [[S::Vector::zero(); 2]; STREAMS];
        let (mut zero_points, mut left_in_group) = (scales, 0);
        // SAFETY: the reads follow the layout from its first byte to its last.
        unsafe {
            for _ in 0..layout.blocks {
                if left_in_group == 0 {
                    left_in_group = layout.blocks_per_group;
                    scales = self.per_output(layout.narrow_scales);
                    if layout.zero_points {
                        zero_points = self.per_output(true);
                    }
                }
                left_in_group -= 1;

                let (headers, stride) = (self.x.cast::<Header>(), self.x_stride);
                let header = |row: usize| headers.byte_add(row * stride).read_unaligned();
                self.x = headers.add(1).cast();
                let mut sums = self.sum::<S, ROWS>(std::array::from_fn(|row| header(row).start), turns);
                if layout.zero_points {
                    for row in 0..ROWS {
                        let minus_total = S::Vector::splat(header(row).minus_total);
                        for stream in 0..STREAMS {
                            for half in 0..2 {
                                let sum = &mut sums[stream][row][half];
                                *sum = zero_points[stream][half].mul_add(minus_total, *sum);
                            }
                        }
                    }
                }
                for row in 0..ROWS {
                    let scale = S::Vector::splat(header(row).scale);
                    for stream in 0..STREAMS {
                        for half in 0..2 {
                            let total = &mut totals[stream][row][half];
                            *total = sums[stream][row][half].mul_add(scales[stream][half] * scale, *total);
                        }
                    }
                }
            }
            let factors = self.per_output::<S::Vector>(false);
            for stream in 0..STREAMS {
                for total in &mut totals[stream] {
                    *total = [total[0] * factors[stream][0], total[1] * factors[stream][1]];
                }
            }
        }
        totals
    }

    /// Reads an f16 or an f32 for each output.
    ///
    /// # Safety
    /// They follow the cursor.
    #[inline(always)]
    unsafe fn per_output<V: Vector>(&mut self, narrow: bool) -> [[V; 2]; STREAMS] {
        let mut numbers = [[V::zero(); 2]; STREAMS];
        // SAFETY: the caller vouches for two vectors in each stream.
        unsafe {
            for stream in 0..STREAMS {
                let from = self.weights.add(self.gap(stream));
                numbers[stream] = if narrow {
                    [V::read_f16(from.cast()), V::read_f16(from.cast::<f16>().add(V::LANES))]
                } else {
                    [V::read(from.cast()), V::read(from.cast::<f32>().add(V::LANES))]
                };
            }
            self.weights = self.weights.add(2 * V::LANES * if narrow { 2 } else { 4 });
        }
        numbers
    }

    #[inline(always)]
    fn gap(&self, stream: usize) -> usize {
        if stream == 0 { 0 } else { self.gaps[stream] }
    }
}
