//! Replies under way: the scheduler's updates, turned into events as the caller reads them.
//!
//! Text is made on the reader's thread, so a slow reader costs the engine nothing but buffered tokens.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use flume::r#async::RecvStream;
use futures_core::Stream;
use jumar_actors::{Failure, Update};
use jumar_devices::sampling::Sampled;

use crate::reply::Reply;
use crate::runtime::Ticket;
use crate::{Choice, Delta, Engine, Error, Event, Finish, Logprobs, Prepared, Response, Result, Token, Usage};

/// Replies under way. Dropping it cancels them.
///
/// It is a [`Stream`] of [`Event`]s in any async runtime, and a blocking iterator in a `for` loop.
/// [`response`](Self::response) and [`wait`](Self::wait) add the events up. An error is the last item, and cancels
/// every choice.
#[must_use = "dropping a generation cancels it"]
pub struct Generation {
    /// None once every choice has ended.
    ticket: Option<Ticket>,
    updates: RecvStream<'static, (usize, Update)>,
    choices: Vec<Progress>,
    unfinished: usize,
    ready: VecDeque<Result<Event>>,
    usage: Usage,
    engine: Engine,
}

struct Progress {
    request: Arc<Prepared>,
    /// It is its request's first choice, for which the prompt is counted.
    first: bool,
    /// The prompt's tokens that have been scored, until all have.
    scores: Vec<Token>,
    /// None once it has ended.
    reply: Option<Reply>,
}

impl Generation {
    pub(crate) fn new(engine: Engine, ticket: Ticket, requests: Vec<Prepared>) -> Self {
        let usage =
            Usage { prompt_tokens: requests.iter().map(|request| request.prompt.len()).sum(), ..Usage::default() };
        let mut choices = Vec::new();
        for request in requests.into_iter().map(Arc::new) {
            choices.extend((0..request.choices).map(|choice| Progress {
                request: request.clone(),
                first: choice == 0,
                scores: Vec::new(),
                reply: Some(Reply::new(request.reading.clone())),
            }));
        }
        let updates = ticket.updates.clone().into_stream();
        Self {
            ticket: Some(ticket),
            updates,
            unfinished: choices.len(),
            choices,
            ready: VecDeque::new(),
            usage,
            engine,
        }
    }

    /// The tokens of the prompts, and of the events that have been read.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// Waits until the replies have ended, and adds up the events that have not been read.
    pub async fn response(mut self) -> Result<Response> {
        let mut choices = vec![Choice::empty(); self.choices.len()];
        while let Some(event) = poll_fn(|context| Pin::new(&mut self).poll_next(context)).await.transpose()? {
            choices[event.choice()].add(event);
        }
        Ok(Response { choices, usage: self.usage })
    }

    /// [`Self::response`], by blocking.
    pub fn wait(self) -> Result<Response> {
        let mut choices = vec![Choice::empty(); self.choices.len()];
        let mut events = self.into_iter();
        while let Some(event) = events.next().transpose()? {
            choices[event.choice()].add(event);
        }
        Ok(Response { choices, usage: events.usage() })
    }

    /// Takes in an update, or the news that none will come.
    fn receive(&mut self, update: Option<(usize, Update)>) {
        let Some((choice, update)) = update else {
            return self.fail(self.engine.health().err().unwrap_or(Error::Stopped("the engine has stopped".into())));
        };
        let progress = &mut self.choices[choice];
        // A choice that met a stop string ran on until the scheduler heard of it.
        let Some(reply) = &mut progress.reply else { return };
        let request = &*progress.request;
        match update {
            Update::Started { cached_tokens, replica } => {
                self.usage.cached_tokens += if progress.first { cached_tokens } else { 0 };
                self.ready.push_back(Ok(Event::Started { choice, cached_tokens, replica }));
                if request.params.prompt_logprobs.is_some() {
                    progress.scores.push(Token { id: request.prompt[0], logprobs: None });
                }
            }
            Update::PromptScores(scores) => progress.scores.extend(scores.into_iter().map(token)),
            Update::Token(_, _) if request.max_tokens == 0 => {
                return self.grow(choice, Delta { finish: Some(Finish::Length), ..Delta::default() });
            }
            Update::Token(sampled, finish) => {
                let finish = finish.map(|finish| match finish {
                    jumar_actors::Finish::Length => Finish::Length,
                    jumar_actors::Finish::Stop if request.end_token == Some(sampled.token) => Finish::End,
                    jumar_actors::Finish::Stop => Finish::StopToken(sampled.token),
                });
                let thought = reply.reasoning_tokens;
                let delta = reply.push(&request.tokenizer, token(sampled), finish);
                self.usage.completion_tokens += 1;
                self.usage.reasoning_tokens += reply.reasoning_tokens - thought;
                return self.grow(choice, delta);
            }
            Update::Failed(Failure::Engine(cause)) => return self.fail(Error::Stopped(cause)),
            Update::Failed(failure) => return self.fail(Error::Generation(failure.to_string())),
        }
        if progress.scores.len() == request.prompt.len() {
            self.ready.push_back(Ok(Event::PromptScored { choice, tokens: std::mem::take(&mut progress.scores) }));
        }
    }

    fn grow(&mut self, choice: usize, delta: Delta) {
        if let (Some(Finish::StopString(_)), Some(ticket)) = (&delta.finish, &self.ticket) {
            ticket.cancel(choice);
        }
        if delta.finish.is_some() {
            self.choices[choice].reply = None;
            self.unfinished -= 1;
        }
        self.ticket.take_if(|_| self.unfinished == 0);
        self.ready.push_back(Ok(Event::Delta(Delta { choice, ..delta })));
    }

    fn fail(&mut self, error: Error) {
        self.ticket = None;
        self.ready.push_back(Err(error));
    }
}

fn token(sampled: Sampled) -> Token {
    let logprobs =
        sampled.logprobs.map(|scored| Logprobs { logprob: scored.chosen, rank: scored.rank as usize, top: scored.top });
    Token { id: sampled.token, logprobs }
}

impl Stream for Generation {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.ready.is_empty() && self.ticket.is_some() {
            let update = ready!(Pin::new(&mut self.updates).poll_next(context));
            self.receive(update);
        }
        Poll::Ready(self.ready.pop_front())
    }
}

impl IntoIterator for Generation {
    type Item = Result<Event>;
    type IntoIter = Events;

    fn into_iter(mut self) -> Events {
        // A stream that was left pending would take the wake-up that the blocked thread needs.
        self.updates = self.updates.clone();
        Events(self)
    }
}

impl std::fmt::Debug for Generation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generation")
            .field("unfinished", &self.unfinished)
            .field("usage", &self.usage)
            .finish_non_exhaustive()
    }
}

/// The events of a [`Generation`], each of which is waited for by blocking. Dropping it cancels the replies.
#[derive(Debug)]
pub struct Events(Generation);

impl Events {
    /// The tokens of the prompts, and of the events that have been read.
    pub fn usage(&self) -> Usage {
        self.0.usage
    }
}

impl Iterator for Events {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.0.ready.is_empty() {
            let update = self.0.ticket.as_ref()?.updates.recv().ok();
            self.0.receive(update);
        }
        self.0.ready.pop_front()
    }
}
