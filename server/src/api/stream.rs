//! Server-sent events. hyper polls the engine through this body, with no task or queue between them: whatever is
//! ready goes out in one write, and a client that does not read is simply not polled for.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Either;
use hyper::body::{Body, Frame};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use serde::Serialize;
use tokio::time::{Instant, Interval, interval_at};

use super::job::Reply;
use super::lazy::{Member, Merged};
use super::{Response, write_json};

/// A frame ends once it has this much, so that a backlog cannot hold up the other streams.
const FRAME: usize = 16 << 10;

/// The body of a streamed reply.
pub struct EventStream {
    /// It holds the request until its last event is written.
    reply: Option<Box<Reply>>,
    /// Ticks when nothing has been written for too long.
    silence: Option<Interval>,
}

impl EventStream {
    /// A stream that is never silent for longer than `keep_alive`, unless that is zero.
    pub(super) fn response(reply: Reply, keep_alive: Duration) -> Response {
        let silence = (!keep_alive.is_zero()).then(|| interval_at(Instant::now() + keep_alive, keep_alive));
        let mut response = Response::new(Either::Right(Self { reply: Some(Box::new(reply)), silence }));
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
        let Self { reply: running, silence } = &mut *self;
        let Some(reply) = running else { return Poll::Ready(None) };
        let mut out = Vec::new();
        while out.len() < FRAME {
            match reply.poll_growth(context) {
                Poll::Pending if out.is_empty() => {
                    if silence.as_mut().is_none_or(|silence| silence.poll_tick(context).is_pending()) {
                        return Poll::Pending;
                    }
                    reply.write_keep_alive(&mut out);
                }
                Poll::Pending => break,
                Poll::Ready(Ok(Some(choice))) => reply.write_events(choice, &mut out),
                Poll::Ready(end) => {
                    reply.write_end(end.map(drop), &mut out);
                    *running = None;
                    break;
                }
            }
        }
        if let Some(silence) = silence {
            silence.reset();
        }
        Poll::Ready(Some(Ok(Frame::data(out.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.reply.is_none()
    }
}

/// Writes one event. JSON escapes line breaks, so no text can end it early.
pub fn write_event(out: &mut Vec<u8>, value: &impl Serialize) {
    out.reserve(256);
    out.extend_from_slice(b"data: ");
    write_json(out, value);
    out.extend_from_slice(b"\n\n");
}

/// Writes what is no event, but shows a client and a proxy that the server is there.
pub fn write_comment(out: &mut Vec<u8>) {
    out.extend_from_slice(b": keep-alive\n\n");
}

/// Writes an event that has a name, which is also its `type`, and the members of `body`.
pub fn write_named(out: &mut Vec<u8>, name: &str, body: impl Serialize) {
    for piece in ["event: ", name, "\n"] {
        out.extend_from_slice(piece.as_bytes());
    }
    write_event(out, &Merged(Member("type", name), body));
}
