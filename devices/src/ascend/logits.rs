//! Brings the logits to the samplers. The device ranks every row, so that most rows move a few hundred bytes to the
//! host and not the whole vocabulary.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use super::PATIENCE;
use super::cann::operators::Topk;
use super::cann::{Context, DataType, Pinned, Queue, Stream, Tensor};
use super::model::Model;
use super::weights::{Constant, widen};
use crate::sampling::{Logits, SampleError, Samplers, StepMasks};
use crate::{Answer, DType, Result, Span, SpanOutput, Step, TokenId};

/// The candidates that are found for a row. A graph fixes the number, and this serves a top-k of up to 28; Qwen3's
/// recommended one is 20.
const CANDIDATES: usize = 64;
/// Whole rows that are worth a thread of their own.
const ROWS_PER_THREAD: usize = 8;
const MOST_THREADS: usize = 8;

/// The device's side: each output's largest logits and their tokens.
pub struct Ranking {
    values: Constant,
    tokens: Constant,
    vocabulary: usize,
    dtype: DType,
}

/// The host's side, for one step.
pub struct Fetched {
    values: Pinned,
    tokens: Pinned,
    /// Laid out as `logits`, but only the rows that are needed whole are filled in.
    rows: Pinned,
    /// On the device.
    logits: Tensor,
    /// For each span.
    wants: Vec<Want>,
    candidates: usize,
    vocabulary: usize,
    dtype: DType,
}

/// What one span's sampler is given.
struct Want {
    /// Its part of the logits.
    rows: Range<usize>,
    /// Whole rows, and not their candidates.
    whole: bool,
}

impl Ranking {
    /// Allocates for the largest step.
    pub fn new(context: &Arc<Context>, model: &Model, vocabulary: usize) -> Result<Self> {
        let dims = [model.program.max_extent.outputs, CANDIDATES.min(vocabulary)];
        let [values, tokens] =
            [model.float(), DataType::I64].map(|dtype| Constant::new(context, dtype, &dims, "the logits"));
        Ok(Self { values: values?, tokens: tokens?, vocabulary, dtype: model.dtype })
    }

    /// Host memory for a step's candidates.
    pub fn host_side(&self, context: &Arc<Context>) -> Result<Fetched> {
        Ok(Fetched {
            values: Pinned::new(context, self.values.tensor.bytes())?,
            tokens: Pinned::new(context, self.tokens.tensor.bytes())?,
            rows: Pinned::new(context, 0)?,
            logits: Tensor::default(),
            wants: Vec::new(),
            candidates: self.values.tensor.size(1),
            vocabulary: self.vocabulary,
            dtype: self.dtype,
        })
    }

    /// Queues the search for the candidates of every row.
    pub fn find_candidates(&self, queue: &mut Queue, logits: Tensor) -> Result<()> {
        if logits.elements() == 0 {
            return Ok(());
        }
        let [values_out, indices_out] =
            [&self.values, &self.tokens].map(|all| all.tensor.narrowed(0, 0..logits.size(0)));
        let this = logits.narrowed(1, 0..self.vocabulary);
        let k = values_out.dims[1];
        queue.recycle();
        queue.launch(Topk { this, k, dim: -1, largest: true, sorted: true, values_out, indices_out })
    }

