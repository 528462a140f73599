//! Reads a conversation of items: the request's own, after those of the response that it continues.

use std::sync::Arc;

use jumar::{Chat, ChatEnding, Message, ToolCall};
use serde_json::json;

use super::tools::{INPUT, SEARCH, Toolbox, named_function};
use crate::api::content::{self, prose};
use crate::api::error::excerpt;
use crate::api::fields::{Fields, FromJson, Json, Kind, Name, Prose};
use crate::api::lane::Lane;
use crate::api::service::BODY_COPIES;
use crate::api::turns::Turns;
use crate::api::{ApiError, Incoming, Result, template};

/// A request's conversation.
pub(super) struct Conversation {
    pub chat: Chat,
    pub toolbox: Toolbox,
    /// The JSON of its items, if the response is to be stored. The instructions hold for one response only.
    pub items: Option<Vec<Arc<str>>>,
}

struct Reader<'a> {
    incoming: &'a Incoming<'a>,
    /// The request's own input. Stored items count against its limits.
    input: Json<'a>,
    turns: Turns,
    toolbox: Toolbox,
    items: Option<Vec<Arc<str>>>,
    stored_bytes: usize,
    /// The last item is a message of the assistant's that was cut short.
    is_unfinished: bool,
}

/// Reads every field that goes into the chat template.
pub(super) fn conversation(incoming: &Incoming, fields: &Fields) -> Result<Conversation> {
    let store = &incoming.service.responses;
    let input = match fields.peek("previous_response_id") {
        // A request that goes on from another need not add to it.
        Some(id) => fields.peek("input").unwrap_or(id.beside("[]")),
        None => fields.require("input")?,
    };
    let items = (fields.take("store")?.unwrap_or(true) && store.is_on()).then(Vec::new);
    let mut reader = Reader {
        incoming,
        input,
        turns: Turns::default(),
        toolbox: Toolbox::default(),
        items,
        stored_bytes: 0,
        is_unfinished: false,
    };
    reader.toolbox.add(fields)?;
    if let Some(Prose(instructions)) = fields.take::<Prose>("instructions")?.filter(|text| !text.0.is_empty()) {
        reader.turns.push(Message::system(instructions));
    }
    if let Some(id) = fields.take::<String>("previous_response_id")? {
        let previous = store.find(&id).map_err(|error| error.about("previous_response_id"))?;
        for item in previous.input.iter().chain(&previous.output) {
            reader.add_stored(item, &|| "previous_response_id".to_owned())?;
        }
    }
    if input.kind() == Kind::Text {
        let message = format!(r#"{{"role": "user", "content": {}}}"#, input.text());
        reader.add_new(input.beside(&message), &|| "input".to_owned())?;
    } else {
        for (index, item) in fields.take_or_default::<Vec<Json>>("input")?.into_iter().enumerate() {
            reader.add_new(item, &|| format!("input[{index}]"))?;
        }
    }

    let Reader { turns, mut toolbox, items, is_unfinished, .. } = reader;
    let mut chat = turns.into_chat();
    if is_unfinished {
        chat.ending = ChatEnding::Continue;
    }
    toolbox.offer(fields, &mut chat)?;
    template::read(incoming, fields, &mut chat)?;
    if let Some(reasoning) = fields.take("reasoning")? {
        template::read_effort(&reasoning, "effort", &mut chat)?;
    }
    Ok(Conversation { chat, toolbox, items })
}

impl Reader<'_> {
    fn add_new(&mut self, json: Json, name: Name) -> Result<()> {
        let item = Fields::from_json(json, name)?;
        if kind(&item)? == "item_reference" {
            let stored = self.incoming.service.responses.find_item(&item.require::<String>("id")?);
            return self.add_stored(&stored.map_err(|error| error.about(&item.name("id")))?, name);
        }
        if let Some(items) = &mut self.items {
            items.push(json.text().into());
        }
        self.add(&item)
    }

    fn add_stored(&mut self, text: &Arc<str>, name: Name) -> Result<()> {
        self.stored_bytes += text.len();
        if self.incoming.lane.get() == Lane::Text && Lane::of_text(self.stored_bytes) == Lane::LargeText {
            self.incoming.lane.set(Lane::LargeText);
            return Err(ApiError::invalid("input", "continues a large conversation, and is read again in its lane"));
        }
        self.incoming.hold.grow(text.len() * BODY_COPIES)?;
        if let Some(items) = &mut self.items {
            items.push(Arc::clone(text));
        }
        self.add(&Fields::from_json(self.input.beside(text), name)?)
    }

    fn add(&mut self, item: &Fields) -> Result<()> {
        self.is_unfinished = false;
        let turn = match kind(item)?.as_str() {
            "message" => {
                let message = message(item)?;
                let status = item.take::<String>("status")?;
                self.is_unfinished =
                    message.role == "assistant" && matches!(status.as_deref(), Some("incomplete" | "in_progress"));
                message
            }
            "agent_message" => from_agent(item)?,
            "reasoning" => {
                let written =
                    ["content", "summary"].into_iter().find(|it| item.peek(it).is_some_and(|it| !it.is_blank()));
                // Thoughts that are only encrypted were another provider's.
                let Some(member) = written else { return Ok(()) };
                let mut message = Message::assistant("");
                message.reasoning = Some(content::thoughts(item, member)?);
                message
            }
            "function_call" => call(item, named_function(item)?, content::call(item, "arguments")?.arguments)?,
            "tool_search_call" => call(item, SEARCH.to_owned(), content::call(item, "arguments")?.arguments)?,
            "custom_tool_call" => {
                let Prose(input) = item.take_or_default("input")?;
                call(item, named_function(item)?, json!({INPUT: input}).to_string())?
            }
            "function_call_output" | "custom_tool_call_output" => {
                let mut message = result(item, "")?;
                content::read_result(item, "output", &mut message)?;
                message
            }
            "tool_search_output" => {
                self.toolbox.add(item)?;
                result(item, item.peek("tools").map_or("[]", Json::text))?
            }
            "additional_tools" => return self.toolbox.add(item),
            other => return Err(item.invalid("type", format!("{:?} is not supported", excerpt(other)))),
        };
        self.turns.push(turn);
        Ok(())
    }
}

