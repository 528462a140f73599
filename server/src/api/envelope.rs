//! What stands around the choices of a chat or a completion.

use std::sync::Arc;

use jumar::{Prepared, TokenId, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::delivery::Delivery;
use super::logprobs::Speller;
use super::part::Part;
use super::{Service, unix_time, write_json};

/// What all of a reply's choices and chunks have in common.
pub struct Envelope {
    service: Arc<Service>,
    /// The name of the reply.
    pub id: String,
    created: u64,
    /// Choices for each prompt.
    pub choices: usize,
    /// Each prompt's tokens, if they were asked for.
    prompt_ids: Vec<Vec<TokenId>>,
    /// How the reply is delivered.
    pub delivery: Delivery,
}

/// A whole reply or a chunk, on the wire.
#[derive(Serialize)]
pub struct Wrapped<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    /// In a chat only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Option<Value>>,
    /// In a chat only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Option<&'a [TokenId]>>,
}

impl<C: Serialize> Wrapped<'_, C> {
    /// Writes it as a whole reply.
    pub fn write(&self, out: &mut Vec<u8>) {
        write_json(out, self);
    }
}

impl Envelope {
    /// For a reply whose id opens with `prefix`, and which has `choices` for each of the `prompts`.
    pub fn new(service: &Arc<Service>, prefix: &str, prompts: &[Prepared], choices: usize, delivery: Delivery) -> Self {
        let id = format!("{prefix}-{}", delivery.request_id);
        let prompt_ids = prompts.iter().filter(|_| delivery.token_ids).map(|one| one.prompt_tokens().into()).collect();
        Self { service: Arc::clone(service), id, created: unix_time(), choices, prompt_ids, delivery }
    }

    /// Puts choices into the envelope.
    pub fn wrap<'a, C>(&'a self, object: &'static str, choices: &'a [C], usage: Option<Usage>) -> Wrapped<'a, C> {
        let (id, created, model) = (self.id.as_str(), self.created, self.service.name());
        let usage = usage.map(|usage| self.usage(usage));
        Wrapped { id, object, created, model, choices, usage, prompt_logprobs: None, prompt_token_ids: None }
    }

    /// The tokens of the prompt that `choice` answers, if they were asked for.
    pub fn prompt_ids(&self, choice: usize) -> Option<&[TokenId]> {
        self.prompt_ids.get(choice / self.choices).map(Vec::as_slice)
    }

    /// `prompt_logprobs`, if they were asked for and `part` has them.
    pub fn prompt_logprobs(&self, part: &Part) -> Option<Value> {
        (self.delivery.prompt_logprobs && !part.prompt.is_empty()).then(|| self.speller().prompt(&part.prompt))
    }

    /// Names tokens as the client asked.
    pub fn speller(&self) -> Speller<'_> {
        Speller { tokenizer: self.service.engine.tokenizer(), as_ids: self.delivery.tokens_as_ids }
    }

    fn usage(&self, usage: Usage) -> Value {
        let Usage { prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, .. } = usage;
        let cached = self.service.args.enable_prompt_tokens_details.then(|| json!({"cached_tokens": cached_tokens}));
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": cached,
            "completion_tokens_details": (reasoning_tokens > 0).then(|| json!({"reasoning_tokens": reasoning_tokens})),
        })
    }
}
