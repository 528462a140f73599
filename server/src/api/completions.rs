//! `/v1/completions`.

use std::borrow::Cow;

use jumar::{Prompt, Token, Usage};
use serde::Serialize;

use super::delivery::Delivery;
use super::envelope::Envelope;
use super::fields::{Fields, Kind};
use super::job::{GenerationJob, Shape};
use super::lazy::{Joined, List};
use super::part::{Part, StopReason};
use super::stream::write_event;
use super::{Incoming, Result, options};

/// OpenAI's default.
const MAX_TOKENS: usize = 16;

/// Understands a request, and tokenises its prompts.
pub fn job(incoming: &Incoming, fields: &Fields) -> Result<GenerationJob> {
    let mut request = options::request(incoming, fields)?;
    let delivery = Delivery::read(incoming, fields, &request)?;
    if *request.stopping.max_tokens.get_or_insert(MAX_TOKENS) == 0 && !delivery.echo {
        return Err(fields.invalid("max_tokens", "must be at least 1, unless echo is set"));
    }
    request.logprobs = match fields.kind("logprobs") {
        // Clients that share their code with chats send a switch.
        Some(Kind::Switch) => fields.require::<bool>("logprobs")?.then_some(1),
        _ => options::alternatives(incoming.service, fields, "logprobs")?,
    };
    if delivery.echo {
        request.prompt_logprobs = request.prompt_logprobs.or(request.logprobs);
    }

    let prompts = prompts(fields)?;
    let verbatim = |prompt: &Prompt| if let Prompt::Text(text) = prompt { Some(text.clone()) } else { None };
    let texts = prompts.iter().filter(|_| delivery.echo && request.truncation.is_none()).filter_map(verbatim).collect();
    let prepared = incoming.service.engine.prepare_batch(&request, prompts)?;
    let offsets = vec![None; prepared.len() * request.choices];
    let shape = CompletionShape { logprobs: request.logprobs.is_some(), texts, offsets };
    GenerationJob::new(incoming.service, &request, prepared, delivery, Shape::Completion(shape))
}

fn prompts(fields: &Fields) -> Result<Vec<Prompt>> {
    let Some(list) = fields.peek("prompt").filter(|prompt| prompt.kind() == Kind::List) else {
        return Ok(vec![Prompt::Text(fields.require("prompt")?)]);
    };
    Ok(match list.first_kind() {
        None => return Err(fields.invalid("prompt", "is empty")),
        Some(Kind::Text) => fields.require::<Vec<_>>("prompt")?.into_iter().map(Prompt::Text).collect(),
        Some(Kind::List) => fields.require::<Vec<_>>("prompt")?.into_iter().map(Prompt::Tokens).collect(),
        Some(_) => vec![Prompt::Tokens(fields.require("prompt")?)],
    })
}

/// Writes the choices of a completion.
pub struct CompletionShape {
    logprobs: bool,
    /// Each prompt as the client wrote it, if its choices open with that and not with the text of its tokens.
    texts: Vec<String>,
    /// For each streamed choice that has begun, the characters in its tokens so far.
    offsets: Vec<Option<usize>>,
}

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

impl CompletionShape {
    /// The `object` of a reply and of its chunks.
    pub const OBJECT: &str = "text_completion";

    /// The bytes of the texts that it keeps.
    pub fn bytes(&self) -> usize {
        self.texts.iter().map(String::len).sum()
    }

    /// A whole reply.
    pub fn whole<'a>(&'a self, envelope: &'a Envelope, parts: &'a [Part], usage: Usage) -> impl Serialize {
        let choices = parts.iter().enumerate().map(|(index, part)| self.choice(envelope, index, part));
        envelope.wrap(Self::OBJECT, List(choices), Some(usage))
    }

    /// Writes the event for a part of a choice.
    pub fn write_chunk(
        &mut self,
        envelope: &Envelope,
        index: usize,
        part: &Part,
        usage: Option<Usage>,
        out: &mut Vec<u8>,
    ) {
        write_event(out, &envelope.wrap(Self::OBJECT, [self.choice(envelope, index, part)], usage));
        let tokens = echoed(envelope, part).iter().chain(&part.delta.tokens);
        *self.offsets[index].get_or_insert(0) +=
            tokens.map(|token| envelope.speller().characters(token)).sum::<usize>();
    }

    fn choice<'a>(&'a self, envelope: &'a Envelope, index: usize, part: &'a Part) -> impl Serialize {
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
