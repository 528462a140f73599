//! A drafter that knows the model, and refuses what [`Drafting`](jumar_devices::Drafting) forbids.

use std::collections::BTreeMap;

use jumar_actors::scheduler::Proposer;
use jumar_devices::sampling::Tokens;
use jumar_devices::{Answer, Guesses, SamplerId, Span, SpanOutput, Step, TokenId};

use crate::model::Clairvoyant;

pub struct Drafter {
    model: Clairvoyant,
    /// It keeps its guesses where it may, as an NPU does.
    keeps: bool,
    sequences: BTreeMap<SamplerId, Tokens>,
    /// From the step before: the position of each sequence's first guess, and the guesses.
    kept: BTreeMap<SamplerId, (usize, Vec<TokenId>)>,
}

impl Drafter {
    pub fn new(model: Clairvoyant, keeps: bool) -> Self {
        Self { model, keeps, sequences: BTreeMap::new(), kept: BTreeMap::new() }
    }

    /// The step, with the kept guesses in their rows.
    pub fn begin(&mut self, step: &Step) -> Step {
        let kept = std::mem::take(&mut self.kept);
        let mut filled = step.clone();
        for span in &step.spans {
            if let Some(history) = &span.sampling.history {
                self.sequences.insert(span.sampling.sampler, history.clone());
            }
            self.check(span);
            let count = span.drafting.drafted;
            if span.drafting.kept {
                let (position, guesses) = kept.get(&span.sampling.sampler).expect("the step before kept guesses");
                assert_eq!(*position, span.end() - count, "kept guesses stand at another position");
                filled.tokens[span.rows.end - count..span.rows.end].copy_from_slice(&guesses[..count]);
            }
        }
        filled
    }

    fn check(&self, span: &Span) {
        let tokens = &self.sequences[&span.sampling.sampler];
        let drafting = &span.drafting;
        assert!(drafting.next.is_none() || drafting.next == tokens.get(span.end()), "the next token is wrong");
        assert!(drafting.next.is_some() || span.end() >= tokens.prompt().len(), "a prompt's next token is missing");
        let first_missed = span.position - drafting.missed.len();
        let is_right = |(position, &token)| tokens.get(position) == Some(token);
        assert!((first_missed..).zip(&drafting.missed).all(is_right), "the drafter is told of the wrong tokens");
        assert!(drafting.guesses == 0 || span.outputs > 0 && !drafting.skipped, "guesses follow no token");
    }

    /// Adds guesses to the answers of the spans that ask for them.
    pub fn end(&mut self, step: &Step, outputs: &mut [SpanOutput]) {
        for (span, output) in step.spans.iter().zip(outputs) {
            let Ok(Answer::Sampled(sampled)) = output else { continue };
            let tokens = self.sequences.get_mut(&span.sampling.sampler).expect("a span has begun");
            let known = tokens.end();
            let positions = span.end() - span.outputs + 1..;
            for (_, chosen) in positions.zip(&*sampled).filter(|&(position, _)| position >= known) {
                tokens.push(chosen.token);
            }
            if span.drafting.guesses == 0 || tokens.end() == known {
                continue;
            }
            let guessed = self.model.propose(tokens, span.drafting.guesses);
            let guesses = if self.keeps && !span.sampling.masked {
                self.kept.insert(span.sampling.sampler, (tokens.end(), guessed));
                Guesses::Kept(span.drafting.guesses)
            } else {
                Guesses::Named(guessed)
            };
            *output = Ok(Answer::Guessed { sampled: std::mem::take(sampled), guesses });
        }
    }
}
