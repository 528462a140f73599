//! Machines that read one block of calls, a character at a time, in each of the ways that models write them.
//!
//! Whatever a machine makes of the arguments is the start of a JSON object, and a whole one once the call ends.

mod json;
mod literal;
mod pythonic;
mod xml;

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(super) use self::json::JsonCall;
pub(super) use self::pythonic::PythonCalls;
pub(super) use self::xml::XmlCall;
use crate::schema::{Parameters, Schema};
use crate::{Tool, ToolParser};

/// How calls are written, and what may be called.
#[derive(Clone, Debug)]
pub(crate) struct CallSyntax {
    pub style: CallStyle,
    pub(super) functions: Arc<Functions>,
}

/// A way to write calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum CallStyle {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`
    Hermes,
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`
    Xml,
    /// `{"name": …, "parameters": {…}}; …`, at the start of a reply or after `<|python_tag|>`.
    Llama,
    /// `[NAME(KEY=VALUE, …), …]`, likewise.
    Python,
}

/// The tools by name. Their parameters are known only for the styles that need them.
pub(super) type Functions = HashMap<String, Parameters>;

impl CallStyle {
    /// The style that the operator named, or else the one that a chat template teaches.
    pub fn choose(parser: ToolParser, of_template: Self) -> Self {
        match parser {
            ToolParser::Auto => of_template,
            ToolParser::Hermes => Self::Hermes,
            ToolParser::Qwen3Xml => Self::Xml,
            ToolParser::Llama3Json => Self::Llama,
            ToolParser::Pythonic => Self::Python,
        }
    }

    /// The style that the text of a chat template teaches.
    pub fn of_template(source: &str) -> Self {
        let signs = [
            ("<function=", Self::Xml),
            ("<tool_call>", Self::Hermes),
            ("func_name1(", Self::Python),
            ("ipython", Self::Llama),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map_or(Self::Hermes, |(_, style)| style)
    }

    /// Whether a call stands between `<tool_call>` and `</tool_call>`.
    pub fn is_tagged(self) -> bool {
        matches!(self, Self::Hermes | Self::Xml)
    }
}

impl CallSyntax {
    pub fn new(style: CallStyle, tools: &[Tool]) -> Self {
        let parameters = |tool: &Tool| match &tool.parameters {
            Some(schema) if style != CallStyle::Python => Parameters::new(&Schema::read(schema).0),
            _ => Parameters::default(),
        };
        Self { style, functions: Arc::new(tools.iter().map(|tool| (tool.name.clone(), parameters(tool))).collect()) }
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.functions.iter().map(|(name, parameters)| name.len() + parameters.size()).sum()
    }
}

/// What a machine has made of a call so far.
#[derive(Debug, Default)]
pub(super) struct Call {
    pub name: Option<String>,
    /// The text of the arguments that has not been passed on.
    pub arguments: String,
}

/// What a character does to what is being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Continues,
    /// It was the last.
    Ends,
    /// The end came before it.
    EndedBefore,
    /// It shows that this is not what it seemed.
    Fails,
}

/// Reads one block. The call that it is at is the last of `calls`, which is never empty.
pub(super) trait Machine: std::fmt::Debug + Send + Sync {
    fn push(&mut self, letter: char, calls: &mut Vec<Call>) -> Step;

    /// The reply has ended. Completes the call if it lacks only closing marks, and says whether it did.
    fn finish(&mut self, call: &mut Call) -> bool;
}

fn current(calls: &mut [Call]) -> &mut Call {
    calls.last_mut().expect("a block starts with a call")
}

/// Writes a character as it stands inside a JSON string.
fn push_escaped(letter: char, json: &mut String) {
    if letter < ' ' || letter == '"' || letter == '\\' {
        let quoted = serde_json::Value::from(letter.to_string()).to_string();
        *json += &quoted[1..quoted.len() - 1];
    } else {
        json.push(letter);
    }
}
