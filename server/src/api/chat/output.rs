//! A chat's choices on the wire.

use jumar::{ToolCallDelta, Usage};
use serde::Serialize;

use super::{ChatCompletions, ROLE};
use crate::api::dialect::random_id;
use crate::api::lazy::{Joined, List};
use crate::api::part::{Part, StopReason};
use crate::api::stream::write_event;

/// The `object` of a chunk.
pub const CHUNK: &str = "chat.completion.chunk";

#[derive(Serialize)]
struct Choice<'a, L, T> {
    index: usize,
    #[serde(flatten)]
    body: Body<'a>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Option<StopReason<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Option<T>>,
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
    content: Option<Option<Joined<&'a str, &'a str>>>,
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

impl ChatCompletions {
    /// A whole reply.
    pub(super) fn reply<'a>(&'a self, parts: &'a [Part], usage: Usage) -> impl Serialize {
        let envelope = &self.envelope;
        let choices = parts.iter().enumerate().map(|(index, part)| self.choice(index, part));
        envelope.with_prompt(envelope.wrap("chat.completion", List(choices), Some(usage)), 0, &parts[0], true)
    }

    /// Writes the events for a part of a choice. The role waits for the first token, as clients time that by it.
    pub(super) fn write_chunks(&mut self, index: usize, part: &Part, usage: Option<Usage>, out: &mut Vec<u8>) {
        let envelope = &self.envelope;
        if !std::mem::replace(&mut self.progress[index].begun, true) {
            let content = Some(Some(Joined(self.echo.as_str(), "")));
            let body = Body::Delta(Message { role: Some(ROLE), content, ..Message::default() });
            let opening: Choice<(), ()> =
                Choice { index, body, logprobs: None, finish_reason: None, stop_reason: None, token_ids: None };
            write_event(out, &envelope.with_prompt(envelope.wrap(CHUNK, [opening], usage), index, part, true));
        }
        let delta = &part.delta;
        self.progress[index].has_calls |= !delta.tool_calls.is_empty();
        let says_something =
            !delta.text.is_empty() || !delta.tool_calls.is_empty() || (self.reasoning && !delta.reasoning.is_empty());
        if says_something || delta.finish.is_some() || !delta.tokens.is_empty() {
            write_event(out, &envelope.wrap(CHUNK, [self.choice(index, part)], usage));
        }
    }

    fn choice<'a>(&'a self, index: usize, part: &'a Part) -> impl Serialize {
        let envelope = &self.envelope;
        let delta = &part.delta;
        let delivery = &envelope.delivery;
        let has_calls = self.progress[index].has_calls || !delta.tool_calls.is_empty();
        let echo = if delivery.stream { "" } else { self.echo.as_str() };
        let has_content = !echo.is_empty() || !delta.text.is_empty() || delta.reasoning.is_empty() && !has_calls;
        let reasoning =
            delivery.member(Some(delta.reasoning.as_str()).filter(|text| self.reasoning && !text.is_empty()));
        let message = Message {
            role: (!delivery.stream).then_some(ROLE),
            content: delivery.member(has_content.then_some(Joined(echo, delta.text.as_str()))),
            reasoning,
            reasoning_content: reasoning,
            tool_calls: calls(&delta.tool_calls, delivery.stream),
        };
        Choice {
            index,
            body: if delivery.stream { Body::Delta(message) } else { Body::Message(message) },
            logprobs: self.logprobs.then(|| envelope.speller().chat(&delta.tokens)),
            finish_reason: match part.finish_reason() {
                Some("stop") if has_calls && !self.named_tool => Some("tool_calls"),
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
