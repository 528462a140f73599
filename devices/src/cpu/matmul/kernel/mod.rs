//! The micro-kernel: a few rows of input times a run of panels, with the sums in registers.
//!
//! It is written once. What differs between kinds of weight and instruction sets is a [`Step`].

mod scaled;

use std::array::from_fn;
use std::hint::{assert_unchecked, black_box};
use std::marker::PhantomData;
use std::ops::Range;

use super::layout::{Kind, PanelLayout};
use super::step::Step;
use super::steps::{F32, Widen};
use crate::simd::{Vector, prefetch};

/// The same stretch of several panels.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub first: *const u8,
    pub count: usize,
    /// Bytes from one to the next.
    pub stride: usize,
    /// Bytes in each.
    pub bytes: usize,
}

/// What a tile prefetches: one of `panels` during each of its own.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub panels: Panels,
    /// Bytes by which the streams together prefetch further ahead than that.
    pub lead: usize,
}

/// The work of one call.
pub(super) struct Tile<'a> {
    pub layout: &'a PanelLayout,
    /// The blocks to multiply. `weights` and `x` point at the first.
    pub blocks: Range<usize>,
    pub weights: Panels,
    /// The first prepared row, and the bytes from one to the next.
    pub x: *const u8,
    pub x_stride: usize,
    /// The sums, as `[panels, rows, width]` with room for the panels rounded up to [`MAX_STREAMS`]. They start as those
    /// of the earlier blocks, if there are any.
    pub out: *mut f32,
    pub ahead: Ahead,
}

/// [`multiply`] for some number of rows, compiled for some instruction set.
pub(super) type TileFn = unsafe fn(&Tile);

/// The most panels that advance together.
pub(super) const MAX_STREAMS: usize = 4;

/// Multiplies `ROWS` rows. `STREAMS` panels from distant parts of the run advance together: they share each load of the
/// input, and keep enough sums and cache misses in flight when there are few rows.
///
/// # Safety
/// The tile's pointers are valid for `ROWS` rows and its panels, whose weights and input have the kind and width
/// of `S`.
#[inline(always)]
pub(super) unsafe fn multiply<S: Step, const ROWS: usize, const STREAMS: usize>(tile: &Tile) {
    let layout = tile.layout;
    let weights = tile.weights;
    let ahead = tile.ahead.panels;
    let width = 2 * S::Vector::LANES;
    let turns = layout.block / (S::COLUMNS * S::UNROLL);
    let pace = ahead.bytes.div_ceil(tile.blocks.len() * turns);
    let per_stream = weights.count.div_ceil(STREAMS);
    let lead = tile.ahead.lead / STREAMS;
    let ahead_gap = per_stream * ahead.stride;
    let table = layout.table.as_ref().map_or(std::ptr::null(), |table| table.as_ptr());
    let before = layout.block_at(tile.blocks.start);
    for line in (0..lead).step_by(64) {
        (0..STREAMS).for_each(|stream| prefetch(ahead.first.wrapping_add(stream * ahead_gap + line)));
    }
    // If it knew that the rows are evenly spaced, the compiler would work out their addresses again in every turn.
    let rows = black_box(from_fn(|row| tile.x.wrapping_add(row * tile.x_stride)));
    for index in 0..per_stream {
        let first = weights.first.wrapping_add(index * weights.stride);
        let mut cursor = Cursor::<S, ROWS, STREAMS> {
            panel: first.wrapping_sub(before),
            weights: first,
            // Streams that have run out repeat the last panel, into the spare outputs.
            gaps: from_fn(|stream| (stream * per_stream).min(weights.count - 1 - index) * weights.stride),
            rows,
            along: 0,
            out: tile.out.wrapping_add(index * ROWS * width),
            out_gap: per_stream * ROWS * width,
            ahead: ahead.first.wrapping_add(index * ahead.stride + lead),
            ahead_gap,
            pace,
            table,
            step: PhantomData,
        };
        // SAFETY: the cursor is at the first block of the tile's rows and of some of its panels.
        unsafe {
            if S::KIND.is_scaled() {
                cursor.scaled_panel(layout, tile.blocks.clone(), turns);
            } else {
                cursor.float_panel(tile.blocks.clone(), turns);
            }
        }
    }
}

/// Runs `$body` for each row and stream. A closure would not inherit the caller's instruction set.
macro_rules! each {
    ($row:ident, $stream:ident => $body:expr) => {
        for $row in 0..ROWS {
            for $stream in 0..STREAMS {
                $body
            }
        }
    };
}
use each;

/// A place along the columns, in every panel and row at once.
struct Cursor<S, const ROWS: usize, const STREAMS: usize> {
    /// Where the first stream's panel starts.
    panel: *const u8,
    weights: *const u8,
    /// Bytes from the first stream to each.
    gaps: [usize; STREAMS],
    rows: [*const u8; ROWS],
    /// Bytes from the start of each row.
    along: usize,
    out: *mut f32,
    /// Outputs from one stream to the next.
    out_gap: usize,
    ahead: *const u8,
    /// Bytes from one stream's prefetches to the next one's.
    ahead_gap: usize,
    /// Bytes by which `ahead` advances in a turn.
    pace: usize,
    /// See [`PanelLayout::table`].
    table: *const u8,
    step: PhantomData<S>,
}

#[allow(clippy::needless_range_loop)]
impl<S: Step, const ROWS: usize, const STREAMS: usize> Cursor<S, ROWS, STREAMS> {
    const STEP_BYTES: usize = S::COLUMNS * S::KIND.weight_bits() * 2 * S::Vector::LANES / 8;

