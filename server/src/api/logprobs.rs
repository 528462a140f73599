//! The three shapes that log-probabilities take on the wire. Each is written straight from the tokens.
//!
//! Every value is widened to f64 in the same way, as lm-eval compares a token's with its alternatives' for equality.

use std::borrow::Cow;
use std::collections::HashSet;

use jumar::{Logprobs, Token, TokenId, Tokenizer};
use serde::Serialize;

use super::lazy::{List, Member, Object};

/// Names tokens as the client asked.
#[derive(Clone, Copy)]
pub struct Speller<'a> {
    /// The engine's.
    pub tokenizer: &'a Tokenizer,
    /// Writes `token_id:N` in place of the text.
    pub as_ids: bool,
}

#[derive(Serialize)]
struct ChatToken<'a, T> {
    token: Cow<'a, str>,
    logprob: f64,
    /// The token's own, which may be part of a character.
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<T>,
}

#[derive(Serialize)]
struct InCompletion<A, B, C, D> {
    text_offset: A,
    token_logprobs: B,
    tokens: C,
    top_logprobs: D,
}

#[derive(Serialize)]
struct PromptToken<'a> {
    logprob: f64,
    rank: usize,
    decoded_token: Cow<'a, str>,
}

impl<'a> Speller<'a> {
    fn text(self, token: TokenId) -> Cow<'a, str> {
        if self.as_ids {
            format!("token_id:{token}").into()
        } else {
            String::from_utf8_lossy(self.tokenizer.bytes(token))
        }
    }

    /// A character counts at its first byte, so one that spans tokens counts once.
    pub fn characters(self, token: &Token) -> usize {
        self.tokenizer.bytes(token.id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
    }

    fn chat_token<T>(self, token: TokenId, logprob: f32, top_logprobs: Option<T>) -> ChatToken<'a, T> {
        ChatToken { token: self.text(token), logprob: logprob.into(), bytes: self.tokenizer.bytes(token), top_logprobs }
    }

    /// A chat's `logprobs`.
    pub fn chat(self, tokens: &'a [Token]) -> impl Serialize + use<'a> {
        Member("content", self.entries(tokens))
    }

    /// Each token with its alternatives, as a chat and a response list them.
    pub fn entries(self, tokens: &'a [Token]) -> impl Serialize + use<'a> {
        let entry = move |token: &'a Token| {
            let logprobs = token.logprobs.as_ref()?;
            let top = logprobs.top.iter().map(move |&(token, logprob)| self.chat_token::<()>(token, logprob, None));
            Some(self.chat_token(token.id, logprobs.logprob, Some(List(top))))
        };
        List(tokens.iter().filter_map(entry))
    }

    /// A completion's `logprobs`, for a prompt's tokens and then a reply's, whose text starts `offset` characters in.
    pub fn completion(self, prompt: &'a [Token], reply: &'a [Token], offset: usize) -> impl Serialize + use<'a> {
        let tokens = prompt.iter().chain(reply);
        let offsets = tokens
            .clone()
            .scan(offset, move |next, token| Some(std::mem::replace(next, *next + self.characters(token))));
        let top = move |token: &'a Token| {
            // Of two tokens with the same text, the likelier stays.
            let mut seen = HashSet::new();
            let spelled = candidates(token.id, token.logprobs.as_ref()?)
                .map(move |(token, logprob, _)| (self.text(token), logprob));
            Some(Object(spelled.filter(move |(text, _)| seen.insert(text.clone()))))
        };
        InCompletion {
            text_offset: List(offsets),
            token_logprobs: List(tokens.clone().map(|token| Some(f64::from(token.logprobs.as_ref()?.logprob)))),
            tokens: List(tokens.clone().map(move |token| self.text(token.id))),
            top_logprobs: List(tokens.map(top)),
        }
    }

    /// `prompt_logprobs`: for each position but the first, its candidates by id.
    pub fn prompt(self, tokens: &'a [Token]) -> impl Serialize + use<'a> {
        let entry =
            move |(token, logprob, rank)| (token, PromptToken { logprob, rank, decoded_token: self.text(token) });
        List(tokens.iter().map(move |token| Some(Object(candidates(token.id, token.logprobs.as_ref()?).map(entry)))))
    }
}

/// The most likely tokens, then the one that stands there unless it is among them: id, log-probability and rank.
fn candidates(token: TokenId, logprobs: &Logprobs) -> impl Iterator<Item = (TokenId, f64, usize)> + Clone {
    let is_among_them = logprobs.top.iter().any(|&(other, _)| other == token);
    let own = (!is_among_them).then_some((token, logprobs.logprob.into(), logprobs.rank));
    logprobs.top.iter().zip(1..).map(|(&(token, logprob), rank)| (token, logprob.into(), rank)).chain(own)
}
