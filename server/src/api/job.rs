//! Submits a chat or a completion, and follows its events until the reply is written.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::StreamExt;
use hyper::header::{HeaderName, HeaderValue};
use jumar::{Delta, Event, Generation, Prepared, Request, Token};

use super::chat::ChatShape;
use super::completions::CompletionShape;
use super::delivery::Delivery;
use super::envelope::Envelope;
use super::part::{Part, delta_bytes, token_bytes};
use super::stream::{EventStream, write_event};
use super::{ApiError, Hold, Response, Result, Service, held_json, off_thread};
use crate::metrics::Tracker;

/// What the server and the engine keep for a choice while it waits.
const CHOICE_BYTES: usize = 512;
/// The whole reply of a request that holds more than this is written off the I/O thread.
const HEAVY_REPLY: usize = 64 << 10;
/// So is a chunk with more scored tokens than this.
const HEAVY_CHUNK: usize = 256;

/// A request that is ready to be submitted.
pub struct GenerationJob {
    prepared: Vec<Prepared>,
    /// Choices for each prompt.
    choices: usize,
    delivery: Delivery,
    shape: Shape,
    /// Whether the reply says anything of its tokens.
    keeps_tokens: bool,
    /// What it holds from now on, apart from the text and the tokens of a whole reply.
    bytes: usize,
}

/// What a reply's choices look like.
pub enum Shape {
    /// Messages.
    Chat(ChatShape),
    /// Text.
    Completion(CompletionShape),
}

impl GenerationJob {
    /// A job for prompts that were prepared with the options of `request`.
    pub fn new(
        service: &Service,
        request: &Request,
        prepared: Vec<Prepared>,
        delivery: Delivery,
        shape: Shape,
    ) -> Result<Self> {
        let choices = request.choices;
        let lengths = || prepared.iter().map(|one| one.prompt_tokens().len());
        // All else in a reply takes the model's time to make. These copies take only memory.
        let copies = if delivery.repeats_prompt() { choices - 1 } else { 0 };
        let repeated = lengths().sum::<usize>().saturating_mul(copies);
        let most = service.args.limits.max_repeated_tokens;
        if repeated > most {
            let complaint =
                format!("repeats {repeated} prompt tokens, and the limit is {most} (--max-repeated-tokens)");
            return Err(ApiError::invalid("n", complaint));
        }

        let scored = if delivery.stream { lengths().max().unwrap_or(0) } else { lengths().sum() };
        let vocabulary = service.engine.info().vocabulary;
        let scores =
            request.prompt_logprobs.map_or(0, |alternatives| scored * token_bytes(alternatives.min(vocabulary)));
        let texts = match &shape {
            Shape::Chat(shape) => shape.bytes(),
            Shape::Completion(shape) => shape.bytes(),
        };
        let prompts: usize = prepared.iter().map(|one| one.memory() + choices * CHOICE_BYTES).sum();
        let keeps_tokens = request.logprobs.is_some() || delivery.token_ids;
        Ok(Self { prepared, choices, delivery, shape, keeps_tokens, bytes: prompts + scores + texts })
    }

    /// Submits it, and returns as soon as the answer's headers are known.
    pub async fn run(self, service: &Arc<Service>, mut hold: Hold, arrived: Instant) -> Result<Response> {
        let Self { prepared, choices, delivery, shape, keeps_tokens, bytes } = self;
        hold.set(bytes)?;
        let prefix = if matches!(shape, Shape::Chat(_)) { "chatcmpl" } else { "cmpl" };
        let header = HeaderValue::from_str(&delivery.request_id).ok();
        let envelope = Envelope::new(service, prefix, &prepared, choices, delivery);
        let sizes = prepared.iter().map(|one| (one.prompt_tokens().len(), one.max_tokens())).collect();
        let parts = vec![Part::default(); prepared.len() * choices];
        let scores = prepared.iter().map(|_| Weak::new()).collect();

        let generation = service.engine.submit(prepared)?;
        hold.run();
        let log_as = (!service.args.disable_log_requests).then(|| envelope.id.clone());
        let tracker = service.metrics.track(log_as, arrived, sizes, choices);
        let reply = Reply { envelope, shape, generation, tracker, parts, scores, keeps_tokens, hold };
        let mut response =
            if reply.envelope.delivery.stream { EventStream::response(reply) } else { reply.into_whole().await? };
        response.headers_mut().extend(header.map(|id| (HeaderName::from_static("x-request-id"), id)));
        Ok(response)
    }
}

/// A request under way. Dropping it cancels the request.
pub struct Reply {
    envelope: Envelope,
    shape: Shape,
    generation: Generation,
    tracker: Tracker,
    /// What each choice has that is not yet written.
    parts: Vec<Part>,
    /// Each prompt's scored tokens, while a part holds them.
    scores: Vec<Weak<Vec<Token>>>,
    keeps_tokens: bool,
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
                    let shared = &mut self.scores[choice / self.envelope.choices];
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
        // Log-probabilities and ids would spell out the thoughts that the client asked not to get.
        let is_hidden = is_thought && matches!(&self.shape, Shape::Chat(shape) if !shape.reasoning);
        if !self.keeps_tokens || is_hidden {
            delta.tokens = Vec::new();
        }
        if !self.envelope.delivery.stream {
            self.hold.grow(delta_bytes(&delta))?;
        }
        let choice = delta.choice;
        self.parts[choice].add(delta);
        Ok(choice)
    }

    /// Writes what `choice` has gained, as no, one or two events.
    pub fn write_chunks(&mut self, choice: usize, out: &mut Vec<u8>) {
        let part = std::mem::take(&mut self.parts[choice]);
        let usage = self.envelope.delivery.continuous_usage.then(|| self.generation.usage());
        let mut write = || match &mut self.shape {
            Shape::Chat(shape) => shape.write_chunks(&self.envelope, choice, &part, usage, out),
            Shape::Completion(shape) => shape.write_chunk(&self.envelope, choice, &part, usage, out),
        };
        if part.prompt().len() > HEAVY_CHUNK { tokio::task::block_in_place(write) } else { write() }
    }

    /// Writes the event with the usage and no choices, if it was asked for.
    pub fn write_usage(&self, out: &mut Vec<u8>) {
        if self.envelope.delivery.include_usage {
            let object = if matches!(self.shape, Shape::Chat(_)) { ChatShape::CHUNK } else { CompletionShape::OBJECT };
            write_event(out, &self.envelope.wrap(object, [(); 0], Some(self.generation.usage())));
        }
    }

    async fn into_whole(mut self) -> Result<Response> {
        while std::future::poll_fn(|context| self.poll_growth(context)).await?.is_some() {}
        let Self { envelope, shape, parts, generation, hold, .. } = self;
        let usage = generation.usage();
        let is_heavy = hold.bytes() > HEAVY_REPLY;
        let write = move || match &shape {
            Shape::Chat(shape) => held_json(&shape.whole(&envelope, &parts, usage), hold),
            Shape::Completion(shape) => held_json(&shape.whole(&envelope, &parts, usage), hold),
        };
        if is_heavy { off_thread(|_| write()).await? } else { write() }
    }
}
