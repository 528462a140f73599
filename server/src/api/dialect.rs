//! What sets one API for generating apart from another. All else is the [job](super::job)'s, and exists once.

use std::time::Duration;

use hyper::header::{HeaderName, HeaderValue};
use jumar::{Delta, Handover, Usage};
use serde::Serialize;
use serde_json::Value;

use super::fields::Fields;
use super::job::Job;
use super::part::Part;
use super::stream::write_comment;
use super::{ApiError, Hold, Incoming, Response, Result, held_json, transfer, unix_time};

/// The header in which a client names its request, and gets that name back.
pub const REQUEST_ID: &str = "x-request-id";
/// The most bytes of an id that a client chooses.
const MAX_ID: usize = 256;
/// How often an agent hears of a stream that has nothing to say. Its first prompt can take minutes, and it would give up.
pub(super) const AGENTS_KEEP_ALIVE: Duration = Duration::from_secs(10);

/// An API for generating. A value is the writer of one reply.
pub(super) trait Dialect: Send + 'static {
    /// Understands a request, and renders and tokenises its prompts. It blocks.
    fn read(incoming: &Incoming, fields: &Fields) -> Result<Job>
    where
        Self: Sized;

    /// The body of the answer that tells of an error.
    fn error_body(error: &ApiError) -> Value
    where
        Self: Sized,
    {
        error.body()
    }

    /// What the reply is called, and how it is sent.
    fn heading(&self) -> &Heading;

    /// The bytes of the request that it keeps until the reply has ended.
    fn bytes(&self) -> usize {
        0
    }

    /// Whether the reply says anything of a generated token beside its text.
    fn shows_token(&self, _is_thought: bool) -> bool {
        false
    }

    /// Whether it holds on to what it has streamed, which then counts as the request's memory.
    fn keeps_events(&self) -> bool {
        false
    }

    /// Learns that the model is thinking. Thoughts without any text leave no other trace in a delta.
    fn note_thought(&mut self) {}

    /// Takes what a choice has gained. What it adds to `part` comes back to be written.
    fn gather(&mut self, part: &mut Part, delta: Delta) {
        part.add(delta);
    }

    /// Writes the events for what a choice has gained, which may be none.
    fn write_events(&mut self, choice: usize, part: &Part, usage: Usage, out: &mut Vec<u8>);

    /// How long its stream may be silent, unless a flag says. Zero is for ever, which is the default because vLLM's
    /// benchmark client loses every event after a comment.
    fn keep_alive(&self) -> Duration {
        Duration::ZERO
    }

    /// Breaks a silence, with something that changes nothing for the client.
    fn write_keep_alive(&mut self, out: &mut Vec<u8>) {
        write_comment(out);
    }

    /// Writes the events that end a stream, whether its choices have ended or it has failed.
    fn write_end(&mut self, outcome: Result<Usage>, out: &mut Vec<u8>);

    /// The answer to a request that is not streamed, from the whole of each choice.
    fn whole(&mut self, parts: &[Part], usage: Usage, outlet: Outlet) -> Result<Response>;
}

/// Makes the answer to a request that is not streamed.
pub(super) struct Outlet {
    pub hold: Hold,
    /// What a router must pass on to another server.
    pub handover: Option<Handover>,
}

impl Outlet {
    /// The object `reply`, with the handover as one more member.
    pub fn json(self, reply: &impl Serialize) -> Result<Response> {
        match &self.handover {
            Some(handover) => held_json(&transfer::Handed::new(reply, handover), self.hold),
            None => held_json(reply, self.hold),
        }
    }
}

/// What a reply has in every dialect.
pub(super) struct Heading {
    /// The client's name for the request, or a random one.
    request_id: String,
    /// The name of the reply.
    pub id: String,
    /// The name of the model that writes it.
    pub model: String,
    /// When it was asked for, in seconds since 1970.
    pub created: u64,
    /// Whether it is sent as server-sent events.
    pub stream: bool,
}

impl Heading {
    /// The heading of a reply whose id is `prefix` and then the request's.
    pub fn read(incoming: &Incoming, fields: &Fields, prefix: &str) -> Result<Self> {
        let header = incoming.headers.get(REQUEST_ID);
        let from_header = header.map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
        let request_id = from_header.or(fields.take("request_id")?).unwrap_or_else(random_id);
        if request_id.len() > MAX_ID {
            let message = format!("a request's id may have at most {MAX_ID} bytes");
            return Err(ApiError::bad_request(message).about("request_id"));
        }
        Ok(Self {
            id: format!("{prefix}{request_id}"),
            request_id,
            model: incoming.model.to_owned(),
            created: unix_time(),
            stream: fields.take_or_default("stream")?,
        })
    }

    /// The header that names the request in its answer, if the name is fit for one.
    pub fn header(&self) -> Option<(HeaderName, HeaderValue)> {
        Some((HeaderName::from_static(REQUEST_ID), HeaderValue::from_str(&self.request_id).ok()?))
    }
}

/// A name that nothing else has. It need not be secret.
pub fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
