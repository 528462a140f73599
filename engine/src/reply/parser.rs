//! Splits a chat's reply into thoughts, text and calls.
//!
//! It is one machine that takes a character at a time and never looks back, so the parts do not depend on how the
//! reply was cut, and the cost is linear. A block is text until its function's name is known, and a call from then on.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::hermes::JsonCall;
use super::tags::{CALL, END_CALL, END_THINK, FUNCTION, THINK, TagScanner};
use super::xml::{Signatures, XmlCall};
use crate::{Delta, ToolCallDelta};

/// Whether a reply starts with thoughts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Thoughts {
    /// No, or they are to stay in the text.
    #[default]
    Never,
    /// If it opens with the tag.
    Maybe,
    /// Yes, since the prompt has opened them.
    Begun,
}

/// How calls are written.
#[derive(Clone, Debug)]
pub(crate) enum CallSyntax {
    Json,
    Xml(Arc<Signatures>),
}

/// What to look for in a reply. By default it is all text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Syntax {
    pub thoughts: Thoughts,
    pub calls: Option<CallSyntax>,
    /// Calls after the first are dropped.
    pub single_call: bool,
    /// A grammar binds the text, so nothing may be taken out of it.
    pub verbatim: bool,
}

impl Syntax {
    pub fn is_plain(&self) -> bool {
        self.thoughts == Thoughts::Never && self.calls.is_none()
    }
}

/// The tags that end thoughts.
pub(crate) fn ends_of_thoughts(calls: bool) -> &'static [&'static str] {
    if calls { &[END_THINK, CALL] } else { &[END_THINK] }
}

/// What a call's machine has made of the block so far.
#[derive(Debug, Default)]
pub(super) struct Call {
    pub name: Option<String>,
    /// The text of the arguments that has not been passed on.
    pub arguments: String,
}

/// What a character does to a block.
pub(super) enum Step {
    Continues,
    /// It was the block's last.
    Ends,
    /// The block ended before it.
    Breaks,
}

#[derive(Debug)]
enum Machine {
    Json(JsonCall),
    Xml(XmlCall),
}

#[derive(Debug)]
struct Block {
    machine: Machine,
    call: Call,
    /// All of the block, for as long as it may turn out to be text.
    raw: Option<String>,
}

#[derive(Debug)]
enum State {
    /// Holds the reply's first whitespace, and as much of the opening tag as has followed it.
    Opening {
        space: String,
        matched: usize,
    },
    Thinking,
    Text,
    Block(Box<Block>),
}

#[derive(Debug)]
pub(crate) struct Parser {
    syntax: Syntax,
    state: State,
    scanner: TagScanner,
    /// The tags that count in text.
    text_tags: Vec<&'static str>,
    calls: usize,
    /// Nothing but whitespace and its closing tag has followed the last call.
    after_call: bool,
    /// The last call's closing tag has not come yet.
    unclosed: bool,
}

impl Parser {
    pub fn new(syntax: Syntax) -> Self {
        let state = match syntax.thoughts {
            Thoughts::Never => State::Text,
            _ => State::Opening { space: String::new(), matched: 0 },
        };
        let text_tags = match syntax.calls {
            None => Vec::new(),
            Some(CallSyntax::Json) => vec![CALL, END_CALL],
            Some(CallSyntax::Xml(_)) => vec![CALL, END_CALL, FUNCTION],
        };
        Self { syntax, state, scanner: TagScanner::default(), text_tags, calls: 0, after_call: false, unclosed: false }
    }

    pub fn is_thinking(&self) -> bool {
        match self.state {
            State::Opening { .. } => self.syntax.thoughts == Thoughts::Begun,
            ref state => matches!(state, State::Thinking),
        }
    }

    pub fn push(&mut self, text: &str, delta: &mut Delta) {
        if matches!(self.state, State::Text) && self.text_tags.is_empty() {
            delta.text += text;
        } else {
            text.chars().for_each(|letter| self.step(letter, delta));
        }
    }

    /// Releases all that is held, at the end of the reply.
    pub fn finish(&mut self, delta: &mut Delta) {
        self.leave_opening(delta);
        if let State::Block(block) = &mut self.state {
            if let Machine::Xml(machine) = &mut block.machine {
                machine.finish(&mut block.call);
            }
            self.pass_on_call(delta);
            self.leave_block(delta);
        }
        match self.state {
            State::Thinking => self.scanner.flush(&mut delta.reasoning),
            _ if self.unclosed && END_CALL.starts_with(self.scanner.held()) => {}
            _ => self.scanner.flush(&mut delta.text),
        }
    }

