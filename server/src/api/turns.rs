//! Puts a history that came as blocks or items together into the turns that a chat template expects.

use std::collections::HashMap;

use jumar::{Chat, Message};

/// A conversation under construction.
#[derive(Default)]
pub struct Turns(Vec<Message>);

impl Turns {
    /// Adds a turn. Thoughts, texts and calls of the assistant that follow one another are one turn.
    pub fn push(&mut self, next: Message) {
        let Some(turn) = self.0.last_mut().filter(|last| last.role == "assistant" && next.role == "assistant") else {
            self.0.push(next);
            return;
        };
        end_line(&mut turn.content, &next.content);
        turn.append(&next);
        if let Some(thoughts) = &next.reasoning {
            let earlier = turn.reasoning.get_or_insert_default();
            end_line(earlier, thoughts);
            *earlier += thoughts;
        }
        turn.tool_calls.extend(next.tool_calls);
    }

    /// The conversation. A client gives results in the order in which its tools finished, and a template shows no ids,
    /// so the results are put in the order of their calls.
    pub fn into_chat(mut self) -> Chat {
        for round in self.0.chunk_by_mut(|_, next| next.role == "tool") {
            let [turn, results @ ..] = round else { continue };
            let ids = turn.tool_calls.iter().map(|call| call.id.as_deref());
            let places: HashMap<_, usize> = ids.zip(0..).collect();
            results.sort_by_key(|result| places.get(&result.tool_call_id.as_deref()).copied().unwrap_or(usize::MAX));
        }
        Chat::new(self.0)
    }
}

/// Sets `text` apart from what is to follow it.
fn end_line(text: &mut String, next: &str) {
    if !text.is_empty() && !next.is_empty() {
        text.push('\n');
    }
}
