//! Submits a request of any dialect, and follows its events until the reply is written.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::StreamExt;
use jumar::{Delta, Event, Generation, Prepared, Request, Token};

use super::dialect::{Dialect, Outlet};
use super::part::{Part, delta_bytes, token_bytes};
use super::stream::EventStream;
use super::threads::off_thread;
use super::{Hold, Response, Result, Service};
use crate::metrics::Tracker;

/// What the server and the engine keep for a choice while it waits.
const CHOICE_BYTES: usize = 512;
/// The whole reply of a request that holds more than this is written off the I/O thread.
const HEAVY_REPLY: usize = 64 << 10;
/// So is a chunk with more scored tokens than this.
const HEAVY_CHUNK: usize = 256;

/// A request that is ready to be submitted.
pub struct Job {
    prepared: Vec<Prepared>,
    /// Choices for each prompt.
    choices: usize,
    dialect: Box<dyn Dialect>,
    /// What it holds from now on, apart from the text and the tokens of its reply.
    bytes: usize,
}

impl Job {
    /// A job for prompts that were prepared with the options of `request`, whose reply `dialect` writes.
    pub(super) fn new(service: &Service, request: &Request, prepared: Vec<Prepared>, dialect: impl Dialect) -> Self {
        let choices = request.choices;
        let lengths = prepared.iter().map(|one| one.prompt_tokens().len());
        let scored = if dialect.heading().stream { lengths.max().unwrap_or(0) } else { lengths.sum() };
        let vocabulary = service.engine.info().vocabulary;
        let scores =
            request.prompt_logprobs.map_or(0, |alternatives| scored * token_bytes(alternatives.min(vocabulary)));
        let prompts: usize = prepared.iter().map(|one| one.memory() + choices * CHOICE_BYTES).sum();
        Self { bytes: prompts + scores + dialect.bytes(), prepared, choices, dialect: Box::new(dialect) }
    }

    /// Submits it, and returns as soon as the answer's headers are known.
    pub async fn run(self, service: &Service, mut hold: Hold, arrived: Instant) -> Result<Response> {
        let Self { prepared, choices, dialect, bytes } = self;
        hold.set(bytes)?;
        let heading = dialect.heading();
        let is_streamed = heading.stream;
        let keep_alive = service.args.sse_keep_alive_interval.unwrap_or(dialect.keep_alive());
        let header = heading.header();
        let sizes = prepared.iter().map(|one| (one.prompt_tokens().len(), one.max_tokens())).collect();
        let parts = vec![Part::default(); prepared.len() * choices];
        let scores = prepared.iter().map(|_| Weak::new()).collect();

        let generation = service.engine.submit(prepared)?;
        hold.run();
        let tracker = service.track(heading, arrived, sizes, choices);
        let reply = Reply { dialect, generation, tracker, choices, parts, scores, hold };
        let mut response =
            if is_streamed { EventStream::response(reply, keep_alive) } else { reply.into_whole().await? };
        response.headers_mut().extend(header);
        Ok(response)
    }
}

/// A request under way. Dropping it cancels the request.
pub struct Reply {
    dialect: Box<dyn Dialect>,
    generation: Generation,
    tracker: Tracker,
    /// Choices for each prompt.
    choices: usize,
    /// What each choice has that is not yet written.
    parts: Vec<Part>,
    /// Each prompt's scored tokens, while a part holds them.
    scores: Vec<Weak<Vec<Token>>>,
    hold: Hold,
}

impl Reply {
    /// Waits until a choice has grown, and gives its number; none when all have ended.
    pub fn poll_growth(&mut self, context: &mut Context) -> Poll<Result<Option<usize>>> {
        let growth = ready!(self.poll_events(context));
        Poll::Ready(growth.inspect_err(|_| self.tracker.fail()))
    }

    fn poll_events(&mut self, context: &mut Context) -> Poll<Result<Option<usize>>> {
        let thoughts = self.generation.usage().reasoning_tokens;
        while let Some(event) = ready!(self.generation.poll_next_unpin(context)).transpose()? {
            self.tracker.observe(&event);
            match event {
                Event::PromptScored { choice, tokens, .. } => {
                    let shared = &mut self.scores[choice / self.choices];
                    let scores = shared.upgrade().unwrap_or_else(|| Arc::new(tokens));
                    *shared = Arc::downgrade(&scores);
                    self.parts[choice].scores = Some(scores);
                }
                Event::Delta(delta) => {
                    let is_thought = self.generation.usage().reasoning_tokens > thoughts;
                    return Poll::Ready(self.add(delta, is_thought).map(Some));
                }
                _ => {}
            }
        }
        Poll::Ready(Ok(None))
    }

    fn add(&mut self, mut delta: Delta, is_thought: bool) -> Result<usize> {
        if is_thought {
            self.dialect.note_thought();
        }
        if !self.dialect.shows_token(is_thought) {
            delta.tokens = Vec::new();
        }
        if !self.dialect.heading().stream || self.dialect.keeps_events() {
            self.hold.grow(delta_bytes(&delta))?;
        }
        let choice = delta.choice;
        self.dialect.gather(&mut self.parts[choice], delta);
        Ok(choice)
    }

    /// Writes what `choice` has gained.
    pub fn write_events(&mut self, choice: usize, out: &mut Vec<u8>) {
        let part = std::mem::take(&mut self.parts[choice]);
        let mut write = || self.dialect.write_events(choice, &part, self.generation.usage(), out);
        if part.prompt().len() > HEAVY_CHUNK { tokio::task::block_in_place(write) } else { write() }
    }

    /// Writes something that changes nothing for the client.
    pub fn write_keep_alive(&mut self, out: &mut Vec<u8>) {
        self.dialect.write_keep_alive(out);
    }

    /// Writes the end of a stream.
    pub fn write_end(&mut self, outcome: Result<()>, out: &mut Vec<u8>) {
        self.dialect.write_end(outcome.map(|()| self.generation.usage()), out);
    }

    async fn into_whole(mut self) -> Result<Response> {
        while std::future::poll_fn(|context| self.poll_growth(context)).await?.is_some() {}
        let Self { mut dialect, parts, generation, hold, .. } = self;
        let usage = generation.usage();
        let is_heavy = hold.bytes() > HEAVY_REPLY;
        let outlet = Outlet { hold, handover: generation.handover().cloned() };
        let write = move || dialect.whole(&parts, usage, outlet);
        if is_heavy { off_thread(|_| write()).await? } else { write() }
    }
}
