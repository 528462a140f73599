//! Cuts a product into tiles that suit the caches.
//!
//! A short *run* of panels stays in L2 while the input passes by, a tile of rows at a time. Panels that are too long for
//! that are taken a *stretch* of columns at a time, and their sums are carried from one stretch to the next.

use std::ops::Range;

use super::Part;
use super::kernel::MAX_STREAMS;
use super::layout::PanelLayout;

/// The weights that all tiles take turns on. This run and the next must fit L2. On Zen 3, 32 KiB is 8% slower.
const RUN_BYTES: usize = 144 << 10;

/// A run that cannot be made so small is cut into stretches of at most this size, a gate's and its up's together.
const STRETCH_BYTES: usize = 320 << 10;

/// From so many tiles on, widening a stretch once takes less time than widening it in the registers of each.
const WIDENING_TILES: usize = 10;

/// Outputs of one call of a kernel.
const TILE_OUTPUTS: usize = 2048;

/// A share of the rows or of the blocks.
pub(super) struct Piece {
    pub range: Range<usize>,
    /// How many pieces follow it.
    pub later: usize,
}

/// Cuts `0..length` into pieces that differ by at most one, so that none is too short to be efficient.
pub(super) fn pieces(length: usize, count: usize) -> impl Iterator<Item = Piece> {
    let (each, longer) = (length / count, length % count);
    let start = move |index: usize| index * each + index.min(longer);
    (0..count).map(move |index| Piece { range: start(index)..start(index + 1), later: count - 1 - index })
}

/// How one product is cut.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub tiles: usize,
    /// Panels in a run.
    pub run: usize,
    pub stretches: usize,
    /// The room that a tile's sums take.
    tile_outputs: usize,
    /// Whether each stretch is copied as f32 before the tiles pass over it.
    pub widens: bool,
}

impl Tiling {
    /// For at least one row times a part, and the `up` whose tiles are finished with its own.
    pub fn new(part: &Part, up: Option<&Part>, rows: usize) -> Self {
        let PanelLayout { width, panel_bytes, block, blocks, .. } = part.layout;
        let other = up.unwrap_or(part);
        let height = part.kernel.height(rows).min(other.kernel.height(rows)).min(rows);
        let tiles = rows.div_ceil(height);
        let most = TILE_OUTPUTS / (height * width) / MAX_STREAMS * MAX_STREAMS;
        if tiles == 1 {
            // No weight is read twice.
            return Self { tiles, run: most, stretches: 1, tile_outputs: TILE_OUTPUTS, widens: false };
        }
        let widens = tiles >= WIDENING_TILES && part.kernel.widening.and(other.kernel.widening).is_some();
        let panel_bytes = if widens { blocks * block * width * size_of::<f32>() } else { panel_bytes };
        let run = (RUN_BYTES / panel_bytes).max(1).next_multiple_of(part.kernel.largest.1).min(most);
        let bytes = run * panel_bytes * if up.is_some() { 2 } else { 1 };
        let stretches = bytes.div_ceil(STRETCH_BYTES).min(blocks).min(other.layout.blocks);
        Self { tiles, run, stretches, tile_outputs: run.next_multiple_of(MAX_STREAMS) * height * width, widens }
    }

    /// Where a tile's sums lie. Unless there is a further stretch to carry them to, all share a place in L1.
    pub fn sums(&self, tile: usize) -> Range<usize> {
        let start = if self.stretches == 1 { 0 } else { tile * self.tile_outputs };
        start..start + self.tile_outputs
    }
}
