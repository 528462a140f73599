//! Formats and tool choices, written in llguidance's terms.

use llguidance::api::TopLevelGrammar;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::gbnf;
use crate::reply::Thoughts;
use crate::reply::tags::{CALL, END_CALL};
use crate::{Error, Format, Result, Tool};

/// What may stand between two tokens of JSON. Without a bound, a model can write whitespace for ever.
const JSON_WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";

/// All that defines a constraint.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(super) grammar: TopLevelGrammar,
    /// Whether thoughts come first. They are free.
    pub(super) thoughts: Thoughts,
    /// The grammar is one of tool calls, so the start of a call also ends the thoughts.
    pub(super) calls: bool,
    /// The size of what the request gave.
    pub(super) bytes: usize,
}

impl Source {
    pub fn of_format(format: &Format, thoughts: Thoughts) -> Result<Self> {
        let refuse = |problem: &str| Error::invalid("response_format", problem);
        let schema = |schema: &Value| {
            let bounded = bounded(schema).ok_or_else(|| refuse("must have a JSON schema that is an object"))?;
            Ok::<_, Error>((TopLevelGrammar::from_json_schema(bounded), schema.to_string().len()))
        };
        let (grammar, bytes) = match format {
            Format::JsonObject => schema(&json!({"type": "object"}))?,
            Format::JsonSchema(given) => schema(given)?,
            Format::Regex(pattern) => (TopLevelGrammar::from_regex(pattern), pattern.len()),
            Format::Choice(texts) if texts.is_empty() => return Err(refuse("must offer at least one choice")),
            Format::Choice(texts) => {
                let texts = texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ");
                (TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {texts}")), texts.len())
            }
            Format::Grammar(text) if gbnf::is_gbnf(text) => {
                let lark =
                    gbnf::to_lark(text).map_err(|problem| refuse(&format!("is not valid GBNF: {problem:.200}")))?;
                (TopLevelGrammar::from_lark(lark), text.len())
            }
            Format::Grammar(text) => (TopLevelGrammar::from_lark(text.clone()), text.len()),
        };
        Ok(Self { grammar, thoughts, calls: false, bytes })
    }

    /// One call of any of `tools`, or several. They are always written in JSON, where a schema can bind them.
    pub fn of_calls(tools: &[&Tool], several: bool, thoughts: Thoughts) -> Result<Self> {
        let more = if several { r#" ("\n" call)*"# } else { "" };
        let names: Vec<_> = (0..tools.len()).map(|index| format!("tool{index}")).collect();
        let (open, close) = (literal(&format!("{CALL}\n{{\"name\": ")), literal(&format!("}}\n{END_CALL}")));
        let mut lark = format!("start: call{more}\ncall: {open} ({}) {close}\n", names.join(" | "));
        for (rule, tool) in names.iter().zip(tools) {
            let none = json!({"properties": {}, "additionalProperties": false});
            let mut schema = bounded(tool.parameters.as_ref().unwrap_or(&none))
                .ok_or_else(|| Error::invalid("tools", "must have JSON schemas as their parameters"))?;
            schema["type"] = "object".into();
            let name = literal(&format!("{}, \"arguments\": ", literal(&tool.name)));
            lark += &format!("{rule}: {name} %json {schema}\n");
        }
        Ok(Self { bytes: lark.len(), grammar: TopLevelGrammar::from_lark(lark), thoughts, calls: true })
    }
}

/// A schema with llguidance's options added. `oneOf` is read as `anyOf` where its cases cannot be told apart.
fn bounded(schema: &Value) -> Option<Value> {
    let mut members = if schema == true { Default::default() } else { schema.as_object()?.clone() };
    members.insert("x-guidance".into(), json!({"whitespace_pattern": JSON_WHITESPACE, "coerce_one_of": true}));
    Some(members.into())
}

/// A string as Lark and JSON both quote it.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
