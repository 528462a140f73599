//! What chats and completions share on the way out: running a job, and the envelope around its choices.
//!
//! A [`Part`] is some of one choice. A whole reply has one for each choice, and a chunk has the part that one event
//! adds, so both are written by the same code.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::StreamExt;
use hyper::header::HeaderValue;
use jumar::{Delta, Event, Finish, Generation, Prepared, Token, TokenId, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::chat::ChatShape;
use super::completions::CompletionShape;
use super::logprobs::Speller;
use super::options::Delivery;
use super::stream::EventStream;
use super::{ApiError, Response, Result, Service, off_thread, unix_time, whole, write_json};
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
        let id = format!("{prefix}-{}", delivery.request_id);
        let header = HeaderValue::from_str(&delivery.request_id).ok();
        let prompt_ids = prepared.iter().filter(|_| delivery.token_ids).map(|one| one.prompt_tokens().into()).collect();
        let sizes = prepared.iter().map(|one| (one.prompt_tokens().len(), one.max_tokens())).collect();
        let parts = vec![Part::default(); prepared.len() * choices];

        let generation = service.engine.submit(prepared)?;
        let log_as = (!service.args.disable_log_requests).then(|| id.clone());
        let tracker = service.metrics.track(log_as, arrived, sizes, choices);
        let envelope =
            Envelope { service: Arc::clone(service), id, created: unix_time(), choices, prompt_ids, delivery };
        let reply = Reply { envelope, shape, generation, tracker, parts };
        let mut response =
            if reply.envelope.delivery.stream { EventStream::response(reply) } else { reply.into_whole().await? };
        response.headers_mut().extend(header.map(|id| (hyper::header::HeaderName::from_static("x-request-id"), id)));
        Ok(response)
    }
}

/// Some of one choice.
#[derive(Clone, Default)]
pub struct Part {
    /// The prompt's tokens, if they were scored.
    pub prompt: Vec<Token>,
    /// What was generated.
    pub delta: Delta,
}

impl Part {
    /// The ids of the generated tokens.
    pub fn token_ids(&self) -> Vec<TokenId> {
        self.delta.tokens.iter().map(|token| token.id).collect()
    }

    /// The string or the token that ended the choice.
    pub fn stop_reason(&self) -> Value {
        match &self.delta.finish {
            Some(Finish::StopString(text)) => text.as_str().into(),
            Some(Finish::StopToken(token)) => (*token).into(),
            _ => Value::Null,
        }
    }

    /// `stop` or `length`, if the choice ends here.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.delta.finish.as_ref().map(|finish| if *finish == Finish::Length { "length" } else { "stop" })
    }

    fn add(&mut self, next: Delta) {
        let delta = &mut self.delta;
        if delta.tokens.is_empty() && delta.text.is_empty() && delta.reasoning.is_empty() && delta.tool_calls.is_empty()
        {
            *delta = next;
            return;
        }
        delta.tokens.extend(next.tokens);
        delta.reasoning += &next.reasoning;
        delta.text += &next.text;
        delta.tool_calls.extend(next.tool_calls);
        delta.finish = next.finish;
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
            super::stream::write_event(out, &self.envelope.wrap::<()>(object, &[], Some(self.generation.usage())));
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

/// What all of a reply's choices and chunks have in common.
pub struct Envelope {
    service: Arc<Service>,
    id: String,
    created: u64,
    /// Choices for each prompt.
    pub choices: usize,
    /// Each prompt's tokens, if they were asked for.
    prompt_ids: Vec<Vec<TokenId>>,
    /// How the reply is delivered.
    pub delivery: Delivery,
}

/// A whole reply or a chunk, on the wire.
#[derive(Serialize)]
pub struct Wrapped<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    /// In a chat only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Option<Value>>,
    /// In a chat only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Option<&'a [TokenId]>>,
}

impl<C: Serialize> Wrapped<'_, C> {
    /// Writes it as a whole reply.
    pub fn write(&self, out: &mut Vec<u8>) {
        write_json(out, self);
    }
}

impl Envelope {
    /// Puts choices into the envelope.
    pub fn wrap<'a, C>(&'a self, object: &'static str, choices: &'a [C], usage: Option<Usage>) -> Wrapped<'a, C> {
        let (id, created, model) = (self.id.as_str(), self.created, self.service.name());
        let usage = usage.map(|usage| self.usage(usage));
        Wrapped { id, object, created, model, choices, usage, prompt_logprobs: None, prompt_token_ids: None }
    }

    /// The tokens of the prompt that `choice` answers, if they were asked for.
    pub fn prompt_ids(&self, choice: usize) -> Option<&[TokenId]> {
        self.prompt_ids.get(choice / self.choices).map(Vec::as_slice)
    }

    /// `prompt_logprobs`, if they were asked for and `part` has them.
    pub fn prompt_logprobs(&self, part: &Part) -> Option<Value> {
        (self.delivery.prompt_logprobs && !part.prompt.is_empty()).then(|| self.speller().prompt(&part.prompt))
    }

    /// Names tokens as the client asked.
    pub fn speller(&self) -> Speller<'_> {
        Speller { tokenizer: self.service.engine.tokenizer(), as_ids: self.delivery.tokens_as_ids }
    }

    fn usage(&self, usage: Usage) -> Value {
        let Usage { prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, .. } = usage;
        let cached = self.service.args.enable_prompt_tokens_details.then(|| json!({"cached_tokens": cached_tokens}));
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": cached,
            "completion_tokens_details": (reasoning_tokens > 0).then(|| json!({"reasoning_tokens": reasoning_tokens})),
        })
    }
}