    /// The innermost loop.
    ///
    /// # Safety
    /// `turns` turns of weights and input, at least one, follow the cursor.
    #[inline(always)]
    unsafe fn sum(&mut self, mut sums: [[S::Sums; ROWS]; STREAMS], turns: usize) -> [[S::Sums; ROWS]; STREAMS] {
        // SAFETY: the caller vouches for every step.
        unsafe {
            assert_unchecked(turns > 0);
            Self::mingle(&mut sums);
            for _ in 0..turns {
                // Written out, since the compiler will not unroll steps as large as these.
                self.step::<0>(&mut sums);
                self.step::<1>(&mut sums);
                if S::UNROLL == 4 {
                    self.step::<2>(&mut sums);
                    self.step::<3>(&mut sums);
                }
                self.ahead = self.ahead.wrapping_add(self.pace);
            }
        }
        Self::mingle(&mut sums);
        sums
    }

    #[inline(always)]
    fn mingle(sums: &mut [[S::Sums; ROWS]; STREAMS]) {
        if S::PAIRS_ROWS {
            for sums in sums {
                for pair in sums.as_chunks_mut().0 {
                    *pair = S::mingle(*pair);
                }
            }
        }
    }

    /// The `INDEX`-th step of a turn.
    ///
    /// # Safety
    /// A step of weights and input follows the cursor.
    #[inline(always)]
    unsafe fn step<const INDEX: usize>(&mut self, sums: &mut [[S::Sums; ROWS]; STREAMS]) {
        // SAFETY: the caller vouches for the step.
        unsafe {
            if S::PAIRS_ROWS {
                for stream in 0..STREAMS {
                    let weights = self.load::<INDEX>(stream);
                    let (pairs, odd) = sums[stream].as_chunks_mut();
                    for (index, pair) in pairs.iter_mut().enumerate() {
                        *pair = S::add_two(*pair, weights, [self.input(2 * index), self.input(2 * index + 1)]);
                    }
                    if let [last] = odd {
                        *last = S::add(*last, weights, self.input(ROWS - 1));
                    }
                }
            } else if const { ROWS > STREAMS } {
                // The weights wait in registers, and each row of input is loaded once.
                let mut weights = [self.load::<INDEX>(0); STREAMS];
                for stream in 1..STREAMS {
                    weights[stream] = self.load::<INDEX>(stream);
                }
                each!(row, stream => sums[stream][row] = S::add(sums[stream][row], weights[stream], self.input(row)));
            } else {
                for stream in 0..STREAMS {
                    let weights = self.load::<INDEX>(stream);
                    for row in 0..ROWS {
                        sums[stream][row] = S::add(sums[stream][row], weights, self.input(row));
                    }
                }
            }
            self.weights = self.weights.add(Self::STEP_BYTES);
            self.along += S::COLUMNS * S::KIND.input_bytes();
        }
    }

    /// A stream's weights for the `INDEX`-th step of a turn, with that step's share of the prefetches.
    ///
    /// # Safety
    /// A step of weights follows the cursor.
    #[inline(always)]
    unsafe fn load<const INDEX: usize>(&self, stream: usize) -> S::Weights {
        for line in const { (INDEX * Self::STEP_BYTES).div_ceil(64)..((INDEX + 1) * Self::STEP_BYTES).div_ceil(64) } {
            prefetch(self.ahead.wrapping_add(stream * self.ahead_gap + 64 * line));
        }
        let table = if const { matches!(S::KIND, Kind::Compact) } {
            self.panel.wrapping_add(self.gap(stream))
        } else {
            self.table
        };
        // SAFETY: the caller vouches for the step.
        unsafe { S::decode::<INDEX>(self.weights.add(self.gap(stream)), table.cast()) }
    }

    #[inline(always)]
    fn input(&self, row: usize) -> *const u8 {
        self.rows[row].wrapping_add(self.along)
    }

    /// # Safety
    /// The cursor is at the first of these `blocks` of float panels and rows, and each block has `turns` turns.
    #[inline(always)]
    unsafe fn float_panel(&mut self, blocks: Range<usize>, turns: usize) {
        let mut sums = [[S::start(0); ROWS]; STREAMS];
        // SAFETY: the caller vouches for the turns, and each row and stream has its outputs.
        unsafe {
            if blocks.start > 0 {
                each!(row, stream => sums[stream][row] = S::resume(self.total(row, stream)));
            }
            let sums = self.sum(sums, blocks.len() * turns);
            each!(row, stream => self.set_total(row, stream, S::finish(sums[stream][row])));
        }
    }

    /// # Safety
    /// The row and the stream exist, and their total has been set.
    #[inline(always)]
    unsafe fn total(&self, row: usize, stream: usize) -> [S::Vector; 2] {
        // SAFETY: as the caller vouches.
        unsafe { F32::widen(self.out(row, stream).cast()) }
    }

    /// # Safety
    /// The row and the stream exist.
    #[inline(always)]
    unsafe fn set_total(&self, row: usize, stream: usize, total: [S::Vector; 2]) {
        // SAFETY: they have a panel's worth of outputs.
        unsafe {
            total[0].write(self.out(row, stream));
            total[1].write(self.out(row, stream).add(S::Vector::LANES));
        }
    }

    #[inline(always)]
    fn out(&self, row: usize, stream: usize) -> *mut f32 {
        self.out.wrapping_add(stream * self.out_gap + row * 2 * S::Vector::LANES)
    }

    #[inline(always)]
    fn gap(&self, stream: usize) -> usize {
        if stream == 0 { 0 } else { self.gaps[stream] }
    }
}
