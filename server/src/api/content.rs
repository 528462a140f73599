//! The parts of a message or of a tool's result. Clients carry histories from one API to another, so every dialect
//! takes the parts of all.

use jumar::{Media, Message, ToolCall};

use super::error::excerpt;
use super::fields::{Fields, FromJson, Json, Kind, Name, Prose};
use super::{Result, media};

/// Gives a message the content in `member`, which is a text or a list of parts.
pub fn read(fields: &Fields, member: &str, message: &mut Message) -> Result<()> {
    match fields.kind(member) {
        None => {}
        Some(Kind::List) => add_parts(fields.require(member)?, message),
        Some(_) => message.content = prose(fields, member)?,
    }
    Ok(())
}

/// The same for a tool's result, which may also be any JSON.
pub fn read_result(fields: &Fields, member: &str, message: &mut Message) -> Result<()> {
    let Some(data) = fields.peek(member).filter(|&content| is_data(content)) else {
        return read(fields, member, message);
    };
    message.content = data.text().into();
    Ok(())
}

/// Whether a tool's result is JSON of its own, and neither a text nor parts.
fn is_data(content: Json) -> bool {
    match content.first_kind() {
        None => content.kind() != Kind::Text && content.text() != "[]",
        Some(Kind::Text) => false,
        Some(_) => !is_parts(content),
    }
}

/// Whether a list holds only objects, of which one has a type or a text. It keeps no value, so it counts none.
fn is_parts(list: Json) -> bool {
    let mut has_part = false;
    let walked = list.each_item(&String::new, |item| {
        item.each_member(&String::new, |key, value| {
            has_part |= matches!(key, "type" | "text") && value.kind() != Kind::Null;
            Ok(())
        })
    });
    walked.is_ok() && has_part
}

/// A part of a message's content.
pub enum Content {
    /// Some of what is said.
    Text(String),
    /// A text that must not run into the next one, such as a title.
    Line(String),
    /// A picture or a video.
    Media(Media),
    /// Some of the thoughts before that.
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
        Self::read(&Fields::from_json(json, name)?)
    }
}

impl Content {
    /// Reads a part that is an object.
    pub fn read(part: &Fields) -> Result<Self> {
        Ok(match part.take::<String>("type")?.as_deref() {
            Some("image_url" | "input_image" | "image") => Self::Media(media::picture(part)?),
            Some("video_url" | "video") => Self::Media(media::video(part)?),
            None if part.peek("image_url").or(part.peek("image")).is_some() => Self::Media(media::picture(part)?),
            None if part.peek("video_url").or(part.peek("video")).is_some() => Self::Media(media::video(part)?),
            None | Some("text" | "input_text" | "output_text" | "summary_text" | "reasoning_text") => {
                Self::Text(prose(part, "text")?)
            }
            Some("refusal") => Self::Text(part.require("refusal")?),
            Some("thinking" | "reasoning") => {
                let member =
                    ["thinking", "reasoning", "text", "summary"].into_iter().find(|member| part.peek(member).is_some());
                member.map_or(Ok(Self::Nothing), |member| thoughts(part, member).map(Self::Thoughts))?
            }
            Some("redacted_thinking") => Self::Nothing,
            Some("tool_use") => Self::Call(call(part, "input")?),
            Some(other) => {
                return Err(part
                    .invalid("type", format!("{:?} is not supported: send text, pictures or frames", excerpt(other))));
            }
        })
    }
}

/// Thoughts are a text, or parts of text themselves.
pub fn thoughts(part: &Fields, member: &str) -> Result<String> {
    if part.kind(member) != Some(Kind::List) {
        return prose(part, member);
    }
    let texts = part.require::<Vec<Fields>>(member)?.into_iter().map(|inner| inner.take_or_default::<String>("text"));
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
}

/// Gives a message the content that its parts add up to.
pub fn add_parts(parts: Vec<Content>, message: &mut Message) {
    // Beside pictures, parts follow one another as the chat templates of models that see would write them.
    let separator = if parts.iter().any(|part| matches!(part, Content::Media(_))) { "" } else { "\n" };
    let mut said = Message::user("");
    let mut before_text = "";
    let mut thoughts = Vec::new();
    let has_calls = !message.tool_calls.is_empty();
    for part in parts {
        match part {
            Content::Text(text) => said = said.text(std::mem::replace(&mut before_text, separator)).text(&text),
            Content::Line(text) => said = said.text(std::mem::replace(&mut before_text, "\n")).text(&text),
            Content::Media(media) => said = said.attach(media),
            Content::Thoughts(text) => thoughts.push(text),
            Content::Call(call) if !has_calls => message.tool_calls.push(call),
            Content::Call(_) | Content::Nothing => {}
        }
    }
    message.content = said.content;
    message.attachments = said.attachments;
    if message.reasoning.is_none() && !thoughts.is_empty() {
        message.reasoning = Some(thoughts.join("\n"));
    }
}

/// A text that must be there.
pub fn prose(fields: &Fields, member: &str) -> Result<String> {
    fields.require(member).map(|Prose(text)| text)
}

/// A call as a client put it together from a stream, which may have been cut anywhere.
pub fn call(function: &Fields, arguments: &str) -> Result<ToolCall> {
    let arguments = function.peek(arguments).map(|json| json.unquoted(&|| function.name(arguments))).transpose()?;
    let mut call = ToolCall::new(function.take_or_default::<String>("name")?, arguments.unwrap_or_default());
    call.id = function.take("id")?;
    Ok(call)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Budget;
    use crate::api::fields::Allowance;

    /// The text of a result that lists `item` so many times, and is followed by one more value, under a limit of 12.
    fn result(item: &str, times: usize) -> Result<String> {
        let hold = Budget::new(usize::MAX, usize::MAX).hold();
        let allowance = Allowance::new(12, &hold);
        let body = format!(r#"{{"content": [{}], "stop": ["a"]}}"#, vec![item; times].join(","));
        let fields = Fields::parse(body.as_bytes(), 4, &allowance)?;
        let mut message = Message::tool("");
        read_result(&fields, "content", &mut message)?;
        fields.require::<Vec<String>>("stop")?;
        Ok(message.content)
    }

    #[test]
    fn the_parts_of_a_result_count_once_towards_the_limit_on_values_and_its_data_never() {
        assert_eq!(result(r#"{"text": "a"}"#, 4).unwrap(), "a\na\na\na");
        assert!(result(r#"{"text": "a"}"#, 20).unwrap_err().to_string().starts_with("content"));
        assert_eq!(result(r#"{"id": 1}"#, 20).unwrap().matches("id").count(), 20);
    }
}
