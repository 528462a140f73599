//! A request's prompt as tokens, and the room that it leaves for a reply.

use std::fmt::Display;

use super::Preparer;
use crate::text::Rendered;
use crate::{Error, Prompt, Request, Result, TokenId, Truncation};

impl Preparer {
    /// The prompt's tokens, whether or not they fit the context.
    pub fn tokenize(&self, request: &Request) -> Result<Vec<TokenId>> {
        self.encode(request, self.render(request)?.as_ref())
    }

    /// The prompt's tokens, checked and cut, and its text if it is a chat.
    pub(super) fn prompt(&self, request: &Request) -> Result<(Vec<TokenId>, Option<Rendered>)> {
        let kept = request.truncation.map(|truncation| self.kept_tokens(request, truncation)).transpose()?;
        let rendered = self.render(request)?;
        let fewest = text(request, rendered.as_ref()).len() / self.tokenizer.longest_token();
        if kept.is_none() && fewest > self.info.max_model_len {
            return Err(self.too_long(field(request), format_args!("at least {fewest}"), "which is too many"));
        }
        let mut tokens = self.encode(request, rendered.as_ref())?;
        match (request.truncation, kept) {
            (Some(Truncation::KeepFirst(_)), Some(kept)) => tokens.truncate(kept),
            (_, Some(kept)) => drop(tokens.drain(..tokens.len().saturating_sub(kept))),
            (_, None) => {}
        }
        if tokens.is_empty() || matches!(&request.prompt, Prompt::Text(text) if text.is_empty()) {
            return Err(Error::invalid(field(request), "must not be empty"));
        }
        self.check_ids(field(request), &tokens)?;
        Ok((tokens, rendered))
    }

    pub(super) fn max_tokens(&self, request: &Request, prompt: usize) -> Result<usize> {
        let room = self.info.max_model_len.saturating_sub(prompt);
        let max_tokens = match request.stopping.max_tokens {
            _ if room == 0 => return Err(self.too_long(field(request), prompt, "which leaves no room for a reply")),
            Some(asked) if asked > room => {
                let problem = format!("and `max_tokens` asks for {asked} more, where {room} are left");
                return Err(self.too_long("max_tokens", prompt, &problem));
            }
            Some(asked) => asked,
            None => self.defaults.max_tokens.map_or(room, |default| default.max(request.stopping.min_tokens).min(room)),
        };
        if request.stopping.min_tokens > max_tokens {
            return Err(Error::invalid(
                "min_tokens",
                format_args!("must be at most `max_tokens`, which is {max_tokens}"),
            ));
        }
        Ok(max_tokens)
    }

    fn kept_tokens(&self, request: &Request, truncation: Truncation) -> Result<usize> {
        let context = self.info.max_model_len;
        let (Truncation::KeepFirst(kept) | Truncation::KeepLast(kept)) = truncation;
        match kept {
            usize::MAX => Ok(context.saturating_sub(request.stopping.max_tokens.unwrap_or(1).max(1)).max(1)),
            _ if (1..=context).contains(&kept) => Ok(kept),
            _ => Err(Error::invalid("truncate_prompt_tokens", format_args!("must be from 1 to {context}, not {kept}"))),
        }
    }

    fn render(&self, request: &Request) -> Result<Option<Rendered>> {
        let Prompt::Chat(chat) = &request.prompt else { return Ok(None) };
        self.templates.render(chat).map(Some)
    }

    fn encode(&self, request: &Request, rendered: Option<&Rendered>) -> Result<Vec<TokenId>> {
        if let Prompt::Tokens(tokens) = &request.prompt {
            return Ok(tokens.clone());
        }
        let (text, limit) = (text(request, rendered), self.limits.prompt_bytes);
        if text.len() > limit {
            let problem = format!("has {} bytes of text, and the limit is {limit}", text.len());
            return Err(Error::invalid(field(request), problem));
        }
        self.tokenizer.encode(text, request.add_special_tokens.unwrap_or(rendered.is_none()))
    }

    /// Gateways and agents look for the words "maximum context length is N tokens".
    fn too_long(&self, field: &'static str, prompt: impl Display, problem: &str) -> Error {
        let context = self.info.max_model_len;
        let message = format!(
            "this model's maximum context length is {context} tokens, but the prompt has {prompt} tokens, {problem}"
        );
        Error::InvalidRequest { field, message }
    }
}

fn text<'a>(request: &'a Request, rendered: Option<&'a Rendered>) -> &'a str {
    match (&request.prompt, rendered) {
        (_, Some(Rendered { text, .. })) | (Prompt::Text(text), _) => text,
        _ => "",
    }
}

fn field(request: &Request) -> &'static str {
    if matches!(request.prompt, Prompt::Chat(_)) { "messages" } else { "prompt" }
}
