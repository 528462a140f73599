//! `/v1/completions`.

use hyper::HeaderMap;
use jumar::{Prompt, TokenId, Usage};
use serde::Serialize;
use serde_json::Value;

use super::delivery::Delivery;
use super::envelope::Envelope;
use super::fields::Fields;
use super::job::{Job, Shape};
use super::part::Part;
use super::stream::write_event;
use super::{Result, Service, options};

/// OpenAI's default.
const MAX_TOKENS: usize = 16;

/// Understands a request, and tokenises its prompts.
pub fn job(service: &Service, headers: &HeaderMap, mut fields: Fields) -> Result<Job> {
    let mut common = options::request(service, headers, &mut fields)?;
    let delivery = Delivery::read(service, headers, &mut fields, &common)?;
    let echo: bool = fields.take_or_default("echo")?;
    if *common.stopping.max_tokens.get_or_insert(MAX_TOKENS) == 0 && !echo {
        return Err(fields.invalid("max_tokens", "must be at least 1, unless echo is set"));
    }
    common.logprobs = match fields.peek("logprobs") {
        // Clients that share their code with chats send a switch.
        Some(&Value::Bool(on)) => on.then_some(1),
        _ => options::alternatives(service, &mut fields, "logprobs")?,
    };
    if echo {
        common.prompt_logprobs = common.prompt_logprobs.or(common.logprobs);
    }

    // The engine would refuse these too, but only after every prompt has been prepared.
    let prompts = prompts(&mut fields)?;
    let limits = service.engine.limits();
    if prompts.len() > limits.prompts {
        let complaint = format!("has {} prompts, and the limit is {} (--max-prompts)", prompts.len(), limits.prompts);
        return Err(fields.invalid("prompt", complaint));
    }
    let all_choices = prompts.len().saturating_mul(common.choices);
    if all_choices > limits.choices {
        let complaint = format!("asks for {all_choices} choices, and the limit is {} (--max-choices)", limits.choices);
        return Err(fields.invalid("n", complaint));
    }

    let (mut prepared, mut echoes) = (Vec::new(), Vec::new());
    for prompt in prompts {
        let verbatim = match &prompt {
            Prompt::Text(text) if echo && common.truncation.is_none() => Some(text.clone()),
            _ => None,
        };
        let mut request = common.clone();
        request.prompt = prompt;
        let one = service.engine.prepare(request)?;
        if echo {
            echoes.push(verbatim.unwrap_or_else(|| service.engine.tokenizer().decode(one.prompt_tokens(), false)));
        }
        prepared.push(one);
    }
    let shape = CompletionShape { logprobs: common.logprobs.is_some(), echoes, offsets: vec![None; all_choices] };
    Job::new(service, prepared, common.choices, echo, delivery, Shape::Completion(shape))
}

fn prompts(fields: &mut Fields) -> Result<Vec<Prompt>> {
    let Some(Value::Array(items)) = fields.peek("prompt") else {
        return Ok(vec![Prompt::Text(fields.require("prompt")?)]);
    };
    Ok(match items.first() {
        None => return Err(fields.invalid("prompt", "is empty")),
        Some(Value::String(_)) => fields.require::<Vec<_>>("prompt")?.into_iter().map(Prompt::Text).collect(),
        Some(Value::Array(_)) => fields.require::<Vec<_>>("prompt")?.into_iter().map(Prompt::Tokens).collect(),
        Some(_) => vec![Prompt::Tokens(fields.require("prompt")?)],
    })
}

/// Writes the choices of a completion.
pub struct CompletionShape {
    logprobs: bool,
    /// Each prompt's text, if its choices open with it.
    echoes: Vec<String>,
    /// For each choice that has begun, the characters in its tokens so far.
    offsets: Vec<Option<usize>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    text: String,
    logprobs: Option<Value>,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Option<Vec<TokenId>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Option<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Option<&'a [TokenId]>>,
}

impl CompletionShape {
    /// The `object` of a reply and of its chunks.
    pub const OBJECT: &str = "text_completion";

    /// Writes a whole reply.
    pub fn write_whole(&mut self, envelope: &Envelope, parts: Vec<Part>, usage: Usage, out: &mut Vec<u8>) {
        let choices: Vec<_> =
            parts.into_iter().enumerate().map(|(index, part)| self.choice(envelope, index, part)).collect();
        envelope.wrap(Self::OBJECT, &choices, Some(usage)).write(out);
    }

    /// Writes the event for a part of a choice.
    pub fn write_chunk(
        &mut self,
        envelope: &Envelope,
        index: usize,
        part: Part,
        usage: Option<Usage>,
        out: &mut Vec<u8>,
    ) {
        write_event(out, &envelope.wrap(Self::OBJECT, &[self.choice(envelope, index, part)], usage));
    }

    fn choice<'a>(&mut self, envelope: &'a Envelope, index: usize, mut part: Part) -> Choice<'a> {
        let opens = self.offsets[index].is_none();
        let offset = self.offsets[index].get_or_insert(0);
        let echo = self.echoes.get(index / envelope.choices).filter(|_| opens);
        let mut text = std::mem::take(&mut part.delta.text);
        text.insert_str(0, echo.map_or("", String::as_str));
        let tokens = part.prompt.iter().filter(|_| echo.is_some()).chain(&part.delta.tokens);
        let delivery = &envelope.delivery;
        Choice {
            index,
            text,
            logprobs: self.logprobs.then(|| envelope.speller().completion(tokens, offset)),
            finish_reason: part.finish_reason(),
            stop_reason: part.stop_reason(),
            token_ids: delivery.member(delivery.token_ids.then(|| part.token_ids())),
            prompt_logprobs: delivery.member(envelope.prompt_logprobs(&part)),
            prompt_token_ids: delivery.member(envelope.prompt_ids(index).filter(|_| opens)),
        }
    }
}
