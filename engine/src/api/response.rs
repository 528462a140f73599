//! The events of a [`Generation`](crate::Generation), added up.

use crate::{Event, Finish, Message, Token, ToolCall, Usage};

/// Everything that was generated.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Response {
    /// Each request's choices, request after request.
    pub choices: Vec<Choice>,
    /// The tokens that they took.
    pub usage: Usage,
    /// What another engine needs to go on, if the requests asked to [hand over](crate::Transfer::HandOver).
    pub handover: Option<crate::Handover>,
}

impl Response {
    /// The text of the first choice.
    pub fn text(&self) -> &str {
        self.choices.first().map_or("", |choice| &choice.text)
    }
}

/// One whole reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The model's thoughts, if a [`ReasoningParser`](crate::ReasoningParser) took them out of the text.
    pub reasoning: String,
    /// The reply's text.
    pub text: String,
    /// Its calls.
    pub tool_calls: Vec<ToolCall>,
    /// Its tokens.
    pub tokens: Vec<Token>,
    /// The prompt's tokens, if their log-probabilities were asked for.
    pub scored_prompt: Option<Vec<Token>>,
    /// Why it ended.
    pub finish: Finish,
}

impl Choice {
    /// A reply before its first event.
    pub(crate) fn empty() -> Self {
        Self {
            reasoning: String::new(),
            text: String::new(),
            tool_calls: Vec::new(),
            tokens: Vec::new(),
            scored_prompt: None,
            finish: Finish::Length,
        }
    }

    pub(crate) fn add(&mut self, event: Event) {
        match event {
            Event::Started { .. } => {}
            Event::PromptScored { tokens, .. } => self.scored_prompt = Some(tokens),
            Event::Delta(delta) => {
                self.reasoning += &delta.reasoning;
                self.text += &delta.text;
                self.tokens.extend(delta.tokens);
                for piece in delta.tool_calls {
                    match (piece.name, self.tool_calls.last_mut()) {
                        (None, Some(call)) => call.arguments += &piece.arguments,
                        (name, _) => self.tool_calls.push(ToolCall::new(name.unwrap_or_default(), piece.arguments)),
                    }
                }
                if let Some(finish) = delta.finish {
                    self.finish = finish;
                }
            }
        }
    }
}

impl From<Choice> for Message {
    /// The assistant's turn, to go on with the conversation.
    fn from(choice: Choice) -> Self {
        let reasoning = Some(choice.reasoning).filter(|thoughts| !thoughts.is_empty());
        Self { reasoning, tool_calls: choice.tool_calls, ..Self::assistant(choice.text) }
    }
}
