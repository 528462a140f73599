//! Reads a conversation of content blocks, and its tools.

use std::collections::HashSet;

use jumar::{Chat, ChatEnding, Message, Tool, ToolChoice};

use crate::api::content::{self, Content, prose};
use crate::api::error::excerpt;
use crate::api::fields::{Fields, Kind};
use crate::api::turns::Turns;
use crate::api::{Incoming, Result, options, template, tools};

/// Claude Code opens its instructions with such a block. It changes with each request, so the rest of the prompt would
/// never be found in the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

/// What the messages have brought so far.
#[derive(Default)]
struct History {
    turns: Turns,
    tools: Vec<Tool>,
    /// The names of the tools that a block has withdrawn.
    removed: HashSet<String>,
}

/// Reads every field that goes into the chat template.
pub fn chat(incoming: &Incoming, fields: &Fields) -> Result<Chat> {
    options::refuse(fields, &[("mcp_servers", "let the client call them, and send their tools")])?;
    let declared = fields.take_or_default::<Vec<Fields>>("tools")?;
    let mut history = History { tools: declared.iter().map(tool).collect::<Result<_>>()?, ..History::default() };
    history.add("system", fields, "system")?;
    let messages: Vec<Fields> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(fields.invalid("messages", "must not be empty"));
    }
    for message in &messages {
        match message.require::<String>("role")?.as_str() {
            role @ ("user" | "assistant" | "system") => history.add(role, message, "content")?,
            _ => return Err(message.invalid("role", "must be user, assistant or system")),
        }
    }

    let History { turns, mut tools, removed } = history;
    tools.retain(|tool| !removed.contains(&tool.name));
    let mut chat = turns.into_chat();
    chat.tools = tools::latest(tools);
    // In this API a last turn of the assistant's is the start of the reply.
    if chat.messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty()) {
        chat.ending = ChatEnding::Continue;
    }
    read_tool_choice(fields, &mut chat)?;
    template::read(incoming, fields, &mut chat)?;
    read_thinking(fields, &mut chat)?;
    Ok(chat)
}

impl History {
    /// Adds the content in `member`. Each result among its blocks becomes a turn, before the turn of the others.
    fn add(&mut self, role: &str, fields: &Fields, member: &str) -> Result<()> {
        let mut parts = Vec::new();
        let earlier = self.turns.count();
        match fields.kind(member) {
            None if member == "system" => {}
            Some(Kind::List) => {
                for block in fields.require::<Vec<Fields>>(member)? {
                    self.add_block(&block, &mut parts)?;
                }
            }
            _ => parts.push(Content::Text(prose(fields, member)?)),
        }
        parts.retain(|part| match part {
            Content::Text(text) if role == "system" => !text.is_empty() && !text.starts_with(BILLING_HEADER),
            Content::Text(text) if role == "assistant" => !text.is_empty(),
            _ => true,
        });
        // Without a user's turn, however empty, the model would go on with the assistant's turn before it.
        if !parts.is_empty() || role == "user" && self.turns.count() == earlier {
            let mut message = Message::new(role, "");
            content::add_parts(parts, &mut message);
            self.turns.push(message);
        }
        Ok(())
    }

    fn add_block(&mut self, block: &Fields, parts: &mut Vec<Content>) -> Result<()> {
        match block.take::<String>("type")?.as_deref() {
            Some("tool_result") => self.turns.push(result(block)?),
            Some("tool_removal") => drop(self.removed.insert(block.require::<Fields>("tool")?.require("name")?)),
            Some("tool_addition") => {
                let added: Fields = block.require("tool")?;
                let definition = added.take::<Fields>("definition")?;
                self.removed.remove(&definition.as_ref().unwrap_or(&added).require::<String>("name")?);
                self.tools.extend(definition.as_ref().map(tool).transpose()?);
            }
            _ => add_part(block, parts)?,
        }
        Ok(())
    }
}

fn result(block: &Fields) -> Result<Message> {
    let mut parts = Vec::new();
    // A template has no other place for it.
    if block.take_or_default("is_error")? {
        parts.push(Content::Line("Error:".to_owned()));
    }
    add_content(block, &mut parts)?;
    let mut message = Message::tool("");
    message.tool_call_id = block.take("tool_use_id")?;
    content::add_parts(parts, &mut message);
    Ok(message)
}

/// Adds the member `content` of a block that holds others.
fn add_content(block: &Fields, parts: &mut Vec<Content>) -> Result<()> {
    match block.kind("content") {
        None => {}
        Some(Kind::List) => {
            for inner in block.require::<Vec<Fields>>("content")? {
                add_part(&inner, parts)?;
            }
        }
        Some(_) => parts.push(Content::Text(prose(block, "content")?)),
    }
    Ok(())
}

/// Adds a block that may stand in a turn as well as in a result.
fn add_part(block: &Fields, parts: &mut Vec<Content>) -> Result<()> {
    let mut add_texts = |fields: &Fields, members: &[&str]| -> Result<()> {
        for member in members.iter().filter(|member| fields.peek(member).is_some()) {
            parts.push(Content::Line(prose(fields, member)?));
        }
        Ok(())
    };
    match block.take::<String>("type")?.as_deref() {
        // The template shows every tool from the start, so a search has only to name what it found.
        Some("tool_reference") => add_texts(block, &["tool_name"]),
        Some("search_result") => {
            add_texts(block, &["title", "source"])?;
            add_content(block, parts)
        }
        Some("document") => {
            add_texts(block, &["title", "context"])?;
            let source: Fields = block.require("source")?;
            match source.require::<String>("type")?.as_str() {
                "text" => add_texts(&source, &["data"]),
                "content" => add_content(&source, parts),
                _ => Err(source.invalid("type", "must be text or content: the model reads no PDF, so send its text")),
            }
        }
        _ => Content::read(block).map(|part| parts.push(part)),
    }
}

fn tool(fields: &Fields) -> Result<Tool> {
    match fields.take::<String>("type")?.as_deref() {
        None | Some("custom") => tools::function(fields, "input_schema"),
        Some(other) => {
            let complaint = format!("{:?} is not supported; only tools with an input_schema are", excerpt(other));
            Err(fields.invalid("type", complaint))
        }
    }
}

fn read_tool_choice(fields: &Fields, chat: &mut Chat) -> Result<()> {
    let Some(choice) = fields.take::<Fields>("tool_choice")? else { return Ok(()) };
    chat.single_tool_call = choice.take_or_default("disable_parallel_tool_use")?;
    chat.tool_choice = match choice.require::<String>("type")?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Function(choice.require("name")?),
        _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
    };
    Ok(())
}

fn read_thinking(fields: &Fields, chat: &mut Chat) -> Result<()> {
    if let Some(thinking) = fields.take::<Fields>("thinking")? {
        let is_on = match thinking.require::<String>("type")?.as_str() {
            "enabled" => Some(true),
            "adaptive" => None,
            "disabled" | "between_tools" => Some(false),
            _ => return Err(thinking.invalid("type", "must be enabled, adaptive, disabled or between_tools")),
        };
        if let Some(is_on) = is_on {
            chat.template_arguments.entry("enable_thinking").or_insert(is_on.into());
        }
        chat.thinking_budget = chat.thinking_budget.or(thinking.take("budget_tokens")?);
    }
    fields.take("output_config")?.map_or(Ok(()), |config| template::read_effort(&config, "effort", chat))
}
