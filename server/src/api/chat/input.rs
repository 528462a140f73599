//! Reads a conversation and its tools.

use jumar::{Chat, Message, Tool, ToolCall, ToolChoice};

use crate::api::content::{self, call, prose};
use crate::api::fields::{Fields, FromJson, Json, Kind, Name};
use crate::api::{Incoming, Result, template, tools, turns};

/// Reads every field that goes into the chat template.
pub fn chat(incoming: &Incoming, fields: &Fields) -> Result<Chat> {
    let mut chat = Chat::new(fields.require::<Vec<Message>>("messages")?);
    turns::order_results(&mut chat.messages);
    chat.tools = fields.take_or_default("tools")?;
    chat.tool_choice = tool_choice(fields)?;
    chat.single_tool_call = fields.take("parallel_tool_calls")? == Some(false);
    template::read(incoming, fields, &mut chat)?;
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
            Some(_) if message.role == "tool" => content::read_result(&fields, "content", &mut message)?,
            Some(_) => content::read(&fields, "content", &mut message)?,
        }
        Ok(message)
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
        tools::function(&function(&Fields::from_json(json, name)?)?, "parameters")
    }
}

fn tool_choice(fields: &Fields) -> Result<ToolChoice> {
    if fields.kind("tool_choice") == Some(Kind::Object) {
        return Ok(ToolChoice::Function(function(&fields.require("tool_choice")?)?.require("name")?));
    }
    tools::mode(fields, "tool_choice")
}
