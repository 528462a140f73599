//! Reads a call that is written as `<function=NAME><parameter=KEY>VALUE</parameter></function>`, into JSON.
//!
//! Values are not escaped, so a closing tag counts only where another tag of the call follows it. They have no types
//! either: those come from the function's schema.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::parser::{Call, Step};
use super::tags::{END_CALL, FUNCTION};
use crate::Tool;

const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
const END_FUNCTION: &str = "</function>";

/// The pairs of tags that end a value, with whitespace between them. The last two forgive a missing tag.
const ENDINGS: [[&str; 2]; 4] =
    [[END_PARAMETER, PARAMETER], [END_PARAMETER, END_FUNCTION], [END_PARAMETER, END_CALL], [END_FUNCTION, END_CALL]];

/// More whitespace than this between those tags makes them part of the value. It bounds what is looked at again.
const MAX_GAP: usize = 32;

/// For each function, the JSON types that each parameter may have. An empty list allows any.
#[derive(Debug)]
pub(crate) struct Signatures(HashMap<String, HashMap<String, Vec<String>>>);

impl Signatures {
    pub fn new(tools: &[Tool]) -> Self {
        let parameters = |tool: &Tool| {
            let properties = tool.parameters.iter().filter_map(|schema| schema["properties"].as_object()).flatten();
            properties.map(|(key, schema)| (key.clone(), types(schema))).collect()
        };
        Self(tools.iter().map(|tool| (tool.name.clone(), parameters(tool))).collect())
    }
}

fn types(schema: &Value) -> Vec<String> {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    let named = list("type").chain([&schema["type"]]).filter_map(Value::as_str);
    let listed = list("enum").chain(schema.get("const")).map(type_of);
    let own = named.chain(listed).map(|name| name.replace("integer", "number"));
    own.chain(list("anyOf").chain(list("oneOf")).flat_map(types)).collect()
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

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
    /// None for a string, which goes out as it comes.
    types: Option<Vec<String>>,
    /// A value of another type, so far.
    text: String,
    started: bool,
}

#[derive(Debug)]
pub(super) struct XmlCall {
    signatures: Arc<Signatures>,
    state: State,
    /// The tag, name or key that is being read.
    held: String,
    parameters: usize,
}

impl XmlCall {
    /// `in_name`: the model left out `<tool_call>`, and has just written `<function=`.
    pub fn new(signatures: Arc<Signatures>, in_name: bool) -> Self {
        let state = if in_name { State::Name } else { State::BeforeFunction };
        Self { signatures, state, held: String::new(), parameters: 0 }
    }

    pub fn push(&mut self, letter: char, call: &mut Call) -> Step {
        match (&mut self.state, letter) {
            (State::Done, _) => return Step::Breaks,
            (State::Value(_), _) => return self.in_value(letter, call),
            (State::BeforeFunction, _) if self.held.is_empty() && letter.is_whitespace() => {}
            (State::BeforeFunction, _) if !FUNCTION[self.held.len()..].starts_with(letter) => return Step::Breaks,
            (State::Name, '<' | '\n') => return Step::Breaks,
            (State::Name, '>') if self.held.trim().is_empty() => return Step::Breaks,
            (State::Name, '>') => {
                call.name = Some(self.held.trim().to_owned());
                call.arguments.push('{');
                self.enter(State::BeforeParameter);
            }
            (State::Key, '>') => self.open_value(call),
            (State::BeforeParameter, '<') => self.held = letter.into(),
            _ => self.held.push(letter),
        }
        match (&self.state, &*self.held) {
            (State::BeforeFunction, FUNCTION) => self.enter(State::Name),
            (State::BeforeParameter, PARAMETER) => self.enter(State::Key),
            (State::BeforeParameter, END_FUNCTION | END_CALL) => return self.close(self.held == END_CALL, call),
            _ => {}
        }
        Step::Continues
    }

