//! `/v1/messages` and `/v1/messages/count_tokens`: Anthropic's Messages API.

mod input;
mod output;

use std::time::Duration;

use hyper::StatusCode;
use jumar::{Finish, Format, Request, Usage};
use serde_json::{Value, json};

use super::blocks::{self, Block, Cutter};
use super::dialect::{AGENTS_KEEP_ALIVE, Dialect, Heading, Outlet};
use super::fields::Fields;
use super::job::Job;
use super::part::Part;
use super::stream::write_named;
use super::{ApiError, Incoming, Response, Result, format, held_json, options};

/// The engine's names for fields, with this API's.
pub(super) const FIELDS: &[(&str, &str)] = &[("stop", "stop_sequences"), ("response_format", "output_config.format")];

/// Writes a message.
pub(super) struct Messages {
    heading: Heading,
    cutter: Cutter,
    /// The last block that has been streamed, with its index.
    last: Option<(usize, Block)>,
    has_begun: bool,
    has_calls: bool,
    finish: Option<Finish>,
}

impl Dialect for Messages {
    fn read(incoming: &Incoming, fields: &Fields) -> Result<Job> {
        let heading = Heading::read(incoming, fields, "msg_")?;
        let mut request = options::request(incoming, fields)?;
        if fields.require::<usize>("max_tokens")? == 0 {
            return Err(fields.invalid("max_tokens", "must be at least 1"));
        }
        request.stopping.strings.extend(fields.take_or_default::<Vec<String>>("stop_sequences")?);
        request.format = output_format(fields)?.or(request.format.take());
        let prepared = blocks::prepare(incoming, fields, &request, input::chat(incoming, fields)?)?;
        let cutter = Cutter::default();
        let dialect = Self { heading, cutter, last: None, has_begun: false, has_calls: false, finish: None };
        Ok(Job::new(incoming.service, &request, prepared, dialect))
    }

    fn error_body(error: &ApiError) -> Value {
        let kind = match error.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let mut message = error.renamed(FIELDS).to_string();
        if message.contains("maximum context length") {
            // At these words an agent shortens its history and asks again.
            message.insert_str(0, "prompt is too long: ");
        }
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }

    fn heading(&self) -> &Heading {
        &self.heading
    }

    fn note_thought(&mut self) {
        self.cutter.has_thought = true;
    }

    fn write_events(&mut self, _choice: usize, part: &Part, usage: Usage, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            write_named(out, "message_start", json!({"message": self.message(Vec::new(), usage)}));
        }
        for change in self.follow(&part.delta) {
            self.write_change(change, out);
        }
    }

    fn keep_alive(&self) -> Duration {
        AGENTS_KEEP_ALIVE
    }

    fn write_keep_alive(&mut self, out: &mut Vec<u8>) {
        write_named(out, "ping", json!({}));
    }

    fn write_end(&mut self, outcome: Result<Usage>, out: &mut Vec<u8>) {
        match outcome {
            Ok(usage) => {
                write_named(out, "message_delta", json!({"delta": self.ending(), "usage": output::counts(usage)}));
                write_named(out, "message_stop", json!({}));
            }
            Err(error) => write_named(out, "error", json!({"error": Self::error_body(&error)["error"]})),
        }
    }

    fn whole(&mut self, parts: &[Part], usage: Usage, outlet: Outlet) -> Result<Response> {
        let content = output::content(self.follow(&parts[0].delta));
        outlet.json(&self.message(content, usage))
    }
}

/// The form that the reply must have. `output_format` is the field's first name, which clients still send.
fn output_format(fields: &Fields) -> Result<Option<Format>> {
    let config = fields.take::<Fields>("output_config")?;
    let given = config.map(|config| config.take::<Fields>("format")).transpose()?.flatten();
    given.or(fields.take("output_format")?).map_or(Ok(None), |given| format::flat(&given))
}

/// The tokens of the prompt that a request would have.
pub(super) fn count_tokens(incoming: &Incoming, fields: &Fields) -> Result<Response> {
    let mut request = Request::new(input::chat(incoming, fields)?);
    request.cancellation = incoming.cancellation.clone();
    let tokens = incoming.service.engine.count_tokens(request)?;
    held_json(&json!({"input_tokens": tokens}), incoming.hold.take())
}
