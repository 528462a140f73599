//! The scheduler's policies: what runs when, and at what cost. That it stays correct is for the simulation to show.

use jumar_devices::sampling::{Params, Sampled, Sampler};
use jumar_devices::{PlanId, Span, TokenId};

use super::*;
use crate::blocks::BlockManager;
use crate::{Finish, Route, Terms};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A scheduler with a BlockManager that answers at once, and a model that counts: the token at a position is that
/// position.
struct Bench {
    scheduler: Scheduler,
    blocks: BlockManager,
    now: Time,
    flights: VecDeque<Arc<Step>>,
    /// Each step's spans, as positions.
    launched: Vec<String>,
    reserves: usize,
    updates: Vec<(SequenceId, Update)>,
    stats: Stats,
    /// Alarms, intents and halts.
    others: Vec<Effect>,
    next_id: u64,
}

/// Knows what the model will say, but for the token at this position.
struct WrongAt(usize);

impl Proposer for WrongAt {
    fn propose(&self, tokens: &[TokenId], limit: usize) -> Vec<TokenId> {
        (tokens.len()..).take(limit).map(|position| if position == self.0 { 0 } else { position as TokenId }).collect()
    }
}

fn drafting(wrong_at: usize) -> Option<Speculation> {
    Some(Speculation { proposer: Arc::new(WrongAt(wrong_at)), draft_tokens: 3 })
}

fn request(prompt: impl IntoIterator<Item = TokenId>, max_tokens: usize) -> Request {
    let choices = vec![Sampler::new(prompt.into_iter().collect(), Params::default(), None)];
    Request { choices, terms: Terms { max_tokens, stop_tokens: Arc::new([]), priority: 0, cache_salt: None } }
}

impl Bench {
    /// Blocks of 4 tokens and steps of 10, one at a time.
    fn new(blocks: usize, change: impl FnOnce(&mut Config)) -> Self {
        let route = vec![Route { max_rows: 100, plan: PlanId(0), row_multiple: 1, recorded: false }];
        let mut config = Config {
            replica: 0,
            shards: 1,
            lockstep_replicas: 1,
            routes: Routes { decode: route.clone(), prefill: route, fixed_shapes: false },
            max_extent: Extent { rows: 10, outputs: 10 },
            max_running: 4,
            block_size: 4,
            prefix_caching: true,
            asynchronous: false,
            chains_steps: true,
            speculation: None,
            step_timeout: TIMEOUT,
            timed_steps: 0,
        };
        change(&mut config);
        Self {
            scheduler: Scheduler::new(config),
            blocks: BlockManager::new(blocks, 4),
            now: Time::ZERO,
            flights: VecDeque::new(),
            launched: Vec::new(),
            reserves: 0,
            updates: Vec::new(),
            stats: Stats::default(),
            others: Vec::new(),
            next_id: 0,
        }
    }

    fn tell(&mut self, message: Message) {
        let (mut effects, mut answers) = (Vec::new(), Vec::new());
        self.scheduler.handle(message, self.now, &mut effects);
        for effect in effects {
            match effect {
                Effect::Blocks(message) => {
                    self.reserves += usize::from(matches!(message, blocks::Message::Reserve(_)));
                    self.blocks.handle(message, self.now, &mut answers);
                }
                Effect::Launch(step, _) => {
                    let name =
                        |span: &Span| format!("{:?}{}", span.position..span.end(), ["", "?"][span.pending as usize]);
                    self.launched.push(step.spans.iter().map(name).collect::<Vec<_>>().join(" "));
                    self.flights.push_back(step);
                }
                Effect::Notify(updates) => self.updates.extend(updates),
                Effect::Report(stats) => self.stats = *stats,
                other => self.others.push(other),
            }
        }
        for answer in answers {
            if let blocks::Effect::Grant(grant) = answer {
                self.tell(Message::Granted(grant));
            }
        }
    }

    fn submit(&mut self, requests: impl IntoIterator<Item = Request>) {
        let number = |request: Request| {
            self.next_id += request.choices.len() as u64;
            (SequenceId(self.next_id - request.choices.len() as u64), request)
        };
        let requests = requests.into_iter().map(number).collect();
        self.tell(Message::Submit(requests));
    }

