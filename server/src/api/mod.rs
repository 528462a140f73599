//! The wire formats, which no other module knows. Each API for generating is a [`dialect::Dialect`] in a folder of its
//! own, and the files beside those folders are what they share.
//!
//! A body is parsed, rendered and tokenised on a blocking thread, which gives a [`job::Job`]. The I/O thread submits
//! that and turns its events into JSON. This module checks the types of fields, and the engine checks their values.

mod adapters;
mod blocks;
mod budget;
mod chat;
mod choices;
mod completions;
mod content;
mod dialect;
mod endpoint;
mod error;
mod fields;
mod format;
mod job;
mod lane;
mod lazy;
mod logprobs;
mod media;
mod messages;
mod models;
mod options;
mod part;
mod responses;
mod retrieval;
mod service;
mod stream;
mod template;
mod threads;
mod tokenize;
mod tools;
mod transfer;
mod turns;

use std::io::{self, BufWriter, Write};
use std::time::SystemTime;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;

pub use budget::{Budget, Held, Hold};
pub use dialect::{REQUEST_ID, random_id};
pub use endpoint::Endpoint;
pub use error::ApiError;
#[cfg(feature = "internals")]
pub use lane::Lane;
pub use lane::PICTURE_THREADS;
use service::Incoming;
pub use service::Service;

/// An answer, whole or streamed.
pub type Response = hyper::Response<Either<Full<Bytes>, stream::EventStream>>;

type Result<T> = std::result::Result<T, ApiError>;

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

/// 200 with this JSON, which is all that `hold` counts from now until it has been sent.
fn held_json(value: &impl Serialize, hold: Hold) -> Result<Response> {
    let mut body = Held::new(hold);
    let mut writer = BufWriter::with_capacity(1024, &mut body);
    let written = serde_json::to_writer(&mut writer, value).map_err(io::Error::from).and_then(|()| writer.flush());
    drop(writer);
    written.map_err(|error| error.downcast::<ApiError>().expect("only the budget refuses a write"))?;
    body.hold.set(body.bytes.len())?;
    Ok(whole("application/json", Bytes::from_owner(body)))
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("a Vec takes any write, and the keys of our maps are strings");
}
