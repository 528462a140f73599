//! Copies blocks and slots to and from pages, on a stream of its own.
//!
//! Only the copy engines work for it. The bytes cross as they lie on the device, and the host puts them in order.

use std::ops::Range;
use std::sync::Arc;

use super::PATIENCE;
use super::blocks::Cut;
use super::cann::{Address, Context, Pinned, Stream};
use super::family::AttentionKind;
use super::model::Model;
use super::settling::Settling;
use super::suspects::Suspects;
use super::weights::Constant;
use crate::{BlockId, Mover, Place, Result, StoreTypes};

pub struct NpuMover {
    stores: Stores,
    types: StoreTypes,
    suspects: Arc<Suspects>,
    /// If the program has a drafter.
    settling: Option<Arc<Settling>>,
    staging: Pinned,
    stream: Stream,
}

/// Where the stores lie on the device.
struct Stores {
    /// The keys and the values of each paged store.
    halves: Vec<Constant>,
    /// The convolutions and the delta rules, each as `[slots * layers, ...]`.
    pools: Vec<Constant>,
    layers: usize,
    /// The tokens of a block on the device, and how many such blocks make one of the scheduler's.
    block_size: usize,
    block_parts: usize,
    /// Each block is NZ, as ATB keeps it.
    tiled: bool,
}

/// Bytes on the device, and their place in the staging buffer.
type Crossing = (Address, Range<usize>);

impl NpuMover {
    /// `pools` have a row for each of the `layers` of each slot.
    pub fn new(
        context: &Arc<Context>,
        model: &Model,
        halves: Vec<Constant>,
        (pools, layers): (Vec<Constant>, usize),
        suspects: Arc<Suspects>,
        settling: Option<Arc<Settling>>,
    ) -> Result<Self> {
        let block_bytes = model.cut.parts * halves.iter().map(row_bytes).sum::<usize>();
        let slot_bytes = layers * pools.iter().map(row_bytes).sum::<usize>();
        let Cut { parts: block_parts, own_size: block_size, .. } = model.cut;
        let tiled = model.family.attention == AttentionKind::Atb;
        Ok(Self {
            stores: Stores { halves, pools, layers, block_size, block_parts, tiled },
            types: StoreTypes::plain(model.dtype),
            suspects,
            settling,
            staging: Pinned::new(context, block_bytes.max(slot_bytes))?,
            stream: Stream::new(context)?,
        })
    }

    /// Queues copies and waits for them. If that fails they may still run, so nothing is ever freed.
    fn cross(&mut self, copies: &[Crossing], queue: impl Fn(&Stream, Address, &mut [u8]) -> Result<()>) -> Result<()> {
        self.settling.as_deref().map_or(Ok(()), Settling::wait)?;
        let context = self.stream.context();
        context.enter()?;
        let staging = self.staging.bytes_mut();
        let queued = copies.iter().try_for_each(|(stored, at)| queue(&self.stream, *stored, &mut staging[at.clone()]));
        queued.and_then(|()| self.stream.finish(PATIENCE)).inspect_err(|_| context.abandon())
    }
}

impl Stores {
    /// The tensors that hold `place`, and the rows that it has in each.
    fn rows(&self, place: Place) -> (&[Constant], Range<usize>) {
        let (tensors, first, count) = match place {
            Place::Block { block, .. } => (&self.halves, block.index() * self.block_parts, self.block_parts),
            Place::Slot(slot) => (&self.pools, slot.index() * self.layers, self.layers),
        };
        (tensors, first..first + count)
    }

    /// One for each tensor, end to end in the staging buffer.
    fn copies(&self, place: Place) -> Vec<Crossing> {
        let (tensors, rows) = self.rows(place);
        let mut end = 0;
        let copy = |tensor: &Constant| {
            assert!(rows.end <= tensor.tensor.size(0), "{place:?} is outside its pool");
            let start = end;
            end += rows.len() * row_bytes(tensor);
            (tensor.tensor.address + rows.start * row_bytes(tensor), start..end)
        };
        tensors.iter().map(copy).collect()
    }

    /// Calls `visit` with the staged bytes of each piece of a page, in the page's order.
    fn walk(&self, place: Place, copies: &[Crossing], mut visit: impl FnMut(Range<usize>)) {
        let (tensors, rows) = self.rows(place);
        let staged = || tensors.iter().zip(copies).map(|(tensor, (_, bytes))| (tensor, bytes.start));
        let Place::Block { tokens, .. } = place else {
            for layer in 0..rows.len() {
                for (pool, start) in staged() {
                    visit(start + layer * row_bytes(pool)..start + (layer + 1) * row_bytes(pool));
                }
            }
            return;
        };
        for token in 0..tokens {
            for (half, start) in staged() {
                let line = row_bytes(half) / self.block_size;
                // A block is `[strip][token][column]`. Row-major, it has one strip.
                let strip =
                    if self.tiled { half.tensor.dtype.tile_columns() * half.tensor.dtype.bytes() } else { line };
                let first = start + token / self.block_size * row_bytes(half) + token % self.block_size * strip;
                for at in (first..).step_by(self.block_size * strip).take(line / strip) {
                    visit(at..at + strip);
                }
            }
        }
    }
}

impl Mover for NpuMover {
    fn types(&self) -> StoreTypes {
        self.types
    }

    fn export(&mut self, place: Place, page: &mut [u8]) -> Result<()> {
        let copies = self.stores.copies(place);
        // SAFETY: `cross` waits for the copies.
        self.cross(&copies, |stream, stored, staged| unsafe { stream.download(stored, staged) })?;
        let mut at = 0;
        self.stores.walk(place, &copies, |staged| {
            page[at..][..staged.len()].copy_from_slice(&self.staging.bytes()[staged.clone()]);
            at += staged.len();
        });
        Ok(())
    }

    fn import(&mut self, place: Place, mut page: &[u8]) -> Result<()> {
        let copies = self.stores.copies(place);
        let staging = self.staging.bytes_mut();
        if let Place::Block { tokens, .. } = place {
            self.suspects.add(self.stores.rows(place).1.map(BlockId::new));
            // Attention loads the unused rest of a block too.
            if tokens < self.stores.block_parts * self.stores.block_size {
                staging.fill(0);
            }
        }
        self.stores.walk(place, &copies, |staged| {
            let piece;
            (piece, page) = page.split_at(staged.len());
            staging[staged].copy_from_slice(piece);
        });
        // SAFETY: `cross` waits for the copies.
        self.cross(&copies, |stream, stored, staged| unsafe { stream.upload(staged, stored) })
    }
}

impl Drop for NpuMover {
    fn drop(&mut self) {
        // CANN frees only on a thread that has the device, and this one may never have moved anything.
        _ = self.stream.context().enter();
    }
}

/// The bytes of one block of a half, or of one layer's state.
fn row_bytes(constant: &Constant) -> usize {
    constant.tensor.bytes() / constant.tensor.size(0)
}
