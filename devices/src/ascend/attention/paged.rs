//! Attention on the 310P, through ATB, by one of three routes: decode, uncached prefill, or chunked and mixed.
//!
//! Decode reads its lengths on the device, so its graphs need no update. The other two take an additive NZ mask, which
//! is built for each step and is only as large as that step needs.

use std::sync::Arc;

use half::f16;

use super::operations::Operations;
use super::{Attend, Attention, Site};
use crate::ascend::atb::{Kind, RawTensor, Shim};
use crate::ascend::batch::Batch;
use crate::ascend::cann::{Buffer, Context, DataType, Pinned, Stream, Tensor};
use crate::ascend::inputs::{Inputs, Vector};
use crate::ascend::model::Model;
use crate::ascend::weights::Constant;
use crate::{Access, Heads, Program, Resource, Result, Step, StoreId};

/// The operations and the current step's route.
pub struct Paged {
    operations: Operations,
    /// A copy of the latest layer's keys and values for the uncached route, as their own memory is free once they are
    /// stored. None if a layer's attention is not the next thing that happens to the cache.
    fresh: Option<[Constant; 2]>,
    masks: Buffer,
    route: Kind,
    mask: Tensor,
    /// The rows of each sequence.
    queries: Vec<i32>,
}

impl Paged {
    /// Creates the operations, and room for the largest mask.
    pub fn new(shim: &'static Shim, model: &Model, inputs: &Inputs, device: &Arc<Context>) -> Result<Self> {
        let all_heads = Heads::distinct(&model.program.stores);
        let rows = model.program.max_extent.rows;
        let widest = all_heads.iter().map(|heads| heads.kv * heads.width).max().unwrap_or(0);
        let copy = || Constant::new(device, DataType::F16, &[rows, widest], "a step's keys");
        let fresh = if attends_after_each_write(&model.program) { Some([copy()?, copy()?]) } else { None };
        let mask_bytes = 2 * rows.next_multiple_of(16) * inputs.max_length.next_multiple_of(16);
        let masks = Buffer::new(device, mask_bytes, "the attention mask")?;
        Ok(Self {
            operations: Operations::new(shim, &model.program, device)?,
            fresh,
            masks,
            route: Kind::Decode,
            mask: Tensor::default(),
            queries: Vec::new(),
        })
    }
}

fn attends_after_each_write(program: &Program) -> bool {
    program.plans.iter().all(|plan| {
        let mut written = None;
        plan.nodes.iter().flat_map(|node| node.op.accesses()).all(|touch| match touch {
            (Resource::Store(store), Access::Read) => written.take() == Some(store),
            (Resource::Store(store), Access::Write | Access::Update) => written.replace(store).is_none(),
            (Resource::Value(_), _) => true,
        })
    })
}

impl Attention for Paged {
    unsafe fn begin(&mut self, _: &Step, batch: &Batch, staging: &mut Pinned, stream: &Stream) -> Result<()> {
        if batch.shape.decode || batch.shape.rows == 0 {
            self.route = Kind::Decode;
            return Ok(());
        }
        self.queries.clone_from(&batch.queries);
        let positions: Vec<usize> = if batch.is_uncached() && self.fresh.is_some() {
            // Padding lengthens the last sequence. It comes after that one's own rows, which therefore never see it.
            if batch.spans > 0 && batch.sequences() > batch.spans {
                self.queries[batch.spans - 1] += self.queries[batch.spans];
                self.queries.pop();
            }
            self.route = Kind::Uncached;
            (0..self.queries.iter().max().map_or(0, |&rows| rows as usize).next_multiple_of(16)).collect()
        } else {
            self.route = Kind::Mixed;
            batch.positions().collect()
        };
        let columns = positions.iter().max().map_or(0, |last| last + 1).next_multiple_of(16);
        self.mask =
            Tensor::new(self.masks.address(), DataType::F16, &[1, positions.len().next_multiple_of(16), columns]);
        staging.reserve(self.mask.bytes())?;
        let staged = &mut staging.bytes_mut()[..self.mask.bytes()];
        write_mask(staged, &positions);
        // SAFETY: the caller's promise.
        unsafe { stream.upload(staged, self.mask.address) }
    }

