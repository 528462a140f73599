//! The fields that chats and completions share, which say how a reply is sent.

use jumar::Request;

use crate::api::fields::Fields;
use crate::api::{Result, Service};

/// How the client wants its reply delivered.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// As server-sent events.
    pub stream: bool,
    /// Ends a stream with its usage.
    pub include_usage: bool,
    /// Adds the usage so far to every chunk.
    pub continuous_usage: bool,
    /// Opens each choice with its prompt.
    pub echo: bool,
    /// Adds the ids of the prompt's tokens and the reply's.
    pub token_ids: bool,
    /// Spells tokens as `token_id:N`.
    pub tokens_as_ids: bool,
    /// Adds the member `prompt_logprobs`.
    pub prompt_logprobs: bool,
}

impl Delivery {
    /// Reads the fields that shape the reply to `request`.
    pub fn read(service: &Service, fields: &Fields, request: &Request, stream: bool) -> Result<Self> {
        let mut include_usage = false;
        let mut continuous_usage = false;
        if let Some(options) = fields.take::<Fields>("stream_options")? {
            include_usage = options.take_or_default("include_usage")?;
            continuous_usage = options.take_or_default("continuous_usage_stats")?;
        }
        if !stream && (include_usage || continuous_usage) {
            return Err(fields.invalid("stream_options", "needs stream to be true"));
        }
        if stream && request.prompt_logprobs.is_some_and(|count| count > 0) {
            return Err(fields.invalid("prompt_logprobs", "cannot be streamed"));
        }
        include_usage |= service.args.enable_force_include_usage;
        Ok(Self {
            stream,
            include_usage,
            continuous_usage: include_usage && continuous_usage,
            echo: fields.take_or_default("echo")?,
            token_ids: fields.take_or_default("return_token_ids")?,
            tokens_as_ids: fields
                .take("return_tokens_as_token_ids")?
                .unwrap_or(service.args.return_tokens_as_token_ids),
            prompt_logprobs: request.prompt_logprobs.is_some(),
        })
    }

    /// Whether each choice repeats something of its prompt.
    pub fn repeats_prompt(&self) -> bool {
        self.echo || self.prompt_logprobs || self.token_ids
    }

    /// An optional member of the reply. Unused, it is null in a whole reply and left out of a chunk.
    pub fn member<T>(&self, value: Option<T>) -> Option<Option<T>> {
        (value.is_some() || !self.stream).then_some(value)
    }
}