/// The type of an item, which a message and a reference may leave out.
fn kind(item: &Fields) -> Result<String> {
    let is_reference = item.peek("role").is_none() && item.peek("id").is_some();
    Ok(item.take("type")?.unwrap_or_else(|| if is_reference { "item_reference" } else { "message" }.to_owned()))
}

fn message(item: &Fields) -> Result<Message> {
    let role: String = item.require("role")?;
    if !["user", "assistant", "system", "developer"].contains(&role.as_str()) {
        return Err(item.invalid("role", "must be user, assistant, system or developer"));
    }
    let mut message = Message::new(role, "");
    content::read(item, "content", &mut message)?;
    Ok(message)
}

/// What one of Codex's agents tells another. For a provider that does not encrypt, `encrypted_content` is plain text.
fn from_agent(item: &Fields) -> Result<Message> {
    let part = |part: &Fields| match part.peek("encrypted_content") {
        Some(_) => prose(part, "encrypted_content").map(content::Content::Text),
        None => content::Content::read(part),
    };
    let mut message = Message::user("");
    content::add_parts(item.require::<Vec<Fields>>("content")?.iter().map(part).collect::<Result<_>>()?, &mut message);
    Ok(message)
}

fn call(item: &Fields, function: String, arguments: String) -> Result<Message> {
    let mut call = ToolCall::new(function, arguments);
    call.id = item.take("call_id")?;
    let mut message = Message::assistant("");
    message.tool_calls.push(call);
    Ok(message)
}

fn result(item: &Fields, text: &str) -> Result<Message> {
    let mut message = Message::tool(text);
    message.tool_call_id = item.take("call_id")?;
    Ok(message)
}
