//! `/v1/responses`: OpenAI's Responses API.

mod events;
mod input;
mod item;
mod output;
mod store;
mod tools;

use std::time::Duration;

use hyper::StatusCode;
use jumar::{Delta, Request, Truncation, Usage};
use serde_json::{Value, json};

use self::events::Events;
use self::input::Conversation;
use self::item::Status;
use self::output::Output;
pub use self::store::Store;
use super::dialect::{AGENTS_KEEP_ALIVE, Dialect, Heading, Outlet};
use super::fields::Fields;
use super::job::Job;
use super::lazy::Member;
use super::part::Part;
use super::stream::write_comment;
use super::{ApiError, Incoming, Response, Result, blocks, format, options};

/// The engine's names for fields, with this API's.
pub(super) const FIELDS: &[(&str, &str)] =
    &[("messages", "input"), ("max_tokens", "max_output_tokens"), ("response_format", "text.format")];

/// Fields that need more of a server than its model, with what to use in their place.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("background", "stream the response, or use `jumar run-batch`"),
    ("conversation", "send the whole conversation, or use previous_response_id"),
    ("prompt", "send the template's text as instructions"),
];

/// Writes a response.
pub(super) struct Responses {
    output: Output,
    logprobs: bool,
    /// Whether the client wants the thoughts.
    reasoning: bool,
    /// How many events have been written.
    events: usize,
}

impl Dialect for Responses {
    fn read(incoming: &Incoming, fields: &Fields) -> Result<Job> {
        options::refuse(fields, UNSUPPORTED)?;
        let heading = Heading::read(incoming, fields, "")?;
        let request = request(incoming, fields)?;
        let Conversation { chat, toolbox, items } = input::conversation(incoming, fields)?;
        let prepared = blocks::prepare(incoming, fields, &request, chat)?;
        let dialect = Self {
            output: Output::new(incoming.service, fields, heading, toolbox, items),
            logprobs: request.logprobs.is_some(),
            reasoning: fields.take("include_reasoning")?.unwrap_or(true),
            events: 0,
        };
        Ok(Job::new(incoming.service, &request, prepared, dialect))
    }

    fn error_body(error: &ApiError) -> Value {
        error.renamed(FIELDS).body()
    }

    fn heading(&self) -> &Heading {
        &self.output.heading
    }

    fn bytes(&self) -> usize {
        self.output.bytes()
    }

    fn shows_token(&self, is_thought: bool) -> bool {
        self.logprobs && !is_thought
    }

    fn keeps_events(&self) -> bool {
        true
    }

    fn note_thought(&mut self) {
        self.output.cutter.has_thought = true;
    }

    fn gather(&mut self, part: &mut Part, delta: Delta) {
        // A delta at a time even for a whole reply, as only that tells which item a token belongs to.
        if self.output.heading.stream { part.add(delta) } else { self.output.add(&delta, self.reasoning, None) }
    }

    fn write_events(&mut self, _choice: usize, part: &Part, _usage: Usage, out: &mut Vec<u8>) {
        self.begin(out);
        self.output.add(&part.delta, self.reasoning, Some(Events { out, count: &mut self.events }));
    }

    fn keep_alive(&self) -> Duration {
        AGENTS_KEEP_ALIVE
    }

    fn write_keep_alive(&mut self, out: &mut Vec<u8>) {
        if self.events == 0 {
            self.begin(out);
        } else if self.output.is_empty() {
            // Some clients wait for events, and do not notice a comment. Later on, this one would reset their items.
            Events { out, count: &mut self.events }
                .write("response.in_progress", Member("response", self.output.wire()));
        } else {
            write_comment(out);
        }
    }

    fn write_end(&mut self, outcome: Result<Usage>, out: &mut Vec<u8>) {
        self.begin(out);
        let mut events = Events { out, count: &mut self.events };
        match outcome {
            Ok(usage) => self.output.end(usage),
            Err(error) => {
                let code = match error.status() {
                    StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
                    status if status.is_server_error() => "server_error",
                    _ => "invalid_prompt",
                };
                let error = Self::error_body(&error)["error"].take();
                let (message, param) = (&error["message"], &error["param"]);
                // OpenAI's SDKs raise an error only for an event that has the member `error`.
                events.write("error", json!({"code": code, "message": message, "param": param, "error": error}));
                self.output.fail(json!({"code": code, "message": message}));
            }
        }
        let name = match self.output.status {
            Status::Completed => "response.completed",
            Status::Incomplete => "response.incomplete",
            Status::Failed | Status::InProgress => "response.failed",
        };
        events.write(name, Member("response", self.output.wire()));
    }

    fn whole(&mut self, _parts: &[Part], usage: Usage, outlet: Outlet) -> Result<Response> {
        self.output.end(usage);
        outlet.json(&self.output.wire())
    }
}

impl Responses {
    /// Opens the stream, unless that has been done.
    fn begin(&mut self, out: &mut Vec<u8>) {
        if self.events == 0 {
            let mut events = Events { out, count: &mut self.events };
            for name in ["response.created", "response.in_progress"] {
                events.write(name, Member("response", self.output.wire()));
            }
        }
    }
}

/// Reads the fields that say what to generate.
fn request(incoming: &Incoming, fields: &Fields) -> Result<Request> {
    let mut request = options::request(incoming, fields)?;
    request.stopping.max_tokens = fields.take("max_output_tokens")?.or(request.stopping.max_tokens);
    if request.stopping.max_tokens == Some(0) {
        return Err(fields.invalid("max_output_tokens", "must be at least 1"));
    }
    if let Some(text) = fields.take::<Fields>("text")?
        && let Some(given) = text.take("format")?
    {
        request.format = format::flat(&given)?.or(request.format.take());
    }
    match fields.take::<String>("truncation")?.as_deref() {
        None | Some("disabled") => {}
        Some("auto") => request.truncation = Some(Truncation::KeepLast(usize::MAX)),
        Some(_) => return Err(fields.invalid("truncation", "must be auto or disabled")),
    }
    let alternatives = options::alternatives(incoming.service, fields, "top_logprobs")?.unwrap_or(0);
    let included: Vec<String> = fields.take_or_default("include")?;
    let is_scored = alternatives > 0 || included.iter().any(|name| name == "message.output_text.logprobs");
    request.logprobs = is_scored.then_some(alternatives);
    Ok(request)
}
