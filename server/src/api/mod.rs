//! The wire format: OpenAI's API with vLLM's additions. No other module knows it.
//!
//! A body is parsed, rendered and tokenised on a blocking thread, which gives a [`reply::Job`]. The I/O thread submits
//! that and turns its events into JSON. This module checks the types of fields, and the engine checks their values.

mod chat;
mod completions;
mod error;
mod fields;
mod logprobs;
mod messages;
mod options;
mod reader;
mod reply;
mod stream;
mod tokenize;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use jumar::{Engine, Settings};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

pub use error::ApiError;
use fields::Fields;
pub use reader::RequestReader;

use crate::cli::ServerArgs;
use crate::metrics::Metrics;

/// An answer, whole or streamed.
pub type Response = hyper::Response<Either<Full<Bytes>, stream::EventStream>>;

type Result<T> = std::result::Result<T, ApiError>;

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
enum Understood {
    Answer(Response),
    Generate(reply::Job),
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

    fn understand(&self, endpoint: Endpoint, headers: &HeaderMap, body: &[u8]) -> Result<Understood> {
        let mut fields = Fields::parse(body, self.args.limits.max_json_depth.into())?;
        if let Some(name) = fields.take::<String>("model")?
            && !name.is_empty()
            && !self.args.served_model_name.contains(&name)
        {
            let message =
                format!("The model `{}` does not exist. This server has `{}`.", error::excerpt(&name), self.name());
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

/// Runs `work` where it holds up no stream. If the client leaves before a thread is free, it does not run at all.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    struct Wanted(AbortHandle);
    impl Drop for Wanted {
        fn drop(&mut self) {
            self.0.abort();
        }
    }
    let task = tokio::task::spawn_blocking(work);
    let _wanted = Wanted(task.abort_handle());
    let outcome = task.await;
    outcome.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed; its log has the cause"))
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// 200 with no body.
pub fn empty() -> Response {
    Response::new(Either::Left(Full::default()))
}

/// 200 with this body.
pub fn whole(content_type: &'static str, body: Bytes) -> Response {
    let mut response = Response::new(Either::Left(Full::new(body)));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// 200 with this JSON.
pub fn json(value: &impl Serialize) -> Response {
    let mut body = Vec::new();
    write_json(&mut body, value);
    whole("application/json", body.into())
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("a Vec takes any write, and the keys of our maps are strings");
}
