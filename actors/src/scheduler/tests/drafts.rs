//! Drafts that the device makes, and steps that are chained in spite of drafts.

use jumar_devices::{Drafting, Guesses};

use super::*;

fn with_drafter(source: Source, change: impl FnOnce(&mut Config)) -> Bench {
    Bench::new(200, |config| {
        config.speculation = Some(Speculation { source, draft_tokens: 3 });
        change(config);
    })
}

impl Bench {
    /// What the oldest step in flight asks for its first span.
    fn asked(&self) -> &Drafting {
        &self.flights[0].spans[0].drafting
    }

    /// Completes that step. Each span has up to `accepted` of its guesses confirmed, and gets new ones from `guess`.
    fn verify(&mut self, accepted: usize, guess: impl Fn(usize) -> Guesses) {
        let step = self.flights.pop_front().expect("a step is in flight");
        let answer = |span: &Span| {
            let first = span.end() - span.outputs + 1;
            let tokens = (first..).take(span.outputs.min(accepted + 1));
            let sampled = tokens.map(|token| Sampled { token: token as TokenId, logprobs: None }).collect();
            Ok(match span.drafting.guesses {
                0 => Answer::Sampled(sampled),
                count => Answer::Guessed { sampled, guesses: guess(count) },
            })
        };
        self.tell(Message::Completed { rank: 0, spans: step.spans.iter().map(answer).collect() });
    }
}

fn wrong(count: usize) -> Guesses {
    Guesses::Named(vec![0; count])
}

#[test]
fn a_prompt_names_the_token_after_each_chunk_and_asks_for_guesses_after_the_last() {
    let mut bench = with_drafter(Source::Head, |_| {});
    bench.submit([request(100..113, 20)]);
    assert_eq!(*bench.asked(), Drafting { next: Some(110), ..Drafting::default() });
    bench.verify(0, wrong);
    assert_eq!(*bench.asked(), Drafting { guesses: 3, ..Drafting::default() });
    bench.verify(0, |_| Guesses::Named(vec![14, 15]));
    assert_eq!(bench.flights[0].tokens, [13, 14, 15]);
    assert_eq!(bench.flights[0].blocks.len(), 5, "the guesses after position 15 need a block");
}

#[test]
fn kept_guesses_serve_only_the_very_next_step() {
    let mut bench = with_drafter(Source::Head, |_| {});
    bench.submit([request([7], 20)]);
    bench.submit([request([8], 20)]);
    bench.verify(3, Guesses::Kept);
    let kept = |bench: &Bench| bench.flights[0].spans.iter().map(|span| span.drafting.kept).collect::<Vec<_>>();
    assert_eq!(kept(&bench), [false, true]);

    bench.tell(Message::Pause(SubmissionId(0)));
    bench.verify(3, Guesses::Kept);
    bench.tell(Message::Resume(SubmissionId(0)));
    bench.verify(3, Guesses::Kept);
    assert_eq!(bench.launched.last().unwrap(), "5..6 5..9");
}

#[test]
fn steps_are_chained_again_once_drafts_have_failed_for_a_while() {
    for source in [Source::Head, Source::Host(Arc::new(Never))] {
        let mut bench = with_drafter(source, |config| config.asynchronous = true);
        bench.submit([request([7], 200)]);
        let mut in_flight = Vec::new();
        for _ in 0..40 {
            bench.verify(0, wrong);
            in_flight.push(bench.flights.len());
        }
        assert!(in_flight.is_sorted() && in_flight[4] == 1 && in_flight[39] == 2, "{in_flight:?}");
    }
}

struct Never;

impl Proposer for Never {
    fn propose(&self, _: &Tokens, limit: usize) -> Vec<TokenId> {
        vec![0; limit]
    }
}

#[test]
fn a_draft_model_rests_with_its_drafts_and_takes_in_its_own_block_for_a_trial() {
    let mut bench = with_drafter(Source::Model, |_| {});
    bench.submit([request([7; 3], 200)]);
    while !bench.asked().skipped {
        assert_eq!(bench.asked().missed, [0; 0]);
        bench.verify(0, wrong);
    }
    while bench.asked().skipped {
        bench.verify(0, wrong);
    }
    assert_eq!(bench.launched.last().unwrap(), "50..51");
    assert_eq!(*bench.asked(), Drafting { guesses: 3, missed: vec![48, 49], ..Drafting::default() });
}
