//! Attention on A2, A3 and 950: one paged operator for prefill, decode and mixed batches.
//!
//! It takes the lengths from the host, so a capture freezes them. A captured call therefore stands behind an event, and
//! every step replaces the call with one that has the new lengths and then records the event.

use std::ops::Range;

use super::{Attend, Attention, Site};
use crate::ascend::batch::{Batch, Lengths};
use crate::ascend::cann::operators::{FusedInferAttentionScoreV3, FusedInferAttentionScoreV5, ScatterPaKvCache};
use crate::ascend::cann::{Api, DataType, Event, Handle, List, Pinned, Prepared, Stream, Tensor, Workspace};
use crate::ascend::family::AttentionKind;
use crate::ascend::inputs::Vector;
use crate::ascend::model::Model;
use crate::ascend::weights::{Constant, Uploader};
use crate::{Result, StoreId};

/// The side of the causal mask, whatever the length of the context.
const MASK_SIDE: usize = 2048;
/// The sparse mode that aligns the causal mask at the bottom right.
const CAUSAL_FROM_THE_END: i64 = 3;

/// The operators' constants, and the current step's calls.
pub struct Fused {
    v5: bool,
    mask: Constant,
    /// The rows, the sequences and the lengths of each call of a layer.
    parts: Vec<(Range<usize>, Range<usize>, Lengths)>,
}

/// A call but for its lengths.
#[derive(Clone, Copy)]
struct Call {
    v5: bool,
    q: Tensor,
    cache: [Tensor; 2],
    tables: Tensor,
    mask: Tensor,
    out: Tensor,
}

/// Both versions take these arguments, under the same names.
macro_rules! arguments {
    ($operator:ident, $call:expr, $lengths:expr) => {
        $operator {
            query: $call.q,
            key: List($call.cache[0]),
            value: List($call.cache[1]),
            atten_mask: Some($call.mask),
            actual_seq_lengths: Some($lengths.query_ends.clone()),
            actual_seq_lengths_kv: Some($lengths.contexts.clone()),
            block_table: Some($call.tables),
            num_heads: $call.q.dims[1],
            scale_value: ($call.q.dims[2] as f64).sqrt().recip(),
            pre_tokens: i32::MAX.into(),
            next_tokens: i32::MAX.into(),
            input_layout: c"TND",
            num_key_value_heads: $call.cache[0].dims[2] / $call.q.dims[2],
            sparse_mode: CAUSAL_FROM_THE_END,
            block_size: $call.cache[0].dims[1],
            attention_out: $call.out,
            ..Default::default()
        }
    };
}

impl Call {
    fn prepare(&self, api: &'static Api, lengths: &Lengths) -> Result<Prepared> {
        if self.v5 {
            Prepared::new(api, &arguments!(FusedInferAttentionScoreV5, self, lengths))
        } else {
            Prepared::new(api, &arguments!(FusedInferAttentionScoreV3, self, lengths))
        }
    }

    fn largest_workspace(&self, api: &'static Api, lengths: &Lengths) -> Result<usize> {
        if self.v5 {
            arguments!(FusedInferAttentionScoreV5, self, lengths).largest_workspace(api)
        } else {
            arguments!(FusedInferAttentionScoreV3, self, lengths).largest_workspace(api)
        }
    }
}

/// A captured call.
pub struct Update {
    call: Call,
    group: Handle,
    gate: Event,
    workspace: Workspace,
}

impl Update {
    /// Gives the calls of a replay their lengths and lets it pass them, on a stream outside the graph.
    ///
    /// # Safety
    /// Their graph must be alive. For right results, its previous replay must also have ended.
    pub unsafe fn apply(updates: &[Self], lengths: &Lengths, stream: &Stream) -> Result<()> {
        let mut outcome = Ok(());
        for update in updates {
            outcome = outcome.and_then(|()| {
                let prepared = update.call.prepare(stream.context().api(), lengths)?;
                // SAFETY: the caller's promise.
                unsafe { stream.update_group(update.group, || prepared.run(update.workspace, stream)) }
            });
            // Even after a failure, or the replay and the other ranks would wait for ever.
            outcome = outcome.and(stream.record(&update.gate));
        }
        outcome
    }
}

