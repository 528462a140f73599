//! From a step's logits to its tokens, on the device wherever that can be done.
//!
//! The host's [`Samplers`] remain the only owner of what is remembered about a sequence. While a step's layers run,
//! they write a [`Recipe`](crate::sampling::Recipe) for each row. The device follows it, leaves the token where the
//! next step finds it, and sends a few numbers back. A row that the device cannot serve is copied whole, and the next
//! step then waits until the host has uploaded its token.
//!
//! Which way a row goes depends only on its own sequence, never on the other rows of the step.

mod drawer;
mod layout;
mod stages;
mod whole;

use std::sync::{Arc, Weak};

use self::drawer::{Draw, Drawer, Drawn};
use self::stages::{Ranking, Stages};
use self::whole::WholeRows;
use super::Shared;
use super::cann::{Event, Pinned, Queue, Tensor};
use super::inputs::{Inputs, Source, Vector};
use super::model::Model;
use super::watcher::{Slot, Waiter};
use super::weights::Uploader;
use crate::sampling::{Logits, Logprobs, Need, Params, SampleError, Sampled, Samplers, StepMasks};
use crate::{Answer, DType, Plan, Program, Result, SpanOutput, Step};

/// Whole rows that are worth a thread of their own.
const ROWS_PER_THREAD: usize = 8;
const MOST_THREADS: usize = 8;

/// All that the rank which samples needs for it.
pub struct Sampling {
    /// None if the host samples every row.
    drawer: Option<Drawer>,
    whole: WholeRows,
    samplers: Samplers,
    /// The sequences that have had more ties than candidates, and whose rows are therefore sorted whole. They are known
    /// by their parameters, which they keep through a preemption.
    tied: Vec<Weak<Params>>,
    /// The sampled tokens on the device and on their way there, if it keeps them: see [`Stages::places`].
    latest: Option<(Tensor, Pinned)>,
    /// Where those of the output rows begin among them.
    first_drawn: usize,
    vocabulary: usize,
    dtype: DType,
    fetched: Event,
    queue: Queue,
}

/// Who does what for the rows of one step.
#[derive(Default)]
struct Division {
    /// Those of one ranking stand together.
    draws: Vec<Draw>,
    /// For each span, the rows that can give a result.
    spans: Vec<Vec<Row>>,
    /// Some token is the host's to choose.
    host_chooses: bool,
}

struct Row {
    /// Its place among the step's logits.
    index: usize,
    /// The host needs all of its logits.
    whole: bool,
}

impl Sampling {
    /// About how much device memory it takes.
    pub fn bytes(shared: &Shared, model: &Model) -> usize {
        if shared.samples { Self::bytes_for(&model.program) } else { 0 }
    }

    /// The same on any device that samples.
    pub fn bytes_for(program: &Program) -> usize {
        let logits = program.plans.iter().find_map(Plan::logits);
        logits.map_or(0, |logits| Stages::bytes(logits.vocabulary, program.max_extent.outputs))
    }

    /// Allocates for the model's [`logits`](Model::logits).
    pub fn new(
        shared: &Shared,
        model: &Model,
        inputs: &Inputs,
        (logits, vocabulary): (Tensor, usize),
        uploader: &mut Uploader,
    ) -> Result<Self> {
        let context = &uploader.context();
        let mut queue = Queue::new(context)?;
        let latest = model.keeps_tokens().then(|| inputs.vector(Vector::Latest, Stages::places(model)));
        let stages = shared.samples.then(|| Stages::new(model, logits, vocabulary, latest, uploader)).transpose()?;
        Ok(Self {
            drawer: stages.map(|stages| Drawer::new(stages, model.family, &mut queue)).transpose()?,
            whole: WholeRows::new(context, logits.size(1), vocabulary, model.dtype)?,
            samplers: Samplers::default(),
            tied: Vec::new(),
            latest: latest.map(|latest| Pinned::new(context, latest.bytes()).map(|host| (latest, host))).transpose()?,
            first_drawn: inputs.place(Source::Drawn(0)),
            vocabulary,
            dtype: model.dtype,
            fetched: Event::new(context)?,
            queue,
        })
    }

