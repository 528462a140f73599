//! The host's side of one step's drafts: the memory that the drafter's passes are loaded from, and what the watcher
//! learns and tells of their guesses.

use std::sync::Arc;

use super::cann::{Context, Event, Pinned, Stream, Tensor};
use super::inputs::{Inputs, Source};
use super::watcher::Waiter;
use crate::{Answer, Guesses, Result, SpanOutput, Step, TokenId};

/// It belongs to a [`Slot`](super::watcher::Slot).
pub struct Guesswork {
    /// For each of the step's passes: its inputs, and attention's own.
    staging: Vec<[Pinned; 2]>,
    passes: usize,
    picks: Pinned,
    /// The guesses that the step verifies, and for each the step's row and its place among them.
    drafts: Fetch,
    drafted_rows: Vec<(usize, usize)>,
    /// The first guesses for the next step.
    named: Fetch,
    /// For each span.
    pub promises: Vec<Promise>,
    /// Recorded after the closing pass, if a mover may have to wait for that.
    pub closed: Event,
}

/// The guesses that go with a span's answer.
#[derive(Clone, Copy)]
pub enum Promise {
    Nothing,
    Kept(usize),
    /// The one after its last token. The guess after its first is at `first`, and `scored` results come before that.
    Named {
        first: usize,
        scored: usize,
    },
}

/// Tokens on their way to the host.
struct Fetch {
    host: Pinned,
    arrived: Event,
}

impl Guesswork {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            staging: Vec::new(),
            passes: 0,
            picks: Pinned::new(context, 0)?,
            drafts: Fetch::new(context)?,
            drafted_rows: Vec::new(),
            named: Fetch::new(context)?,
            promises: Vec::new(),
            closed: Event::new(context)?,
        })
    }

    /// Gets ready for another step.
    pub fn clear(&mut self) {
        self.passes = 0;
        self.drafted_rows.clear();
        self.promises.clear();
    }

    /// Memory that no other pass of the step uses.
    pub fn staging(&mut self, context: &Arc<Context>) -> Result<&mut [Pinned; 2]> {
        if self.passes == self.staging.len() {
            self.staging.push([Pinned::new(context, 0)?, Pinned::new(context, 0)?]);
        }
        self.passes += 1;
        Ok(&mut self.staging[self.passes - 1])
    }

    /// Queues the copy of `picks` to `target`.
    ///
    /// # Safety
    /// `self` must be neither cleared nor dropped until the stream has passed the copy.
    pub unsafe fn upload_picks(
        &mut self,
        picks: impl Iterator<Item = usize>,
        target: Tensor,
        main: &Stream,
    ) -> Result<()> {
        self.picks.reserve(target.bytes())?;
        let host = &mut self.picks.bytes_mut()[..target.bytes()];
        super::inputs::put(host, 0, picks);
        // SAFETY: the caller's promise.
        unsafe { main.upload(host, target.address) }
    }

    /// Queues the copy of the guesses that a step's rows take, by their `sources`.
    ///
    /// # Safety
    /// `self` must be neither cleared nor dropped until [`Self::fill_in`] has returned.
    pub unsafe fn fetch_drafts(&mut self, inputs: &Inputs, sources: &[Option<Source>], main: &Stream) -> Result<()> {
        let first = inputs.place(Source::Guess { depth: 0, output: 0 });
        let places =
            sources.iter().enumerate().filter_map(|(row, source)| Some((row, inputs.place((*source)?) - first)));
        self.drafted_rows.extend(places);
        let Some(last) = self.drafted_rows.iter().map(|&(_, place)| place).max() else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { self.drafts.queue(inputs.guesses(0, last + 1), main) }
    }

    /// Queues the copy of the closing pass's guesses, if any were promised by name.
    ///
    /// # Safety
    /// `self` must be neither cleared nor dropped until [`Self::answer`] has returned.
    pub unsafe fn fetch_named(&mut self, inputs: &Inputs, outputs: usize, main: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        if self.names_any() { unsafe { self.named.queue(inputs.guesses(0, outputs), main) } } else { Ok(()) }
    }

    /// The step with the tokens of its drafts, which the samplers need. They arrive while its layers run.
    pub fn fill_in(&self, step: &Arc<Step>, waiter: &Waiter) -> Result<Arc<Step>> {
        let mut step = step.clone();
        if !self.drafted_rows.is_empty() {
            waiter.wait(&self.drafts.arrived)?;
            for &(row, place) in &self.drafted_rows {
                Arc::make_mut(&mut step).tokens[row] = self.drafts.token(place);
            }
        }
        Ok(step)
    }

    /// Adds the promised guesses to a step's answers.
    pub fn answer(&self, outputs: &mut [SpanOutput], waiter: &Waiter) -> Result<()> {
        if self.names_any() {
            waiter.wait(&self.named.arrived)?;
        }
        for (output, promise) in outputs.iter_mut().zip(&self.promises) {
            let Ok(Answer::Sampled(sampled)) = output else { continue };
            let guesses = match *promise {
                Promise::Kept(count) => Guesses::Kept(count),
                Promise::Named { first, scored } if sampled.len() > scored => {
                    Guesses::Named(vec![self.named.token(first + sampled.len() - scored - 1)])
                }
                Promise::Named { .. } | Promise::Nothing => continue,
            };
            *output = Ok(Answer::Guessed { sampled: std::mem::take(sampled), guesses });
        }
        Ok(())
    }

    fn names_any(&self) -> bool {
        self.promises.iter().any(|promise| matches!(promise, Promise::Named { .. }))
    }
}

impl Fetch {
    fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { host: Pinned::new(context, 0)?, arrived: Event::new(context)? })
    }

    /// # Safety
    /// `self` must be left alone until `arrived` has been reached.
    unsafe fn queue(&mut self, tokens: Tensor, stream: &Stream) -> Result<()> {
        self.host.reserve(tokens.bytes())?;
        // SAFETY: the caller's promise.
        unsafe { stream.download(tokens.address, &mut self.host.bytes_mut()[..tokens.bytes()]) }?;
        stream.record(&self.arrived)
    }

    fn token(&self, place: usize) -> TokenId {
        TokenId::from_le_bytes(self.host.bytes().as_chunks().0[place])
    }
}
