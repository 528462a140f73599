//! A message, its content blocks and their events on the wire.

use jumar::{Delta, Finish, Usage};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Messages;
use crate::api::blocks::{Block, Change};
use crate::api::dialect::random_id;
use crate::api::lazy::Merged;
use crate::api::stream::write_named;

/// Clients send back only thoughts that have a signature. It is never checked.
const SIGNATURE: &str = "unsigned";

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum ContentBlock {
    Thinking { thinking: String, signature: &'static str },
    Text { text: String },
    ToolUse { id: String, name: String, input: Box<RawValue> },
}

impl ContentBlock {
    fn new(block: Block, text: String) -> Self {
        match block {
            Block::Thoughts => {
                Self::Thinking { signature: if text.is_empty() { "" } else { SIGNATURE }, thinking: text }
            }
            Block::Text => Self::Text { text },
            Block::Call(name) => {
                // Arguments that have not come, or were cut short, must still be an object.
                let input = RawValue::from_string(text).or_else(|_| RawValue::from_string("{}".to_owned()));
                Self::ToolUse { id: format!("toolu_{}", random_id()), name, input: input.expect("{} is JSON") }
            }
        }
    }
}

/// The blocks of a whole reply.
pub(super) fn content(changes: Vec<Change>) -> Vec<ContentBlock> {
    let mut content = Vec::new();
    let mut open = None;
    let mut text = String::new();
    for change in changes {
        match change {
            Change::Open(block) => open = Some(block),
            Change::Grow(more) => text += &more,
            Change::Close { .. } => {
                content.extend(open.take().map(|block| ContentBlock::new(block, std::mem::take(&mut text))));
            }
        }
    }
    content
}

/// In this API the three counts of input tokens add up to the prompt.
pub(super) fn counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    })
}

impl Messages {
    /// Notes what `delta` says of the reply's end, and gives its changes to the blocks.
    pub(super) fn follow(&mut self, delta: &Delta) -> Vec<Change> {
        self.has_calls |= !delta.tool_calls.is_empty();
        self.finish.clone_from(&delta.finish);
        self.cutter.cut(delta, true)
    }

    /// The message as it stands.
    pub(super) fn message(&self, content: Vec<ContentBlock>, usage: Usage) -> impl Serialize {
        #[derive(Serialize)]
        struct Body {
            content: Vec<ContentBlock>,
            usage: Value,
        }
        let head = json!({"id": self.heading.id, "type": "message", "role": "assistant", "model": self.heading.model});
        Merged(Merged(head, self.ending()), Body { content, usage: counts(usage) })
    }

    /// Why the reply has ended, if it has.
    pub(super) fn ending(&self) -> Value {
        let (reason, sequence) = match &self.finish {
            None => (None, None),
            Some(Finish::Length) => (Some("max_tokens"), None),
            Some(_) if self.has_calls => (Some("tool_use"), None),
            Some(Finish::StopString(sequence)) => (Some("stop_sequence"), Some(sequence)),
            Some(_) => (Some("end_turn"), None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    /// Writes the events of one change.
    pub(super) fn write_change(&mut self, change: Change, out: &mut Vec<u8>) {
        if let Change::Open(block) = &change {
            self.last = Some((self.last.as_ref().map_or(0, |(index, _)| index + 1), block.clone()));
        }
        let Some((index, last)) = &self.last else { return };
        let mut grow = |delta| write_named(out, "content_block_delta", json!({"index": index, "delta": delta}));
        match change {
            Change::Open(block) => {
                let empty = ContentBlock::new(block, String::new());
                write_named(out, "content_block_start", json!({"index": index, "content_block": empty}));
            }
            Change::Grow(more) => grow(match last {
                Block::Thoughts => json!({"type": "thinking_delta", "thinking": more}),
                Block::Text => json!({"type": "text_delta", "text": more}),
                Block::Call(_) => json!({"type": "input_json_delta", "partial_json": more}),
            }),
            Change::Close { .. } => {
                if *last == Block::Thoughts {
                    grow(json!({"type": "signature_delta", "signature": SIGNATURE}));
                }
                write_named(out, "content_block_stop", json!({"index": index}));
            }
        }
    }
}
