//! What a seed decides before the run: the pool, the requests, how their clients behave, and what breaks.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jumar_actors::blocks::Slots;
use jumar_actors::prefetcher::Budget;
use jumar_actors::scheduler::{Pacing, SLOTS_TO_HAND_OVER, working_slots};
use jumar_actors::{Request, Salt, Terms, Time};
use jumar_devices::sampling::Params;
use jumar_devices::{Adapter, DType, Digest, Placed, TokenId, Tower};

use crate::deployment::{Deployment, pick};
use crate::model::{Layers, Picky, Solo, VOCABULARY};
use crate::pictures;
use crate::transfers::{self, Beyond};

/// Far above any step that is merely slow, and below some of the pauses between requests.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// What some masks of a slow grammar take: far above any step, and far below the timeout.
pub const SLOW_MASK: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Scenario {
    /// For the delays.
    pub seed: u64,
    pub block_size: usize,
    pub blocks: usize,
    pub slots: Slots,
    pub beyond: Beyond,
    /// The blocks and the working slots hold all sequences at once, so none ever waits for them.
    pub roomy: bool,
    /// Its room is that of the shelf.
    pub tower: Tower,
    pub pacing: Option<Pacing>,
    pub prefix_caching: bool,
    pub asynchronous: bool,
    /// Lowers the plans' own bound, which prompts as short as these would never reach.
    pub max_outputs: usize,
    /// What makes the drafts, if there are any.
    pub guesser: Guesser,
    /// A device that makes them does not name them.
    pub keeps_guesses: bool,
    pub budget: Budget,
    /// Up to so many times, a device gives a row no token for no reason that the scheduler could foresee.
    pub lapses: u64,
    /// The recording, if there are as many, that fails at start-up.
    pub failed_recording: usize,
    pub arrivals: Vec<Arrival>,
    /// What breaks, once so many steps have been launched.
    pub fault: Option<(u64, Fault)>,
}

/// All but the first know what the model will say, for the most part.
#[derive(Clone, Copy, Debug)]
pub enum Guesser {
    PromptLookup,
    Host,
    Head,
    Model,
}

impl Guesser {
    pub fn is_device(self) -> bool {
        matches!(self, Self::Head | Self::Model)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// A rank reports an error, and the engine stops.
    DeviceError { rank: usize },
    /// A rank does nothing more, and says nothing.
    DeadRank { rank: usize },
    /// A rank goes on working, but nothing that it says reaches its scheduler.
    UnheardRank { rank: usize },
    /// A rank stands still for a good part of the timeout.
    PausedRank { rank: usize },
    /// Nothing that a replica's scheduler tells the others reaches them.
    SilentReplica { replica: usize },
}

/// One request.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// Since the one before. With none, and the same replica, the two are submitted together.
    pub pause: Time,
    pub replica: usize,
    pub request: Request,
    /// Some of its masks take [`SLOW_MASK`].
    pub slow_masks: bool,
    /// When its caller is behind with reading, counted from the submission.
    pub behind: Option<Range<Time>>,
    /// One for each choice.
    pub habits: Vec<Habit>,
}

/// What a client does with one sequence.
#[derive(Clone, Copy, Debug)]
pub enum Habit {
    Reads,
    /// Cancels so long after it has submitted.
    Leaves(Time),
    /// Cancels after so many tokens, as a stop string does.
    StopsAfter(usize),
    /// Reads nothing, so that its buffer overflows after so many tokens.
    StallsAfter(usize),
}

impl Scenario {
    pub fn random(seed: u64, deployment: &Deployment) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut traffic = Traffic::random(rng, deployment);
        let arrivals: Vec<Arrival> = (0..rng.usize(1..=14)).map(|_| traffic.arrival(rng)).collect();
        let arrivals = transfers::split(rng, deployment, arrivals);