    /// Captures the device's work for steps that leave their logits there.
    pub fn record(&mut self, logits: Tensor) {
        if let Some(drawer) = &mut self.drawer {
            drawer.record(logits.address, &mut self.queue);
        }
    }

    /// Samples a step, and lets the next one start as soon as it can. After an error the device must be abandoned.
    pub fn sample(
        &mut self,
        step: &Step,
        logits: Tensor,
        masks: &StepMasks,
        slot: &Slot,
        waiter: &Waiter,
    ) -> Result<Vec<SpanOutput>> {
        self.samplers.begin(step);
        let division = self.divide(step, masks);
        self.queue.stream.wait(&slot.computed)?;
        if let Some(drawer) = &mut self.drawer {
            // SAFETY: nothing else is done with the drawer before the wait below.
            unsafe { drawer.queue(&division.draws, logits.address, &mut self.queue) }?;
        }
        let stream = &self.queue.stream;
        let whole = division.spans.iter().flatten().filter(|row| row.whole).map(|row| row.index);
        // SAFETY: nothing else is done with the rows before the wait below.
        unsafe { self.whole.fetch(logits, whole, stream) }?;
        if let Some(sampled) = slot.sampled.as_ref().filter(|_| !division.host_chooses) {
            stream.record(sampled)?;
        }
        stream.record(&self.fetched)?;
        waiter.wait(&self.fetched)?;

        let outputs = self.settle(step, masks, &division);
        if division.host_chooses {
            self.upload_latest(step, &outputs, slot.sampled.as_ref(), waiter)?;
        }
        Ok(outputs)
    }

    fn divide(&mut self, step: &Step, masks: &StepMasks) -> Division {
        self.tied.retain(|params| params.strong_count() > 0);
        let mut division = Division::default();
        let mut first_row = 0;
        for (span_index, span) in step.spans.iter().enumerate() {
            let params = &span.sampling.params;
            let is_tied = self.tied.iter().any(|tied| tied.as_ptr() == Arc::as_ptr(params));
            let needs = match self.drawer {
                Some(_) => self.samplers.needs(step, span_index, masks, self.vocabulary),
                None => (0..span.outputs).map(|_| Need::Row).collect(),
            };
            let mut rows = Vec::with_capacity(needs.len());
            for (index, need) in (first_row..).zip(needs) {
                let whole = match need {
                    Need::Draw(recipe) if self.drawer.as_ref().is_some_and(|drawer| drawer.follows(&recipe)) => {
                        let ranking = if is_tied { Ranking::Whole } else { Ranking::of(&recipe) };
                        let alternatives = params.logprobs.filter(|&alternatives| Drawer::lists(alternatives));
                        let places = [span.sampling.sampler.index(), self.first_drawn + index];
                        division.draws.push(Draw { row: index, places, recipe, ranking, alternatives });
                        alternatives != params.logprobs
                    }
                    Need::Draw(_) | Need::Row => {
                        division.host_chooses = true;
                        true
                    }
                    Need::Score => true,
                };
                rows.push(Row { index, whole });
            }
            division.spans.push(rows);
            first_row += span.outputs;
        }
        division.draws.sort_by_key(|draw| draw.ranking == Ranking::Whole);
        division
    }

