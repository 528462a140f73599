//! The callers. Each holds the engine to what its sequence would get alone, ended by exactly one final update.

use jumar_actors::{Failure, Request, SchedulerStats, SequenceId, Update};
use jumar_devices::TokenId;

use crate::model::{Layers, Solo, pooled};
use crate::scenario::{Arrival, Habit, Scenario};
use crate::tally::Tally;
use crate::transfers::is_suspect;

/// The sequences that have been submitted, by id.
pub struct Clients<'a> {
    scenario: &'a Scenario,
    layers: &'a Layers,
    clients: Vec<Client<'a>>,
    /// A stop is on its way to the schedulers.
    pub engine_stopped: bool,
}

struct Client<'a> {
    arrival: &'a Arrival,
    choice: usize,
    solo: Solo,
    /// Its scheduler has it.
    queued: bool,
    cached_tokens: Option<usize>,
    scores: usize,
    tokens: usize,
    cancelled: Option<Failure>,
    last: Option<Update>,
}

impl<'a> Clients<'a> {
    pub fn new(scenario: &'a Scenario, layers: &'a Layers) -> Self {
        Self { scenario, layers, clients: Vec::new(), engine_stopped: false }
    }

    /// The request to submit, with the id of its first choice.
    pub fn arrive(&mut self, arrival: &'a Arrival) -> (SequenceId, Request) {
        let first = SequenceId(self.clients.len() as u64);
        self.clients.extend((0..arrival.request.choices).map(|choice| Client {
            arrival,
            choice,
            solo: Solo::run(self.layers, &arrival.request, choice),
            queued: false,
            cached_tokens: None,
            scores: 0,
            tokens: 0,
            cancelled: None,
            last: None,
        }));
        (first, arrival.request.clone())
    }

    pub fn queued(&mut self, first: SequenceId, choices: usize) {
        for client in &mut self.clients[first.0 as usize..][..choices] {
            client.queued = true;
        }
    }

    /// Notes that a sequence is being cancelled, perhaps too late, and gives its replica.
    pub fn cancel(&mut self, id: SequenceId, failure: Failure) -> usize {
        let client = &mut self.clients[id.0 as usize];
        client.cancelled = Some(failure);
        client.arrival.replica
    }

    pub fn arrival(&self, id: SequenceId) -> &Arrival {
        self.clients[id.0 as usize].arrival
    }

    pub fn has_ended(&self, id: SequenceId) -> bool {
        self.clients[id.0 as usize].last.is_some()
    }

    /// Checks an update, and gives the reason for a cancel if it prompts one.
    pub fn hear(&mut self, id: SequenceId, update: Update) -> Option<Failure> {
        if let Update::Started { cached_tokens, .. } = update {
            self.check_start(id, cached_tokens);
        }
        let client = &mut self.clients[id.0 as usize];
        assert_eq!(client.last, None, "{id:?} heard {update:?} after its end");
        let mut reaction = None;
        match &update {
            Update::Started { cached_tokens, replica } => {
                assert_eq!(*replica, client.arrival.replica);
                assert_eq!(client.cached_tokens.replace(*cached_tokens), None, "{id:?} started twice");
            }
            Update::PromptScores(scores) => {
                let expected = client.solo.scores.get(client.scores..client.scores + scores.len());
                assert!(client.cached_tokens.is_some() && !scores.is_empty(), "{id:?} got scores early, or none");
                assert_eq!(Some(&scores[..]), expected, "{id:?} got other scores than alone");
                client.scores += scores.len();
            }
            Update::Token(sampled, finish) => {
                let Solo { scores, tokens, end } = &client.solo;
                assert!(client.cached_tokens.is_some() && client.scores == scores.len(), "{id:?} got a token early");
                assert_eq!(Some(sampled), tokens.get(client.tokens), "{id:?} got another token than alone");
                client.tokens += 1;
                let last = end.as_ref().ok().filter(|_| client.tokens == tokens.len());
                assert_eq!(finish.as_ref(), last, "{id:?} ends otherwise than alone");
                reaction = match client.arrival.habits[client.choice] {
                    Habit::StopsAfter(tokens) if tokens == client.tokens => Some(Failure::Cancelled),
                    Habit::StallsAfter(tokens) if tokens == client.tokens => Some(Failure::Stalled),
                    _ => None,
                };
            }
            Update::Pooled(row) => {
                assert!(client.cached_tokens.is_some(), "{id:?} got its row before it started");
                assert_eq!(*row, pooled(self.layers, &client.arrival.request), "{id:?} got another row than alone");
            }
            Update::Failed(failure) => {
                let has_cause = match failure {
                    Failure::Cancelled | Failure::Stalled => client.cancelled.as_ref() == Some(failure),
                    Failure::Grammar(_) | Failure::NothingAllowed | Failure::Sampling(_) => {
                        client.solo.end.as_ref() == Err(failure)
                    }
                    Failure::Engine(_) => self.engine_stopped,
                };
                assert!(has_cause, "{id:?} failed for no reason of its own: {failure}");
            }
        }
        client.last = update.is_final().then_some(update);
        reaction
    }