    /// Queues the copies that [`Fetched::plan`] found necessary, after the ranking.
    ///
    /// # Safety
    /// `host` must be left alone until the stream has passed them.
    pub unsafe fn fetch(&self, stream: &Stream, host: &mut Fetched) -> Result<()> {
        if host.wants_candidates() {
            for (device, pinned) in [(&self.values, &mut host.values), (&self.tokens, &mut host.tokens)] {
                let used = device.tensor.narrowed(0, 0..host.logits.size(0));
                // SAFETY: the caller's promise.
                unsafe { stream.download(used.address, &mut pinned.bytes_mut()[..used.bytes()]) }?;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { host.fetch_whole_rows(stream) }
    }
}

impl Fetched {
    /// Asks the step's samplers what they need of `logits`.
    pub fn plan(&mut self, step: &Step, logits: Tensor) {
        let mut end = 0;
        let wants = step.spans.iter().map(|span| {
            end += span.outputs;
            let whole = span.outputs == 0 || span.sampling.candidates().is_none_or(|wanted| wanted > self.candidates);
            Want { rows: end - span.outputs..end, whole }
        });
        self.wants = wants.collect();
        self.logits = logits;
    }

    /// Whether the step needs the ranking.
    pub fn wants_candidates(&self) -> bool {
        self.wants.iter().any(|want| !want.whole)
    }

    /// # Safety
    /// `self` must be left alone until the stream has passed the copies.
    unsafe fn fetch_whole_rows(&mut self, stream: &Stream) -> Result<()> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        let row_bytes = 2 * self.logits.size(1);
        for want in self.wants.iter().filter(|want| want.whole && !want.rows.is_empty()) {
            let bytes = want.rows.start * row_bytes / 64 * 64..want.rows.end * row_bytes;
            match runs.last_mut() {
                Some(run) if run.end >= bytes.start => run.end = bytes.end,
                _ => runs.push(bytes),
            }
        }
        self.rows.reserve(runs.last().map_or(0, |run| run.end))?;
        // SAFETY: the caller's promise.
        runs.into_iter().try_for_each(|run| unsafe {
            stream.download(self.logits.address + run.start, &mut self.rows.bytes_mut()[run])
        })
    }

    /// Fetches whole rows after all where equal logits run past the last candidate. They are still on the device, since
    /// no step is launched before this one has been sampled. After an error the device must be abandoned.
    pub fn settle_ties(&mut self, step: &Step, stream: &Stream) -> Result<()> {
        let short = |(span, want): &(&Span, &Want)| {
            !want.whole && want.rows.clone().any(|row| !span.sampling.suffices(&self.top(row)))
        };
        let tied: Vec<_> =
            zip(&step.spans, &self.wants).enumerate().filter(|(_, pair)| short(pair)).map(|(index, _)| index).collect();
        if tied.is_empty() {
            return Ok(());
        }
        for index in tied {
            self.wants[index].whole = true;
        }
        // SAFETY: the stream is finished before anything else happens.
        unsafe { self.fetch_whole_rows(stream) }?;
        stream.finish(PATIENCE)
    }

    /// Samples every span, once the copies have arrived.
    pub fn sample(&self, step: &Step, samplers: &Samplers, masks: &StepMasks) -> Vec<SpanOutput> {
        let whole_rows: usize = self.wants.iter().filter(|want| want.whole).map(|want| want.rows.len()).sum();
        let share = step.spans.len().div_ceil((whole_rows / ROWS_PER_THREAD).clamp(1, MOST_THREADS)).max(1);
        let shares = super::in_parallel((0..step.spans.len()).step_by(share), |first| {
            let indices = first..step.spans.len().min(first + share);
            indices.map(|index| self.sample_span(step, index, samplers, masks)).collect::<Vec<_>>()
        });
        shares.into_iter().flatten().collect()
    }

    fn sample_span(&self, step: &Step, index: usize, samplers: &Samplers, masks: &StepMasks) -> SpanOutput {
        let want = &self.wants[index];
        if want.whole {
            let bytes = |row| &self.rows.bytes()[2 * row * self.logits.size(1)..][..2 * self.vocabulary];
            let mut rows: Vec<Vec<f32>> =
                want.rows.clone().map(|row| widen(bytes(row), self.dtype).collect()).collect();
            self.check_finite(rows.iter().flatten().copied())?;
            return samplers
                .sample(step, index, masks, rows.iter_mut().map(|row| Logits::Full(row)))
                .map(Answer::Sampled);
        }
        let rows: Vec<_> = want.rows.clone().map(|row| self.top(row)).collect();
        self.check_finite(rows.iter().flatten().map(|candidate| candidate.1))?;
        samplers.sample(step, index, masks, rows.iter().map(|top| Logits::Top(top))).map(Answer::Sampled)
    }

    /// Equal logits are common in 16 bits and the device may order them as it likes, so the lower token is put first.
    fn top(&self, row: usize) -> Vec<(TokenId, f32)> {
        let tokens = self.tokens.bytes().as_chunks().0[row * self.candidates..][..self.candidates].iter();
        let values = widen(&self.values.bytes()[2 * row * self.candidates..], self.dtype);
        let mut top: Vec<_> = tokens.map(|&token| i64::from_le_bytes(token) as TokenId).zip(values).collect();
        for equals in top.chunk_by_mut(|a, b| a.1 == b.1) {
            equals.sort_unstable_by_key(|candidate| candidate.0);
        }
        top
    }

    fn check_finite(&self, logits: impl Iterator<Item = f32>) -> Result<(), SampleError> {
        if logits.fold(true, |finite, logit| finite & logit.is_finite()) {
            return Ok(());
        }
        let cause = match self.dtype {
            DType::F16 => "the activations overflowed float16, and need a device with bfloat16",
            _ => "the checkpoint may be damaged",
        };
        Err(SampleError::Fault(format!("the logits are not finite: {cause}")))
    }
}
