//! Replies under way: the scheduler's updates, turned into events as the caller reads them.
//!
//! Text is made on the reader's thread, so a slow reader costs the engine nothing but buffered tokens.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use flume::r#async::RecvStream;
use futures_core::Stream;
use jumar_actors::{Failure, Update};
use jumar_devices::sampling::Sampled;
use pollster::block_on;

use crate::reply::Reply;
use crate::runtime::Ticket;
use crate::schema::Checker;
use crate::{
    Choice, Delta, Engine, Error, Event, Finish, Handover, Logprobs, Prepared, Response, Result, Token, Usage,
};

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
    prompts: Vec<Prompted>,
    choices: Vec<Progress>,
    unfinished: usize,
    ready: VecDeque<Result<Event>>,
    /// Started for the first reply that has a schema to fit.
    checker: Option<Checker>,
    /// The last delta of the reply that is being checked.
    unchecked: Option<Delta>,
    usage: Usage,
    handover: Option<Handover>,
    engine: Engine,
}

/// One prompt of the generation.
struct Prompted {
    request: Prepared,
    /// The number of its first choice, for which the prompt is counted and scored.
    first_choice: usize,
    /// Its tokens that have been scored.
    scores: Vec<Token>,
}

/// A choice costs next to nothing while it is not running.
enum Progress {
    Waiting,
    Running(Box<Reply>),
    Ended,
}

impl Generation {
    pub(crate) fn new(engine: Engine, ticket: Ticket, requests: Vec<Prepared>, handover: Option<Handover>) -> Self {
        let prompt_tokens = requests.iter().map(|request| request.prompt.len()).sum();
        let mut prompts = Vec::with_capacity(requests.len());
        let mut choices = Vec::new();
        for request in requests {
            let first_choice = choices.len();
            choices.resize_with(first_choice + request.choices, || Progress::Waiting);
            prompts.push(Prompted { request, first_choice, scores: Vec::new() });
        }
        Self {
            updates: ticket.updates.clone().into_stream(),
            ticket: Some(ticket),
            prompts,
            unfinished: choices.len(),
            choices,
            ready: VecDeque::new(),
            checker: None,
            unchecked: None,
            usage: Usage { prompt_tokens, ..Usage::default() },
            handover,
            engine,
        }
    }

    /// The tokens of the prompts, and of the events that have been read.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// What another engine needs to go on, if the requests asked to [hand over](crate::Transfer::HandOver). It is of
    /// use once the replies have ended.
    pub fn handover(&self) -> Option<&Handover> {
        self.handover.as_ref()
    }

    /// Waits until the replies have ended, and adds up the events that have not been read.
    ///
    /// # Errors
    /// The first failure of any reply. It is [`Error::InvalidRequest`] if the request's own rules cannot be met,
    /// [`Error::Stopped`] if the engine has ended, and otherwise [`Error::Generation`].
    pub async fn response(mut self) -> Result<Response> {
        let mut choices = vec![Choice::empty(); self.choices.len()];
        while let Some(event) = poll_fn(|context| self.poll_event(context)).await.transpose()? {
            choices[event.choice()].add(event);
        }
        Ok(Response { choices, usage: self.usage, handover: self.handover })
    }

    /// [`Self::response`], by blocking.
    ///
    /// # Errors
    /// As [`Self::response`].
    pub fn wait(self) -> Result<Response> {
        block_on(self.response())
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        while self.ready.is_empty() {
            let outcome = match &mut self.checker {
                Some(checker) if self.unchecked.is_some() => {
                    let verdict = ready!(checker.poll_verdict(context));
                    self.take_verdict(verdict)
                }
                _ if self.ticket.is_none() => break,
                _ => match ready!(Pin::new(&mut self.updates).poll_next(context)) {
                    Some((choice, update)) => self.take_update(choice, update),
                    None => Err(self.engine.why_silent()),
                },
            };
            if let Err(error) = outcome {
                self.ticket = None;
                self.ready.push_back(Err(error));
            }
        }
        Poll::Ready(self.ready.pop_front())
    }

