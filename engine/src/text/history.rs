//! A [`Chat`] as the variables that a chat template reads.

use std::borrow::Cow;

use minijinja::Value;
use serde_json::Map;

use super::marks::Marks;
use super::python::from_json;
use crate::{Chat, ChatEnding, Message, Tool, ToolCall};

/// Put after a message that is to be continued, to find its end in whatever the template makes of it. If the space
/// is gone, the template trims messages.
pub(super) const END_MARK: &str = "JUMAR_END_OF_MESSAGE ";

/// Put with a number after each tool's name, call's name and result, to find which of them a template shows.
const PROBE: &str = "JUMAR_PROBE_";

/// How a chat is put to a template.
#[derive(Clone, Copy)]
pub(super) struct History<'a> {
    pub chat: &'a Chat,
    /// The `system` and `developer` messages become one `system` message, which comes first.
    pub merges_instructions: bool,
}

/// A part of a chat that a model must see to use tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ToolPart {
    Definition,
    Call,
    Result,
}

/// The parts that were marked in one rendering, by their numbers.
#[derive(Default)]
pub(super) struct Probes(Vec<ToolPart>);

impl Probes {
    /// The parts of which `text` shows nothing.
    pub fn missing(&self, text: &str) -> impl Iterator<Item = ToolPart> {
        let mut missing: Vec<_> = self.0.iter().copied().map(Some).collect();
        for number in text.split(PROBE).skip(1).filter_map(|rest| rest.split_once('_')?.0.parse::<usize>().ok()) {
            missing.get_mut(number).map(Option::take);
        }
        missing.into_iter().flatten()
    }
}

/// What one rendering puts into the variables, to learn what the template makes of them.
#[derive(Default)]
pub(super) struct Writer<'a> {
    pub probes: Option<Probes>,
    /// Without them, pictures are left out.
    pub marks: Option<Marks<'a>>,
}

impl History<'_> {
    /// Whether merging the instructions would change anything.
    pub fn has_instructions_to_merge(&self) -> bool {
        let mut instructions = self.chat.messages.iter().enumerate().filter(|(_, message)| is_instruction(message));
        instructions.any(|(place, message)| place > 0 || message.role != "system")
    }

    /// The chat's own variables win over the `defaults`.
    pub fn variables(&self, defaults: &Map<String, serde_json::Value>, writer: &mut Writer) -> Value {
        let chat = self.chat;
        let tools: Vec<Value> = chat.tools.iter().map(|tool| writer.tool(tool)).collect();
        let usual = [
            ("tools", if tools.is_empty() { Value::from(()) } else { tools.into() }),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(chat.ending == ChatEnding::NewTurn)),
        ];
        let given =
            defaults.iter().chain(&chat.template_arguments).map(|(name, value)| (name.as_str(), from_json(value)));
        Value::from_pairs(usual.into_iter().chain(given).chain([("messages", self.messages(writer))]))
    }

    fn messages(&self, writer: &mut Writer) -> Value {
        let (instructions, mut turns): (Vec<&Message>, Vec<&Message>) =
            self.chat.messages.iter().partition(|message| self.merges_instructions && is_instruction(message));
        let mut merged = Message::system("");
        for message in &instructions {
            if !merged.content.is_empty() && !message.content.is_empty() {
                merged.content += "\n\n";
            }
            merged.append(message);
        }
        if !instructions.is_empty() {
            turns.insert(0, &merged);
        }
        let continued = turns.len().checked_sub(1).filter(|_| self.chat.ending == ChatEnding::Continue);
        turns
            .into_iter()
            .enumerate()
            .map(|(place, message)| writer.message(message, Some(place) == continued))
            .collect()
    }
}

fn is_instruction(message: &Message) -> bool {
    message.role == "system" || message.role == "developer"
}

impl Writer<'_> {
    fn probed<'t>(&mut self, text: &'t str, part: ToolPart) -> Cow<'t, str> {
        let Some(Probes(parts)) = &mut self.probes else { return text.into() };
        parts.push(part);
        format!("{text}{PROBE}{}_", parts.len() - 1).into()
    }

    fn message(&mut self, message: &Message, is_continued: bool) -> Value {
        let Message { role, content, attachments, reasoning, tool_calls, tool_call_id, name } = message;
        let mut content = if role == "tool" { self.probed(content, ToolPart::Result) } else { content.into() };
        if is_continued {
            *content.to_mut() += END_MARK;
        }
        let content = match &mut self.marks {
            Some(marks) if !attachments.is_empty() => marks.content(&content, attachments),
            _ => Value::from(&*content),
        };
        let mut members = vec![("role", Value::from(role)), ("content", content)];
        let details = [
            ("reasoning", reasoning),
            ("reasoning_content", reasoning),
            ("tool_call_id", tool_call_id),
            ("name", name),
        ];
        members.extend(details.into_iter().filter_map(|(key, text)| Some((key, Value::from(text.as_ref()?)))));
        if !tool_calls.is_empty() {
            members.push(("tool_calls", tool_calls.iter().map(|call| self.call(call)).collect()));
        }
        Value::from_pairs(members)
    }

    /// Arguments that are no JSON object count as none, as in vLLM. To refuse them would refuse every later turn too.
    fn call(&mut self, call: &ToolCall) -> Value {
        let arguments: Map<_, _> = serde_json::from_str(&call.arguments).unwrap_or_default();
        let name = Value::from(&*self.probed(&call.name, ToolPart::Call));
        let function = Value::from_pairs([("name", name), ("arguments", from_json(&arguments.into()))]);
        let id = Value::from(call.id.as_deref().unwrap_or_default());
        Value::from_pairs([("id", id), ("type", "function".into()), ("function", function)])
    }

    /// The members and their order are vLLM's, so that a prompt has the same tokens there and here.
    fn tool(&mut self, tool: &Tool) -> Value {
        let mut function = vec![
            ("name", Value::from(&*self.probed(&tool.name, ToolPart::Definition))),
            ("description", Value::from(tool.description.as_deref())),
            ("parameters", Value::from(tool.parameters.as_ref().map(from_json))),
        ];
        function.extend(tool.strict.map(|strict| ("strict", strict.into())));
        Value::from_pairs([("type", "function".into()), ("function", Value::from_pairs(function))])
    }
}
