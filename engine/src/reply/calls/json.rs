//! Reads a call that is written as `{"name": …, "arguments": {…}}`.

use std::sync::Arc;

use super::literal::{Language, Literal};
use super::{Call, Functions, Machine, Step, current};

#[derive(Debug)]
enum State {
    BeforeObject,
    BeforeKey,
    BeforeColon(Member),
    BeforeValue(Member),
    AfterValue,
    /// A key, or the value of a member.
    Reading(Option<Member>, Literal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Member {
    Name,
    /// Arguments that are an object, and go out as they come.
    Arguments,
    /// Arguments that are null, or wrapped in a string.
    OddArguments,
    /// One that says nothing, such as `id`.
    Idle,
    /// Any other.
    Unknown,
}

#[derive(Debug)]
pub(in crate::reply) struct JsonCall {
    /// Where no tag tells a call from an answer in JSON, only a call of one of these is one.
    functions: Option<Arc<Functions>>,
    state: State,
    /// The key or value so far, unless it is the arguments.
    json: String,
    has_arguments: bool,
    has_unknown: bool,
}

impl JsonCall {
    /// For the inside of a `<tool_call>`.
    pub fn tagged() -> Self {
        Self {
            functions: None,
            state: State::BeforeObject,
            json: String::new(),
            has_arguments: false,
            has_unknown: false,
        }
    }

    /// For an object that may be a call of one of `functions`.
    pub fn bare(functions: Arc<Functions>) -> Self {
        Self { functions: Some(functions), ..Self::tagged() }
    }

    fn step(&mut self, letter: char, call: &mut Call) -> Step {
        match (&mut self.state, letter) {
            (State::Reading(member, literal), _) => {
                let member = *member;
                let json = if member == Some(Member::Arguments) { &mut call.arguments } else { &mut self.json };
                return match literal.push(letter, json) {
                    step @ (Step::Continues | Step::Fails) => step,
                    _ if self.take(member, call).is_none() => Step::Fails,
                    Step::EndedBefore => self.step(letter, call),
                    Step::Ends => Step::Continues,
                };
            }
            (_, ' ' | '\t' | '\n' | '\r') => {}
            (State::BeforeObject, '{') | (State::AfterValue, ',') => self.state = State::BeforeKey,
            (State::BeforeKey | State::AfterValue, '}') => {
                return if self.complete(call) { Step::Ends } else { Step::Fails };
            }
            // Models often leave out the outer brace.
            (State::AfterValue, '<') => return if self.finish(call) { Step::EndedBefore } else { Step::Fails },
            (State::BeforeKey, '"' | '\'') => return self.read(None, letter, call),
            (&mut State::BeforeColon(member), ':') => self.state = State::BeforeValue(member),
            (State::BeforeValue(Member::Arguments), _) if letter != '{' => {
                return self.read(Some(Member::OddArguments), letter, call);
            }
            (&mut State::BeforeValue(member), _) => return self.read(Some(member), letter, call),
            _ => return Step::Fails,
        }
        Step::Continues
    }

    fn read(&mut self, member: Option<Member>, letter: char, call: &mut Call) -> Step {
        self.json.clear();
        self.state = State::Reading(member, Literal::new(Language::Json));
        self.step(letter, call)
    }

    /// Takes a key or a value that has been read, unless it shows that this is no call.
    fn take(&mut self, member: Option<Member>, call: &mut Call) -> Option<()> {
        let text = || serde_json::from_str::<String>(&self.json).ok();
        self.state = State::AfterValue;
        match member {
            None => self.state = State::BeforeColon(self.member(&text()?, call)?),
            Some(Member::Name) => {
                let is_known = |name: &String| self.functions.as_ref().is_none_or(|known| known.contains_key(name));
                call.name = Some(text().filter(|name| !name.is_empty() && is_known(name))?);
            }
            Some(Member::Arguments) => self.has_arguments = true,
            Some(Member::OddArguments) => {
                call.arguments += &match &*self.json {
                    "null" | "\"\"" | "[]" => "{}".into(),
                    _ => Literal::mend(&text()?).filter(|json| json.starts_with('{'))?,
                };
                self.has_arguments = true;
            }
            Some(Member::Idle) => {}
            Some(Member::Unknown) => self.has_unknown = true,
        }
        Some(())
    }

    fn member(&self, key: &str, call: &Call) -> Option<Member> {
        match key {
            "name" if call.name.is_none() => Some(Member::Name),
            "arguments" | "parameters" if !self.has_arguments => Some(Member::Arguments),
            "id" | "type" => Some(Member::Idle),
            // An answer in JSON is released as soon as it shows itself.
            _ if self.functions.is_some() => None,
            _ => Some(Member::Unknown),
        }
    }

    /// Whether what has been read is a call. Members beside the name may be arguments that lack their object.
    fn complete(&self, call: &mut Call) -> bool {
        let needs_none = self.functions.is_none() && !self.has_unknown;
        if !self.has_arguments && needs_none {
            call.arguments += "{}";
        }
        call.name.is_some() && (self.has_arguments || needs_none)
    }
}

impl Machine for JsonCall {
    fn push(&mut self, letter: char, calls: &mut Vec<Call>) -> Step {
        self.step(letter, current(calls))
    }

    fn finish(&mut self, call: &mut Call) -> bool {
        matches!(self.state, State::AfterValue) && self.has_arguments && call.name.is_some()
    }
}
