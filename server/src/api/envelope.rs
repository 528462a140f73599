//! What stands around the choices of a chat or a completion.

use std::sync::Arc;

use jumar::{Prepared, TokenId, Usage};
use serde::Serialize;

use super::delivery::Delivery;
use super::logprobs::Speller;
use super::part::Part;
use super::{Service, unix_time};

/// What all of a reply's choices and chunks have in common.
pub struct Envelope {
    service: Arc<Service>,
    /// The name of the reply.
    pub id: String,
    created: u64,
    /// Choices for each prompt.
    pub choices: usize,
    /// The prompts, if the reply may repeat their tokens.
    prompts: Vec<Prepared>,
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
    choices: C,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Counts>,
}

#[derive(Serialize)]
struct Counts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: Option<PromptDetails>,
    completion_tokens_details: Option<CompletionDetails>,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

/// Something with the members that tell of its prompt: a chat's reply, or a completion's choice.
#[derive(Serialize)]
struct WithPrompt<'a, T, L> {
    #[serde(flatten)]
    rest: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Option<L>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Option<&'a [TokenId]>>,
}

impl Envelope {
    /// For a reply whose id opens with `prefix`, and which has `choices` for each of the `prompts`.
    pub fn new(service: &Arc<Service>, prefix: &str, prompts: &[Prepared], choices: usize, delivery: Delivery) -> Self {
        Self {
            service: Arc::clone(service),
            id: format!("{prefix}-{}", delivery.request_id),
            created: unix_time(),
            choices,
            prompts: if delivery.repeats_prompt() { prompts.to_vec() } else { Vec::new() },
            delivery,
        }
    }

    /// Puts a list of choices into the envelope.
    pub fn wrap<C>(&self, object: &'static str, choices: C, usage: Option<Usage>) -> Wrapped<'_, C> {
        let usage = usage.map(|usage| self.counts(usage));
        Wrapped { id: &self.id, object, created: self.created, model: self.service.name(), choices, usage }
    }

    /// Adds to `rest` what the client asked to be told of the prompt of `choice`, if `part` opens that choice.
    pub fn with_prompt<'a, T: Serialize>(
        &'a self,
        rest: T,
        choice: usize,
        part: &'a Part,
        opens: bool,
    ) -> impl Serialize {
        let delivery = &self.delivery;
        let scores = part.scores.as_ref().filter(|_| delivery.prompt_logprobs);
        WithPrompt {
            rest,
            prompt_logprobs: delivery.member(scores.map(|tokens| self.speller().prompt(tokens))),
            prompt_token_ids: delivery.member((delivery.token_ids && opens).then(|| self.prompt_ids(choice))),
        }
    }

    /// The tokens of the prompt that `choice` answers, in a reply that repeats them.
    pub fn prompt_ids(&self, choice: usize) -> &[TokenId] {
        self.prompts[choice / self.choices].prompt_tokens()
    }

    /// Names tokens as the client asked.
    pub fn speller(&self) -> Speller<'_> {
        Speller { tokenizer: self.service.engine.tokenizer(), as_ids: self.delivery.tokens_as_ids }
    }

    fn counts(&self, usage: Usage) -> Counts {
        let Usage { prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, .. } = usage;
        Counts {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: self
                .service
                .args
                .enable_prompt_tokens_details
                .then_some(PromptDetails { cached_tokens }),
            completion_tokens_details: (reasoning_tokens > 0).then_some(CompletionDetails { reasoning_tokens }),
        }
    }
}
