//! What follows `<tool_call>` inside thoughts.
//!
//! Some models call a tool without closing their thoughts, and others only mention the tag or draft a call. The calls
//! count if the reply has nothing else after them.

use super::parser::{Parser, Syntax, Thoughts};
use super::tags::{END_THINK, TagScanner};
use crate::Delta;

#[derive(Debug)]
pub(super) struct Tentative {
    /// All that it has been given, which may turn out to be thoughts.
    pub raw: String,
    parser: Parser,
    found: Delta,
    /// Keeps the end of the thoughts from the parser, between two calls.
    scanner: TagScanner,
    thoughts_ended: bool,
}

impl Tentative {
    pub fn new(syntax: &Syntax, tag: &str) -> Self {
        let mut parser = Parser::new(Syntax { thoughts: Thoughts::Never, streams_calls: false, ..syntax.clone() });
        let mut found = Delta::default();
        parser.push(tag, &mut found);
        Self { raw: tag.to_owned(), parser, found, scanner: TagScanner::default(), thoughts_ended: false }
    }

    /// Says whether it may still be calls.
    pub fn push(&mut self, letter: char) -> bool {
        self.raw.push(letter);
        if self.thoughts_ended {
            return letter.is_whitespace();
        }
        let tags: &[&str] = if self.parser.is_in_call() { &[] } else { &[END_THINK] };
        let mut passed = String::new();
        self.thoughts_ended = self.scanner.push(letter, tags, &mut passed).is_some();
        self.parser.push(&passed, &mut self.found);
        self.found.text.is_empty()
    }

    /// At the end of the reply, passes on its calls and says so, if that is all that it is.
    pub fn finish(&mut self, cut: bool, delta: &mut Delta) -> bool {
        self.parser.push(self.scanner.held(), &mut self.found);
        self.parser.finish(cut, &mut self.found);
        let is_calls = self.found.text.is_empty();
        if is_calls {
            delta.tool_calls.append(&mut self.found.tool_calls);
        }
        is_calls
    }
}