    /// Completes the oldest step on shard 0.
    fn complete(&mut self) {
        let step = self.flights.pop_front().expect("a step is in flight");
        let answer = |span: &Span| {
            let token_after = |row: usize| (span.position + row - span.rows.start + 1) as TokenId;
            let first = span.output_rows().start;
            let confirmed = |&row: &usize| row == first || step.tokens[row] == token_after(row - 1);
            let rows = span.output_rows().take_while(confirmed);
            Ok(rows.map(|row| Sampled { token: token_after(row), logprobs: None }).collect())
        };
        self.tell(Message::Completed { shard: 0, spans: step.spans.iter().map(answer).collect() });
    }

    /// Completes all work, and gives the steps since the last call.
    fn finish(&mut self) -> Vec<String> {
        while !self.flights.is_empty() {
            self.complete();
        }
        std::mem::take(&mut self.launched)
    }

    /// Rings the alarm that was set last, and gives the reason if the engine halts.
    fn ring(&mut self) -> Option<String> {
        let Some(Effect::Alarm(time)) = self.others.pop() else { panic!("no alarm is set") };
        self.now = time;
        self.tell(Message::Alarm);
        self.others
            .iter()
            .find_map(|effect| if let Effect::Halt(reason) = effect { Some(reason.clone()) } else { None })
    }
}

#[test]
fn a_long_prompt_takes_only_what_the_decodes_leave_of_each_step() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request([7, 7], 5), request(100..125, 1), request([8, 8], 1)]);
    assert_eq!(bench.finish(), ["0..2 0..8", "2..3 8..17", "3..4 0..1 17..25", "4..5 1..2", "5..6"]);
    assert_eq!(bench.stats.steps_by_tokens[..5], [1, 1, 0, 0, 3]);
}

#[test]
fn a_prompt_is_not_admitted_while_those_before_it_fill_the_step() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request(100..130, 1), request([8, 8], 1)]);
    bench.complete();
    assert_eq!((bench.stats.running, bench.stats.waiting, bench.reserves), (1, 1, 1));
}

#[test]
fn a_scored_prompt_is_cut_to_the_rows_of_logits_that_are_left() {
    let mut bench = Bench::new(20, |config| config.max_extent.outputs = 4);
    let params = Params { prompt_logprobs: Some(0), ..Params::default() };
    let scored = Request { choices: vec![Sampler::new((0..8).collect(), params, None)], ..request([], 1) };
    bench.submit([request([7, 7, 7], 2), scored]);
    assert_eq!(bench.finish(), ["0..3 0..3", "3..4 3..6", "6..8"]);
}

#[test]
fn the_next_step_is_launched_before_its_token_is_known_but_never_past_the_limit() {
    let mut bench = Bench::new(20, |config| config.asynchronous = true);
    bench.submit([request([7, 7], 3)]);
    assert_eq!(bench.launched, ["0..2", "2..3?"]);
    assert_eq!(bench.finish(), ["0..2", "2..3?", "3..4?"]);
}

#[test]
fn a_device_that_cannot_chain_steps_still_gets_its_blocks_ahead() {
    let reserves = [false, true].map(|asynchronous| {
        let mut bench = Bench::new(20, |config| (config.asynchronous, config.chains_steps) = (asynchronous, false));
        bench.submit([request([7; 4], 3)]);
        assert_eq!(bench.launched, ["0..4"]);
        bench.reserves
    });
    assert_eq!(reserves, [1, 2]);
}

#[test]
fn a_request_that_arrives_during_a_step_joins_the_very_next() {
    let mut bench = Bench::new(20, |config| (config.asynchronous, config.chains_steps) = (true, false));
    bench.submit([request([7], 2)]);
    bench.submit([request([8, 8], 1)]);
    assert_eq!(bench.finish(), ["0..1", "1..2 0..2"]);
}

#[test]
fn decoding_asks_for_blocks_only_when_one_is_full() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request([7], 12)]);
    assert_eq!((bench.finish().len(), bench.reserves), (12, 3));
}

#[test]
fn the_next_turn_of_a_conversation_computes_only_what_is_new() {
    let mut bench = Bench::new(20, |_| {});
    bench.submit([request(0..6, 4)]);
    bench.finish();
    bench.submit([request(0..11, 1)]);
    assert_eq!(bench.finish(), ["8..11"]);
    bench.submit([request(0..8, 1)]);
    assert_eq!(bench.finish(), ["4..8"], "the last token is always computed, for its logits");
}