impl Fused {
    /// Uploads the mask.
    pub fn new(model: &Model, uploader: &mut Uploader) -> Result<Self> {
        let mut hidden = vec![0; MASK_SIDE * MASK_SIDE];
        for (row, columns) in hidden.chunks_mut(MASK_SIDE).enumerate() {
            columns[row + 1..].fill(1);
        }
        let mask = uploader.constant(DataType::I8, &[MASK_SIDE; 2], &hidden, "the attention mask")?;
        Ok(Self { v5: model.family.attention == AttentionKind::FusedV5, mask, parts: Vec::new() })
    }
}

impl Attention for Fused {
    unsafe fn begin(&mut self, batch: &Batch, _: &mut Pinned, _: &Stream) -> Result<()> {
        // The 950 has a kernel for decodes and one for prefills, and a call takes only one of them.
        let decodes = if self.v5 { batch.queries.iter().take_while(|&&rows| rows == 1).count() } else { 0 };
        let parts = [(0..decodes, 0..decodes), (decodes..batch.shape.rows, decodes..batch.sequences())];
        let parts = parts.into_iter().filter(|(rows, _)| !rows.is_empty());
        self.parts = parts.map(|(rows, sequences)| (rows, sequences.clone(), batch.lengths(sequences))).collect();
        Ok(())
    }

    fn write(&mut self, site: Site, key: Tensor, value: Tensor, store: StoreId) -> Result<()> {
        let by_head = |cache: Tensor| cache.reshaped(&[cache.size(0), cache.size(1), key.size(1), key.size(2)]);
        let [key_cache_ref, value_cache_ref] = site.cache.store(store).map(by_head);
        site.queue.launch(ScatterPaKvCache {
            key,
            key_cache_ref,
            slot_mapping: site.inputs.vector(Vector::Slots, key.size(0)),
            value,
            value_cache_ref,
            cache_mode: c"Norm",
            scatter_mode: c"None",
            strides: Some([1, 1].into()),
            offsets: Some([0, 0].into()),
            ..Default::default()
        })
    }

    fn attend(&mut self, site: Site, Attend { q, out, store }: Attend) -> Result<()> {
        let Site { queue, cache, inputs, batch, captured } = site;
        let api = queue.stream.context().api();
        let call = Call {
            v5: self.v5,
            q,
            cache: cache.store(store),
            tables: inputs.tables(batch),
            mask: self.mask.tensor,
            out,
        };
        let Some(captured) = captured else {
            return self.parts.iter().try_for_each(|(rows, sequences, lengths)| {
                let [q, out] = [q, out].map(|tensor| tensor.narrowed(0, rows.clone()));
                let prepared = Call { q, out, tables: call.tables.narrowed(0, sequences.clone()), ..call }
                    .prepare(api, lengths)?;
                let workspace = queue.workspace(prepared.workspace_bytes())?;
                prepared.run(workspace, &queue.stream)
            });
        };

        let lengths = batch.lengths(0..batch.sequences());
        let is_alike = |other: &&Update| other.call.q.dims == q.dims && other.call.cache[0].dims == call.cache[0].dims;
        let bytes = match captured.updates.iter().find(is_alike) {
            Some(earlier) => earlier.workspace.bytes,
            None => call.largest_workspace(api, &lengths)?,
        };
        let workspace = queue.workspace(bytes)?;
        let stream = &queue.stream;
        let gate = Event::external(stream.context())?;
        let prepared = call.prepare(api, &lengths)?;
        stream.wait(&gate)?;
        stream.reset(&gate)?;
        let group = stream.capture_group(|| prepared.run(workspace, stream))?;
        captured.updates.push(Update { call, group, gate, workspace });
        Ok(())
    }
}
