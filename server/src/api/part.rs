//! A whole reply has one [`Part`] for each choice, and a chunk has the part that one event adds, so both are written by
//! the same code.

use jumar::{Delta, Finish, Token, TokenId};
use serde_json::Value;

/// Some of one choice.
#[derive(Clone, Default)]
pub struct Part {
    /// The prompt's tokens, if they were scored.
    pub prompt: Vec<Token>,
    /// What was generated.
    pub delta: Delta,
}

impl Part {
    /// The ids of the generated tokens.
    pub fn token_ids(&self) -> Vec<TokenId> {
        self.delta.tokens.iter().map(|token| token.id).collect()
    }

    /// The string or the token that ended the choice.
    pub fn stop_reason(&self) -> Value {
        match &self.delta.finish {
            Some(Finish::StopString(text)) => text.as_str().into(),
            Some(Finish::StopToken(token)) => (*token).into(),
            _ => Value::Null,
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
