//! An item of a response's output, and its form on the wire.

use jumar::Token;
use serde::Serialize;
use serde_json::{Value, json};

use super::store::item_id;
use super::tools::{Callee, INPUT, Manner, Toolbox};
use crate::api::blocks::Block;
use crate::api::dialect::random_id;
use crate::api::lazy::Merged;
use crate::api::logprobs::Speller;

/// How far a response or an item has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

pub(super) enum Kind {
    Reasoning,
    Message,
    Call { id: String, callee: Callee },
}

pub(super) struct Item {
    pub id: String,
    pub kind: Kind,
    pub status: Status,
    /// The thoughts, the text or the arguments.
    pub text: String,
    /// Those of a message, if their log-probabilities were asked for.
    pub tokens: Vec<Token>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a, L> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [(); 0], logprobs: L },
}

#[derive(Serialize)]
struct Content<P> {
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Vec<P>>,
}

impl Item {
    /// The empty item at `index` of the output of `response`.
    pub fn new(block: Block, toolbox: &Toolbox, response: &str, index: usize) -> Self {
        let (prefix, kind) = match block {
            Block::Thoughts => ("rs", Kind::Reasoning),
            Block::Text => ("msg", Kind::Message),
            Block::Call(function) => {
                let callee = toolbox.callee(function);
                let prefix = match callee.manner {
                    Manner::Function => "fc",
                    Manner::Custom => "ctc",
                    Manner::Search => "tsc",
                };
                (prefix, Kind::Call { id: format!("call_{}", random_id()), callee })
            }
        };
        let id = item_id(prefix, response, index);
        Self { id, kind, status: Status::InProgress, text: String::new(), tokens: Vec::new() }
    }

    /// Its one part of content, unless it is a call.
    pub fn part<'a>(&'a self, speller: Speller<'a>) -> Option<impl Serialize + use<'a>> {
        let text = &self.text;
        match self.kind {
            Kind::Reasoning => Some(Part::ReasoningText { text }),
            Kind::Message => Some(Part::OutputText { text, annotations: [], logprobs: speller.entries(&self.tokens) }),
            Kind::Call { .. } => None,
        }
    }

    /// The text that a custom tool is called with. Arguments of another form are passed on for the tool to judge.
    pub fn input(&self) -> String {
        let arguments = serde_json::from_str::<Value>(&self.text).unwrap_or_default();
        arguments[INPUT].as_str().unwrap_or(&self.text).to_owned()
    }

    /// The item as it stands. While it is in progress, its part is told of by events of its own.
    pub fn wire<'a>(&'a self, speller: Speller<'a>) -> impl Serialize + use<'a> {
        let mut members = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": []}),
            Kind::Message => json!({"type": "message", "role": "assistant"}),
            Kind::Call { id, callee } => self.call(id, callee),
        };
        members["id"] = json!(self.id);
        members["status"] = json!(self.status);
        let parts = |part| if self.status == Status::InProgress { Vec::new() } else { vec![part] };
        Merged(members, Content { content: self.part(speller).map(parts) })
    }

    fn call(&self, id: &str, Callee { manner, namespace, name }: &Callee) -> Value {
        let mut call = match manner {
            Manner::Function => json!({"type": "function_call", "name": name, "arguments": self.text}),
            Manner::Custom => json!({"type": "custom_tool_call", "name": name, "input": self.input()}),
            Manner::Search => {
                let arguments = serde_json::from_str(&self.text).unwrap_or_else(|_| json!({}));
                json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
            }
        };
        call["call_id"] = json!(id);
        if let Some(namespace) = namespace {
            call["namespace"] = json!(namespace);
        }
        call
    }
}
