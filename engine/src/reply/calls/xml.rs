//! Reads a call that is written as `<function=NAME><parameter=KEY>VALUE</parameter></function>`, into JSON.
//!
//! Values are not escaped, so a closing tag counts only where another tag of the call follows it. They have no types
//! either: those come from the function's schema.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::literal::Literal;
use super::{Call, Functions, Machine, Step, current, push_escaped};
use crate::reply::tags::{END_CALL, FUNCTION};
use crate::schema::{Parameters, Types};

const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
const END_FUNCTION: &str = "</function>";
const NEXT_CALL: &str = "<tool_call>\n<function=";

/// The pairs of tags that end a value, with whitespace between them. All but the first two forgive missing tags.
const ENDINGS: [[&str; 2]; 7] = [
    [END_PARAMETER, PARAMETER],
    [END_PARAMETER, END_FUNCTION],
    [END_PARAMETER, END_CALL],
    [END_FUNCTION, END_CALL],
    [END_FUNCTION, NEXT_CALL],
    [END_FUNCTION, FUNCTION],
    [END_CALL, NEXT_CALL],
];

/// More whitespace between those tags, or a longer key, is part of the value. It bounds what is looked at again.
const MAX_GAP: usize = 128;

#[derive(Debug)]
enum State {
    BeforeFunction,
    Name,
    BeforeParameter,
    Key,
    Value(Parameter),
    /// The closing tag of the block has been read with the last value.
    Done,
}

#[derive(Debug)]
struct Parameter {
    types: Types,
    /// The value so far, unless it can only be a string. That goes out as it comes.
    text: String,
    started: bool,
}

#[derive(Debug)]
pub(in crate::reply) struct XmlCall {
    functions: Arc<Functions>,
    state: State,
    /// The tag, name or key that is being read.
    held: String,
    /// The keys so far.
    given: HashSet<String>,
}

/// What the end of a value so far is.
enum Ending {
    No,
    Maybe,
    /// Two tags, of which this is the second.
    Tags(&'static str),
    /// The whole opening tag of the parameter with this key.
    Next(String),
    /// A closing tag on its own line, and then a tag that is none of ours. Nobody can tell where the value ends.
    Unclear,
}

impl XmlCall {
    /// `in_name`: the model left out `<tool_call>`, and has just written `<function=`.
    pub fn new(functions: Arc<Functions>, in_name: bool) -> Self {
        let state = if in_name { State::Name } else { State::BeforeFunction };
        Self { functions, state, held: String::new(), given: HashSet::new() }
    }

    fn enter(&mut self, state: State) -> Step {
        self.state = state;
        self.held.clear();
        Step::Continues
    }

    fn parameters(&self, call: &Call) -> Option<&Parameters> {
        self.functions.get(call.name.as_ref()?)
    }

    fn open_value(&mut self, key: String, call: &mut Call) -> Step {
        let types = self.parameters(call).map_or(Types::STRING, |parameters| parameters.types(&key));
        if !self.given.is_empty() {
            call.arguments += ", ";
        }
        call.arguments += &format!("{}: ", Value::from(key.as_str()));
        if types == Types::STRING {
            call.arguments.push('"');
        }
        self.given.insert(key);
        self.enter(State::Value(Parameter { types, text: String::new(), started: false }))
    }

    /// Goes on after a tag that stands outside any value.
    fn after_tag(&mut self, tag: &str, calls: &mut Vec<Call>) -> Step {
        if tag == PARAMETER {
            return self.enter(State::Key);
        }
        current(calls).arguments.push('}');
        match tag {
            END_FUNCTION => Step::Ends,
            END_CALL => self.enter(State::Done),
            _ => {
                calls.push(Call::default());
                *self = Self::new(self.functions.clone(), true);
                Step::Continues
            }
        }
    }

    /// The line breaks that stand next to the tags are not part of the value.
    fn in_value(&mut self, letter: char, calls: &mut Vec<Call>) -> Step {
        self.held.push(letter);
        while !self.held.is_empty() {
            let call = current(calls);
            let ending = self.ending(call);
            let State::Value(parameter) = &mut self.state else { break };
            match ending {
                Ending::No => parameter.push(self.held.remove(0), call),
                Ending::Maybe => break,
                Ending::Unclear => return Step::Fails,
                Ending::Tags(tag) => {
                    parameter.close(call);
                    return self.after_tag(tag, calls);
                }
                Ending::Next(key) => {
                    parameter.close(call);
                    return self.open_value(key, call);
                }
            }
        }
        Step::Continues
    }

