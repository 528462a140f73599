//! The three shapes that log-probabilities take on the wire.
//!
//! Every value is widened to f64 in the same way, as lm-eval compares a token's with its alternatives' for equality.

use std::borrow::Cow;

use jumar::{Logprobs, Token, TokenId, Tokenizer};
use serde_json::{Map, Value, json};

/// Names tokens as the client asked.
#[derive(Clone, Copy)]
pub struct Speller<'a> {
    /// The engine's.
    pub tokenizer: &'a Tokenizer,
    /// Writes `token_id:N` in place of the text.
    pub as_ids: bool,
}

impl Speller<'_> {
    fn text(&self, token: TokenId) -> Cow<'_, str> {
        if self.as_ids {
            format!("token_id:{token}").into()
        } else {
            String::from_utf8_lossy(self.tokenizer.bytes(token))
        }
    }

    /// A chat's `logprobs`. `bytes` are the token's own, which may be part of a character.
    pub fn chat(&self, tokens: &[Token]) -> Value {
        let entry = |token, logprob: f32| json!({"token": self.text(token), "logprob": f64::from(logprob), "bytes": self.tokenizer.bytes(token)});
        let content = tokens.iter().filter_map(|token| {
            let logprobs = token.logprobs.as_ref()?;
            let mut chosen = entry(token.id, logprobs.logprob);
            chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            Some(chosen)
        });
        object([("content", content.collect())])
    }

    /// A completion's `logprobs`, for tokens whose text starts `offset` characters in. Moves `offset` past them.
    pub fn completion<'t>(&self, tokens: impl Iterator<Item = &'t Token>, offset: &mut usize) -> Value {
        let (mut offsets, mut texts, mut chosen, mut tops) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for token in tokens {
            offsets.push(Value::from(*offset));
            // A character counts at its first byte, so one that spans tokens counts once.
            *offset += self.tokenizer.bytes(token.id).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
            texts.push(self.text(token.id).into());
            chosen.push(token.logprobs.as_ref().map(|logprobs| f64::from(logprobs.logprob)).into());
            tops.push(token.logprobs.as_ref().map_or(Value::Null, |logprobs| {
                let mut top = Map::new();
                // Of two tokens with the same text, the likelier stays.
                for (token, logprob, _) in candidates(token.id, logprobs) {
                    top.entry(self.text(token)).or_insert(logprob.into());
                }
                top.into()
            }));
        }
        let lists = [("text_offset", offsets), ("token_logprobs", chosen), ("tokens", texts), ("top_logprobs", tops)];
        object(lists.map(|(name, list)| (name, Value::Array(list))))
    }

    /// `prompt_logprobs`: for each position but the first, its candidates by id.
    pub fn prompt(&self, tokens: &[Token]) -> Value {
        let entry = |(token, logprob, rank): (TokenId, f64, usize)| {
            (token.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": self.text(token)}))
        };
        let position =
            |token: &Token| Some(candidates(token.id, token.logprobs.as_ref()?).map(entry).collect::<Value>());
        tokens.iter().map(position).collect()
    }
}

/// Unlike `json!`, this copies no member.
fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    members.into_iter().collect()
}

/// The most likely tokens, then the one that stands there unless it is among them: id, log-probability and rank.
fn candidates(token: TokenId, logprobs: &Logprobs) -> impl Iterator<Item = (TokenId, f64, usize)> {
    let own = logprobs.top.iter().all(|&(other, _)| other != token).then_some((
        token,
        logprobs.logprob.into(),
        logprobs.rank,
    ));
    logprobs.top.iter().zip(1..).map(|(&(token, logprob), rank)| (token, logprob.into(), rank)).chain(own)
}
