//! A request's prompt as tokens, and the room that it leaves for a reply.

use std::fmt::Display;
use std::sync::Arc;

use jumar_devices::Placed;

use super::Preparer;
use super::outline::Outline;
use crate::pictures::Album;
use crate::text::Rendered;
use crate::{Error, Prompt, Request, Result, Stopping, TokenId, Truncation};

/// Text with no break between words is tokenised at once, in over a hundred times its size. So its length is limited,
/// to this, or to what fills the context.
const MIN_LONGEST_WORD: usize = 512 << 10;
const BYTES_PER_TOKEN: usize = 4;

/// A prompt that has been checked and cut.
pub(super) struct Tokenized {
    pub tokens: Vec<TokenId>,
    /// Its text, if it is a chat.
    pub rendered: Option<Rendered>,
    pub pictures: Arc<[Placed]>,
}

impl Preparer {
    /// The prompt's tokens, whether or not its text fits the context.
    pub fn tokenize(&self, request: Request) -> Result<Vec<TokenId>> {
        let outline = self.uncut(request)?;
        if outline.picture_tokens() > self.info.max_model_len {
            return Err(self.too_long("messages", outline.length(), "and its pictures alone do not fit"));
        }
        Ok(outline.write_out().0)
    }

    /// How many tokens the prompt has, whether or not they fit the context.
    pub fn count_tokens(&self, request: Request) -> Result<usize> {
        Ok(self.uncut(request)?.length())
    }

    fn uncut(&self, mut request: Request) -> Result<Outline> {
        let mut prompt = request.take_prompt();
        let rendered = self.render(&prompt)?;
        let album = self.album(&request, &prompt, rendered.as_ref())?;
        self.outline(&request, &mut prompt, rendered.as_ref(), album.as_ref())
    }

    /// Token ids are moved out of `prompt`.
    pub(super) fn tokens(&self, request: &Request, prompt: &mut Prompt) -> Result<Tokenized> {
        let field = field(prompt);
        let kept = request.truncation.map(|truncation| self.kept_tokens(request, truncation)).transpose()?;
        let rendered = self.render(prompt)?;
        let fewest = text(prompt, rendered.as_ref()).len() / self.tokenizer.longest_token();
        if kept.is_none() && fewest > self.info.max_model_len {
            return Err(self.too_long(field, format_args!("at least {fewest}"), "which is too many"));
        }
        let album = self.album(request, prompt, rendered.as_ref())?;
        let mut outline = self.outline(request, prompt, rendered.as_ref(), album.as_ref())?;
        match (request.truncation, kept) {
            (Some(Truncation::KeepFirst(_)), Some(kept)) => outline.keep_first(kept),
            (_, Some(kept)) => outline.keep_last(kept),
            (_, None) => {}
        }
        let length = outline.length();
        if length == 0 || matches!(prompt, Prompt::Text(text) if text.is_empty()) {
            return Err(Error::invalid(field, "must not be empty"));
        }
        if self.pooling.is_some() && length > self.info.max_model_len {
            return Err(self.too_long(field, length, "which is too many"));
        }
        if self.pooling.is_none() && length >= self.info.max_model_len {
            return Err(self.too_long(field, length, "which leaves no room for a reply"));
        }
        self.check_ids(field, &outline.tokens)?;
        if outline.spots.last().is_some_and(|spot| spot.positions.end == length) {
            return Err(Error::invalid(
                field,
                "must not end within a picture, but the chat template writes nothing after it",
            ));
        }
        let (tokens, spots) = outline.write_out();
        let pictures = album.map(|album| album.decode(&spots)).transpose()?.unwrap_or_default();
        Ok(Tokenized { tokens, rendered, pictures })
    }

    /// The most tokens of a reply to a prompt of this length.
    pub(super) fn max_tokens(&self, request: &Request, prompt: usize) -> Result<usize> {
        let Stopping { max_tokens, min_tokens, .. } = request.stopping;
        let wanted = max_tokens.or(self.defaults.max_tokens.map(|default| default.max(min_tokens)));
        let cap = self.defaults.max_tokens.filter(|_| self.defaults.is_capped);
        let most = wanted.into_iter().chain(cap).fold(self.info.max_model_len - prompt, usize::min);
        if min_tokens > most {
            let problem = format!("must be at most {most}, which is all that `max_tokens` and the context allow");
            return Err(Error::invalid("min_tokens", problem));
        }
        Ok(most)
    }

