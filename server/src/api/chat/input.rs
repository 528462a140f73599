//! Reads a conversation and its tools.

use jumar::{Chat, Message, Tool, ToolCall, ToolChoice};
use serde_json::{Map, Value};

use crate::api::content::{self, call, prose};
use crate::api::fields::{Fields, FromJson, Json, Kind, Name};
use crate::api::{Incoming, Result, format, template};

/// Reads every field that goes into the chat template.
pub fn chat(incoming: &Incoming, fields: &Fields) -> Result<Chat> {
    let mut chat = Chat::new(fields.require::<Vec<Message>>("messages")?);
    chat.tools = fields.take_or_default("tools")?;
    chat.tool_choice = tool_choice(fields)?;
    chat.single_tool_call = fields.take("parallel_tool_calls")? == Some(false);
    template::read(incoming.service, fields, &mut chat)?;
    Ok(chat)
}

impl FromJson<'_> for Message {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        let fields = Fields::from_json(json, name)?;
        let role: String = fields.require("role")?;
        // `function` and `function_call` are what `tool` and `tool_calls` were before there were tools.
        let mut message = Message::new(if role == "function" { "tool".into() } else { role }, "");
        message.tool_calls = fields.take_or_default("tool_calls")?;
        if let Some(function) = fields.take("function_call")?.filter(|_| message.tool_calls.is_empty()) {
            message.tool_calls.push(call(&function, "arguments")?);
        }
        let thoughts =
            ["reasoning", "reasoning_content"].into_iter().find(|member| fields.kind(member) == Some(Kind::Text));
        message.reasoning = thoughts.map(|member| prose(&fields, member)).transpose()?;
        message.tool_call_id = fields.take("tool_call_id")?;
        message.name = fields.take("name")?;
        match fields.peek("content") {
            None => message.content = fields.take_or_default("refusal")?,
            Some(content) if message.role == "tool" && is_data(content) => message.content = content.text().into(),
            Some(_) => content::read(&fields, "content", &mut message)?,
        }
        Ok(message)
    }
}

/// Whether a tool's result is JSON of its own, and neither a text nor parts.
fn is_data(content: Json) -> bool {
    let is_part = |item: &Fields| item.peek("type").or(item.peek("text")).is_some();
    match content.first_kind() {
        None => content.kind() != Kind::Text && content.text() != "[]",
        Some(Kind::Text) => false,
        Some(_) => !Vec::<Fields>::from_json(content, &String::new).is_ok_and(|items| items.iter().any(is_part)),
    }
}

/// The member `function` of a tool, a call or a choice.
fn function<'a>(fields: &Fields<'a>) -> Result<Fields<'a>> {
    if fields.take::<String>("type")?.is_some_and(|kind| !kind.is_empty() && kind != "function") {
        return Err(fields.invalid("type", "must be \"function\""));
    }
    fields.require("function")
}

impl FromJson<'_> for ToolCall {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        let fields = Fields::from_json(json, name)?;
        let mut call = call(&function(&fields)?, "arguments")?;
        call.id = fields.take("id")?;
        Ok(call)
    }
}

impl FromJson<'_> for Tool {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        let function = function(&Fields::from_json(json, name)?)?;
        let mut tool = Tool::new(function.require::<String>("name")?);
        tool.description = function.take("description")?;
        tool.parameters = match function.kind("parameters") {
            Some(Kind::Text | Kind::Switch) => format::schema(&function, "parameters")?.filter(Value::is_object),
            _ => function.take::<Map<_, _>>("parameters")?.map(Value::Object),
        };
        tool.strict = function.take("strict")?;
        Ok(tool)
    }
}

fn tool_choice(fields: &Fields) -> Result<ToolChoice> {
    if fields.kind("tool_choice") == Some(Kind::Object) {
        return Ok(ToolChoice::Function(function(&fields.require("tool_choice")?)?.require("name")?));
    }
    match fields.take::<String>("tool_choice")?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(fields.invalid("tool_choice", "must be none, auto, required or a function")),
    }
}
