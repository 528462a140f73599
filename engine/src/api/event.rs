//! What a [`Generation`](crate::Generation) yields while it runs.

use crate::TokenId;

/// News of one choice. Choices are numbered from 0, through all the requests that were submitted together.
///
/// Each choice has one `Started`, then one `PromptScored` if that was asked for, then a `Delta` for each token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// It has left the queue.
    #[non_exhaustive]
    Started {
        /// Which choice.
        choice: usize,
        /// Prompt tokens that were found in the prefix cache.
        cached_tokens: usize,
        /// The replica that runs it.
        replica: usize,
    },
    /// Its prompt has been scored.
    #[non_exhaustive]
    PromptScored {
        /// Which choice.
        choice: usize,
        /// The whole prompt. Its first token has no log-probabilities.
        tokens: Vec<Token>,
    },
    /// Its reply has grown.
    Delta(Delta),
}

impl Event {
    /// Which choice this is about.
    pub fn choice(&self) -> usize {
        match self {
            Event::Started { choice, .. } | Event::PromptScored { choice, .. } => *choice,
            Event::Delta(delta) => delta.choice,
        }
    }

    /// What this adds to the reply's text, which may be nothing.
    pub fn text(&self) -> &str {
        match self {
            Event::Delta(delta) => &delta.text,
            _ => "",
        }
    }
}

/// What a reply gains. Text may lag behind its tokens: half a character, and anything that may turn out to be a stop
/// string or a tag, is held back.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Delta {
    /// Which choice.
    pub choice: usize,
    /// The new tokens, the one that ends the reply included.
    pub tokens: Vec<Token>,
    /// More of the model's thoughts.
    pub reasoning: String,
    /// More of the reply's text.
    pub text: String,
    /// More of its calls.
    pub tool_calls: Vec<ToolCallDelta>,
    /// Why the reply ends, on its last delta.
    pub finish: Option<Finish>,
}

/// A piece of a [`ToolCall`](crate::ToolCall).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// Which of the reply's calls, from 0.
    pub index: usize,
    /// The function's name, in the call's first piece.
    pub name: Option<String>,
    /// More of the text of its arguments.
    pub arguments: String,
}

/// A token of a prompt or a reply. [`Tokenizer::bytes`](crate::Tokenizer::bytes) has its bytes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: TokenId,
    /// How likely it was, if that was asked for.
    pub logprobs: Option<Logprobs>,
}

/// Natural logarithms of the model's own probabilities at one position, before any penalty, mask or temperature.
/// None is below -9999.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// Of the token that stands there.
    pub logprob: f32,
    /// That token's place among all, from 1.
    pub rank: usize,
    /// Of the most likely tokens, most likely first.
    pub top: Vec<(TokenId, f32)>,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote the tokenizer's end token.
    End,
    /// It wrote one of the request's stop tokens, or another of the checkpoint's end tokens.
    StopToken(TokenId),
    /// It wrote one of the request's stop strings.
    StopString(String),
    /// It reached the most tokens allowed.
    Length,
}

/// The tokens that requests have taken so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Of the prompts, each counted once however many choices it has.
    pub prompt_tokens: usize,
    /// Those of them that were found in the prefix cache.
    pub cached_tokens: usize,
    /// Of all replies, with their reasoning and end tokens.
    pub completion_tokens: usize,
    /// Those of them that were reasoning.
    pub reasoning_tokens: usize,
}
