//! The scheduler, one case at a time. That it stays correct in any order of events is for the simulation to show.

mod adapters;
mod drafts;
mod fairness;
mod faults;
mod masks;
mod pictures;
mod policies;
mod stages;
mod states;

use jumar_devices::sampling::{Params, SampleError, Sampled, SpanMasks, Tokens};
use jumar_devices::{Answer, Extent, PlanId, Span, Step, TokenId};

use super::*;
use crate::blocks::{BlockManager, Slots};
use crate::grammar::MaskJob;
use crate::{BucketRoute, Finish, Request, Routes, StateStats, Submission, SubmissionId, Update};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A scheduler with a BlockManager that answers at once, and a model that counts: the token at a position is that
/// position.
struct Bench {
    scheduler: Scheduler,
    blocks: BlockManager,
    now: Time,
    flights: VecDeque<Arc<Step>>,
    /// Each step's spans, as positions, and the tower's effort.
    launched: Vec<String>,
    reserves: usize,
    jobs: VecDeque<MaskJob>,
    /// Those that the device has been sent.
    masks: Vec<SpanMasks>,
    updates: Vec<(SequenceId, Update)>,
    stats: SchedulerStats,
    states: StateStats,
    /// Alarms, intents and halts.
    others: Vec<Effect>,
    next_id: u64,
}

/// Knows what the model will say, but for the token at this position.
struct WrongAt(usize);

impl Proposer for WrongAt {
    fn propose(&self, tokens: &Tokens, limit: usize) -> Vec<TokenId> {
        (tokens.end()..).take(limit).map(|position| if position == self.0 { 0 } else { position as TokenId }).collect()
    }
}

fn drafting(wrong_at: usize) -> Option<Speculation> {
    Some(Speculation { source: Source::Host(Arc::new(WrongAt(wrong_at))), draft_tokens: 3 })
}

fn request(prompt: impl IntoIterator<Item = TokenId>, max_tokens: usize) -> Request {
    Request::plain(prompt, Params::default(), max_tokens)
}

fn scored(prompt: impl IntoIterator<Item = TokenId>) -> Request {
    Request::plain(prompt, Params { prompt_logprobs: Some(0), ..Params::default() }, 1)
}

impl Bench {
    /// Blocks of 4 tokens and steps of 10, one at a time.
    fn new(blocks: usize, change: impl FnOnce(&mut Config)) -> Self {
        let route = vec![BucketRoute { max_rows: 4096, plan: PlanId(0), row_multiple: 1, recorded: false }];
        let mut config = Config {
            replica: 0,
            shards: 1,
            stages: 1,
            lockstep_replicas: 1,
            routes: Routes { decode: route.clone(), prefill: route, fixed_shapes: false },
            max_extent: Extent { rows: 10, outputs: 10 },
            max_running: 4,
            max_adapters: 0,
            max_chunk: usize::MAX,
            pacing: None,
            priorities: Priorities::Ordered,
            block_size: 4,
            prefix_caching: true,
            recurrent: false,
            tower: None,
            shelf_rows: 0,
            pools: false,
            asynchronous: false,
            chains_steps: true,
            speculation: None,
            step_timeout: TIMEOUT,
            timed_steps: 0,
        };
        change(&mut config);
        Self {
            scheduler: Scheduler::new(config),
            blocks: BlockManager::new(blocks, 4, Slots::default()),
            now: Time::ZERO,
            flights: VecDeque::new(),
            launched: Vec::new(),
            reserves: 0,
            jobs: VecDeque::new(),
            masks: Vec::new(),
            updates: Vec::new(),
            stats: SchedulerStats::default(),
            states: StateStats::default(),
            others: Vec::new(),
            next_id: 0,
        }
    }

