//! The drafter's passes around one step, worked out on the host as small steps of their own.
//!
//! No pass depends on how many guesses the step accepts. A head's closing pass guesses after *every* row that may turn
//! out to be a sequence's last, and the next step, whose positions are exact, goes on from the right one.

use std::collections::HashMap;

use crate::ascend::inputs::Source;
use crate::{Drafting, Error, Purpose, Result, SamplerId, Sight, Span, SpanState, Step, TokenId};

/// A row's token, unless the device has it in that place.
type Row = (TokenId, Option<Source>);

/// One run of a drafter's plan.
#[derive(Default)]
pub struct Pass {
    pub step: Step,
    /// For each row.
    pub sources: Vec<Option<Source>>,
    /// Its outputs are the guesses for this place in their drafts.
    pub depth: usize,
}

/// Where a head's closing pass has left the guesses of each sequence: the position of its first row that has one, and
/// that row's place among the outputs.
pub type Firsts = HashMap<SamplerId, (usize, usize)>;

/// What comes before a step's own plan.
#[derive(Default)]
pub struct Opening {
    /// For a head: the outputs of the closing pass before whose hidden rows the first pass goes on from.
    pub picks: Vec<usize>,
    pub passes: Vec<Pass>,
    /// For each of the step's rows.
    pub sources: Vec<Option<Source>>,
}

impl Pass {
    pub fn purpose(&self) -> Purpose {
        if self.step.outputs() > 0 { Purpose::Draft } else { Purpose::Follow }
    }

    /// Adds `rows` from `position` on, for the sequence of a span of `step`.
    fn push(&mut self, (step, span): (&Step, &Span), position: usize, rows: impl Iterator<Item = Row>, outputs: usize) {
        let first_row = self.step.tokens.len();
        let first_block = self.step.blocks.len();
        for (token, source) in rows {
            self.step.tokens.push(token);
            self.sources.push(source);
        }
        self.step.blocks.extend(step.table(span));
        self.step.spans.push(Span {
            rows: first_row..self.step.tokens.len(),
            position,
            blocks: first_block..self.step.blocks.len(),
            state: SpanState::default(),
            sight: Sight::default(),
            adapter: None,
            outputs,
            pending: false,
            drafting: Drafting::default(),
            sampling: span.sampling.clone(),
        });
    }
}

impl Opening {
    /// For a head, whose first guesses are there already.
    pub fn of_head(step: &Step, firsts: &Firsts) -> Result<Self> {
        let spans = with_kept_guesses(step);
        let pick = |span: &&Span| {
            let (position, output) = firsts.get(&span.sampling.sampler)?;
            Some(output + span.position.checked_sub(position + 1)?)
        };
        let picks: Option<Vec<usize>> = spans.iter().map(pick).collect();
        let picks =
            picks.ok_or_else(|| Error::Fault("a span takes guesses that the step before did not keep".into()))?;
        let guess =
            |depth, place: usize| Source::Guess { depth, output: if depth == 0 { picks[place] } else { place } };
        let mut opening = Self::verifying(step, &spans, guess);
        // A head's row stands one position before its token.
        let row = |span: &Span, depth: usize, place| (span.position + depth - 1, (0, Some(guess(depth - 1, place))));
        opening.guess(step, &spans, 1, row);
        opening.picks = picks;
        Ok(opening)
    }

