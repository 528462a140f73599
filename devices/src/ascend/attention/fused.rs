//! Attention on A2, A3 and 950: one paged operator for prefill, decode and mixed batches.
//!
//! It takes the lengths from the host, so a capture freezes them. A captured call therefore stands behind an event, and
//! every step replaces the call with one that has the new lengths and then records the event.

use std::ops::Range;
use std::rc::Rc;

use super::{Attend, Attention, Captured, Site, Version};
use crate::ascend::Shared;
use crate::ascend::batch::{Batch, Lengths};
use crate::ascend::cann::operators::*;
use crate::ascend::cann::{
    Api, DataType, Descriptors, Event, Handle, List, Pinned, Prepared, Queue, Stream, Tensor, Workspace,
};
use crate::ascend::inputs::Vector;
use crate::ascend::weights::{Constant, Uploader};
use crate::{Result, Step, StoreId};

/// The side of the causal mask, whatever the length of the context.
const MASK_SIDE: usize = 2048;
/// The sparse mode in which every query sees every key.
const UNMASKED: i64 = 0;
/// The sparse mode that aligns the causal mask at the bottom right.
const CAUSAL_FROM_THE_END: i64 = 3;

/// The operators' constants, and the current step's calls.
pub struct Fused {
    api: &'static Api,
    version: Version,
    mask: Constant,
    /// Calls with one row for each sequence are given the mask too, although it hides nothing from them.
    masks_decodes: bool,
    /// The first phase rewrites only those of keys and values that are packed into i32.
    descriptors: Rc<Descriptors>,
    /// The calls of each layer.
    parts: Vec<Part>,
}

struct Part {
    rows: Range<usize>,
    sequences: Range<usize>,
    lengths: Lengths,
}

/// A call but for its lengths.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub q: Tensor,
    pub cache: [Tensor; 2],
    pub tables: Tensor,
    pub out: Tensor,
    /// Where each head's log-sum-exp goes, if it is wanted.
    pub totals: Option<Tensor>,
}

/// A captured call.
pub struct Update {
    call: Call,
    group: Handle,
    gate: Event,
    workspace: Workspace,
}

impl Fused {
    /// Uploads the mask.
    pub fn new(shared: &Shared, version: Version, uploader: &mut Uploader) -> Result<Self> {
        let mut hidden = vec![0; MASK_SIDE * MASK_SIDE];
        for (row, columns) in hidden.chunks_mut(MASK_SIDE).enumerate() {
            columns[row + 1..].fill(1);
        }
        Ok(Self {
            api: &shared.install.api,
            version,
            mask: uploader.constant(DataType::I8, &[MASK_SIDE; 2], &hidden, "the attention mask")?,
            masks_decodes: shared.options.decode_mask,
            descriptors: Rc::default(),
            parts: Vec::new(),
        })
    }

    /// Writes each row's key and value to its slot.
    pub(super) fn scatter(
        queue: &mut Queue,
        cache: [Tensor; 2],
        [key, value]: [Tensor; 2],
        slots: Tensor,
    ) -> Result<()> {
        let by_head = |cache: Tensor| cache.reshaped(&[cache.size(0), cache.size(1), key.size(1), key.size(2)]);
        let [key_cache_ref, value_cache_ref] = cache.map(by_head);
        queue.launch(ScatterPaKvCache {
            key,
            key_cache_ref,
            slot_mapping: slots,
            value,
            value_cache_ref,
            cache_mode: c"Norm",
            scatter_mode: c"None",
            strides: Some([1, 1].into()),
            offsets: Some([0, 0].into()),
            ..Default::default()
        })
    }

    /// Queues a call with the lengths of the step that has begun, or captures it with those of `batch`.
    pub(super) fn launch(
        &self,
        queue: &mut Queue,
        call: Call,
        batch: &Batch,
        captured: Option<&mut Captured>,
    ) -> Result<()> {
        let Call { q, out, .. } = call;
        let Some(captured) = captured else {
            for Part { rows, sequences, lengths } in &self.parts {
                let [q, out] = [q, out].map(|tensor| tensor.narrowed(0, rows.clone()));
                let tables = call.tables.narrowed(0, sequences.clone());
                let totals = call.totals.map(|totals| totals.narrowed(0, rows.clone()));
                let prepared = self.prepare(Call { q, out, tables, totals, ..call }, lengths, false)?;
                let workspace = queue.workspace(prepared.workspace_bytes())?;
                prepared.run(workspace, &queue.stream)?;
            }
            return Ok(());
        };

        self.descriptors.sweep();
        let lengths = batch.lengths(0..batch.sequences());
        let is_alike = |other: &&Update| other.call.q.dims == q.dims && other.call.cache[0].dims == call.cache[0].dims;
        let bytes = match captured.updates.iter().find(is_alike) {
            Some(earlier) => earlier.workspace.bytes,
            None => self.prepare(call, &lengths, true)?.workspace_bytes(),
        };
        let workspace = queue.workspace(bytes)?;
        let stream = &queue.stream;
        let gate = Event::external(stream.context())?;
        let prepared = self.prepare(call, &lengths, false)?;
        stream.wait(&gate)?;
        stream.reset(&gate)?;
        let group = stream.capture_group(|| prepared.run(workspace, stream))?;
        captured.updates.push(Update { call, group, gate, workspace });
        Ok(())
    }