    fn take_update(&mut self, choice: usize, update: Update) -> Result<()> {
        // A choice that met a stop string ran on until the scheduler heard of it.
        if matches!(self.choices[choice], Progress::Ended) {
            return Ok(());
        }
        let place = self.prompts.partition_point(|prompt| prompt.first_choice <= choice) - 1;
        let Prompted { request, first_choice, scores } = &mut self.prompts[place];
        let is_first = choice == *first_choice;
        match update {
            Update::Started { cached_tokens, replica } => {
                self.choices[choice] = Progress::Running(Box::new(Reply::new(request.reading.clone())));
                self.ready.push_back(Ok(Event::Started { choice, cached_tokens, replica }));
                if is_first {
                    self.usage.cached_tokens += cached_tokens;
                    scores.extend(
                        request.params.prompt_logprobs.map(|_| Token { id: request.prompt[0], logprobs: None }),
                    );
                }
            }
            Update::PromptScores(more) => scores.extend(more.into_iter().map(token)),
            Update::Token(sampled, finish) => return self.take_token(choice, place, sampled, finish),
            Update::Pooled(_) => unreachable!("an engine that embeds prepares no request"),
            Update::Failed(Failure::Grammar(problem)) => {
                return Err(Error::invalid(request.grammar_field(), format_args!("cannot be enforced: {problem}")));
            }
            Update::Failed(failure @ Failure::NothingAllowed) => {
                let field = if request.params.allowed_tokens.is_some() { "allowed_token_ids" } else { "bad_words" };
                return Err(Error::invalid(field, format_args!("is too strict: {failure}")));
            }
            Update::Failed(failure) => return Err(Error::of_sequence(failure)),
        }
        if scores.len() == request.prompt.len() {
            let tokens = if request.choices == 1 { std::mem::take(scores) } else { scores.clone() };
            self.ready.push_back(Ok(Event::PromptScored { choice, tokens }));
        }
        Ok(())
    }

    fn take_token(
        &mut self,
        choice: usize,
        prompt: usize,
        sampled: Sampled,
        finish: Option<jumar_actors::Finish>,
    ) -> Result<()> {
        let request = &self.prompts[prompt].request;
        let Progress::Running(reply) = &mut self.choices[choice] else { return Ok(()) };
        if request.max_tokens == 0 {
            return self.end(Delta { choice, finish: Some(Finish::Length), ..Delta::default() });
        }
        let finish = finish.map(|finish| match finish {
            jumar_actors::Finish::Length => Finish::Length,
            jumar_actors::Finish::Stop if request.end_token == Some(sampled.token) => Finish::End,
            jumar_actors::Finish::Stop => Finish::StopToken(sampled.token),
        });
        let thought = reply.reasoning_tokens;
        let delta = Delta { choice, ..reply.push(&request.tokenizer, token(sampled), finish)? };
        self.usage.completion_tokens += 1;
        self.usage.reasoning_tokens += reply.reasoning_tokens - thought;
        if delta.finish.is_some() {
            return self.end(delta);
        }
        self.ready.push_back(Ok(Event::Delta(delta)));
        Ok(())
    }

    /// Ends a choice with its last delta, which is held back if the reply must first be checked.
    fn end(&mut self, last: Delta) -> Result<()> {
        if let (Some(Finish::StopString(_)), Some(ticket)) = (&last.finish, &self.ticket) {
            ticket.cancel(last.choice);
        }
        self.unfinished -= 1;
        self.ticket.take_if(|_| self.unfinished == 0);
        let unchecked = match (std::mem::replace(&mut self.choices[last.choice], Progress::Ended), &last.finish) {
            (Progress::Running(reply), Some(finish)) => reply.into_unchecked(finish),
            _ => None,
        };
        let Some((check, answer)) = unchecked else {
            self.ready.push_back(Ok(Event::Delta(last)));
            return Ok(());
        };
        let checker =
            self.checker.take().filter(|checker| checker.runs(&check)).map_or_else(|| Checker::start(check), Ok)?;
        self.checker.insert(checker).submit(answer);
        self.unchecked = Some(last);
        Ok(())
    }

    fn take_verdict(&mut self, verdict: Result<(), String>) -> Result<()> {
        let last = self.unchecked.take().expect("a verdict is awaited only for a reply that has ended");
        verdict.map_err(|miss| match last.finish {
            Some(Finish::StopString(_)) => {
                Error::invalid("stop", format_args!("cut the reply short of its format: {miss}"))
            }
            _ => Error::invalid("response_format", format_args!("is not met by the model's reply: {miss}")),
        })?;
        self.ready.push_back(Ok(Event::Delta(last)));
        Ok(())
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
        self.poll_event(context)
    }
}

impl IntoIterator for Generation {
    type Item = Result<Event>;
    type IntoIter = Events;

    fn into_iter(self) -> Events {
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
        block_on(poll_fn(|context| self.0.poll_event(context)))
    }
}