    /// Closes a call that lacks only its last tags. One that was cut short inside a value is left unfinished.
    pub fn finish(&mut self, call: &mut Call) {
        let State::Value(parameter) = &mut self.state else { return };
        let tail = self.held.strip_prefix('\n').unwrap_or(&self.held);
        if tail.starts_with(END_PARAMETER) || tail.starts_with(END_FUNCTION) {
            parameter.close(call);
            call.arguments.push('}');
        } else {
            self.held.chars().for_each(|letter| parameter.push(letter, call));
            call.arguments += &parameter.text;
        }
    }

    fn enter(&mut self, state: State) {
        self.state = state;
        self.held.clear();
    }

    fn close(&mut self, block_too: bool, call: &mut Call) -> Step {
        call.arguments.push('}');
        self.enter(State::Done);
        if block_too { Step::Continues } else { Step::Ends }
    }

    fn open_value(&mut self, call: &mut Call) {
        let key = self.held.trim();
        let types = call.name.as_ref().and_then(|name| self.signatures.0.get(name)?.get(key));
        let types = types.filter(|types| types.is_empty() || types.iter().any(|name| name != "string")).cloned();
        let (comma, quote) = (if self.parameters > 0 { ", " } else { "" }, if types.is_none() { "\"" } else { "" });
        call.arguments += &format!("{comma}{}: {quote}", Value::from(key));
        self.parameters += 1;
        self.enter(State::Value(Parameter { types, text: String::new(), started: false }));
    }

    /// The line breaks that stand next to the tags are not part of the value.
    fn in_value(&mut self, letter: char, call: &mut Call) -> Step {
        let State::Value(parameter) = &mut self.state else { return Step::Continues };
        if !std::mem::replace(&mut parameter.started, true) && letter == '\n' {
            return Step::Continues;
        }
        self.held.push(letter);
        while !self.held.is_empty() {
            match ending(self.held.strip_prefix('\n').unwrap_or(&self.held)) {
                Ending::No => parameter.push(self.held.remove(0), call),
                Ending::Maybe => break,
                Ending::With(tag) => {
                    parameter.close(call);
                    if tag != PARAMETER {
                        return self.close(tag == END_CALL, call);
                    }
                    self.enter(State::Key);
                    break;
                }
            }
        }
        Step::Continues
    }
}

enum Ending {
    No,
    Maybe,
    /// Yes, and this is its second tag.
    With(&'static str),
}

fn ending(text: &str) -> Ending {
    for [first, second] in ENDINGS {
        match text.strip_prefix(first).map(|rest| (rest.len() - rest.trim_start().len(), rest.trim_start())) {
            None if first.starts_with(text) => return Ending::Maybe,
            Some((..=MAX_GAP, rest)) if rest == second => return Ending::With(second),
            Some((..=MAX_GAP, rest)) if second.starts_with(rest) => return Ending::Maybe,
            _ => {}
        }
    }
    Ending::No
}

impl Parameter {
    fn push(&mut self, letter: char, call: &mut Call) {
        if self.types.is_some() {
            self.text.push(letter);
        } else if letter < ' ' || letter == '"' || letter == '\\' {
            let quoted = Value::from(letter.to_string()).to_string();
            call.arguments += &quoted[1..quoted.len() - 1];
        } else {
            call.arguments.push(letter);
        }
    }

    fn close(&self, call: &mut Call) {
        let Some(types) = &self.types else { return call.arguments.push('"') };
        // The templates write earlier calls' values as Python does, and models copy them.
        let json = match self.text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            text => text,
        };
        let allows = |name: &str| types.iter().any(|allowed| allowed == name);
        match serde_json::from_str::<Value>(json) {
            Ok(value) if !allows("string") || !value.is_string() && allows(type_of(&value)) => call.arguments += json,
            _ => call.arguments += &Value::from(self.text.as_str()).to_string(),
        }
    }
}
