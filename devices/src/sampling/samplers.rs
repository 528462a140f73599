//! The sampling state of the sequences that run. It belongs to the device that samples, and only steps change it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Logits, Need, Recipe, SampleError, Sampled, Sampler, StepMasks};
use crate::drafting::NO_TOKEN;
use crate::{Answer, Span, SpanOutput, Step, TokenId};

/// A device's samplers, by [`SamplerId`](crate::SamplerId).
///
/// Nobody ever waits for one of the locks. They only let the device's workers sample different spans at once.
#[derive(Default)]
pub struct Samplers(Vec<Mutex<Sampler>>);

impl Samplers {
    /// Starts the samplers for which `step` brings a history. The step before must have been sampled.
    pub fn begin(&mut self, step: &Step) {
        for sampling in step.spans.iter().map(|span| &span.sampling) {
            let Some(history) = &sampling.history else { continue };
            let index = sampling.sampler.index();
            if index >= self.0.len() {
                self.0.resize_with(index + 1, || Mutex::new(Sampler::new(history.clone())));
            }
            self.0[index] = Mutex::new(Sampler::new(history.clone()));
        }
    }

    /// Every row's token, with the pending ones filled in.
    pub fn tokens(&self, step: &Step) -> Vec<TokenId> {
        let mut tokens = step.tokens.clone();
        for span in step.spans.iter().filter(|span| span.pending) {
            // After a failure or a late mask there is none. Any token will do, since the row then gives no result.
            tokens[span.rows.start] = self.of(span).tokens().get(span.position).unwrap_or(0);
        }
        tokens
    }

    /// Once `step` has been sampled, the token after each of its rows. A row that was refuted or gave no token has
    /// [`NO_TOKEN`].
    pub fn following(&self, step: &Step) -> Vec<TokenId> {
        let mut following = Vec::with_capacity(step.tokens.len());
        for span in &step.spans {
            let sampler = self.of(span);
            following.extend((span.position..span.end()).map(|at| sampler.tokens().get(at + 1).unwrap_or(NO_TOKEN)));
        }
        following
    }

    /// What [`Self::sample`] needs from each output row of the span at `index`, as far as they can give a result.
    pub fn needs(&self, step: &Step, index: usize, masks: &StepMasks, vocabulary: usize) -> Vec<Need> {
        let span = &step.spans[index];
        let mut sampler = self.of(span);
        let known = sampler.tokens().end();
        let mut needs = Vec::with_capacity(span.outputs);
        if known <= span.position {
            return needs;
        }
        for row in span.output_rows() {
            let position = span.position + (row - span.rows.start) + 1;
            let Some(drafted) = position.checked_sub(known) else {
                needs.push(Need::Score);
                continue;
            };
            let mask = masks.of(index).get(drafted).filter(|_| span.sampling.masked);
            if span.sampling.masked && mask.is_none() {
                // It will only be asked whether the logits are finite.
                needs.push(Need::Draw(Recipe::GREEDY));
                break;
            }
            let drafts = &step.tokens[row + 1 - drafted..row + 1];
            needs.push(sampler.need(&span.sampling.params, drafts, mask, vocabulary));
        }
        needs
    }

    /// Samples from the output rows of the span at `index`, given in order. It stops after a token that refutes the
    /// next row's draft, and before a row that lacks its mask.
    pub fn sample<'a>(
        &self,
        step: &Step,
        index: usize,
        masks: &StepMasks,
        logits: impl IntoIterator<Item = Logits<'a>>,
    ) -> Result<Vec<Sampled>, SampleError> {
        let span = &step.spans[index];
        let mut sampler = self.of(span);
        let mut results = Vec::with_capacity(span.outputs);
        let known = sampler.tokens().end();
        if known <= span.position {
            return Ok(results);
        }
        let mut masks = masks.of(index).iter();
        for (row, logits) in span.output_rows().zip(logits) {
            let position = span.position + (row - span.rows.start) + 1;
            let needs_mask = span.sampling.masked && position >= sampler.tokens().end();
            let mask = if needs_mask { masks.next() } else { None };
            if needs_mask && mask.is_none() {
                // The rows before this one are kept, and these logits are the only sign that they are sound.
                logits.check_finite()?;
                break;
            }
            let sampled = match sampler.sample(&span.sampling.params, position, logits, mask) {
                // The tokens before it count, and may end the sequence. If not, the row fails again in the next step.
                Err(SampleError::NothingAllowed) if position > known => break,
                outcome => outcome?,
            };
            let refuted = row + 1 < span.rows.end && step.tokens[row + 1] != sampled.token;
            results.push(sampled);
            if refuted {
                break;
            }
        }
        Ok(results)
    }

    /// Samples every span in turn, from one whole row of logits for each of the step's outputs.
    pub fn sample_all<'a>(
        &self,
        step: &Step,
        masks: &StepMasks,
        rows: impl IntoIterator<Item = &'a mut [f32]>,
    ) -> Vec<SpanOutput> {
        let mut rows = rows.into_iter().map(Logits::Full);
        let sample = |(index, span): (usize, &Span)| {
            let own: Vec<_> = rows.by_ref().take(span.outputs).collect();
            self.sample(step, index, masks, own).map(Answer::Sampled)
        };
        step.spans.iter().enumerate().map(sample).collect()
    }

    fn of(&self, span: &Span) -> MutexGuard<'_, Sampler> {
        self.0[span.sampling.sampler.index()].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
