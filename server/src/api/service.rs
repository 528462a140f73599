//! What the routes share, and the way of a body from its bytes to its answer.

use std::sync::Arc;
use std::time::Instant;

use hyper::{HeaderMap, StatusCode};
use jumar::{Cancellation, Engine, Settings};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::chat::ChatCompletions;
use super::completions::Completions;
use super::dialect::Dialect;
use super::error::excerpt;
use super::fields::{Allowance, Fields};
use super::job::Job;
use super::messages::{self, Messages};
use super::responses::{Responses, Store};
use super::{ApiError, Budget, Held, Hold, Response, Result, off_thread, tokenize, unix_time};
use crate::cli::ServerArgs;
use crate::metrics::Metrics;

/// A body of this size takes tens of milliseconds to tokenise, and far more memory than its own.
const LARGE_BODY: usize = 256 << 10;
/// So few of those are worked on at once that they leave threads and memory for the others.
const LARGE_BODIES_AT_ONCE: usize = 2;
/// While a body is understood, its text is also held as strings, as a template's variables and output, and as tokens.
pub(super) const BODY_COPIES: usize = 6;

/// A route that takes a JSON body.
#[derive(Clone, Copy, Debug)]
pub enum Endpoint {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// `/v1/messages`
    Messages,
    /// `/v1/messages/count_tokens`
    CountTokens,
    /// `/v1/responses`
    Responses,
    /// `/tokenize`
    Tokenize,
    /// `/detokenize`
    Detokenize,
}

impl Endpoint {
    /// Every path that takes a body. The server, a batch and the fuzzer all read this list.
    pub const PATHS: &[(&str, Self)] = &[
        ("/v1/chat/completions", Self::Chat),
        ("/v1/completions", Self::Completions),
        ("/v1/messages", Self::Messages),
        ("/v1/messages/count_tokens", Self::CountTokens),
        ("/v1/responses", Self::Responses),
        ("/tokenize", Self::Tokenize),
        ("/detokenize", Self::Detokenize),
    ];

    /// The one at `path`.
    pub fn at(path: &str) -> Option<Self> {
        Self::PATHS.iter().find(|(known, _)| *known == path.trim_end_matches('/')).map(|&(_, endpoint)| endpoint)
    }

    /// The body that tells its clients of an error.
    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::Messages | Self::CountTokens => Messages::error_body(error),
            Self::Responses => Responses::error_body(error),
            _ => error.body(),
        }
    }
}

/// What the routes share.
pub struct Service {
    /// The running model.
    pub engine: Engine,
    /// The flags. `served_model_name` is not empty.
    pub args: ServerArgs,
    /// What `/metrics` shows.
    pub metrics: Metrics,
    /// The memory of all requests.
    pub budget: Arc<Budget>,
    /// The responses that can be retrieved and continued.
    pub responses: Arc<Store>,
    started: u64,
    large_bodies: Arc<Semaphore>,
}

/// What a request brings beside its body.
pub(super) struct Incoming<'a> {
    pub service: &'a Service,
    pub headers: &'a HeaderMap,
    /// The name that the reply gives its model.
    pub model: &'a str,
    /// Thrown when the client leaves.
    pub cancellation: &'a Cancellation,
    pub hold: &'a Hold,
}

/// What is left to do when a body has been understood.
pub enum Understood {
    /// Nothing.
    Answer(Response),
    /// To run it, on this account.
    Generate(Job, Hold),
}

impl Service {
    /// The service for an engine that was built with `settings`.
    pub fn new(engine: Engine, mut args: ServerArgs, settings: &Settings) -> Self {
        if args.served_model_name.is_empty() {
            args.served_model_name.push(engine.info().model.clone());
        }
        let metrics = Metrics::new(&engine, &args.served_model_name[0], settings);
        let limits = &args.limits;
        let largest_body =
            limits.max_body_bytes.saturating_mul(BODY_COPIES).saturating_add(Allowance::bytes(limits.max_json_values));
        Self {
            budget: Budget::new(limits.max_total_body_bytes, largest_body),
            responses: Store::new(args.response_store_bytes.unwrap_or(0)),
            engine,
            args,
            metrics,
            started: unix_time(),
            large_bodies: Arc::new(Semaphore::new(LARGE_BODIES_AT_ONCE)),
        }
    }

