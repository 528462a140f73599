//! Splits a chat's reply into thoughts, text and calls.
//!
//! It is one machine that takes a character at a time and never looks back, so the parts do not depend on how the
//! reply was cut, and the cost is linear.

use serde::{Deserialize, Serialize};

use super::block::{Block, Calls};
use super::calls::{CallStyle, CallSyntax, JsonCall, PythonCalls, Step, XmlCall};
use super::tags::{CALL, END_CALL, END_PYTHON, END_THINK, FUNCTION, PYTHON, PYTHON_TAG, THINK, TagScanner};
use super::tentative::Tentative;
use crate::Delta;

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

/// What to look for in a reply. By default it is all text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Syntax {
    pub thoughts: Thoughts,
    pub calls: Option<CallSyntax>,
    /// Calls after the first are dropped.
    pub single_call: bool,
    /// A long call is passed on before its end.
    pub streams_calls: bool,
    /// A grammar binds the reply, so once it has turned out to be text, nothing may be taken out of it.
    pub bound: bool,
}

impl Syntax {
    pub fn is_plain(&self) -> bool {
        self.thoughts == Thoughts::Never && self.calls.is_none()
    }

    pub fn has_tagged_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.style.is_tagged())
    }
}

/// The tags that may end thoughts.
pub(crate) fn ends_of_thoughts(calls: bool) -> &'static [&'static str] {
    if calls { &[END_THINK, CALL] } else { &[END_THINK] }
}

/// What became of a call whose name the model wrote, but whose arguments could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BrokenCall {
    KeptAsText,
    /// Its start had been passed on.
    Lost,
}

#[derive(Debug)]
enum State {
    /// Holds the reply's first whitespace, and as much of the opening tag as has followed it.
    Opening {
        space: String,
        matched: usize,
    },
    Thinking,
    /// After `<tool_call>` in the thoughts.
    Tentative(Box<Tentative>),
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
    calls: Calls,
    /// There has been text other than whitespace.
    has_text: bool,
    /// Nothing but whitespace and punctuation has followed the last call, or the tag that announces one.
    among_calls: bool,
    /// The last call's closing tag has not come yet.
    unclosed: bool,
    pub broken_call: Option<BrokenCall>,
}

impl Parser {
    pub fn new(syntax: Syntax) -> Self {
        let state = match syntax.thoughts {
            Thoughts::Never => State::Text,
            Thoughts::Maybe | Thoughts::Begun => State::Opening { space: String::new(), matched: 0 },
        };
        let text_tags = match syntax.calls.as_ref().map(|calls| calls.style) {
            None => Vec::new(),
            Some(CallStyle::Hermes) => vec![CALL, END_CALL],
            Some(CallStyle::Xml) => vec![CALL, END_CALL, FUNCTION],
            Some(CallStyle::Llama | CallStyle::Python) => vec![PYTHON_TAG, PYTHON, END_PYTHON],
        };
        Self {
            calls: Calls { count: 0, single: syntax.single_call },
            syntax,
            state,
            scanner: TagScanner::default(),
            text_tags,
            has_text: false,
            among_calls: false,
            unclosed: false,
            broken_call: None,
        }
    }

