//! `/v1/chat/completions`.

use hyper::HeaderMap;
use jumar::{TokenId, ToolCallDelta, ToolChoice, Usage};
use serde::Serialize;
use serde_json::Value;

use super::delivery::{Delivery, random_id};
use super::envelope::Envelope;
use super::fields::Fields;
use super::job::{Job, Shape};
use super::part::Part;
use super::stream::write_event;
use super::{Result, Service, messages, options};

const ROLE: &str = "assistant";

/// Understands a request, and renders and tokenises its conversation.
pub fn job(service: &Service, headers: &HeaderMap, mut fields: Fields) -> Result<Job> {
    let limit = if fields.peek("max_completion_tokens").is_some() { "max_completion_tokens" } else { "max_tokens" };
    let mut request = options::request(service, headers, &mut fields)?;
    let delivery = Delivery::read(service, headers, &mut fields, &request)?;
    if request.stopping.max_tokens == Some(0) {
        return Err(fields.invalid(limit, "must be at least 1"));
    }
    let alternatives = options::alternatives(service, &mut fields, "top_logprobs")?.unwrap_or(0);
    request.logprobs = fields.take_or_default::<bool>("logprobs")?.then_some(alternatives);
    if request.logprobs.is_none() && alternatives > 0 {
        return Err(fields.invalid("top_logprobs", "needs logprobs to be true"));
    }

    let chat = messages::chat(service, &mut fields)?;
    let echo: bool = fields.take_or_default("echo")?;
    let echoed = chat.messages.last().filter(|last| echo && last.role == ROLE);
    let mut shape = ChatShape {
        logprobs: request.logprobs.is_some(),
        reasoning: fields.take("include_reasoning")?.unwrap_or(true),
        named_tool: matches!(chat.tool_choice, ToolChoice::Function(_)),
        echo: echoed.map(|last| last.content.clone()).unwrap_or_default(),
        progress: Vec::new(),
    };
    let choices = request.choices;
    request.prompt = chat.into();
    let prepared = vec![service.engine.prepare(request)?];
    // Only now is the number of choices known to be within its limit.
    shape.progress.resize(choices, Progress::default());
    Job::new(service, prepared, choices, echo, delivery, Shape::Chat(shape))
}

/// Writes the choices of a chat.
pub struct ChatShape {
    logprobs: bool,
    /// Whether the client wants the thoughts.
    reasoning: bool,
    /// Whether the client named the function to call, in which case the reply ends with `stop`.
    named_tool: bool,
    /// What each choice's content opens with.
    echo: String,
    progress: Vec<Progress>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    begun: bool,
    has_calls: bool,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    body: Body<'a>,
    logprobs: Option<Value>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Option<Vec<TokenId>>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body<'a> {
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Default, Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<Option<&'a str>>,
    /// The same, under the name that older clients read.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

#[derive(Serialize)]
struct Call<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: String,
}

impl ChatShape {
    /// The `object` of a chunk.
    pub const CHUNK: &str = "chat.completion.chunk";

    /// Writes a whole reply.
    pub fn write_whole(&mut self, envelope: &Envelope, mut parts: Vec<Part>, usage: Usage, out: &mut Vec<u8>) {
        for part in &mut parts {
            part.delta.text.insert_str(0, &self.echo);
        }
        let choices: Vec<_> =
            parts.iter().enumerate().map(|(index, part)| self.choice(envelope, index, part)).collect();
        let mut reply = envelope.wrap("chat.completion", &choices, Some(usage));
        reply.prompt_logprobs = Some(parts.first().and_then(|part| envelope.prompt_logprobs(part)));
        reply.prompt_token_ids = Some(envelope.prompt_ids(0));
        reply.write(out);
    }

    /// Writes the events for a part of a choice. The role waits for the first token, as clients time that by it.
    pub fn write_chunks(
        &mut self,
        envelope: &Envelope,
        index: usize,
        part: Part,
        usage: Option<Usage>,
        out: &mut Vec<u8>,
    ) {
        if !std::mem::replace(&mut self.progress[index].begun, true) {
            let body = Body::Delta(Message { role: Some(ROLE), content: Some(Some(&self.echo)), ..Message::default() });
            let opening =
                [Choice { index, body, logprobs: None, finish_reason: None, stop_reason: None, token_ids: None }];
            let mut chunk = envelope.wrap(Self::CHUNK, &opening, usage);
            chunk.prompt_logprobs = envelope.prompt_logprobs(&part).map(Some);
            chunk.prompt_token_ids = envelope.prompt_ids(0).map(Some);
            write_event(out, &chunk);
        }
        let delta = &part.delta;
        let says_something =
            !delta.text.is_empty() || !delta.tool_calls.is_empty() || (self.reasoning && !delta.reasoning.is_empty());
        if says_something || delta.finish.is_some() || self.logprobs || envelope.delivery.token_ids {
            write_event(out, &envelope.wrap(Self::CHUNK, &[self.choice(envelope, index, &part)], usage));
        }
    }

    fn choice<'a>(&mut self, envelope: &Envelope, index: usize, part: &'a Part) -> Choice<'a> {
        let (delta, delivery) = (&part.delta, &envelope.delivery);
        let has_calls = &mut self.progress[index].has_calls;
        *has_calls |= !delta.tool_calls.is_empty();
        let has_only_text = delta.reasoning.is_empty() && !*has_calls;
        let reasoning =
            delivery.member(Some(delta.reasoning.as_str()).filter(|text| self.reasoning && !text.is_empty()));
        let message = Message {
            role: (!delivery.stream).then_some(ROLE),
            content: delivery.member(Some(delta.text.as_str()).filter(|text| has_only_text || !text.is_empty())),
            reasoning,
            reasoning_content: reasoning,
            tool_calls: calls(&delta.tool_calls, delivery.stream),
        };
        Choice {
            index,
            body: if delivery.stream { Body::Delta(message) } else { Body::Message(message) },
            logprobs: self.logprobs.then(|| envelope.speller().chat(&delta.tokens)),
            finish_reason: match part.finish_reason() {
                Some("stop") if *has_calls && !self.named_tool => Some("tool_calls"),
                reason => reason,
            },
            stop_reason: delta.finish.is_some().then(|| part.stop_reason()),
            token_ids: delivery.member(delivery.token_ids.then(|| part.token_ids())),
        }
    }
}

/// Joins the pieces of each call. A call gets its id and type with its name.
fn calls(pieces: &[ToolCallDelta], numbered: bool) -> Vec<Call<'_>> {
    let join = |pieces| {
        let pieces: &[ToolCallDelta] = pieces;
        let name = pieces[0].name.as_deref();
        Call {
            index: numbered.then_some(pieces[0].index),
            id: name.map(|_| format!("chatcmpl-tool-{}", random_id())),
            kind: name.map(|_| "function"),
            function: Function { name, arguments: pieces.iter().map(|piece| piece.arguments.as_str()).collect() },
        }
    };
    pieces.chunk_by(|one, next| one.index == next.index).map(join).collect()
}