    fn tell(&mut self, message: Message) {
        let mut effects = Vec::new();
        let mut answers = Vec::new();
        self.scheduler.handle(message, self.now, &mut effects);
        for effect in effects {
            match effect {
                Effect::Blocks(message) => {
                    self.reserves += usize::from(matches!(message, blocks::Message::Reserve(_)));
                    assert!(!matches!(&message, blocks::Message::Publish(_, keys) if keys.is_empty()));
                    self.blocks.handle(message, self.now, &mut answers);
                }
                Effect::Launch(step, _) => {
                    let name =
                        |span: &Span| format!("{:?}{}", span.position..span.end(), ["", "?"][span.pending as usize]);
                    let encodes = step.encodes.iter().map(|encode| format!("tower {:?}", encode.effort));
                    self.launched.push(step.spans.iter().map(name).chain(encodes).collect::<Vec<_>>().join(" "));
                    self.flights.push_back(step);
                }
                Effect::Notify(updates) => {
                    for (id, update) in updates {
                        let has_ended = self.updates.iter().any(|(other, update)| *other == id && update.is_final());
                        assert!(!has_ended, "{id:?} heard {update:?} after its end");
                        self.updates.push((id, update));
                    }
                }
                Effect::MakeMasks(job) => self.jobs.push_back(job),
                Effect::Masks(masks) => self.masks.push(masks),
                Effect::Report(stats) => self.stats = *stats,
                other => self.others.push(other),
            }
        }
        for answer in answers {
            match answer {
                blocks::Effect::Grant(grant) => self.tell(Message::Granted(grant)),
                blocks::Effect::States(states) => self.states = states,
                blocks::Effect::Usage(_) => {}
                other => panic!("{other:?} without a second tier or a peer"),
            }
        }
    }

    fn submit(&mut self, requests: impl IntoIterator<Item = Request>) {
        let id = SubmissionId(self.next_id);
        let number = |request: Request| {
            let first = SequenceId(self.next_id);
            self.next_id += request.choices as u64;
            (first, request)
        };
        let requests = requests.into_iter().map(number).collect();
        self.tell(Message::Submit(Submission { id, requests }));
    }

    /// Completes the oldest step on shard 0 of every stage.
    fn complete(&mut self) {
        let step = self.flights.pop_front().expect("a step is in flight");
        let answer = |(index, span): (usize, &Span)| {
            let token_after = |row: usize| (span.position + row - span.rows.start + 1) as TokenId;
            let first = span.output_rows().start;
            let confirmed = |&row: &usize| row == first || step.tokens[row] == token_after(row - 1);
            let masks = self.masks.iter().find(|masks| (masks.step, masks.span) == (step.number, index));
            let masked_rows = if span.sampling.masked { masks.map_or(0, |sent| sent.masks.len()) } else { usize::MAX };
            let rows = span.output_rows().take_while(confirmed).take(masked_rows);
            Ok(Answer::Sampled(rows.map(|row| Sampled { token: token_after(row), logprobs: None }).collect()))
        };
        let spans = step.spans.iter().enumerate().map(answer).collect();
        let Config { shards, stages, .. } = self.scheduler.config;
        for stage in 0..stages - 1 {
            self.tell(Message::Completed { rank: stage * shards, spans: Vec::new() });
        }
        self.tell(Message::Completed { rank: (stages - 1) * shards, spans });
    }

    /// Completes all work, and gives the steps since the last call.
    fn finish(&mut self) -> Vec<String> {
        while !self.flights.is_empty() {
            self.complete();
        }
        std::mem::take(&mut self.launched)
    }

    /// What a sequence's caller has heard so far.
    fn heard(&self, sequence: u64) -> Vec<String> {
        let name = |(_, update): &(_, Update)| match update {
            Update::Started { cached_tokens, .. } => format!("{cached_tokens} cached"),
            Update::PromptScores(scores) => format!("{} scores", scores.len()),
            Update::Pooled(row) => format!("{row:?}"),
            Update::Token(sampled, None) => sampled.token.to_string(),
            Update::Token(sampled, Some(finish)) => format!("{} {finish:?}", sampled.token),
            Update::Failed(failure) => format!("{failure:?}"),
        };
        self.updates.iter().filter(|(id, _)| id.0 == sequence).map(name).collect()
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