    /// Takes every span's results to its sampler, once the copies have arrived.
    fn settle(&mut self, step: &Step, masks: &StepMasks, division: &Division) -> Vec<SpanOutput> {
        let drawn = self.drawer.as_ref().map(|drawer| drawer.read(&division.draws)).unwrap_or_default();
        let mut by_row = vec![None; step.outputs()];
        for (draw, drawn) in division.draws.iter().zip(&drawn) {
            by_row[draw.row] = Some(drawn);
        }

        let whole_rows = division.spans.iter().flatten().filter(|row| row.whole).count();
        let share = step.spans.len().div_ceil((whole_rows / ROWS_PER_THREAD).clamp(1, MOST_THREADS)).max(1);
        let shares = super::in_parallel((0..step.spans.len()).step_by(share), |first| {
            let spans = first..step.spans.len().min(first + share);
            spans.map(|span| self.settle_span(step, span, masks, &division.spans[span], &by_row)).collect::<Vec<_>>()
        });

        let mut outputs = Vec::with_capacity(step.spans.len());
        for (span, (output, is_tied)) in step.spans.iter().zip(shares.into_iter().flatten()) {
            if is_tied {
                self.tied.push(Arc::downgrade(&span.sampling.params));
            }
            outputs.push(output);
        }
        outputs
    }

    /// Also says whether it stopped at a row with too many ties. That row gives no token, and is computed again.
    fn settle_span(
        &self,
        step: &Step,
        span: usize,
        masks: &StepMasks,
        rows: &[Row],
        drawn: &[Option<&Drawn>],
    ) -> (SpanOutput, bool) {
        let alternatives = step.spans[span].sampling.params.logprobs;
        let mut whole: Vec<_> = rows.iter().map(|row| row.whole.then(|| self.whole.row(row.index))).collect();
        let mut is_tied = false;
        let logits = rows.iter().zip(&mut whole).map_while(|(row, whole)| {
            let outcome = match (drawn[row.index], whole) {
                (Some(&Drawn::Token(token, _)), Some(raw)) => Logprobs::of(raw, token, alternatives.unwrap_or(0))
                    .map(|logprobs| Sampled { token, logprobs: Some(Box::new(logprobs)) }),
                (Some(Drawn::Token(token, logprobs)), None) => {
                    Ok(Sampled { token: *token, logprobs: logprobs.clone().map(Box::new) })
                }
                (Some(Drawn::NothingAllowed), _) => Err(SampleError::NothingAllowed),
                (Some(Drawn::TooManyTies), _) => {
                    is_tied = true;
                    return None;
                }
                (None, Some(raw)) if is_finite(raw) => return Some(Logits::Full(raw)),
                (Some(Drawn::NotFinite) | None, _) => Err(self.not_finite()),
            };
            Some(Logits::Drawn(outcome))
        });
        let output = self.samplers.sample(step, span, masks, logits).map(Answer::Sampled);
        (output, is_tied)
    }

    fn not_finite(&self) -> SampleError {
        let cause = match self.dtype {
            DType::F16 => "the activations overflowed float16, and need a device with bfloat16",
            _ => "the checkpoint may be damaged",
        };
        SampleError::Fault(format!("the logits are not finite: {cause}"))
    }

    /// Gives the device the tokens of a step in which the host chose some, and lets the next step start.
    fn upload_latest(
        &mut self,
        step: &Step,
        outputs: &[SpanOutput],
        sampled: Option<&Event>,
        waiter: &Waiter,
    ) -> Result<()> {
        let Some((latest, host)) = &mut self.latest else { return Ok(()) };
        let tokens = host.bytes_mut().as_chunks_mut().0;
        let mut first_row = self.first_drawn;
        for (span, output) in step.spans.iter().zip(outputs) {
            for (row, result) in (first_row..).zip(output.iter().flat_map(Answer::sampled)) {
                tokens[span.sampling.sampler.index()] = result.token.to_le_bytes();
                if let Some(drawn) = tokens.get_mut(row) {
                    *drawn = result.token.to_le_bytes();
                }
            }
            first_row += span.outputs;
        }
        let stream = &self.queue.stream;
        // SAFETY: the wait below comes before any other use.
        unsafe { stream.upload(host.bytes(), latest.address) }?;
        if let Some(sampled) = sampled {
            stream.record(sampled)?;
        }
        stream.record(&self.fetched)?;
        waiter.wait(&self.fetched)
    }
}

/// Without an early exit, which would keep the loop from being vectorised.
fn is_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
}