    /// The model's name in replies and metrics.
    pub fn name(&self) -> &str {
        &self.args.served_model_name[0]
    }

    /// The answer to `/v1/models`.
    pub fn models(&self) -> Value {
        let cards: Value = self.args.served_model_name.iter().map(|name| self.card(name)).collect();
        json!({"object": "list", "data": cards})
    }

    /// The answer to `/v1/models/NAME`.
    pub fn model(&self, name: &str) -> Result<Value> {
        self.check_name(name).map(|()| self.card(name))
    }

    fn card(&self, name: &str) -> Value {
        let info = self.engine.info();
        json!({
            "id": name, "object": "model", "created": self.started, "owned_by": "vllm", "root": info.model,
            "parent": null, "max_model_len": info.max_model_len, "permission": [],
        })
    }

    fn check_name(&self, name: &str) -> Result<()> {
        if self.args.served_model_name.iter().any(|served| served == name) {
            return Ok(());
        }
        let message = format!("The model `{}` does not exist. This server has `{}`.", excerpt(name), self.name());
        Err(ApiError::new(StatusCode::NOT_FOUND, message).about("model"))
    }

    /// Answers a request with a body. Dropping the future, or the answer, cancels the request.
    pub async fn post(self: &Arc<Self>, endpoint: Endpoint, headers: HeaderMap, body: Held) -> Result<Response> {
        let arrived = Instant::now();
        let mut turn = None;
        if body.bytes.len() >= LARGE_BODY {
            turn = Arc::clone(&self.large_bodies).acquire_owned().await.ok();
        }
        let service = Arc::clone(self);
        let understood = off_thread(move |cancellation| {
            let _turn = turn;
            service.understand(endpoint, &headers, body, cancellation)
        });
        let answer = match understood.await.flatten() {
            Ok(Understood::Answer(response)) => Ok(response),
            Ok(Understood::Generate(job, hold)) => job.run(self, hold, arrived).await,
            Err(error) => Err(error),
        };
        if let Err(error) = &answer
            && !self.args.disable_log_requests
        {
            error.log(endpoint);
        }
        answer
    }

    /// Parses, checks and tokenises a body. It blocks.
    pub fn understand(
        &self,
        endpoint: Endpoint,
        headers: &HeaderMap,
        body: Held,
        cancellation: &Cancellation,
    ) -> Result<Understood> {
        let Held { bytes, hold } = &body;
        let limits = &self.args.limits;
        hold.set(bytes.len() * BODY_COPIES)?;
        let allowance = Allowance::new(limits.max_json_values, hold);
        let fields = Fields::parse(bytes, limits.max_json_depth.into(), &allowance)?;
        if let Some(name) = fields.take::<String>("model")?.filter(|name| !name.is_empty()) {
            self.check_name(&name)?;
        }
        let incoming = Incoming { service: self, headers, model: self.name(), cancellation, hold };
        Ok(match endpoint {
            Endpoint::Chat => Understood::Generate(ChatCompletions::read(&incoming, &fields)?, hold.take()),
            Endpoint::Completions => Understood::Generate(Completions::read(&incoming, &fields)?, hold.take()),
            Endpoint::Messages => Understood::Generate(Messages::read(&incoming, &fields)?, hold.take()),
            Endpoint::Responses => Understood::Generate(Responses::read(&incoming, &fields)?, hold.take()),
            Endpoint::CountTokens => Understood::Answer(messages::count_tokens(&incoming, &fields)?),
            Endpoint::Tokenize => Understood::Answer(tokenize::tokenize(&incoming, &fields)?),
            Endpoint::Detokenize => Understood::Answer(tokenize::detokenize(&incoming, &fields)?),
        })
    }
}
