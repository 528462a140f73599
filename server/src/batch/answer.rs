//! Runs one line as the server would run its body, and words the result as vLLM does.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Either};
use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use serde_json::json;

use super::input::Line;
use super::output::OPENING;
use crate::api::{ApiError, Endpoint, Held, REQUEST_ID, Service, random_id};

/// The first wait of a request for which the server had no room, in milliseconds. Each further one is twice as long.
const FIRST_WAIT: u64 = 20;
const LONGEST_WAIT: u64 = 5_000;

/// What became of a line.
pub struct Answer {
    /// The line's number.
    pub number: usize,
    /// The status that a client would have got.
    pub status: StatusCode,
    /// Its line in the file of results.
    pub text: Vec<u8>,
}

/// Answers a line.
pub async fn answer(service: Arc<Service>, Line { number, custom_id, request }: Line) -> Answer {
    let id = random_id();
    let outcome = match request {
        Ok((endpoint, body)) => {
            post_in_turn(&service, endpoint, &body, &id).await.map_err(|error| endpoint.reworded(error))
        }
        Err(error) => Err(error),
    };
    let (status, body, error) = match outcome {
        Ok(body) => (StatusCode::OK, body, json!(null)),
        Err(error) => {
            let mut told = error.body();
            told["error"]["message"] = json!(format!("line {number}: {error}"));
            (error.status(), Bytes::from_static(b"null"), told)
        }
    };
    // The body is JSON already, and may be large, so it is not parsed to be written again.
    let code = status.as_u16();
    let head = format!(
        r#"{OPENING}{id}","custom_id":{custom_id},"response":{{"status_code":{code},"request_id":"{id}","body":"#
    );
    let tail = format!("}},\"error\":{error}}}\n");
    // A message has a call's arguments as the model laid them out. In JSON a raw line break is only ever layout.
    let body = body.iter().copied().filter(|byte| !matches!(byte, b'\n' | b'\r'));
    Answer { number, status, text: head.bytes().chain(body).chain(tail.bytes()).collect() }
}

/// A full queue or budget is no fault of the request's, and empties as the others end.
async fn post_in_turn(service: &Arc<Service>, endpoint: Endpoint, body: &str, id: &str) -> Result<Bytes, ApiError> {
    let mut wait = FIRST_WAIT;
    loop {
        match post(service, endpoint, body, id).await {
            Err(error) if error.status() == StatusCode::TOO_MANY_REQUESTS => {}
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(wait / 2..=wait))).await;
        wait = LONGEST_WAIT.min(2 * wait);
    }
}

async fn post(service: &Arc<Service>, endpoint: Endpoint, body: &str, id: &str) -> Result<Bytes, ApiError> {
    let mut held = Held::new(service.budget.hold());
    held.extend(body.as_bytes())?;
    let id = HeaderValue::from_str(id).expect("an id is hexadecimal");
    let headers = HeaderMap::from_iter([(HeaderName::from_static(REQUEST_ID), id)]);
    match service.post(endpoint, headers, held).await?.into_body() {
        Either::Left(whole) => {
            let Ok(bytes) = whole.collect().await;
            Ok(bytes.to_bytes())
        }
        Either::Right(_) => Err(ApiError::bad_request("stream must be false in a batch")),
    }
}
