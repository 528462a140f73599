//! Reads calls that are written as a Python list, `[NAME(KEY=VALUE, …), …]`, into JSON.

use std::sync::Arc;

use serde_json::Value;

use super::literal::{Language, Literal};
use super::{Call, Functions, Machine, Step, current};

/// A longer word is no name, and holding it would hold up the text that it is.
const MAX_NAME: usize = 256;

#[derive(Debug)]
enum State {
    BeforeList,
    Name,
    Key,
    Value(Literal),
    AfterValue,
    AfterCall,
    /// After the comma that follows a call.
    BeforeNext,
}

#[derive(Debug)]
pub(in crate::reply) struct PythonCalls {
    /// No tag tells a call from a list in the text, so only a call of one of these is one.
    functions: Arc<Functions>,
    state: State,
    /// The name or key so far.
    word: String,
    has_arguments: bool,
}

impl PythonCalls {
    pub fn new(functions: Arc<Functions>) -> Self {
        Self { functions, state: State::BeforeList, word: String::new(), has_arguments: false }
    }

    fn open_call(&mut self, call: &mut Call) -> Step {
        let name = std::mem::take(&mut self.word).trim_end().to_owned();
        if !self.functions.contains_key(&name) {
            return Step::Fails;
        }
        call.name = Some(name);
        call.arguments.push('{');
        self.has_arguments = false;
        self.state = State::Key;
        Step::Continues
    }

    fn open_value(&mut self, call: &mut Call) -> Step {
        let word = std::mem::take(&mut self.word);
        let key = word.trim_end();
        if key.is_empty() || key.contains(char::is_whitespace) {
            return Step::Fails;
        }
        if std::mem::replace(&mut self.has_arguments, true) {
            call.arguments += ", ";
        }
        call.arguments += &format!("{}: ", Value::from(key));
        self.state = State::Value(Literal::new(Language::Python));
        Step::Continues
    }
}

impl Machine for PythonCalls {
    fn push(&mut self, letter: char, calls: &mut Vec<Call>) -> Step {
        let call = current(calls);
        let is_in_word = letter.is_alphanumeric() || matches!(letter, '_' | '-' | '.' | ' ');
        match (&mut self.state, letter) {
            (State::Value(literal), _) => match literal.push(letter, &mut call.arguments) {
                step @ (Step::Continues | Step::Fails) => return step,
                Step::Ends => self.state = State::AfterValue,
                Step::EndedBefore => {
                    self.state = State::AfterValue;
                    return self.push(letter, calls);
                }
            },
            _ if letter.is_whitespace() && self.word.is_empty() => {}
            (State::BeforeList, '[') => self.state = State::Name,
            (State::Name, '(') => return self.open_call(call),
            (State::Key, '=') => return self.open_value(call),
            (State::Name | State::Key, _) if is_in_word && self.word.len() < MAX_NAME => self.word.push(letter),
            (State::AfterValue, ',') => self.state = State::Key,
            (State::Key | State::AfterValue, ')') if self.word.is_empty() => {
                call.arguments.push('}');
                self.state = State::AfterCall;
            }
            (State::AfterCall, ',') => self.state = State::BeforeNext,
            (State::AfterCall | State::BeforeNext, ']') => return Step::Ends,
            (State::BeforeNext, _) => {
                calls.push(Call::default());
                self.state = State::Name;
                return self.push(letter, calls);
            }
            _ => return Step::Fails,
        }
        Step::Continues
    }

    fn finish(&mut self, _: &mut Call) -> bool {
        matches!(self.state, State::AfterCall)
    }
}