    pub fn is_thinking(&self) -> bool {
        match self.state {
            State::Opening { .. } => self.syntax.thoughts == Thoughts::Begun,
            ref state => matches!(state, State::Thinking | State::Tentative(_)),
        }
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.state, State::Block(_))
    }

    pub fn has_calls(&self) -> bool {
        self.calls.count > 0
    }

    pub fn push(&mut self, text: &str, delta: &mut Delta) {
        if matches!(self.state, State::Text) && self.text_tags.is_empty() {
            delta.text += text;
            return;
        }
        for letter in text.chars() {
            self.step(letter, delta);
        }
    }

    /// Releases all that is held, at the end of the reply. A call that the limit on tokens has `cut` stays a call, as
    /// the reply's finish tells its reader not to run it.
    pub fn finish(&mut self, cut: bool, delta: &mut Delta) {
        self.leave_opening(delta);
        if let State::Tentative(tentative) = &mut self.state {
            if tentative.finish(cut, delta) {
                self.calls.count = delta.tool_calls.len();
                return;
            }
            self.return_to_thoughts(delta);
        }
        if let State::Block(block) = &mut self.state {
            let is_call = block.finish() || cut && block.is_named();
            self.leave_block(is_call, delta);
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
                let ends = ends_of_thoughts(self.syntax.has_tagged_calls());
                let Some(tag) = self.scanner.push(letter, ends, &mut delta.reasoning) else { return };
                self.state = match tag {
                    CALL => State::Tentative(Box::new(Tentative::new(&self.syntax, tag))),
                    _ => State::Text,
                };
            }
            State::Tentative(tentative) => {
                if !tentative.push(letter) {
                    self.return_to_thoughts(delta);
                }
            }
            State::Text => self.in_text(letter, delta),
            State::Block(block) => match block.push(letter) {
                Step::Continues if self.syntax.streams_calls && block.is_long() => {
                    block.pass_on(&mut self.calls, &mut delta.tool_calls);
                }
                Step::Continues => {}
                Step::Ends => self.leave_block(true, delta),
                step @ (Step::EndedBefore | Step::Fails) => {
                    self.leave_block(step == Step::EndedBefore, delta);
                    self.step(letter, delta);
                }
            },
        }
    }

    /// The reply has not opened with the tag, so what was held is its first text or thought.
    fn leave_opening(&mut self, delta: &mut Delta) {
        let State::Opening { space, matched } = &mut self.state else { return };
        let held = std::mem::take(space) + &THINK[..*matched];
        self.state = if self.syntax.thoughts == Thoughts::Begun { State::Thinking } else { State::Text };
        self.push(&held, delta);
    }

    /// What looked like calls is thoughts. It is not searched for calls again, which keeps the cost linear.
    fn return_to_thoughts(&mut self, delta: &mut Delta) {
        let State::Tentative(tentative) = std::mem::replace(&mut self.state, State::Thinking) else { return };
        for letter in tentative.raw.chars() {
            if !self.is_thinking() {
                self.step(letter, delta);
            } else if self.scanner.push(letter, &[END_THINK], &mut delta.reasoning).is_some() {
                self.state = State::Text;
            }
        }
    }

    fn in_text(&mut self, letter: char, delta: &mut Delta) {
        if self.scanner.held().is_empty() {
            let is_filler = letter.is_whitespace() || matches!(letter, ',' | ';') || self.unclosed && letter == '}';
            if self.among_calls && is_filler {
                return;
            }
            if let Some(block) = self.block_without_tag(letter) {
                self.state = State::Block(Box::new(block));
                self.step(letter, delta);
                return;
            }
        }
        let before = delta.text.len();
        let tag = self.scanner.push(letter, &self.text_tags, &mut delta.text);
        self.note_text(&delta.text[before..]);
        if let Some(tag) = tag {
            self.on_tag(tag, delta);
        }
    }

    fn note_text(&mut self, text: &str) {
        self.among_calls &= text.is_empty();
        self.has_text |= !text.trim().is_empty();
        if self.has_text && self.syntax.bound && !self.has_calls() {
            self.text_tags.clear();
        }
    }

    /// The block that `letter` opens, where a call needs no tag before it.
    fn block_without_tag(&self, letter: char) -> Option<Block> {
        let CallSyntax { style, functions } = self.syntax.calls.as_ref()?;
        let may_call = self.among_calls || !self.has_text;
        match (style, letter) {
            (CallStyle::Hermes, '{') if self.among_calls && self.unclosed => {
                Some(Block::new(JsonCall::tagged(functions.clone()), ""))
            }
            (CallStyle::Llama, '{') if may_call => Some(Block::new(JsonCall::bare(functions.clone()), "")),
            (CallStyle::Python, '[') if may_call => Some(Block::new(PythonCalls::new(functions.clone()), "")),
            _ => None,
        }
    }

    fn on_tag(&mut self, tag: &str, delta: &mut Delta) {
        let Some(CallSyntax { style, functions }) = &self.syntax.calls else { return };
        let block = match tag {
            CALL if *style == CallStyle::Hermes => Block::new(JsonCall::tagged(functions.clone()), tag),
            CALL | FUNCTION => Block::new(XmlCall::new(functions.clone(), tag == FUNCTION), tag),
            _ => {
                match tag {
                    END_CALL if !std::mem::take(&mut self.unclosed) => delta.text += tag,
                    PYTHON_TAG | PYTHON => self.among_calls = true,
                    _ => {}
                }
                return;
            }
        };
        self.state = State::Block(Box::new(block));
    }

    fn leave_block(&mut self, is_call: bool, delta: &mut Delta) {
        let State::Block(mut block) = std::mem::replace(&mut self.state, State::Text) else { return };
        self.among_calls = is_call;
        self.unclosed = is_call && self.syntax.has_tagged_calls();
        if is_call {
            block.pass_on(&mut self.calls, &mut delta.tool_calls);
            return;
        }
        let is_named = block.is_named();
        let Some(text) = block.into_text() else {
            self.broken_call = Some(BrokenCall::Lost);
            return;
        };
        if is_named {
            self.broken_call.get_or_insert(BrokenCall::KeptAsText);
        }
        self.note_text(&text);
        delta.text += &text;
    }
}
