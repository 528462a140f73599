//! The fields that bind a reply to a form.

use jumar::Format;
use serde_json::Value;

use super::Result;
use super::error::excerpt;
use super::fields::Fields;
use super::options::refuse_unsupported;

/// The one form that the reply must have. vLLM's former `guided_` fields still count: ignored, they would leave a
/// client with unchecked output.
pub fn read(fields: &Fields) -> Result<Option<Format>> {
    let mut formats = constraints(fields, "guided_")?;
    if let Some(outputs) = fields.take::<Fields>("structured_outputs")? {
        refuse_unsupported(&outputs, 1)?;
        let given = constraints(&outputs, "")?;
        if given.len() != 1 {
            let complaint = "must have exactly one of json, regex, choice, grammar and json_object";
            return Err(fields.invalid("structured_outputs", complaint));
        }
        formats.extend(given);
    }
    if let Some(response) = fields.take::<Fields>("response_format")? {
        formats.extend(typed(&response, || required_schema(&response.require("json_schema")?))?);
    }
    // Older clients ask for any object and for a schema at once.
    if formats.iter().any(|format| matches!(format, Format::JsonSchema(_))) {
        formats.retain(|format| *format != Format::JsonObject);
    }
    formats.dedup();
    if formats.len() > 1 {
        return Err(fields.invalid("structured_outputs", "and response_format may name only one form between them"));
    }
    Ok(formats.pop())
}

/// The form in an object that has its `schema` beside its `type`, as in Messages and Responses.
pub fn flat(fields: &Fields) -> Result<Option<Format>> {
    typed(fields, || required_schema(fields))
}

fn typed(fields: &Fields, schema: impl FnOnce() -> Result<Value>) -> Result<Option<Format>> {
    match fields.require::<String>("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => Ok(Some(Format::JsonObject)),
        "json_schema" => Ok(Some(Format::JsonSchema(schema()?))),
        other => {
            let complaint = format!("{:?} is not supported; use text, json_object or json_schema", excerpt(other));
            Err(fields.invalid("type", complaint))
        }
    }
}

fn required_schema(fields: &Fields) -> Result<Value> {
    schema(fields, "schema")?.ok_or_else(|| fields.invalid("schema", "is required"))
}

fn constraints(fields: &Fields, prefix: &str) -> Result<Vec<Format>> {
    let name = |kind: &str| format!("{prefix}{kind}");
    let given = [
        schema(fields, &name("json"))?.map(Format::JsonSchema),
        fields.take(&name("regex"))?.map(Format::Regex),
        fields.take(&name("choice"))?.map(Format::Choice),
        fields.take(&name("grammar"))?.map(Format::Grammar),
        fields.take_or_default::<bool>(&name("json_object"))?.then_some(Format::JsonObject),
    ];
    Ok(given.into_iter().flatten().collect())
}

/// A JSON schema, which may come as a string.
pub fn schema(fields: &Fields, name: &str) -> Result<Option<Value>> {
    let Some(json) = fields.peek(name) else { return Ok(None) };
    let schema = serde_json::from_str(&json.unquoted(&|| fields.name(name))?);
    schema.map(Some).map_err(|error| fields.invalid(name, format!("is not valid JSON: {error}")))
}
