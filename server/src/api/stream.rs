//! Server-sent events. hyper polls the engine through this body, with no task or queue between them: whatever is
//! ready goes out in one write, and a client that does not read is simply not polled for.
//!
//! No comment is ever sent to keep a connection alive, as vLLM's benchmark client loses every event after one.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::Either;
use hyper::body::{Body, Frame};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use serde::Serialize;

use super::job::Reply;
use super::lazy::{Member, Merged};
use super::{Response, write_json};

/// A frame ends once it has this much, so that a backlog cannot hold up the other streams.
const FRAME: usize = 16 << 10;

/// The body of a streamed reply. It holds the request until its last event is written.
pub struct EventStream(Option<Box<Reply>>);

impl EventStream {
    pub(super) fn response(reply: Reply) -> Response {
        let mut response = Response::new(Either::Right(Self(Some(Box::new(reply)))));
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // nginx would otherwise hold the events back.
        headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        response
    }
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(reply) = &mut self.0 else { return Poll::Ready(None) };
        let mut out = Vec::new();
        while out.len() < FRAME {
            match reply.poll_growth(context) {
                Poll::Pending if out.is_empty() => return Poll::Pending,
                Poll::Pending => break,
                Poll::Ready(Ok(Some(choice))) => reply.write_events(choice, &mut out),
                Poll::Ready(end) => {
                    reply.write_end(end.map(drop), &mut out);
                    self.0 = None;
                    break;
                }
            }
        }
        Poll::Ready(Some(Ok(Frame::data(out.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}

/// Writes one event. JSON escapes line breaks, so no text can end it early.
pub fn write_event(out: &mut Vec<u8>, value: &impl Serialize) {
    out.reserve(256);
    out.extend_from_slice(b"data: ");
    write_json(out, value);
    out.extend_from_slice(b"\n\n");
}

/// Writes an event that has a name, which is also its `type`, and the members of `body`.
pub fn write_named(out: &mut Vec<u8>, name: &str, body: impl Serialize) {
    for piece in ["event: ", name, "\n"] {
        out.extend_from_slice(piece.as_bytes());
    }
    write_event(out, &Merged(Member("type", name), body));
}