    fn write(&mut self, site: Site, k: Tensor, v: Tensor, store: StoreId) -> Result<()> {
        // A recording with prefill may be replayed for any route.
        let maybe_uncached =
            if site.captured.is_some() { !site.batch.shape.decode } else { self.route == Kind::Uncached };
        for (source, copy) in [k, v].iter().zip(self.fresh.iter().flatten()).filter(|_| maybe_uncached) {
            site.queue.stream.copy(source.address, copy.tensor.address, source.bytes())?;
        }
        let slots = site.inputs.vector(Vector::Slots, k.size(0));
        self.operations.write(site, [k, v], slots, store)
    }

    fn attend(&mut self, site: Site, call: Attend) -> Result<()> {
        let route = if site.batch.shape.decode { Kind::Decode } else { self.route };
        let q = RawTensor::device(call.q);
        let out = [RawTensor::device(call.out)];
        if let Some(fresh) = self.fresh.as_ref().filter(|_| route == Kind::Uncached) {
            let heads = self.operations.heads(call.store);
            let dims = [call.q.size(0), heads.kv, heads.width];
            let [k, v] =
                fresh.each_ref().map(|copy| RawTensor::device(Tensor::new(copy.tensor.address, DataType::F16, &dims)));
            return self.operations.launch(
                site,
                (route, call.store),
                &[q, k, v, RawTensor::tiled(self.mask), RawTensor::host(&self.queries)],
                &out,
            );
        }
        let [keys, values] = site.cache.store(call.store).map(RawTensor::tiled);
        let tables = RawTensor::device(site.inputs.tables(site.batch));
        let contexts = RawTensor::device(site.inputs.vector(Vector::Contexts, site.batch.sequences()));
        if route == Kind::Decode {
            return self.operations.launch(site, (route, call.store), &[q, keys, values, tables, contexts], &out);
        }
        let mask = RawTensor::tiled(self.mask);
        let queries = RawTensor::host(&self.queries);
        self.operations.launch(site, (route, call.store), &[q, keys, values, tables, contexts, mask, queries], &out)
    }
}

/// Fills an NZ mask whose rows hide the columns after their `positions`. Rows that pad it to 16 are zeros.
fn write_mask(mask: &mut [u8], positions: &[usize]) {
    // Sixteen visible columns and sixteen hidden ones: each row of a strip is a window into them.
    let mut edge = [0; 64];
    edge[32..].as_chunks_mut().0.fill(f16::NEG_INFINITY.to_le_bytes());
    for (strip, rows) in mask.as_chunks_mut::<32>().0.chunks_mut(positions.len().next_multiple_of(16)).enumerate() {
        for (row, position) in rows.iter_mut().zip(positions) {
            let visible = (position + 1).saturating_sub(16 * strip).min(16);
            row.copy_from_slice(&edge[32 - 2 * visible..][..32]);
        }
        rows[positions.len()..].fill([0; 32]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_row_shows_the_columns_up_to_its_position() {
        let positions = [0, 15, 16, 40, 47];
        let mut mask = vec![0xaa; 16 * 48 * 2];
        write_mask(&mut mask, &positions);
        for (row, column) in (0..16).flat_map(|row| (0..48).map(move |column| (row, column))) {
            let found = f16::from_le_bytes(mask.as_chunks().0[(column / 16 * 16 + row) * 16 + column % 16]);
            let hidden = positions.get(row).is_some_and(|&position| column > position);
            assert_eq!(found, if hidden { f16::NEG_INFINITY } else { f16::ZERO }, "row {row}, column {column}");
        }
    }
}