    /// Runs the first phase, or with `any_lengths` the one that only sizes the workspace.
    fn prepare(&self, call: Call, lengths: &Lengths, any_lengths: bool) -> Result<Prepared> {
        let Call { q, cache: [key, value], tables, out, totals } = call;
        // The fast decode kernel is chosen only without a mask.
        let is_masked = self.masks_decodes || q.size(0) > lengths.contexts.len();
        // All versions take these arguments, under the same names.
        macro_rules! prepare {
            ($operator:ident) => {{
                let operator = $operator {
                    query: q,
                    key: List(key),
                    value: List(value),
                    atten_mask: is_masked.then_some(self.mask.tensor),
                    actual_seq_lengths: Some(lengths.query_ends.clone()),
                    actual_seq_lengths_kv: Some(lengths.contexts.clone()),
                    block_table: Some(tables),
                    num_heads: q.dims[1],
                    scale_value: (q.dims[2] as f64).sqrt().recip(),
                    pre_tokens: i32::MAX.into(),
                    next_tokens: i32::MAX.into(),
                    input_layout: c"TND",
                    num_key_value_heads: key.dims[2] / q.dims[2],
                    sparse_mode: if is_masked { CAUSAL_FROM_THE_END } else { UNMASKED },
                    block_size: key.dims[1],
                    attention_out: out,
                    softmax_lse_flag: totals.is_some(),
                    softmax_lse: totals,
                    ..Default::default()
                };
                if any_lengths {
                    operator.for_any_lengths(self.api)
                } else {
                    Prepared::reusing(self.api, &operator, &self.descriptors)
                }
            }};
        }
        match self.version {
            Version::V3 => prepare!(FusedInferAttentionScoreV3),
            Version::V4 => prepare!(FusedInferAttentionScoreV4),
            Version::V5 => prepare!(FusedInferAttentionScoreV5),
        }
    }
}

impl Attention for Fused {
    unsafe fn begin(&mut self, _: &Step, batch: &Batch, _: &mut Pinned, _: &Stream) -> Result<()> {
        // The 950 has a kernel for decodes and one for prefills, and a call takes only one of them.
        let is_split = self.version == Version::V5;
        let decodes = if is_split { batch.queries.iter().take_while(|&&rows| rows == 1).count() } else { 0 };
        let earlier = std::mem::take(&mut self.parts);
        for (rows, sequences) in [(0..decodes, 0..decodes), (decodes..batch.shape.rows, decodes..batch.sequences())] {
            if rows.is_empty() {
                continue;
            }
            let mut lengths = batch.lengths(sequences.clone());
            // The same array has the same descriptor.
            if let Some(same) = earlier.iter().find(|part| part.lengths.query_ends == lengths.query_ends) {
                lengths.query_ends = same.lengths.query_ends.clone();
            }
            self.parts.push(Part { rows, sequences, lengths });
        }
        drop(earlier);
        self.descriptors.sweep();
        Ok(())
    }

    fn write(&mut self, site: Site, k: Tensor, v: Tensor, store: StoreId) -> Result<()> {
        Self::scatter(site.queue, site.cache.store(store), [k, v], site.inputs.vector(Vector::Slots, k.size(0)))
    }

    fn attend(&mut self, site: Site, Attend { q, out, store }: Attend) -> Result<()> {
        let Site { queue, cache, inputs, batch, captured } = site;
        let call = Call { q, cache: cache.store(store), tables: inputs.tables(batch), out, totals: None };
        self.launch(queue, call, batch, captured)
    }

    unsafe fn update(&self, updates: &[Update], stream: &Stream) -> Result<()> {
        // A decode step has no other part.
        let lengths = &self.parts[0].lengths;
        let mut outcome = Ok(());
        for update in updates {
            outcome = outcome.and_then(|()| {
                let prepared = self.prepare(update.call, lengths, false)?;
                // SAFETY: the caller's promise.
                unsafe { stream.update_group(update.group, || prepared.run(update.workspace, stream)) }
            });
            // Even after a failure, or the replay and the other ranks would wait for ever.
            outcome = outcome.and(stream.record(&update.gate));
        }
        outcome
    }
}
