//! What a reply may be, as plain data. It is the key under which grammars are shared, and what another host is sent.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::gbnf;
use super::lark::one_of;
use crate::reply::{CallStyle, Thoughts};
use crate::schema::Schema;
use crate::{Error, Format, Result, Tool};

/// All that defines a constraint. After any thoughts, the reply is the answer or the calls, or with neither is free.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Source {
    pub answer: Option<Answer>,
    pub calls: Option<Calls>,
    /// Whether thoughts come first. They are free.
    pub thoughts: Thoughts,
    /// The most tokens that they may have.
    pub budget: Option<usize>,
}

impl Source {
    /// Whether the start of a call also ends the thoughts. Where the reply need not be a call, they may just mention one.
    pub(super) fn call_ends_thoughts(&self) -> bool {
        self.answer.is_none() && self.calls.as_ref().is_some_and(|calls| calls.style.is_tagged())
    }
}

/// A [`Format`] that has been read.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Json(Schema),
    /// A grammar as the client wrote it.
    Lark(String),
    /// One that was written here, and that no error may quote.
    Translated(String),
}

impl Answer {
    /// Reads a format of at most `max_bytes`.
    pub fn new(format: &Format, max_bytes: usize) -> Result<Self> {
        let refuse = |problem: String| Error::invalid("response_format", problem);
        let bytes = match format {
            Format::JsonObject => 0,
            Format::JsonSchema(schema) => schema.to_string().len(),
            Format::Regex(text) | Format::Grammar(text) => text.len(),
            Format::Choice(texts) => texts.iter().map(|text| text.len() + 1).sum(),
        };
        if bytes > max_bytes {
            return Err(refuse(format!("has {bytes} bytes, and the limit is {max_bytes}")));
        }
        match format {
            Format::JsonObject => Ok(Self::Json(any_object())),
            Format::JsonSchema(schema) => match Schema::read(schema) {
                (schema, None) => Ok(Self::Json(schema)),
                (_, Some(fault)) => Err(format!("has a JSON schema that is not valid: {fault}")),
            },
            Format::Regex(pattern) => match regex_syntax::ast::parse::Parser::new().parse(pattern) {
                Ok(_) => Ok(Self::Translated(format!("start: /{}/", llguidance::regex_to_lark(pattern, "")))),
                Err(error) => {
                    Err(format!("cannot be enforced: {} at byte {}", error.kind(), error.span().start.offset))
                }
            },
            Format::Choice(texts) if texts.is_empty() => Err("must offer at least one choice".into()),
            Format::Choice(texts) => Ok(Self::Translated(format!("start: CHOICE\nCHOICE: {}", one_of(texts)))),
            Format::Grammar(text) if gbnf::is_gbnf(text) => gbnf::to_lark(text)
                .map(Self::Translated)
                .map_err(|problem| format!("is not valid GBNF: {problem:.200}")),
            Format::Grammar(text) => Ok(Self::Lark(text.clone())),
        }
        .map_err(refuse)
    }

    pub fn schema(&self) -> Option<&Schema> {
        if let Self::Json(schema) = self { Some(schema) } else { None }
    }
}

/// One call of any of some functions, or several.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Calls {
    pub style: CallStyle,
    pub(super) several: bool,
    pub(super) names: Vec<String>,
    /// The arguments of each function, if they are bound.
    pub(super) schemas: Option<Vec<Schema>>,
}

impl Calls {
    /// Calls that the model chooses to make. It writes them in its own style, with arguments in any order.
    pub fn free(tools: &[Tool], style: CallStyle, several: bool) -> Self {
        Self { style, several, names: tools.iter().map(|tool| tool.name.clone()).collect(), schemas: None }
    }

    /// Calls that it must make. They are written in the JSON that is nearest to its style, where a schema can bind them.
    pub fn forced(tools: &[&Tool], style: CallStyle, several: bool) -> Self {
        let schema = |tool: &&Tool| Schema::read(tool.parameters.as_ref().unwrap_or(&Value::Null)).0.into_arguments();
        Self {
            style: if style.is_tagged() { CallStyle::Hermes } else { CallStyle::Llama },
            several,
            names: tools.iter().map(|tool| tool.name.clone()).collect(),
            schemas: Some(tools.iter().map(schema).collect()),
        }
    }

    pub fn without_schemas(&self) -> Self {
        Self { names: self.names.clone(), schemas: None, ..*self }
    }

    /// Its bytes in JSON.
    pub fn size(&self) -> usize {
        serde_json::to_vec(self).map_or(0, |json| json.len())
    }
}

pub(super) fn any_object() -> Schema {
    Schema::read(&json!({"type": "object"})).0
}
