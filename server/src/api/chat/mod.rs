//! `/v1/chat/completions`.

pub(super) mod input;
mod output;

use jumar::{ToolChoice, Usage};

use super::choices::{Delivery, Envelope};
use super::dialect::{Dialect, Heading, Outlet};
use super::fields::Fields;
use super::job::Job;
use super::part::Part;
use super::{Incoming, Response, Result, options};

const ROLE: &str = "assistant";

/// Writes the choices of a chat.
pub(super) struct ChatCompletions {
    envelope: Envelope,
    logprobs: bool,
    /// Whether the client wants the thoughts.
    reasoning: bool,
    /// Whether the client named the function to call, in which case the reply ends with `stop`.
    named_tool: bool,
    /// What each choice's content opens with.
    echo: String,
    /// Of each streamed choice.
    progress: Vec<Progress>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    begun: bool,
    has_calls: bool,
}

impl Dialect for ChatCompletions {
    fn read(incoming: &Incoming, fields: &Fields) -> Result<Job> {
        let service = incoming.service;
        let heading = Heading::read(incoming, fields, "chatcmpl-")?;
        let mut request = options::request(incoming, fields)?;
        let delivery = Delivery::read(service, fields, &request, heading.stream)?;
        if request.stopping.max_tokens == Some(0) {
            let is_new_name = fields.peek("max_completion_tokens").is_some();
            let limit = if is_new_name { "max_completion_tokens" } else { "max_tokens" };
            return Err(fields.invalid(limit, "must be at least 1"));
        }
        let alternatives = options::alternatives(service, fields, "top_logprobs")?.unwrap_or(0);
        request.logprobs = fields.take_or_default::<bool>("logprobs")?.then_some(alternatives);
        if request.logprobs.is_none() && alternatives > 0 {
            return Err(fields.invalid("top_logprobs", "needs logprobs to be true"));
        }

        let mut chat = input::chat(incoming, fields)?;
        let reasoning = fields.take("include_reasoning")?.unwrap_or(true);
        chat.separate_reasoning = fields.take_or_default("separate_reasoning")? || !reasoning;
        chat.stream_tool_calls = heading.stream;
        let named_tool = matches!(chat.tool_choice, ToolChoice::Function(_));
        let echoed = chat.messages.last().filter(|last| delivery.echo && last.role == ROLE);
        let echo = echoed.map(|last| last.content.clone()).unwrap_or_default();
        let prepared = service.engine.prepare_batch(&request, [chat.into()])?;
        let dialect = Self {
            envelope: Envelope::new(service, heading, &prepared, request.choices, delivery)?,
            logprobs: request.logprobs.is_some(),
            reasoning,
            named_tool,
            echo,
            progress: vec![Progress::default(); request.choices],
        };
        Ok(Job::new(service, &request, prepared, dialect))
    }

    fn heading(&self) -> &Heading {
        &self.envelope.heading
    }

    fn bytes(&self) -> usize {
        self.echo.len()
    }

    fn shows_token(&self, is_thought: bool) -> bool {
        // Log-probabilities and ids would spell out the thoughts that the client asked not to get.
        (self.logprobs || self.envelope.delivery.token_ids) && (self.reasoning || !is_thought)
    }

    fn write_events(&mut self, choice: usize, part: &Part, usage: Usage, out: &mut Vec<u8>) {
        self.write_chunks(choice, part, self.envelope.delivery.continuous_usage.then_some(usage), out);
    }

    fn write_end(&mut self, outcome: Result<Usage>, out: &mut Vec<u8>) {
        self.envelope.write_end(output::CHUNK, outcome, out);
    }

    fn whole(&mut self, parts: &[Part], usage: Usage, outlet: Outlet) -> Result<Response> {
        outlet.json(&self.reply(parts, usage))
    }
}
