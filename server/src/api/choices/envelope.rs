//! What stands around the choices of a chat or a completion.

use jumar::{Engine, Prepared, TokenId, Usage};
use serde::Serialize;

use super::Delivery;
use crate::api::dialect::Heading;
use crate::api::logprobs::Speller;
use crate::api::part::Part;
use crate::api::stream::write_event;
use crate::api::{ApiError, Result, Service};

/// What all of a reply's choices and chunks have in common.
pub(in crate::api) struct Envelope {
    engine: Engine,
    /// What the reply is called.
    pub heading: Heading,
    /// Whether its usage tells of cached tokens.
    prompt_details: bool,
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
    /// For a reply that has `choices` for each of the `prompts`.
    pub fn new(
        service: &Service,
        heading: Heading,
        prompts: &[Prepared],
        choices: usize,
        delivery: Delivery,
    ) -> Result<Self> {
        let prompts = if delivery.repeats_prompt() { prompts } else { &[] };
        // All else in a reply takes the model's time to make. These copies take only memory.
        let tokens: usize = prompts.iter().map(|one| one.prompt_tokens().len()).sum();
        let repeated = tokens.saturating_mul(choices - 1);
        let most = service.args.limits.max_repeated_tokens;
        if repeated > most {
            let complaint =
                format!("repeats {repeated} prompt tokens, and the limit is {most} (--max-repeated-tokens)");
            return Err(ApiError::invalid("n", complaint));
        }
        Ok(Self {
            engine: service.engine.clone(),
            heading,
            prompt_details: service.args.enable_prompt_tokens_details,
            choices,
            prompts: prompts.to_vec(),
            delivery,
        })
    }

    /// Puts a list of choices into the envelope.
    pub fn wrap<C>(&self, object: &'static str, choices: C, usage: Option<Usage>) -> Wrapped<'_, C> {
        let Heading { id, model, created, .. } = &self.heading;
        Wrapped { id, object, created: *created, model, choices, usage: usage.map(|usage| self.counts(usage)) }
    }

    /// Ends a stream of chunks of this `object`: with its error, or with its usage if that was asked for.
    pub fn write_end(&self, object: &'static str, outcome: Result<Usage>, out: &mut Vec<u8>) {
        match outcome {
            Ok(usage) if self.delivery.include_usage => write_event(out, &self.wrap(object, [(); 0], Some(usage))),
            Ok(_) => {}
            Err(error) => write_event(out, &error.body()),
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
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
        Speller { tokenizer: self.engine.tokenizer(), as_ids: self.delivery.tokens_as_ids }
    }

    fn counts(&self, usage: Usage) -> Counts {
        let Usage { prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, .. } = usage;
        Counts {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: self.prompt_details.then_some(PromptDetails { cached_tokens }),
            completion_tokens_details: (reasoning_tokens > 0).then_some(CompletionDetails { reasoning_tokens }),
        }
    }
}
