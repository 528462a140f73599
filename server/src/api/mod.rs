//! The wire format: OpenAI's API with vLLM's additions. No other module knows it.
//!
//! A body is parsed, rendered and tokenised on a blocking thread, which gives a [`job::Job`]. The I/O thread submits
//! that and turns its events into JSON. This module checks the types of fields, and the engine checks their values.

mod chat;
mod completions;
mod delivery;
mod envelope;
mod error;
mod fields;
mod format;
mod job;
mod logprobs;
mod messages;
mod options;
mod part;
mod service;
mod stream;
mod tokenize;

use std::time::SystemTime;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;
use tokio::task::AbortHandle;

pub use error::ApiError;
pub use service::{Endpoint, Service};

/// An answer, whole or streamed.
pub type Response = hyper::Response<Either<Full<Bytes>, stream::EventStream>>;

type Result<T> = std::result::Result<T, ApiError>;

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
