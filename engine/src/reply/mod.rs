//! From one choice's tokens to its deltas: bytes, then characters, then stop strings, then the parser.

mod hermes;
mod parser;
mod stop;
pub(crate) mod tags;
#[cfg(test)]
mod tests;
mod xml;

use std::sync::Arc;

pub(crate) use parser::{CallSyntax, Parser, Syntax, Thoughts, ends_of_thoughts};
pub(crate) use stop::{StopMatcher, StopStrings};
pub(crate) use xml::Signatures;

use crate::text::Detokenizer;
use crate::{Delta, Finish, Token, Tokenizer};

/// How the replies to one request are read.
#[derive(Clone, Debug)]
pub(crate) struct Reading {
    pub syntax: Syntax,
    pub stop_strings: Arc<StopStrings>,
    /// Keeps a stop token's text.
    pub include_stop: bool,
    pub min_tokens: usize,
    pub skip_special_tokens: bool,
    /// The prompt has no text, so the reply is the start of one.
    pub starts_text: bool,
}

/// One choice's text, under way.
#[derive(Debug)]
pub(crate) struct Reply {
    reading: Reading,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    parser: Parser,
    /// The newest token's text, on its way through the stages.
    text: String,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

impl Reply {
    pub fn new(reading: Reading) -> Self {
        Self {
            detokenizer: Detokenizer::default(),
            stops: StopMatcher::new(reading.stop_strings.clone()),
            parser: Parser::new(reading.syntax.clone()),
            text: String::new(),
            tokens: 0,
            reasoning_tokens: 0,
            reading,
        }
    }

    /// Reads a token, which is the last if it has a `finish`. The delta also ends the reply at a stop string.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: Token, finish: Option<Finish>) -> Delta {
        let Reading { syntax, include_stop, min_tokens, skip_special_tokens, starts_text, .. } = &mut self.reading;
        self.tokens += 1;
        self.text.clear();

        let mut bytes = tokenizer.bytes(token.id);
        let stops = matches!(finish, Some(Finish::End | Finish::StopToken(_)));
        let skipped =
            *skip_special_tokens && tokenizer.is_special(token.id) && (syntax.is_plain() || !tags::is_tag(bytes));
        if !skipped && (!stops || *include_stop) {
            if std::mem::take(starts_text) {
                bytes = tokenizer.trim_first_space(bytes);
            }
            self.detokenizer.push(bytes, &mut self.text);
        }
        if finish.is_some() {
            self.detokenizer.finish(&mut self.text);
        }

        let mut delta = Delta { tokens: vec![token], finish, ..Delta::default() };
        match self.stops.push(&mut self.text, self.tokens > *min_tokens) {
            Some(stop) => delta.finish = Some(Finish::StopString(stop.to_owned())),
            None if delta.finish.is_some() => self.stops.finish(&mut self.text),
            None => {}
        }

        let was_thinking = self.parser.is_thinking();
        self.parser.push(&self.text, &mut delta);
        self.reasoning_tokens += usize::from(was_thinking || self.parser.is_thinking());
        if delta.finish.is_some() {
            self.parser.finish(&mut delta);
        }
        delta
    }
}
