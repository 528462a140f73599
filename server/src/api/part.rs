//! A whole reply has one [`Part`] for each choice, and a chunk has the part that one event adds, so both are written by
//! the same code.

use std::sync::Arc;

use jumar::{Delta, Finish, Token, TokenId};
use serde::Serialize;

use super::lazy::List;

/// Some of one choice.
#[derive(Clone, Default)]
pub struct Part {
    /// The prompt's tokens, if they were scored. The choices of a prompt share them.
    pub scores: Option<Arc<Vec<Token>>>,
    /// What was generated.
    pub delta: Delta,
}

/// What ended a choice.
#[derive(Serialize)]
#[serde(untagged)]
pub enum StopReason<'a> {
    /// A stop string.
    Text(&'a str),
    /// A stop token.
    Token(TokenId),
}

impl Part {
    /// The prompt's tokens, or none if they were not scored.
    pub fn prompt(&self) -> &[Token] {
        self.scores.as_deref().map_or(&[], Vec::as_slice)
    }

    /// The ids of the generated tokens.
    pub fn token_ids(&self) -> impl Serialize {
        List(self.delta.tokens.iter().map(|token| token.id))
    }

    /// The string or the token that ended the choice.
    pub fn stop_reason(&self) -> Option<StopReason<'_>> {
        match &self.delta.finish {
            Some(Finish::StopString(text)) => Some(StopReason::Text(text)),
            Some(Finish::StopToken(token)) => Some(StopReason::Token(*token)),
            _ => None,
        }
    }

    /// `stop` or `length`, if the choice ends here.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.delta.finish.as_ref().map(|finish| if *finish == Finish::Length { "length" } else { "stop" })
    }

    /// Appends what was generated next.
    pub fn add(&mut self, next: Delta) {
        let delta = &mut self.delta;
        if delta.tokens.is_empty() && delta.text.is_empty() && delta.reasoning.is_empty() && delta.tool_calls.is_empty()
        {
            *delta = next;
            return;
        }
        delta.tokens.extend(next.tokens);
        delta.reasoning += &next.reasoning;
        delta.text += &next.text;
        delta.tool_calls.extend(next.tool_calls);
        delta.finish = next.finish;
    }
}

/// The bytes of a token with this many alternatives.
pub fn token_bytes(alternatives: usize) -> usize {
    size_of::<Token>() + alternatives * size_of::<(TokenId, f32)>()
}

/// The bytes that a delta adds to a part.
pub fn delta_bytes(delta: &Delta) -> usize {
    let tokens =
        delta.tokens.iter().map(|token| token_bytes(token.logprobs.as_ref().map_or(0, |scores| scores.top.len())));
    let calls = delta.tool_calls.iter().map(|call| size_of_val(call) + call.arguments.len());
    delta.text.len() + delta.reasoning.len() + tokens.chain(calls).sum::<usize>()
}
