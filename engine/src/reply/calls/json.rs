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
    /// Any other.
    Other,
}

#[derive(Debug)]
pub(in crate::reply) struct JsonCall {
    functions: Arc<Functions>,
    /// No tag tells it from an answer in JSON, so only a call of one of the functions is one.
    is_bare: bool,
    state: State,
    /// The key or value so far, unless it is the arguments.
    json: String,
    has_arguments: bool,
    /// The keys beside the name and the arguments.
    others: Vec<String>,
}

impl JsonCall {
    /// For the inside of a `<tool_call>`.
    pub fn tagged(functions: Arc<Functions>) -> Self {
        Self {
            functions,
            is_bare: false,
            state: State::BeforeObject,
            json: String::new(),
            has_arguments: false,
            others: Vec::new(),
        }
    }

    /// For an object that may be a call.
    pub fn bare(functions: Arc<Functions>) -> Self {
        Self { is_bare: true, ..Self::tagged(functions) }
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
            None => {
                let key = text()?;
                self.state = State::BeforeColon(self.member(key, call)?);
            }
            Some(Member::Name) => {
                let is_known = |name: &String| !self.is_bare || self.functions.contains_key(name);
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
            Some(Member::Other) if self.json == "\"function\"" => drop(self.others.pop()),
            Some(Member::Other) => {}
        }
        Some(())
    }

    fn member(&mut self, key: String, call: &Call) -> Option<Member> {
        match key.as_str() {
            "name" if call.name.is_none() => return Some(Member::Name),
            "arguments" | "parameters" if !self.has_arguments => return Some(Member::Arguments),
            "id" | "type" => {}
            // An answer in JSON is released as soon as it shows itself.
            _ if self.is_bare => return None,
            _ => {}
        }
        self.others.push(key);
        Some(Member::Other)
    }

    /// Whether what has been read is a call. Other members may be arguments that stand outside their object.
    fn complete(&self, call: &mut Call) -> bool {
        let Some(name) = &call.name else { return false };
        if self.has_arguments {
            let parameters = self.functions.get(name);
            let is_parameter = |key: &String| key != "id" && parameters.is_some_and(|known| known.declares(key));
            return !self.others.iter().any(is_parameter);
        }
        call.arguments += "{}";
        !self.is_bare && self.others.is_empty()
    }
}

impl Machine for JsonCall {
    fn push(&mut self, letter: char, calls: &mut Vec<Call>) -> Step {
        self.step(letter, current(calls))
    }

    fn finish(&mut self, call: &mut Call) -> bool {
        matches!(self.state, State::AfterValue) && self.has_arguments && self.complete(call)
    }
}
