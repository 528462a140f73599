//! The fields that steer the chat template. Every dialect of chat takes them, and they win over its own.

use jumar::{Chat, ChatEnding};

use super::fields::{CountOrAll, Fields};
use super::{Incoming, Result, media};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Reads the template's variables and source, how the prompt ends, how long the model may think, and how the messages'
/// pictures are prepared.
pub fn read(incoming: &Incoming, fields: &Fields, chat: &mut Chat) -> Result<()> {
    media::read(incoming, fields, chat)?;
    chat.template_arguments = fields.take_or_default("chat_template_kwargs")?;
    chat.template_arguments.retain(|_, value| !value.is_null());
    if let Some(documents) = fields.take("documents")? {
        chat.template_arguments.insert("documents".to_owned(), documents);
    }
    read_effort(fields, "reasoning_effort", chat)?;
    chat.thinking_budget = fields.take("thinking_token_budget")?.and_then(|CountOrAll(tokens)| tokens);
    chat.ending = match (fields.take("add_generation_prompt")?, fields.take("continue_final_message")?) {
        (Some(true), Some(true)) => {
            return Err(fields.invalid("continue_final_message", "contradicts add_generation_prompt"));
        }
        (_, Some(true)) => ChatEnding::Continue,
        (Some(false), _) => ChatEnding::Closed,
        (None, None) => chat.ending,
        _ => ChatEnding::NewTurn,
    };
    chat.template = fields.take("chat_template")?;
    if !incoming.service.args.trust_request_chat_template
        && (chat.template.is_some() || chat.template_arguments.contains_key("chat_template"))
    {
        return Err(fields.invalid("chat_template", "needs a server started with --trust-request-chat-template"));
    }
    Ok(())
}

/// Reads how hard the model is to think, unless the template has been told already.
pub fn read_effort(fields: &Fields, member: &str, chat: &mut Chat) -> Result<()> {
    let Some(effort) = fields.take::<String>(member)? else { return Ok(()) };
    if !EFFORTS.contains(&effort.as_str()) {
        return Err(fields.invalid(member, format!("must be one of {}", EFFORTS.join(", "))));
    }
    chat.template_arguments.entry("enable_thinking").or_insert((effort != "none").into());
    chat.template_arguments.entry("reasoning_effort").or_insert(effort.into());
    Ok(())
}
