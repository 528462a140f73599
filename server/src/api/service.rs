//! What the routes share, and the way of a body from its bytes to its answer.

use std::sync::Arc;
use std::time::Instant;

use hyper::{HeaderMap, StatusCode};
use jumar::{Engine, Settings};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::error::excerpt;
use super::fields::Fields;
use super::job::Job;
use super::{ApiError, Response, Result, chat, completions, json, off_thread, tokenize, unix_time};
use crate::cli::ServerArgs;
use crate::metrics::Metrics;

/// A body of this size takes tens of milliseconds to tokenise, and far more memory than its own.
const LARGE_BODY: usize = 256 << 10;
/// So few of those are worked on at once that they leave threads and memory for the others.
const LARGE_BODIES_AT_ONCE: usize = 2;

/// A route that takes a JSON body.
#[derive(Clone, Copy, Debug)]
pub enum Endpoint {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// `/tokenize`
    Tokenize,
    /// `/detokenize`
    Detokenize,
}

/// What the routes share.
pub struct Service {
    /// The running model.
    pub engine: Engine,
    /// The flags. `served_model_name` is not empty.
    pub args: ServerArgs,
    /// What `/metrics` shows.
    pub metrics: Metrics,
    started: u64,
    large_bodies: Arc<Semaphore>,
}

/// What is left to do when a body has been understood.
pub enum Understood {
    /// Nothing.
    Answer(Response),
    /// To run it.
    Generate(Job),
}

impl Service {
    /// The service for an engine that was built with `settings`.
    pub fn new(engine: Engine, mut args: ServerArgs, settings: &Settings) -> Self {
        if args.served_model_name.is_empty() {
            args.served_model_name.push(engine.info().model.clone());
        }
        let metrics = Metrics::new(&engine, &args.served_model_name[0], settings);
        Self {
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
        let info = self.engine.info();
        let card = |name: &String| {
            json!({
                "id": name, "object": "model", "created": self.started, "owned_by": "vllm", "root": info.model,
                "parent": null, "max_model_len": info.max_model_len, "permission": [],
            })
        };
        json!({"object": "list", "data": self.args.served_model_name.iter().map(card).collect::<Value>()})
    }

    /// Answers a request with a body. Dropping the future, or the answer, cancels the request.
    pub async fn post(
        self: &Arc<Self>,
        endpoint: Endpoint,
        headers: HeaderMap,
        body: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Response> {
        let arrived = Instant::now();
        let turn = match body.as_ref().len() >= LARGE_BODY {
            true => Arc::clone(&self.large_bodies).acquire_owned().await.ok(),
            false => None,
        };
        let service = Arc::clone(self);
        let understood = off_thread(move || {
            let _turn = turn;
            service.understand(endpoint, &headers, body.as_ref())
        });
        let answer = match understood.await.flatten() {
            Ok(Understood::Answer(response)) => Ok(response),
            Ok(Understood::Generate(job)) => job.run(self, arrived).await,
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
    pub fn understand(&self, endpoint: Endpoint, headers: &HeaderMap, body: &[u8]) -> Result<Understood> {
        let mut fields = Fields::parse(body, self.args.limits.max_json_depth.into())?;
        if let Some(name) = fields.take::<String>("model")?
            && !name.is_empty()
            && !self.args.served_model_name.contains(&name)
        {
            let message = format!("The model `{}` does not exist. This server has `{}`.", excerpt(&name), self.name());
            return Err(ApiError::new(StatusCode::NOT_FOUND, message).about("model"));
        }
        Ok(match endpoint {
            Endpoint::Chat => Understood::Generate(chat::job(self, headers, fields)?),
            Endpoint::Completions => Understood::Generate(completions::job(self, headers, fields)?),
            Endpoint::Tokenize => Understood::Answer(json(&tokenize::tokenize(self, fields)?)),
            Endpoint::Detokenize => Understood::Answer(json(&tokenize::detokenize(self, fields)?)),
        })
    }
}