#[test]
fn choices_compute_the_full_blocks_of_their_prompt_once_even_without_prefix_caching() {
    let steps = |prompt: u32| {
        let mut bench = Bench::new(20, |config| config.prefix_caching = false);
        let one = request(0..prompt, 2);
        bench.submit([Request { choices: vec![one.choices[0].clone(); 3], ..one }]);
        bench.finish()
    };
    assert_eq!(steps(13), ["0..10", "10..13", "13..14 12..13 12..13", "13..14 13..14"]);
    assert_eq!(steps(3), ["0..3 0..3 0..3", "3..4 3..4 3..4"], "with no block to share, nobody waits");
}

#[test]
fn the_least_urgent_sequence_is_preempted_and_resumes_from_what_is_still_cached() {
    let mut bench = Bench::new(4, |_| {});
    let mut urgent = request([8; 4], 6);
    urgent.terms.priority = -1;
    bench.submit([request([7; 5], 5), urgent]);
    assert_eq!(bench.finish(), ["0..4 0..5", "4..5 5..6", "5..6 6..7", "6..7 7..8", "7..8", "8..9", "4..9"]);
    assert_eq!(bench.stats.preemptions, 1);
}

#[test]
fn a_draft_is_confirmed_up_to_its_first_mistake_and_cut_to_the_tokens_that_are_left() {
    let mut bench = Bench::new(20, |config| config.speculation = drafting(8));
    bench.submit([request([7, 7], 10)]);
    assert_eq!(bench.finish(), ["0..2", "2..6", "6..10", "8..11"]);
    assert_eq!((bench.stats.drafts, bench.stats.draft_tokens, bench.stats.accepted_tokens), (3, 8, 6));
}

#[test]
fn drafts_share_what_is_left_of_a_step_and_rest_after_a_miss() {
    let mut bench = Bench::new(20, |config| (config.speculation, config.max_extent.rows) = (drafting(3), 6));
    bench.submit([request([7, 7], 5), request([8, 8, 8], 6)]);
    assert_eq!(bench.finish(), ["0..2 0..3", "2..6 3..5", "3..4 5..8", "4..6"]);
}

/// The simulation found this: the grammar of a sequence that had ended was asked for one more token, and failed it.
#[test]
fn nothing_is_sampled_after_a_stop_token_in_a_draft() {
    let mut bench = Bench::new(20, |config| config.speculation = drafting(0));
    let mut stopping = request([7, 7], 10);
    stopping.terms.stop_tokens = Arc::new([4]);
    bench.submit([stopping]);
    assert_eq!(bench.finish(), ["0..2", "2..4"]);
    assert!(matches!(bench.updates.last(), Some((_, Update::Token(Sampled { token: 4, .. }, Some(Finish::Stop))))));
}

#[test]
fn an_overdue_step_halts_the_engine_on_time_and_names_the_rank() {
    let mut bench = Bench::new(20, |config| config.shards = 2);
    bench.submit([request([7], 3)]);
    bench.now = Duration::from_secs(4);
    bench.complete();
    bench.tell(Message::Completed { shard: 1, spans: Vec::new() });
    bench.complete();
    assert_eq!(bench.ring(), None);
    assert!(bench.ring().unwrap().starts_with("rank 1 of replica 0 did not complete a step within 10s"));
    assert_eq!(bench.now, Duration::from_secs(4) + TIMEOUT);
    assert!(matches!(bench.updates.last(), Some((_, Update::Failed(Failure::Engine(_))))));
}

#[test]
fn a_replica_that_does_not_join_a_step_is_named() {
    let mut bench = Bench::new(20, |config| config.lockstep_replicas = 3);
    bench.tell(Message::Intent(Intent { replica: 1, round: 1, demand: Demand { rows: 1, decode: true } }));
    assert!(bench.ring().unwrap().starts_with("replica 2 did not join a step"));
}

#[test]
fn an_idle_replica_answers_with_an_empty_step_and_then_falls_silent() {
    let mut bench = Bench::new(20, |config| config.lockstep_replicas = 2);
    bench.tell(Message::Intent(Intent { replica: 1, round: 1, demand: Demand { rows: 1, decode: true } }));
    assert_eq!(bench.finish(), [""]);
    assert_eq!(bench.ring(), None);
    assert!(matches!(bench.others[..], [Effect::Announce(Intent { round: 1, demand: Demand::NONE, .. })]));
}

#[test]
fn only_the_first_steps_are_timed() {
    let mut bench = Bench::new(20, |config| (config.asynchronous, config.timed_steps) = (true, 1));
    bench.submit([request([7], 2)]);
    assert_eq!(bench.flights.iter().map(|step| step.timed).collect::<Vec<_>>(), [true, false]);
}