    fn step(&mut self, letter: char, delta: &mut Delta) {
        match &mut self.state {
            State::Opening { space, matched: 0 } if letter.is_whitespace() => space.push(letter),
            State::Opening { matched, .. } if THINK[*matched..].starts_with(letter) => {
                *matched += 1;
                if *matched == THINK.len() {
                    self.state = State::Thinking;
                }
            }
            State::Opening { .. } => {
                self.leave_opening(delta);
                self.step(letter, delta);
            }
            State::Thinking => {
                let ends = ends_of_thoughts(self.syntax.calls.is_some());
                let Some(tag) = self.scanner.push(letter, ends, &mut delta.reasoning) else { return };
                self.state = State::Text;
                if !self.syntax.verbatim {
                    self.text_tags.push(END_THINK);
                }
                self.on_tag(tag, delta);
            }
            State::Text => {
                let filler = letter.is_whitespace() || self.unclosed && letter == '}';
                if filler && self.after_call && self.scanner.held().is_empty() {
                    return;
                }
                let before = delta.text.len();
                let tag = self.scanner.push(letter, &self.text_tags, &mut delta.text);
                self.after_call &= delta.text.len() == before;
                if let Some(tag) = tag {
                    self.on_tag(tag, delta);
                }
            }
            State::Block(block) => {
                let step = match &mut block.machine {
                    Machine::Json(machine) => machine.push(letter, &mut block.call),
                    Machine::Xml(machine) => machine.push(letter, &mut block.call),
                };
                if let (Some(raw), Step::Continues | Step::Ends) = (&mut block.raw, &step) {
                    raw.push(letter);
                }
                self.pass_on_call(delta);
                match step {
                    Step::Continues => {}
                    Step::Ends => self.leave_block(delta),
                    Step::Breaks => {
                        self.leave_block(delta);
                        self.step(letter, delta);
                    }
                }
            }
        }
    }

    /// The reply has not opened with the tag, so what was held is its first text or thought.
    fn leave_opening(&mut self, delta: &mut Delta) {
        let State::Opening { space, matched } = &mut self.state else { return };
        let held = std::mem::take(space) + &THINK[..*matched];
        self.state = if self.syntax.thoughts == Thoughts::Begun { State::Thinking } else { State::Text };
        self.push(&held, delta);
    }

    fn on_tag(&mut self, tag: &str, delta: &mut Delta) {
        let machine = match (tag, &self.syntax.calls) {
            (CALL, Some(CallSyntax::Json)) => Machine::Json(JsonCall::default()),
            (CALL | FUNCTION, Some(CallSyntax::Xml(tools))) => {
                Machine::Xml(XmlCall::new(tools.clone(), tag == FUNCTION))
            }
            (END_CALL, _) if !std::mem::take(&mut self.unclosed) => return delta.text.push_str(tag),
            _ => return,
        };
        self.state = State::Block(Box::new(Block { machine, call: Call::default(), raw: Some(tag.to_owned()) }));
    }

    fn pass_on_call(&mut self, delta: &mut Delta) {
        let State::Block(block) = &mut self.state else { return };
        let Some(name) = &block.call.name else { return };
        let name = block.raw.take().map(|_| name.clone());
        self.calls += usize::from(name.is_some());
        let (index, arguments) = (self.calls - 1, &mut block.call.arguments);
        match delta.tool_calls.last_mut() {
            _ if index > 0 && self.syntax.single_call || name.is_none() && arguments.is_empty() => {}
            Some(last) if last.index == index => last.arguments += arguments,
            _ => delta.tool_calls.push(ToolCallDelta { index, name, arguments: arguments.clone() }),
        }
        arguments.clear();
    }

    fn leave_block(&mut self, delta: &mut Delta) {
        let State::Block(block) = std::mem::replace(&mut self.state, State::Text) else { return };
        (self.after_call, self.unclosed) = (block.raw.is_none(), block.raw.is_none());
        delta.text += &block.raw.unwrap_or_default();
    }
}