    /// For a draft model, which makes all its guesses here.
    pub fn of_model(step: &Step) -> Self {
        let spans = with_kept_guesses(step);
        let guess = |depth, output| Source::Guess { depth, output };
        let mut opening = Self::verifying(step, &spans, guess);

        let mut followed: Vec<&Span> = step.spans.iter().filter(|span| !span.drafting.skipped).collect();
        followed.sort_by_key(|span| span.drafting.missed.len() > 1);
        let [mut missed, mut pending] = <[Pass; 2]>::default();
        for span in followed {
            let tokens = &span.drafting.missed;
            if !tokens.is_empty() {
                missed.push((step, span), span.position - tokens.len(), tokens.iter().map(|&token| (token, None)), 0);
            }
            // By the closing pass, the step's own sampling has overwritten this token.
            if span.pending {
                let latest = Source::Latest(span.sampling.sampler);
                pending.push((step, span), span.position, [(0, Some(latest))].into_iter(), 0);
            }
        }
        opening.passes.extend([missed, pending].into_iter().filter(|pass| !pass.step.spans.is_empty()));

        let row = |span: &Span, depth: usize, place| {
            (span.position + depth, (step.tokens[span.rows.start], depth.checked_sub(1).map(|last| guess(last, place))))
        };
        opening.guess(step, &spans, 0, row);
        opening
    }

    /// Gives each drafted row of `spans` its `guess`, which goes by the depth and the span's place among them.
    fn verifying(step: &Step, spans: &[&Span], guess: impl Fn(usize, usize) -> Source) -> Self {
        let mut sources = vec![None; step.tokens.len()];
        for (place, span) in spans.iter().enumerate() {
            for (depth, source) in sources[span.rows.end - span.drafting.drafted..span.rows.end].iter_mut().enumerate()
            {
                *source = Some(guess(depth, place));
            }
        }
        Self { sources, ..Self::default() }
    }

    /// Adds a pass for each depth from `first` on. `row` gives a span's position and token in it.
    fn guess(&mut self, step: &Step, spans: &[&Span], first: usize, row: impl Fn(&Span, usize, usize) -> (usize, Row)) {
        for depth in first..spans.first().map_or(0, |deepest| deepest.drafting.drafted) {
            let mut pass = Pass { depth, ..Pass::default() };
            for (place, span) in spans.iter().enumerate().take_while(|(_, span)| span.drafting.drafted > depth) {
                let (position, row) = row(span, depth, place);
                pass.push((step, span), position, [row].into_iter(), 1);
            }
            self.passes.push(pass);
        }
    }
}

/// The deepest first, so that a sequence has the same row in all its passes.
fn with_kept_guesses(step: &Step) -> Vec<&Span> {
    let mut spans: Vec<&Span> = step.spans.iter().filter(|span| span.drafting.kept).collect();
    spans.sort_by_key(|span| std::cmp::Reverse(span.drafting.drafted));
    spans
}

/// How many of a span's last rows choose a token.
pub fn choosing_rows(span: &Span) -> usize {
    if span.drafting.next.is_some() { 0 } else { span.outputs.min(1 + span.drafting.drafted) }
}

/// A head's pass over the step's own rows, each with the token after it.
pub fn closing_of_head(step: &Step) -> (Pass, Firsts) {
    let mut pass = Pass::default();
    let mut firsts = Firsts::new();
    let mut drawn = 0;
    let mut guessed = 0;
    for span in &step.spans {
        let choosing = choosing_rows(span);
        drawn += span.outputs;
        let known = step.tokens[span.rows.clone()][1..].iter().copied().chain([span.drafting.next.unwrap_or(0)]);
        let known = known.take(span.rows.len() - choosing).map(|token| (token, None));
        let chosen = (drawn - choosing..drawn).map(|output| (0, Some(Source::Drawn(output))));
        let outputs = if span.drafting.guesses > 0 { choosing } else { 0 };
        if outputs > 0 {
            firsts.insert(span.sampling.sampler, (span.end() - outputs, guessed));
        }
        guessed += outputs;
        pass.push((step, span), span.position, known.chain(chosen), outputs);
    }
    (pass, firsts)
}

/// A draft model's pass over the step's own rows, whose kept guesses are in `sources`.
pub fn closing_of_model(step: &Step, sources: &[Option<Source>]) -> Pass {
    let mut pass = Pass::default();
    for span in step.spans.iter().filter(|span| !span.drafting.skipped && !span.pending) {
        pass.push((step, span), span.position, span.rows.clone().map(|row| (step.tokens[row], sources[row])), 0);
    }
    pass
}
