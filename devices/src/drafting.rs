//! The passes of a [`Drafter`] that follow a step's sampling, for devices that can look at each pass's results.
//!
//! The first pass takes in the step's rows, so that the drafter's stores keep up with the model's. It also gives the
//! first guess of each span that wants any, and each further pass gives one more. Every pass is an ordinary [`Step`].
//! What the later ones write lies beyond a sequence's end, and is written again when the sequence gets there.

use std::iter::zip;
use std::ops::Range;

use crate::{Answer, Drafter, Guesses, PlanId, Program, Purpose, Result, Sight, Span, SpanOutput, Step, TokenId};

/// Stands for the token after a row that was refuted, or that gave no token.
pub const NO_TOKEN: TokenId = TokenId::MAX;

/// A step that has been sampled, as all its shards know it.
#[derive(Clone, Copy)]
pub struct Settled<'a> {
    /// The step.
    pub step: &'a Step,
    /// Each row's token, with the pending ones filled in.
    pub tokens: &'a [TokenId],
    /// The token after each row, or [`NO_TOKEN`]: see [`Samplers::following`](crate::sampling::Samplers::following).
    pub following: &'a [TokenId],
}

/// Runs a plan over a pass, and gives the column of the largest logit for each of the pass's outputs.
pub type RunPass<'a> = &'a mut dyn FnMut(PlanId, &Step) -> Result<Vec<TokenId>>;

/// Runs the program's drafter after a step, and adds its guesses to the step's `answers`, if this shard has any.
///
/// # Errors
/// If a pass fails.
pub fn draft(program: &Program, settled: Settled, answers: &mut [SpanOutput], run: RunPass) -> Result<()> {
    let Some(drafter) = &program.drafter else { return Ok(()) };
    let pass = Step { number: settled.step.number, blocks: settled.step.blocks.clone(), ..Step::default() };
    let mut passes = Passes { program, drafter, settled, run, pass, guessing: Vec::new() };
    if drafter.reads_hidden {
        passes.take_in_with_hidden_rows();
    } else {
        passes.take_in_tokens()?;
    }
    for (answer, guesses) in zip(answers, passes.guess()?) {
        if let Ok(Answer::Sampled(sampled)) = answer
            && !sampled.is_empty()
            && !guesses.is_empty()
        {
            *answer = Ok(Answer::Guessed { sampled: std::mem::take(sampled), guesses: Guesses::Named(guesses) });
        }
    }
    Ok(())
}

struct Passes<'a, 'r> {
    program: &'a Program,
    drafter: &'a Drafter,
    settled: Settled<'a>,
    run: RunPass<'r>,
    /// The next pass.
    pass: Step,
    /// For each of its outputs: the index of the step's span, and the position after the output's row.
    guessing: Vec<(usize, usize)>,
}

/// The tokens that a draft model has yet to read of one span's sequence.
struct Unread {
    span: usize,
    position: usize,
    tokens: Vec<TokenId>,
    /// Where those of earlier steps end, and where those of this step's rows do. A guess needs one more.
    ends: [usize; 2],
}

