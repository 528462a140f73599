//! Reads the functions that a model may call. The dialects differ only in what they wrap around them.

use std::collections::HashSet;

use jumar::{Tool, ToolChoice};
use serde_json::{Map, Value};

use super::fields::{Fields, Kind};
use super::{Result, format};

/// A function whose arguments the member `schema` describes.
pub fn function(fields: &Fields, schema: &str) -> Result<Tool> {
    described(Tool::new(fields.require::<String>("name")?), fields, schema)
}

/// `tool`, with all that `fields` say of it beside its name.
pub fn described(mut tool: Tool, fields: &Fields, schema: &str) -> Result<Tool> {
    tool.description = fields.take("description")?;
    tool.parameters = match fields.kind(schema) {
        Some(Kind::Text | Kind::Switch) => format::schema(fields, schema)?.filter(Value::is_object),
        _ => fields.take::<Map<_, _>>(schema)?.map(Value::Object),
    };
    tool.strict = fields.take("strict")?;
    Ok(tool)
}

/// The choice in `member`, where it is a word.
pub fn mode(fields: &Fields, member: &str) -> Result<ToolChoice> {
    match fields.take::<String>(member)?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(fields.invalid(member, "must be none, auto, required or a function")),
    }
}

/// The last definition of each name, where a history may define a tool again.
pub fn latest(tools: Vec<Tool>) -> Vec<Tool> {
    let mut seen = HashSet::new();
    let mut kept: Vec<Tool> = tools.into_iter().rev().filter(|tool| seen.insert(tool.name.clone())).collect();
    kept.reverse();
    kept
}
