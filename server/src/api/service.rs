//! What the routes share, and the way of a body from its bytes to its answer.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use hyper::HeaderMap;
use jumar::{Cancellation, Engine, Settings};

use super::chat::ChatCompletions;
use super::completions::Completions;
use super::dialect::{Dialect, Heading};
use super::fields::{Allowance, Fields};
use super::job::Job;
use super::lane::{Lane, Lanes};
use super::messages::{self, Messages};
use super::responses::{Responses, Store};
use super::retrieval::{self, Pooling};
use super::{Budget, Endpoint, Held, Hold, Response, Result, adapters, tokenize, unix_time};
use crate::cli::ServerArgs;
use crate::metrics::{Metrics, Tracker};

/// While a body is understood, its text is also held as strings, as a template's variables and output, and as tokens.
pub(super) const BODY_COPIES: usize = 6;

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
    /// When it started, in seconds since 1970.
    pub(super) started: u64,
    lanes: Lanes,
}

/// What a request brings beside its body.
pub(super) struct Incoming<'a> {
    pub service: &'a Service,
    pub headers: &'a HeaderMap,
    /// The name that the reply gives its model.
    pub model: &'a str,
    /// The same, if that is an adapter.
    pub adapter: Option<&'a str>,
    /// Thrown when the client leaves.
    pub cancellation: &'a Cancellation,
    pub hold: &'a Hold,
    pub lane: &'a Cell<Lane>,
}

/// What is left to do when a body has been understood.
pub enum Understood {
    /// Nothing.
    Answer(Response),
    /// To run it, on this account.
    Generate(Job, Hold),
    /// To wait for its rows, on this account.
    Pool(Pooling, Hold),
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
            lanes: Lanes::new(),
        }
    }

    /// The model's name in replies and metrics.
    pub fn name(&self) -> &str {
        &self.args.served_model_name[0]
    }

    /// Starts to time a request that was just submitted, as [`Metrics::track`] says.
    pub(super) fn track(
        &self,
        heading: &Heading,
        arrived: Instant,
        prompts: Vec<(usize, usize)>,
        choices: usize,
    ) -> Tracker {
        let log_as = (!self.args.disable_log_requests).then(|| heading.id.clone());
        self.metrics.track(log_as, arrived, prompts, choices)
    }

    /// Answers a request with a body. Dropping the future, or the answer, cancels the request.
    pub async fn post(self: &Arc<Self>, endpoint: Endpoint, headers: HeaderMap, body: Held) -> Result<Response> {
        let arrived = Instant::now();
        let answer = match self.understand_in_turn(endpoint, headers, body).await {
            Ok(Understood::Answer(response)) => Ok(response),
            Ok(Understood::Generate(job, hold)) => job.run(self, hold, arrived).await,
            Ok(Understood::Pool(pooling, hold)) => pooling.run(self, hold, arrived).await,
            Err(error) => Err(error),
        };
        if let Err(error) = &answer
            && !self.args.disable_log_requests
        {
            error.log(endpoint);
        }
        answer
    }

    async fn understand_in_turn(
        self: &Arc<Self>,
        endpoint: Endpoint,
        headers: HeaderMap,
        body: Held,
    ) -> Result<Understood> {
        let mut lane = match endpoint {
            Endpoint::LoadAdapter => Lane::Adapters,
            _ => Lane::of_text(body.bytes.len()),
        };
        let mut request = (headers, body);
        loop {
            let service = Arc::clone(self);
            let (headers, body) = request;
            let attempt = self.lanes.run(lane, move |cancellation| {
                let needed = Cell::new(lane);
                let understood = service.understand(endpoint, &headers, &body, &needed, cancellation);
                if needed.get() == lane {
                    return ControlFlow::Break(understood);
                }
                body.hold.set(body.bytes.len()).expect("it held more");
                ControlFlow::Continue(((headers, body), needed.get()))
            });
            match attempt.await? {
                ControlFlow::Break(understood) => return understood,
                ControlFlow::Continue(again) => (request, lane) = again,
            }
        }
    }

    /// Parses, checks and tokenises a body. It blocks. If it changes `lane`, it must be called again in that one.
    pub fn understand(
        &self,
        endpoint: Endpoint,
        headers: &HeaderMap,
        body: &Held,
        lane: &Cell<Lane>,
        cancellation: &Cancellation,
    ) -> Result<Understood> {
        let Held { bytes, hold } = body;
        let limits = &self.args.limits;
        hold.set(bytes.len() * BODY_COPIES)?;
        let allowance = Allowance::new(limits.max_json_values, hold);
        let fields = Fields::parse(bytes, limits.max_json_depth.into(), &allowance)?;
        let adapter = self.adapter(&fields)?;
        let model = adapter.as_deref().unwrap_or(self.name());
        let incoming =
            Incoming { service: self, headers, model, adapter: adapter.as_deref(), cancellation, hold, lane };
        Ok(match endpoint {
            Endpoint::Chat => Understood::Generate(ChatCompletions::read(&incoming, &fields)?, hold.take()),
            Endpoint::Completions => Understood::Generate(Completions::read(&incoming, &fields)?, hold.take()),
            Endpoint::Messages => Understood::Generate(Messages::read(&incoming, &fields)?, hold.take()),
            Endpoint::Responses => Understood::Generate(Responses::read(&incoming, &fields)?, hold.take()),
            Endpoint::CountTokens => Understood::Answer(messages::count_tokens(&incoming, &fields)?),
            Endpoint::Tokenize => Understood::Answer(tokenize::tokenize(&incoming, &fields)?),
            Endpoint::Detokenize => Understood::Answer(tokenize::detokenize(&incoming, &fields)?),
            Endpoint::Embeddings => Understood::Pool(retrieval::embed(&incoming, &fields)?, hold.take()),
            Endpoint::Score => Understood::Pool(retrieval::score(&incoming, &fields)?, hold.take()),
            Endpoint::Rerank => Understood::Pool(retrieval::rerank(&incoming, &fields)?, hold.take()),
            Endpoint::LoadAdapter => Understood::Answer(adapters::load(self, &fields)?),
            Endpoint::UnloadAdapter => Understood::Answer(adapters::unload(self, &fields)?),
        })
    }
}
