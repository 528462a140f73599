//! A completion's choices on the wire.

use std::borrow::Cow;

use jumar::{Token, Usage};
use serde::Serialize;

use super::Completions;
use crate::api::choices::Envelope;
use crate::api::lazy::{Joined, List};
use crate::api::part::{Part, StopReason};
use crate::api::stream::write_event;

/// The `object` of a reply and of its chunks.
pub const OBJECT: &str = "text_completion";

#[derive(Serialize)]
struct Choice<'a, L, T> {
    index: usize,
    text: Joined<Cow<'a, str>, &'a str>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Option<T>>,
}

impl Completions {
    /// A whole reply.
    pub(super) fn reply<'a>(&'a self, parts: &'a [Part], usage: Usage) -> impl Serialize {
        let choices = parts.iter().enumerate().map(|(index, part)| self.choice(index, part));
        self.envelope.wrap(OBJECT, List(choices), Some(usage))
    }

    /// Writes the event for a part of a choice.
    pub(super) fn write_chunk(&mut self, index: usize, part: &Part, usage: Option<Usage>, out: &mut Vec<u8>) {
        let envelope = &self.envelope;
        write_event(out, &envelope.wrap(OBJECT, [self.choice(index, part)], usage));
        let tokens = echoed(envelope, part).iter().chain(&part.delta.tokens);
        *self.offsets[index].get_or_insert(0) +=
            tokens.map(|token| envelope.speller().characters(token)).sum::<usize>();
    }

    fn choice<'a>(&'a self, index: usize, part: &'a Part) -> impl Serialize {
        let envelope = &self.envelope;
        let Envelope { delivery, choices, .. } = envelope;
        let speller = envelope.speller();
        let opens = self.offsets[index].is_none();
        let echo = match self.texts.get(index / choices) {
            _ if !delivery.echo || !opens => "".into(),
            Some(text) => text.into(),
            None => speller.tokenizer.decode(envelope.prompt_ids(index), false).into(),
        };
        let offset = self.offsets[index].unwrap_or(0);
        let choice = Choice {
            index,
            text: Joined(echo, &part.delta.text),
            logprobs: self.logprobs.then(|| speller.completion(echoed(envelope, part), &part.delta.tokens, offset)),
            finish_reason: part.finish_reason(),
            stop_reason: part.stop_reason(),
            token_ids: delivery.member(delivery.token_ids.then(|| part.token_ids())),
        };
        envelope.with_prompt(choice, index, part, opens)
    }
}

/// The scored tokens of the prompt that a part opens with.
fn echoed<'a>(envelope: &Envelope, part: &'a Part) -> &'a [Token] {
    if envelope.delivery.echo { part.prompt() } else { &[] }
}