        let block_size = pick(rng, [1, 2, 3, 4, 4, 8, 16]);
        let blocks_of = |request: &Request| (request.prompt.len() + request.terms.max_tokens - 1).div_ceil(block_size);
        let requests = || arrivals.iter().map(|arrival| &arrival.request);
        let least_blocks = requests().map(blocks_of).max().unwrap_or(1);
        let all_blocks: usize = requests().map(|request| request.choices * blocks_of(request)).sum();
        // With the headroom that the BlockManager keeps.
        let ample = all_blocks + all_blocks / 32;
        let blocks = ample.min(least_blocks * pick(rng, [1, 1, 1, 2, 3, 12, 100])) + pick(rng, [0, 0, 1, 3]);
        let pacing =
            Pacing { time: Duration::from_micros(pick(rng, [100, 2_000, 200_000])), least_rows: rng.usize(2..9) };
        let rank = rng.usize(..deployment.programs.len());
        let replica = rng.usize(..deployment.topology.replicas);
        let faults = [
            Fault::DeviceError { rank },
            Fault::DeadRank { rank },
            Fault::UnheardRank { rank },
            Fault::PausedRank { rank },
            Fault::SilentReplica { replica },
        ];
        let program = &deployment.whole;
        let (slots, all_slots) = slots(rng, deployment, &arrivals);
        Self {
            seed: rng.u64(..),
            block_size,
            blocks,
            slots,
            beyond: Beyond::random(rng, deployment),
            roomy: blocks >= ample && slots.working >= all_slots,
            tower: pictures::tower(rng),
            pacing: rng.bool().then_some(pacing),
            prefix_caching: rng.u8(..4) > 0,
            asynchronous: rng.u8(..4) > 0,
            max_outputs: program.max_extent.outputs.min(program.max_spans + pick(rng, [0, 2, 100])),
            guesser: match deployment.settings.scheduling.prompt_lookup {
                Some(_) => pick(rng, [Guesser::PromptLookup, Guesser::Host, Guesser::Head, Guesser::Model]),
                None => Guesser::PromptLookup,
            },
            keeps_guesses: rng.u8(..4) > 0,
            budget: Budget {
                cache_bytes: pick(rng, [0, 1 << 10, 1 << 17, 1 << 30]),
                max_rows: pick(rng, [1, 4, 500]),
                read_ahead_bytes: pick(rng, [0, 1 << 18, 1 << 30]),
            },
            lapses: pick(rng, [0, 0, 0, 3]),
            failed_recording: rng.usize(..12),
            arrivals,
            fault: (rng.u8(..4) == 0).then(|| (rng.u64(1..40), pick(rng, faults))),
        }
    }
}

/// The slots of a run, and how many working ones all its sequences would need at once.
fn slots(rng: &mut Rng, deployment: &Deployment, arrivals: &[Arrival]) -> (Slots, usize) {
    if !deployment.whole.has_state() {
        return Default::default();
    }
    let draft_tokens = deployment.settings.scheduling.prompt_lookup.map_or(0, |lookup| lookup.draft_tokens);
    let each = |arrival: &Arrival| {
        let least = if transfers::hands_over(&arrival.request) { SLOTS_TO_HAND_OVER } else { 0 };
        working_slots(draft_tokens, arrival.request.grammar.is_some()).max(least)
    };
    let least = arrivals.iter().map(each).max().unwrap_or(1);
    let all: usize = arrivals.iter().map(|arrival| arrival.request.choices * each(arrival)).sum();
    let working = all.min(least * pick(rng, [1, 2, 4, 100, 100]));
    (Slots { working, snapshots: pick(rng, [0, 1, 2, 4, 8, 16]) }, all)
}

fn adapter(number: u8) -> Arc<Adapter> {
    Arc::new(Adapter { digest: Digest([number; 32]), dtype: DType::BF16, changes: Default::default() })
}

/// Makes requests. A run has only some of the kinds of trouble, so that one kind does not always hide another.
struct Traffic {
    layers: Layers,
    /// The model pools, so a request is only a prompt, a priority and a salt.
    pools: bool,
    has_adapters: bool,
    replicas: usize,
    longest_pause_micros: u64,
    longest_reply: usize,
    unruly: bool,
    prioritised: bool,
    /// One request in so many has a grammar.
    grammars: u8,
    has_pictures: bool,
    /// Earlier prompts with their replies and their pictures, from which later prompts take their beginnings.
    conversations: Vec<(Vec<TokenId>, Arc<[Placed]>)>,
}