    fn ending(&self, call: &Call) -> Ending {
        let text = self.held.strip_prefix('\n').unwrap_or(&self.held);
        if let Some(rest) = text.strip_prefix(PARAMETER) {
            return match rest.strip_suffix('>').map(str::trim) {
                Some(key) if self.is_expected(key, call) => Ending::Next(key.to_owned()),
                None if rest.len() < MAX_GAP && !rest.contains(['<', '>', '\n']) => Ending::Maybe,
                _ => Ending::No,
            };
        }
        for [first, second] in ENDINGS {
            let Some(rest) = text.strip_prefix(first) else { continue };
            let tag = rest.trim_start();
            if rest.len() - tag.len() <= MAX_GAP && second.starts_with(tag) {
                return if tag == second { Ending::Tags(second) } else { Ending::Maybe };
            }
        }
        let after_closing = self.held.strip_prefix('\n').and_then(|line| line.strip_prefix(END_PARAMETER));
        if after_closing.is_some_and(|rest| rest.trim_start().starts_with('<')) {
            return Ending::Unclear;
        }
        let tags = [PARAMETER, END_PARAMETER, END_FUNCTION, END_CALL];
        if tags.iter().any(|tag| tag.starts_with(text)) { Ending::Maybe } else { Ending::No }
    }

    /// Whether a tag inside a value opens the next parameter, after a closing tag that the model left out.
    fn is_expected(&self, key: &str, call: &Call) -> bool {
        let parameters = self.parameters(call);
        let may_be_one = self.held.starts_with('\n') && parameters.is_none_or(Parameters::is_open);
        !self.given.contains(key) && (may_be_one || parameters.is_some_and(|parameters| parameters.declares(key)))
    }
}

impl Machine for XmlCall {
    fn push(&mut self, letter: char, calls: &mut Vec<Call>) -> Step {
        match (&self.state, letter) {
            (State::Done, _) => return Step::EndedBefore,
            (State::Value(_), _) => return self.in_value(letter, calls),
            (State::BeforeFunction | State::BeforeParameter, _) if self.held.is_empty() && letter.is_whitespace() => {
                return Step::Continues;
            }
            (State::Name | State::Key, '<' | '\n') => return Step::Fails,
            (State::Name | State::Key, '>') if self.held.trim().is_empty() => return Step::Fails,
            (State::Name, '>') => {
                *current(calls) = Call { name: Some(self.held.trim().to_owned()), arguments: "{".into() };
                return self.enter(State::BeforeParameter);
            }
            (State::Key, '>') => return self.open_value(self.held.trim().to_owned(), current(calls)),
            _ => self.held.push(letter),
        }
        // Anything else between the tags may be arguments in another form, which must not be lost.
        let tags: &[&str] = match self.state {
            State::BeforeFunction => &[FUNCTION],
            State::BeforeParameter => &[PARAMETER, END_FUNCTION, END_CALL],
            _ => return Step::Continues,
        };
        match tags.iter().find(|tag| tag.starts_with(&self.held)) {
            None => Step::Fails,
            Some(&tag) if tag != self.held => Step::Continues,
            Some(&FUNCTION) => self.enter(State::Name),
            Some(tag) => self.after_tag(tag, calls),
        }
    }

    fn finish(&mut self, call: &mut Call) -> bool {
        let State::Value(parameter) = &mut self.state else { return matches!(self.state, State::Done) };
        let tail = self.held.strip_prefix('\n').unwrap_or(&self.held);
        let is_closed = [END_PARAMETER, END_FUNCTION, END_CALL].iter().any(|tag| tail.starts_with(tag));
        if is_closed {
            parameter.close(call);
            call.arguments.push('}');
        } else {
            for letter in self.held.chars() {
                parameter.push(letter, call);
            }
            call.arguments += &parameter.text;
        }
        is_closed
    }
}

impl Parameter {
    fn push(&mut self, letter: char, call: &mut Call) {
        if !std::mem::replace(&mut self.started, true) && letter == '\n' {
            return;
        }
        if self.types == Types::STRING {
            push_escaped(letter, &mut call.arguments);
        } else {
            self.text.push(letter);
        }
    }

    /// The templates write the values of earlier calls as Python does, and models copy them.
    fn close(&self, call: &mut Call) {
        if self.types == Types::STRING {
            call.arguments.push('"');
            return;
        }
        let may_be_text = self.types.overlaps(Types::STRING);
        let is_meant = |json: &String| {
            let found = Types::of_text(json);
            !may_be_text || found != Types::STRING && self.types.overlaps(found)
        };
        let value = Literal::mend(&self.text).filter(is_meant);
        call.arguments += &value.unwrap_or_else(|| Value::from(self.text.as_str()).to_string());
    }
}
