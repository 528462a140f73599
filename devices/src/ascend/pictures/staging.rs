//! What the host computes of a step's pictures, on its way to the device.

use std::iter::{repeat, zip};

use super::Shelf;
use crate::ascend::cann::{Address, Pinned, Stream};
use crate::ascend::footprint::FLOAT_BYTES;
use crate::ascend::inputs::put;
use crate::ascend::weights::narrow;
use crate::{DType, Error, Pass, Result, Step};

/// Pinned memory that is handed out piece by piece, each to be filled and uploaded once.
pub struct Staged<'a>(&'a mut [u8]);

impl<'a> Staged<'a> {
    /// Makes room in `host` for a step of so many `rows`, and for its `passes`.
    ///
    /// # Safety
    /// `host` must be left alone until the stream has passed all that is uploaded from it.
    pub unsafe fn new(host: &'a mut Pinned, rows: usize, passes: &[Pass]) -> Result<Self> {
        let patch_bytes = |pass: &Pass| {
            (pass.tower.patch_numbers() + 2 * pass.tower.heads.width + 4) * FLOAT_BYTES + 4 * size_of::<i32>()
        };
        let first_part = passes.iter().filter(|pass| pass.nodes.start == 0);
        let pixels: usize = first_part.map(|pass| pass.patches().len() * patch_bytes(pass)).sum();
        host.reserve(Shelf::sight_layout(rows)[2] + pixels)?;
        Ok(Self(host.bytes_mut()))
    }

    fn upload(&mut self, stream: &Stream, target: Address, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let piece =
            self.0.split_off_mut(..bytes).ok_or_else(|| Error::Fault("a picture outgrew its staging".into()))?;
        fill(piece);
        // SAFETY: the promise that was given to `new`.
        unsafe { stream.upload(piece, target) }
    }

    fn upload_floats(&mut self, stream: &Stream, target: Address, numbers: &[f32], dtype: DType) -> Result<()> {
        self.upload(stream, target, numbers.len() * FLOAT_BYTES, |host| host.copy_from_slice(&narrow(numbers, dtype)))
    }
}

impl Shelf {
    /// Refuses a step that would write or read beyond the shelf.
    pub fn check(&self, step: &Step, passes: &[Pass]) -> Result<()> {
        let shown = step.spans.iter().flat_map(|span| &span.sight.pictures).map(|shown| (shown.place, shown.grid));
        let mut pictures = shown.chain(passes.iter().map(|pass| (pass.place, pass.grid)));
        match pictures.find(|(place, grid)| place + grid.tokens() > self.room) {
            Some((place, grid)) => Err(Error::Fault(format!("{grid:?} at {place} is not within {} rows", self.room))),
            None => Ok(()),
        }
    }

    /// Queues the copy of the [`Sights`](super::Sights) of a step that is padded to `rows`.
    pub fn upload_sights(&self, step: &Step, rows: usize, staged: &mut Staged, stream: &Stream) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        let [after_offsets, after_rows, end] = Self::sight_layout(rows);
        staged.upload(stream, self.sights.tensor.address, end, |host| {
            for axis in 0..3 {
                let offsets = step.coordinates().map(|coordinates| coordinates[axis] - coordinates[0]);
                put(host, axis * rows * size_of::<i32>(), offsets.chain(repeat(0)).take(rows));
            }
            let shown = || step.shelf_rows().chain(repeat(None)).take(rows);
            put(host, after_offsets, shown().map(|row| row.unwrap_or(self.room)));
            for (flag, row) in zip(&mut host[after_rows..], shown()) {
                *flag = row.is_some().into();
            }
        })
    }

    /// Queues the copy of a pass's pixels to `target`, and of its angles to the shelf.
    pub(super) fn upload_patches(
        &self,
        pass: &Pass,
        (target, dtype): (Address, DType),
        staged: &mut Staged,
        stream: &Stream,
    ) -> Result<()> {
        let numbers = pass.tower.patch_numbers();
        staged.upload(stream, target, pass.patches().len() * numbers * FLOAT_BYTES, |host| {
            for (patch, row) in zip(pass.patches(), host.as_chunks_mut().0.chunks_exact_mut(numbers)) {
                pass.pixels(patch, &self.colours, row);
            }
        })?;
        let mut tables = [Vec::new(), Vec::new()];
        for patch in pass.patches() {
            let (cosines, sines): (Vec<f32>, Vec<f32>) = pass.angles(patch).unzip();
            tables[0].extend(cosines.repeat(2));
            tables[1].extend(sines.repeat(2));
        }
        let first = pass.shelf_patches().start * pass.tower.heads.width * FLOAT_BYTES;
        let mut tables = zip(&self.angles, tables);
        tables.try_for_each(|(table, numbers)| {
            staged.upload_floats(stream, table.tensor.address + first, &numbers, dtype)
        })
    }

    /// Queues the copy of a pass's taps into a square of `side` by `side`.
    pub(super) fn upload_taps(
        &self,
        pass: &Pass,
        (side, dtype): (usize, DType),
        staged: &mut Staged,
        stream: &Stream,
    ) -> Result<()> {
        let taps: Vec<_> = pass.patches().map(|patch| pass.taps(patch, side)).collect();
        let by_tap = (0..4).flat_map(|tap| taps.iter().map(move |around| around[tap]));
        let (cells, weights): (Vec<usize>, Vec<f32>) = by_tap.unzip();
        let [to_cells, to_weights] = self.taps.each_ref().map(|taps| taps.tensor.address);
        staged.upload(stream, to_cells, cells.len() * size_of::<i32>(), |host| put(host, 0, cells.into_iter()))?;
        staged.upload_floats(stream, to_weights, &weights, dtype)
    }
}