impl Traffic {
    fn random(rng: &mut Rng, deployment: &Deployment) -> Self {
        Self {
            layers: deployment.layers.clone(),
            pools: deployment.pools(),
            has_adapters: deployment.programs[0].adapters.is_some(),
            replicas: deployment.topology.replicas,
            longest_pause_micros: pick(rng, [0, 200, 2_000, 20_000]),
            longest_reply: pick(rng, [4, 16, 30]),
            unruly: rng.bool(),
            prioritised: rng.u8(..3) == 0,
            grammars: pick(rng, [2, 10]),
            has_pictures: rng.u8(..3) == 0,
            conversations: Vec::new(),
        }
    }

    fn arrival(&mut self, rng: &mut Rng) -> Arrival {
        let one_in = |rng: &mut Rng, n: u8| rng.u8(..n) == 0;
        let token = |rng: &mut Rng| rng.u32(..VOCABULARY as u32);
        let (mut prompt, earlier_pictures) = match rng.choice(&self.conversations).filter(|_| !one_in(rng, 3)) {
            Some((earlier, pictures)) => {
                (earlier[..rng.usize(1..earlier.len() * 2).min(earlier.len()).min(40)].to_vec(), &pictures[..])
            }
            None => (vec![token(rng)], &[][..]),
        };
        let copied = prompt.len();
        let most = pick(rng, [0, 3, 20, 40]);
        prompt.extend((0..rng.usize(..=most)).map(|_| token(rng)));
        let pictures = if self.has_pictures {
            pictures::scatter(rng, prompt.len(), copied, earlier_pictures)
        } else {
            Arc::default()
        };

        let stop_token = one_in(rng, 3).then(|| token(rng));
        let grammar = Picky { state: rng.u64(..), life: rng.usize(..30), last: stop_token };
        let mut request = Request {
            prompt: prompt.as_slice().into(),
            pictures: pictures.clone(),
            choices: pick(rng, [1, 1, 1, 1, 1, 2, 3, 6]),
            params: Params {
                temperature: pick(rng, [0.0, 0.0, 1.0]),
                frequency_penalty: pick(rng, [0.0, 0.0, 0.0, 0.3]),
                allowed_tokens: one_in(rng, 8).then(|| Arc::from([1, 5])),
                seed: rng.u32(..).into(),
                logprobs: rng.bool().then_some(0),
                prompt_logprobs: one_in(rng, 6).then_some(0),
                ..Params::default()
            },
            grammar: one_in(rng, self.grammars).then(|| Arc::new(grammar) as _),
            terms: Terms {
                max_tokens: rng.usize(1..=self.longest_reply),
                stop_tokens: stop_token.into_iter().collect(),
                priority: if self.prioritised { rng.i64(-1..=1) } else { 0 },
                cache_salt: one_in(rng, 5).then(|| Salt([rng.u8(..2); 32])),
                adapter: (self.has_adapters && !one_in(rng, 3)).then(|| adapter(rng.u8(..3))),
                transfer: None,
            },
        };
        if self.pools {
            let terms = Terms { max_tokens: 1, ..request.terms };
            request =
                Request { terms, pictures: request.pictures, ..Request::plain(prompt.clone(), Params::default(), 1) };
        }
        let reply = Solo::run(&self.layers, &request, 0).tokens;
        let falls_behind = Duration::from_micros(rng.u64(..5_000));
        let arrival = Arrival {
            pause: if one_in(rng, 20) {
                STEP_TIMEOUT.mul_f64(2.0 * rng.f64())
            } else {
                Duration::from_micros(rng.u64(..=self.longest_pause_micros))
            },
            replica: rng.usize(..self.replicas),
            slow_masks: one_in(rng, 3),
            behind: (self.unruly && one_in(rng, 4)).then(|| falls_behind..falls_behind * rng.u32(1..9)),
            habits: (0..request.choices).map(|_| self.habit(rng)).collect(),
            request,
        };
        prompt.extend(reply.iter().map(|sampled| sampled.token));
        self.conversations.push((prompt, pictures));
        arrival
    }

    fn habit(&self, rng: &mut Rng) -> Habit {
        let longest = pick(rng, [100, 2_000, 20_000]);
        let patience = Duration::from_micros(rng.u64(..longest));
        let tokens = rng.usize(1..8);
        let unruly = [Habit::Leaves(patience), Habit::StopsAfter(tokens), Habit::StallsAfter(tokens)];
        if self.unruly && rng.bool() { pick(rng, unruly) } else { Habit::Reads }
    }
}
