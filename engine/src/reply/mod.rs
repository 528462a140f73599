//! From one choice's tokens to its deltas: bytes, then characters, then the parser, then stop strings.
//!
//! A stop string is meant for the answer, so it does not fire inside thoughts or calls. One that names a tag is meant
//! for the reply as the model writes it, and is looked for before the parser.

mod block;
mod calls;
mod parser;
mod stop;
pub(crate) mod tags;
mod tentative;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use calls::{CallStyle, CallSyntax};
pub(crate) use parser::{Syntax, Thoughts, ends_of_thoughts};

use self::parser::{BrokenCall, Parser};
use self::stop::{StopMatcher, StopStrings};
use crate::schema::Check;
use crate::text::Detokenizer;
use crate::{Delta, Error, Finish, Result, Token, Tokenizer};

/// How the replies to one prompt are read.
#[derive(Clone, Debug)]
pub(crate) struct Reading {
    pub syntax: Syntax,
    pub stops: Stops,
    /// The schema that a finished answer must fit.
    pub check: Option<Arc<Check>>,
    /// Keeps a stop token's text.
    pub include_stop: bool,
    pub min_tokens: usize,
    pub skip_special_tokens: bool,
    /// The prompt has no text, so the reply is the start of one.
    pub starts_text: bool,
}

/// A request's stop strings.
#[derive(Clone, Debug)]
pub(crate) struct Stops {
    anywhere: Arc<StopStrings>,
    in_answer: Arc<StopStrings>,
}

impl Stops {
    /// `parsed`: the replies are split into parts.
    pub fn new(strings: Vec<String>, include: bool, parsed: bool) -> Self {
        let (anywhere, in_answer) = strings.into_iter().partition(|string| !parsed || tags::is_named_in(string));
        let [anywhere, in_answer] = [anywhere, in_answer].map(|strings| Arc::new(StopStrings::new(strings, include)));
        Self { anywhere, in_answer }
    }

    /// The bytes that they hold.
    pub fn size(&self) -> usize {
        self.anywhere.size() + self.in_answer.size()
    }
}

/// One choice's text, under way.
#[derive(Debug)]
pub(crate) struct Reply {
    reading: Reading,
    detokenizer: Detokenizer,
    stops_anywhere: StopMatcher,
    parser: Parser,
    stops_in_answer: StopMatcher,
    /// The newest token's text, on its way through the stages.
    text: String,
    /// All of the answer, if it is to be checked.
    answer: String,
    /// Nothing but whitespace has followed the thoughts. That sets them off, and is no place to stop.
    after_thoughts: bool,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

impl Reply {
    pub fn new(reading: Reading) -> Self {
        Self {
            detokenizer: Detokenizer::default(),
            stops_anywhere: StopMatcher::new(reading.stops.anywhere.clone()),
            parser: Parser::new(reading.syntax.clone()),
            stops_in_answer: StopMatcher::new(reading.stops.in_answer.clone()),
            text: String::new(),
            answer: String::new(),
            after_thoughts: false,
            tokens: 0,
            reasoning_tokens: 0,
            reading,
        }
    }

    /// Reads a token, which is the last if it has a `finish`. The delta also ends the reply at a stop string.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: Token, finish: Option<Finish>) -> Result<Delta> {
        self.tokens += 1;
        self.detokenize(tokenizer, &token, finish.as_ref());
        let mut delta = Delta { tokens: vec![token], finish, ..Delta::default() };
        match self.stops_anywhere.push(&mut self.text, self.tokens > self.reading.min_tokens) {
            Some(stop) => delta.finish = Some(Finish::StopString(stop.to_owned())),
            None if delta.finish.is_some() => self.stops_anywhere.finish(&mut self.text),
            None => {}
        }

        let was_thinking = self.parser.is_thinking();
        self.parse(&mut delta);
        self.reasoning_tokens += usize::from(was_thinking || self.parser.is_thinking() || !delta.reasoning.is_empty());
        if self.reading.check.is_some() {
            self.answer += &delta.text;
        }
        match self.parser.broken_call {
            Some(BrokenCall::Lost) => Err(broken_call("whose start had been streamed already")),
            Some(BrokenCall::KeptAsText) if self.reading.syntax.bound && self.reading.check.is_none() => {
                Err(broken_call("where the reply may not be free text"))
            }
            _ => Ok(delta),
        }
    }

    /// The answer of a reply that has ended in this way, with its schema, if it is to be checked.
    pub fn into_unchecked(self, finish: &Finish) -> Option<(Arc<Check>, String)> {
        let is_answer = *finish != Finish::Length && !self.parser.has_calls();
        self.reading.check.filter(|_| is_answer).map(|check| (check, self.answer))
    }

    fn detokenize(&mut self, tokenizer: &Tokenizer, token: &Token, finish: Option<&Finish>) {
        let Reading { syntax, include_stop, skip_special_tokens, starts_text, .. } = &mut self.reading;
        self.text.clear();
        let mut bytes = tokenizer.bytes(token.id);
        let stops = matches!(finish, Some(Finish::End | Finish::StopToken(_)));
        let is_read = tags::is_tag(bytes) && (syntax.bound || !syntax.is_plain());
        let skipped = *skip_special_tokens && tokenizer.is_special(token.id) && !is_read;
        if !skipped && (!stops || *include_stop) {
            if std::mem::take(starts_text) {
                bytes = tokenizer.trim_first_space(bytes);
            }
            self.detokenizer.push(bytes, &mut self.text);
        }
        if finish.is_some() {
            self.detokenizer.finish(&mut self.text);
        }
    }

    /// Splits the newest text into its parts, up to any stop string in the answer.
    fn parse(&mut self, delta: &mut Delta) {
        let text = std::mem::take(&mut self.text);
        // A character at a time, so that no call is read from what follows a stop string.
        let by_letter = !self.reading.stops.in_answer.is_empty();
        for piece in text.split_inclusive(|_| by_letter) {
            let before = delta.text.len();
            self.parser.push(piece, delta);
            self.after_thoughts |= self.parser.is_thinking();
            if by_letter && self.stops_after(before, delta) {
                return;
            }
        }
        self.text = text;
        if let Some(finish) = &delta.finish {
            let before = delta.text.len();
            self.parser.finish(*finish == Finish::Length, delta);
            if !self.stops_after(before, delta) {
                self.stops_in_answer.finish(&mut delta.text);
            }
        }
    }

    /// Passes the answer's text from `start` on through its stop strings, and says whether one ends the reply.
    fn stops_after(&mut self, start: usize, delta: &mut Delta) -> bool {
        self.after_thoughts &= delta.text[start..].trim().is_empty();
        if self.after_thoughts {
            return false;
        }
        let mut new = delta.text.split_off(start);
        let stop = self.stops_in_answer.push(&mut new, self.tokens > self.reading.min_tokens);
        delta.text += &new;
        let Some(stop) = stop else { return false };
        delta.finish = Some(Finish::StopString(stop.to_owned()));
        true
    }
}

fn broken_call(circumstance: &str) -> Error {
    let message = format!("the model wrote a call with arguments that cannot be read, {circumstance}; ask again");
    Error::InvalidRequest { field: "tools", message }
}
