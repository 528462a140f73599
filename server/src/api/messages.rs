//! Reads a conversation and its tools.

use jumar::{Chat, ChatEnding, Message, Tool, ToolCall, ToolChoice};
use serde_json::{Map, Value};

use super::error::excerpt;
use super::fields::{Fields, FromJson, Json, Kind, Name, Prose};
use super::{Result, Service, format};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Reads every field that goes into the chat template.
pub fn chat(service: &Service, fields: &Fields) -> Result<Chat> {
    let mut chat = Chat::new(fields.require::<Vec<Message>>("messages")?);
    chat.tools = fields.take_or_default("tools")?;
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
            Some(content) if content.kind() == Kind::List => add_parts(fields.require("content")?, &mut message),
            Some(_) => message.content = prose(&fields, "content")?,
        }
        Ok(message)
    }
}

fn prose(fields: &Fields, member: &str) -> Result<String> {
    fields.require(member).map(|Prose(text)| text)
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

/// A part of a message's content.
enum Content {
    Text(String),
    Thoughts(String),
    /// A call, which the message usually also has among its `tool_calls`.
    Call(ToolCall),
    /// One that another provider wrote for itself.
    Nothing,
}

impl FromJson<'_> for Content {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        if json.kind() == Kind::Text {
            return Prose::from_json(json, name).map(|Prose(text)| Self::Text(text));
        }
        let part = Fields::from_json(json, name)?;
        Ok(match part.take::<String>("type")?.as_deref() {
            None | Some("text" | "input_text" | "output_text" | "summary_text" | "reasoning_text") => {
                Self::Text(prose(&part, "text")?)
            }
            Some("refusal") => Self::Text(part.require("refusal")?),
            Some("thinking" | "reasoning") => {
                let member =
                    ["thinking", "reasoning", "text", "summary"].into_iter().find(|member| part.peek(member).is_some());
                member.map_or(Ok(Self::Nothing), |member| thoughts(&part, member).map(Self::Thoughts))?
            }
            Some("redacted_thinking") => Self::Nothing,
            Some("tool_use") => Self::Call(call(&part, "input")?),
            Some(other) => {
                return Err(
                    part.invalid("type", format!("{:?} is not supported: the model reads text", excerpt(other)))
                );
            }
        })
    }
}

/// Thoughts are a text, or parts of text themselves.
fn thoughts(part: &Fields, member: &str) -> Result<String> {
    if part.kind(member) != Some(Kind::List) {
        return prose(part, member);
    }
    let texts = part.require::<Vec<Fields>>(member)?.into_iter().map(|inner| inner.take_or_default::<String>("text"));
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
}

fn add_parts(parts: Vec<Content>, message: &mut Message) {
    let mut texts = Vec::new();
    let mut thoughts = Vec::new();
    let has_calls = !message.tool_calls.is_empty();
    for part in parts {
        match part {
            Content::Text(text) => texts.push(text),
            Content::Thoughts(text) => thoughts.push(text),
            Content::Call(call) if !has_calls => message.tool_calls.push(call),
            Content::Call(_) | Content::Nothing => {}
        }
    }
    message.content = texts.join("\n");
    if message.reasoning.is_none() && !thoughts.is_empty() {
        message.reasoning = Some(thoughts.join("\n"));
    }
}

/// The member `function` of a tool, a call or a choice.
fn function<'a>(fields: &Fields<'a>) -> Result<Fields<'a>> {
    if fields.take::<String>("type")?.is_some_and(|kind| !kind.is_empty() && kind != "function") {
        return Err(fields.invalid("type", "must be \"function\""));
    }
    fields.require("function")
}

/// A call as a client put it together from a stream, which may have been cut anywhere.
fn call(function: &Fields, arguments: &str) -> Result<ToolCall> {
    let arguments = function.peek(arguments).map(|json| json.unquoted(&|| function.name(arguments))).transpose()?;
    Ok(ToolCall::new(function.take_or_default::<String>("name")?, arguments.unwrap_or_default()))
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
