//! Submits a chat or a completion, and follows its events until the reply is written.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::StreamExt;
use hyper::header::HeaderValue;
use jumar::{Event, Generation, Prepared};

use super::chat::ChatShape;
use super::completions::CompletionShape;
use super::delivery::Delivery;
use super::envelope::Envelope;
use super::part::Part;
use super::stream::{EventStream, write_event};
use super::{ApiError, Response, Result, Service, off_thread, whole};
use crate::metrics::Tracker;

/// A whole reply with more log-probabilities than this is written off the I/O thread.
const MANY_LOGPROBS: usize = 64;

/// A request that is ready to be submitted.
pub struct Job {
    prepared: Vec<Prepared>,
    /// Choices for each prompt.
    choices: usize,
    delivery: Delivery,
    shape: Shape,
}

/// What a reply's choices look like.
pub enum Shape {
    /// Messages.
    Chat(ChatShape),
    /// Text.
    Completion(CompletionShape),
}

impl Job {
    /// A job with `choices` for each prompt. With `echo`, each of them opens with its prompt.
    pub fn new(
        service: &Service,
        prepared: Vec<Prepared>,
        choices: usize,
        echo: bool,
        delivery: Delivery,
        shape: Shape,
    ) -> Result<Self> {
        // All else in a reply takes the model's time to make. These copies take only memory.
        let copies = if echo || delivery.prompt_logprobs || delivery.token_ids { choices - 1 } else { 0 };
        let repeated = prepared.iter().map(|one| one.prompt_tokens().len()).sum::<usize>().saturating_mul(copies);
        let most = service.args.limits.max_repeated_tokens;
        if repeated > most {
            let complaint =
                format!("repeats {repeated} prompt tokens, and the limit is {most} (--max-repeated-tokens)");
            return Err(ApiError::invalid("n", complaint));
        }
        Ok(Self { prepared, choices, delivery, shape })
    }

    /// Submits it, and returns as soon as the answer's headers are known.
    pub async fn run(self, service: &Arc<Service>, arrived: Instant) -> Result<Response> {
        let Self { prepared, choices, delivery, shape } = self;
        let prefix = if matches!(shape, Shape::Chat(_)) { "chatcmpl" } else { "cmpl" };
        let header = HeaderValue::from_str(&delivery.request_id).ok();
        let envelope = Envelope::new(service, prefix, &prepared, choices, delivery);
        let sizes = prepared.iter().map(|one| (one.prompt_tokens().len(), one.max_tokens())).collect();
        let parts = vec![Part::default(); prepared.len() * choices];

        let generation = service.engine.submit(prepared)?;
        let log_as = (!service.args.disable_log_requests).then(|| envelope.id.clone());
        let tracker = service.metrics.track(log_as, arrived, sizes, choices);
        let reply = Reply { envelope, shape, generation, tracker, parts };
        let mut response =
            if reply.envelope.delivery.stream { EventStream::response(reply) } else { reply.into_whole().await? };
        response.headers_mut().extend(header.map(|id| (hyper::header::HeaderName::from_static("x-request-id"), id)));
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
}

impl Reply {
    /// Waits until a choice has grown, and gives its number; none when all have ended.
    pub fn poll_growth(&mut self, context: &mut Context) -> Poll<Result<Option<usize>>> {
        while let Some(event) = ready!(self.generation.poll_next_unpin(context)) {
            let event = event.inspect_err(|_| self.tracker.fail()).map_err(ApiError::from)?;
            self.tracker.observe(&event);
            match event {
                Event::PromptScored { choice, tokens, .. } => self.parts[choice].prompt = tokens,
                Event::Delta(delta) => {
                    let choice = delta.choice;
                    self.parts[choice].add(delta);
                    return Poll::Ready(Ok(Some(choice)));
                }
                _ => {}
            }
        }
        Poll::Ready(Ok(None))
    }

    /// Writes what `choice` has gained, as no, one or two events.
    pub fn write_chunks(&mut self, choice: usize, out: &mut Vec<u8>) {
        let part = std::mem::take(&mut self.parts[choice]);
        let usage = self.envelope.delivery.continuous_usage.then(|| self.generation.usage());
        match &mut self.shape {
            Shape::Chat(shape) => shape.write_chunks(&self.envelope, choice, part, usage, out),
            Shape::Completion(shape) => shape.write_chunk(&self.envelope, choice, part, usage, out),
        }
    }

    /// Writes the event with the usage and no choices, if it was asked for.
    pub fn write_usage(&self, out: &mut Vec<u8>) {
        if self.envelope.delivery.include_usage {
            let object = if matches!(self.shape, Shape::Chat(_)) { ChatShape::CHUNK } else { CompletionShape::OBJECT };
            write_event(out, &self.envelope.wrap::<()>(object, &[], Some(self.generation.usage())));
        }
    }

    async fn into_whole(mut self) -> Result<Response> {
        while std::future::poll_fn(|context| self.poll_growth(context)).await?.is_some() {}
        let Self { envelope, mut shape, parts, generation, .. } = self;
        let usage = generation.usage();
        let tokens = parts.iter().flat_map(|part| part.prompt.iter().chain(&part.delta.tokens));
        let heavy = tokens.filter(|token| token.logprobs.is_some()).nth(MANY_LOGPROBS).is_some();
        let write = move || {
            let mut body = Vec::new();
            match &mut shape {
                Shape::Chat(shape) => shape.write_whole(&envelope, parts, usage, &mut body),
                Shape::Completion(shape) => shape.write_whole(&envelope, parts, usage, &mut body),
            }
            whole("application/json", body.into())
        };
        if heavy { off_thread(write).await } else { Ok(write()) }
    }
}
