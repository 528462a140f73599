//! Reads a conversation and its tools.

use jumar::{Chat, ChatEnding, Message, Tool, ToolCall, ToolChoice};
use serde_json::{Map, Value};

use super::error::excerpt;
use super::fields::Fields;
use super::{Result, Service};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Reads every field that goes into the chat template.
pub fn chat(service: &Service, fields: &mut Fields) -> Result<Chat> {
    let mut chat = Chat::new(each(fields.require("messages")?, message)?);
    chat.tools = each(fields.take_or_default("tools")?, tool)?;
    chat.tool_choice = tool_choice(fields)?;
    chat.single_tool_call = fields.take("parallel_tool_calls")? == Some(false);
    chat.template_arguments = fields.take_or_default("chat_template_kwargs")?;
    chat.template_arguments.retain(|_, value| !value.is_null());
    if let Some(documents) = fields.take("documents")? {
        chat.template_arguments.insert("documents".to_owned(), documents);
    }
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        if !EFFORTS.contains(&effort.as_str()) {
            return Err(fields.invalid("reasoning_effort", format!("must be one of {}", EFFORTS.join(", "))));
        }
        chat.template_arguments.entry("enable_thinking").or_insert((effort != "none").into());
        chat.template_arguments.entry("reasoning_effort").or_insert(effort.into());
    }
    chat.ending = match (fields.take("add_generation_prompt")?, fields.take_or_default("continue_final_message")?) {
        (Some(true), true) => return Err(fields.invalid("continue_final_message", "contradicts add_generation_prompt")),
        (_, true) => ChatEnding::Continue,
        (Some(false), false) => ChatEnding::Closed,
        (_, false) => ChatEnding::NewTurn,
    };
    chat.template = fields.take("chat_template")?;
    if !service.args.trust_request_chat_template
        && (chat.template.is_some() || chat.template_arguments.contains_key("chat_template"))
    {
        return Err(fields.invalid("chat_template", "needs a server started with --trust-request-chat-template"));
    }
    Ok(chat)
}

fn each<T>(items: Vec<Fields>, read: fn(Fields) -> Result<T>) -> Result<Vec<T>> {
    items.into_iter().map(read).collect()
}

fn message(mut fields: Fields) -> Result<Message> {
    let content = match fields.peek("content") {
        Some(Value::Array(_)) => text_parts(&mut fields)?,
        _ => fields.take_or_default("content")?,
    };
    let mut message = Message::new(fields.require::<String>("role")?, content);
    message.reasoning = fields.take("reasoning")?.or(fields.take("reasoning_content")?);
    message.tool_calls = each(fields.take_or_default("tool_calls")?, tool_call)?;
    message.tool_call_id = fields.take("tool_call_id")?;
    message.name = fields.take("name")?;
    Ok(message)
}

fn text_parts(message: &mut Fields) -> Result<String> {
    if message.peek("content").and_then(|parts| parts.get(0)).is_some_and(Value::is_string) {
        return Ok(message.require::<Vec<String>>("content")?.join("\n"));
    }
    let text = |mut part: Fields| match part.take::<String>("type")?.as_deref() {
        None | Some("text" | "input_text" | "output_text") => part.require::<String>("text"),
        Some("refusal") => part.require("refusal"),
        Some(other) => {
            Err(part.invalid("type", format!("{:?} is not supported: the model reads text", excerpt(other))))
        }
    };
    Ok(each(message.require("content")?, text)?.join("\n"))
}

/// The member `function` of a tool, a call or a choice.
fn function(fields: &mut Fields) -> Result<Fields> {
    if fields.take::<String>("type")?.is_some_and(|kind| kind != "function") {
        return Err(fields.invalid("type", "must be \"function\""));
    }
    fields.require("function")
}

fn tool_call(mut fields: Fields) -> Result<ToolCall> {
    let mut function = function(&mut fields)?;
    let arguments = match function.take("arguments")? {
        Some(Value::String(text)) => text,
        Some(parsed) => parsed.to_string(),
        None => String::new(),
    };
    let mut call = ToolCall::new(function.require::<String>("name")?, arguments);
    call.id = fields.take("id")?;
    Ok(call)
}

fn tool(mut fields: Fields) -> Result<Tool> {
    let mut function = function(&mut fields)?;
    let mut tool = Tool::new(function.require::<String>("name")?);
    tool.description = function.take("description")?;
    tool.parameters = function.take::<Map<_, _>>("parameters")?.map(Value::Object);
    tool.strict = function.take("strict")?;
    Ok(tool)
}

fn tool_choice(fields: &mut Fields) -> Result<ToolChoice> {
    if fields.peek("tool_choice").is_some_and(Value::is_object) {
        return Ok(ToolChoice::Function(function(&mut fields.require("tool_choice")?)?.require("name")?));
    }
    match fields.take::<String>("tool_choice")?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(fields.invalid("tool_choice", "must be none, auto, required or a function")),
    }
}