    pub(super) fn kept_tokens(&self, request: &Request, truncation: Truncation) -> Result<usize> {
        let context = self.info.max_model_len;
        let (Truncation::KeepFirst(kept) | Truncation::KeepLast(kept)) = truncation;
        // `max_tokens` is only a cap, and a generous one must not cost the prompt.
        let reply = request.stopping.max_tokens.unwrap_or(1).min(context / 2).max(1);
        match kept {
            usize::MAX => Ok(context.saturating_sub(reply).max(1)),
            _ if (1..=context).contains(&kept) => Ok(kept),
            _ => Err(Error::invalid("truncate_prompt_tokens", format_args!("must be from 1 to {context}, not {kept}"))),
        }
    }

    fn render(&self, prompt: &Prompt) -> Result<Option<Rendered>> {
        let Prompt::Chat(chat) = prompt else { return Ok(None) };
        let mut media = chat.messages.iter().flat_map(|message| &message.attachments).map(|it| &it.media).peekable();
        if media.peek().is_none() {
            return self.templates.render(chat).map(Some);
        }
        let viewer = self
            .viewer
            .as_ref()
            .map_err(|reason| Error::invalid("messages", format_args!("has a picture, but {reason}")))?;
        viewer.check(media)?;
        self.templates.render_pictures(chat, &viewer.markup).map(Some)
    }

    /// Reads a chat's pictures, if it has any.
    fn album<'a>(
        &'a self,
        request: &'a Request,
        prompt: &Prompt,
        rendered: Option<&Rendered>,
    ) -> Result<Option<Album<'a>>> {
        match (prompt, rendered, &self.viewer) {
            (Prompt::Chat(chat), Some(rendered), Ok(viewer)) if !rendered.media.is_empty() => {
                Album::open(viewer, request, rendered, &chat.processor_overrides).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn outline(
        &self,
        request: &Request,
        prompt: &mut Prompt,
        rendered: Option<&Rendered>,
        album: Option<&Album>,
    ) -> Result<Outline> {
        let _turn = album.map(Album::turn).transpose()?;
        let tokens = self.encode(request, prompt, rendered)?;
        let spots = album.map(|album| album.locate(text(prompt, rendered), &tokens)).transpose()?;
        Ok(Outline { tokens, spots: spots.unwrap_or_default() })
    }

    fn encode(&self, request: &Request, prompt: &mut Prompt, rendered: Option<&Rendered>) -> Result<Vec<TokenId>> {
        if let Prompt::Tokens(tokens) = prompt {
            return Ok(std::mem::take(tokens));
        }
        let text = text(prompt, rendered);
        if text.len() > self.limits.prompt_bytes {
            let problem = format!("has {} bytes of text, and the limit is {}", text.len(), self.limits.prompt_bytes);
            return Err(Error::invalid(field(prompt), problem));
        }
        let add_special_tokens = request.add_special_tokens.unwrap_or(rendered.is_none());
        let longest = MIN_LONGEST_WORD.max(BYTES_PER_TOKEN * self.info.max_model_len);
        self.tokenizer.encode_watched(text, add_special_tokens, |bytes| {
            if bytes > longest {
                let problem =
                    format!("has {bytes} bytes of text that cannot be tokenised in parts, and the limit is {longest}");
                return Err(Error::invalid(field(prompt), problem));
            }
            request.cancellation.check()
        })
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

fn text<'a>(prompt: &'a Prompt, rendered: Option<&'a Rendered>) -> &'a str {
    match (prompt, rendered) {
        (_, Some(Rendered { text, .. })) | (Prompt::Text(text), _) => text,
        _ => "",
    }
}

fn field(prompt: &Prompt) -> &'static str {
    if matches!(prompt, Prompt::Chat(_)) { "messages" } else { "prompt" }
}