impl<'a> Passes<'a, '_> {
    /// The tokens after those of a span's rows that stand.
    fn following(&self, span: &Span) -> &'a [TokenId] {
        let all = &self.settled.following[span.rows.clone()];
        &all[..all.iter().take_while(|&&token| token != NO_TOKEN).count()]
    }

    /// Each row must stay where its hidden row is, so refuted rows are not dropped. They go on as a span of their own.
    fn take_in_with_hidden_rows(&mut self) {
        for (index, span) in self.settled.step.spans.iter().enumerate() {
            let following = self.following(span);
            self.add(index, span.position, following, span.drafting.guesses > 0);
            self.add(index, span.position + following.len(), &vec![0; span.rows.len() - following.len()], false);
        }
    }

    fn take_in_tokens(&mut self) -> Result<()> {
        let spans = self.settled.step.spans.iter().enumerate().filter(|(_, span)| !span.drafting.skipped);
        let unread: Vec<Unread> = spans.map(|(index, span)| self.unread(index, span)).collect();
        let mut starts = vec![0; unread.len()];
        // All three parts together may be more than a pass holds, though none is by itself.
        if unread.iter().map(|unread| unread.tokens.len()).sum::<usize>() > self.program.max_extent.rows {
            for part in 0..2 {
                for (unread, start) in zip(&unread, &mut starts) {
                    self.add_unread(unread, *start..unread.ends[part]);
                    *start = unread.ends[part];
                }
                self.run_pass()?;
            }
        }
        for (unread, start) in zip(&unread, starts) {
            self.add_unread(unread, start..unread.tokens.len());
        }
        Ok(())
    }

    fn unread(&self, index: usize, span: &Span) -> Unread {
        let missed = &span.drafting.missed;
        let following = self.following(span);
        let own = &self.settled.tokens[span.rows.start..][..following.len()];
        let latest = following.last().filter(|_| span.drafting.guesses > 0);
        let tokens = missed.iter().chain(own).chain(latest).copied().collect();
        let ends = [missed.len(), missed.len() + own.len()];
        Unread { span: index, position: span.position - missed.len(), tokens, ends }
    }

    fn add_unread(&mut self, unread: &Unread, part: Range<usize>) {
        let guesses = part.end > unread.ends[1];
        self.add(unread.span, unread.position + part.start, &unread.tokens[part], guesses);
    }

    /// Runs the pass that has been built and all that follow it, and gives each span's guesses.
    fn guess(mut self) -> Result<Vec<Vec<TokenId>>> {
        let spans = &self.settled.step.spans;
        let mut guesses = vec![Vec::new(); spans.len()];
        loop {
            let guessing = std::mem::take(&mut self.guessing);
            let columns = self.run_pass()?;
            for (&(span, _), &column) in zip(&guessing, &columns) {
                guesses[span].push(self.drafter.token(column));
            }
            let wants_more = |span: usize| guesses[span].len() < spans[span].drafting.guesses;
            if !guessing.iter().any(|&(span, _)| wants_more(span)) {
                return Ok(guesses);
            }
            for ((span, position), column) in zip(guessing, columns) {
                // A span that is done still has a hidden row among the others, so it takes one last row for that.
                if wants_more(span) || self.drafter.reads_hidden {
                    self.add(span, position, &[self.drafter.token(column)], wants_more(span));
                }
            }
        }
    }

    /// Adds rows for the sequence of one of the step's spans. The last of them gives a guess, if one is `wanted`.
    fn add(&mut self, index: usize, position: usize, tokens: &[TokenId], wanted: bool) {
        if tokens.is_empty() {
            return;
        }
        let rows = self.pass.tokens.len()..self.pass.tokens.len() + tokens.len();
        let mut span = self.settled.step.spans[index].clone();
        if !self.drafter.reads_hidden {
            // To a draft model a picture is a run of tokens like any other.
            span.sight = Sight::default();
        }
        self.pass.tokens.extend(tokens);
        self.pass.spans.push(Span { rows, position, outputs: usize::from(wanted), pending: false, ..span });
        if wanted {
            self.guessing.push((index, position + tokens.len()));
        }
    }

    /// Runs the pass that has been built, and starts the next.
    fn run_pass(&mut self) -> Result<Vec<TokenId>> {
        if self.pass.tokens.is_empty() {
            return Ok(Vec::new());
        }
        let purpose = if self.pass.outputs() > 0 { Purpose::Draft } else { Purpose::Follow };
        let plan = self.program.plan_for(purpose).expect("a drafter has both plans");
        let columns = (self.run)(plan, &self.pass)?;
        self.pass.tokens.clear();
        self.pass.spans.clear();
        Ok(columns)
    }
}