    /// No choice starts before its prompt's scores are out, or is given blocks of those with whom it may not share.
    fn check_start(&self, id: SequenceId, cached_tokens: usize) {
        let Client { arrival: own, choice, .. } = self.clients[id.0 as usize];
        let first = &self.clients[id.0 as usize - choice];
        let is_scored = first.scores == first.solo.scores.len() || first.last.is_some();
        assert!(choice == 0 || is_scored, "{id:?} started before its prompt was scored");
        let may_share = |other: &Client| {
            if self.scenario.prefix_caching && !is_suspect(&other.arrival.request) {
                let [a, b] = [other.arrival, own].map(|arrival| &arrival.request.terms);
                a.cache_salt == b.cache_salt && a.adapter == b.adapter
            } else {
                std::ptr::eq(other.arrival, own)
            }
        };
        let common = |other: &Client| other.text().zip(own.request.prompt.iter()).take_while(|(a, b)| a == *b).count();
        let started =
            self.clients.iter().filter(|other| other.arrival.replica == own.replica && other.cached_tokens.is_some());
        let shareable = started.filter(|other| may_share(other)).map(common).max().unwrap_or(0);
        assert!(cached_tokens <= shareable, "{id:?} found {cached_tokens} tokens that are not its to share");
    }

    /// Holds a scheduler's figures to what its callers have seen.
    pub fn check_stats(&self, replica: usize, stats: &SchedulerStats) {
        let own = || self.clients.iter().filter(|client| client.arrival.replica == replica && client.queued);
        let sum = |count: &dyn Fn(&Client) -> Option<usize>| own().filter_map(count).sum::<usize>() as u64;
        let looked_up = |client: &Client| {
            client.cached_tokens.filter(|_| self.scenario.prefix_caching && !is_suspect(&client.arrival.request))
        };
        let prefilled = |client: &Client| client.choice == 0 && client.tokens > 0 || client.is_pooled();
        assert_eq!(stats.running + stats.waiting, own().filter(|client| client.last.is_none()).count());
        assert_eq!(stats.generated_tokens, sum(&|client| Some(client.tokens)));
        assert_eq!(
            stats.prompt_tokens,
            sum(&|client| prefilled(client).then_some(client.arrival.request.prompt.len()))
        );
        assert_eq!(stats.prefix_queries, sum(&|client| looked_up(client).map(|_| client.arrival.request.prompt.len())));
        assert_eq!(stats.prefix_hits, sum(&looked_up));
    }

    /// Once nothing more can happen, every sequence must have ended.
    pub fn close(&self, tally: &mut Tally) {
        for (id, client) in self.clients.iter().enumerate() {
            let failure = match client.last.as_ref().unwrap_or_else(|| panic!("sequence {id} hangs")) {
                Update::Failed(failure) => Some(failure),
                _ => None,
            };
            tally.add("sequences finished", failure.is_none());
            tally.add("sequences pooled", client.is_pooled());
            tally.add("sequences cancelled", matches!(failure, Some(Failure::Cancelled)));
            tally.add("sequences cut off for stalling", matches!(failure, Some(Failure::Stalled)));
            tally.add("sequences failed by their grammar", matches!(failure, Some(Failure::Grammar(_))));
            tally.add("sequences left with no legal token", matches!(failure, Some(Failure::NothingAllowed)));
            tally.add("sequences failed by a stop", matches!(failure, Some(Failure::Engine(_))));
            tally.add("tokens checked", (client.scores + client.tokens) as u64);
        }
    }
}

impl Client<'_> {
    fn is_pooled(&self) -> bool {
        matches!(self.last, Some(Update::Pooled(_)))
    }

    /// Its prompt, and the tokens that it has heard.
    fn text(&self) -> impl Iterator<Item = TokenId> {
        self.arrival
            .request
            .prompt
            .iter()
            .copied()
            .chain(self.solo.tokens[..self.tokens].iter().map(|sampled| sampled.token))
    }
}
