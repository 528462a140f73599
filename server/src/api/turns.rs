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

    /// How many turns it has.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The conversation.
    pub fn into_chat(mut self) -> Chat {
        order_results(&mut self.0);
        Chat::new(self.0)
    }
}

/// Puts the results of tools in the order of their calls. A client gives them in the order in which its tools finished,
/// and a template shows no ids. Unless each names one of the calls, their order is all that there is to go by.
pub fn order_results(messages: &mut [Message]) {
    for round in messages.chunk_by_mut(|_, next| next.role == "tool") {
        let [turn, results @ ..] = round else { continue };
        let calls = turn.tool_calls.iter().enumerate();
        let places: HashMap<&str, usize> =
            calls.filter_map(|(place, call)| Some((call.id.as_deref()?, place))).collect();
        let place = |result: &Message| places.get(result.tool_call_id.as_deref()?).copied();
        if places.len() == turn.tool_calls.len() && results.iter().all(|result| place(result).is_some()) {
            results.sort_by_key(place);
        }
    }
}

/// Sets `text` apart from what is to follow it.
fn end_line(text: &mut String, next: &str) {
    if !text.is_empty() && !next.is_empty() {
        text.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use jumar::ToolCall;

    use super::*;

    /// Where each result stood before they were ordered. An empty id stands for none.
    fn ordered(calls: &[&str], results: &[&str]) -> String {
        let id = |id: &str| (!id.is_empty()).then(|| id.to_owned());
        let mut messages = vec![Message::assistant("")];
        for name in calls {
            let mut call = ToolCall::new("f", "{}");
            call.id = id(name);
            messages[0].tool_calls.push(call);
        }
        for (place, name) in results.iter().enumerate() {
            let mut result = Message::tool(place.to_string());
            result.tool_call_id = id(name);
            messages.push(result);
        }
        order_results(&mut messages);
        messages.into_iter().map(|message| message.content).collect()
    }

    #[test]
    fn results_are_moved_only_where_their_ids_leave_no_doubt() {
        assert_eq!(ordered(&["a", "b", "c"], &["c", "a", "b"]), "120");
        assert_eq!(ordered(&["a", "b"], &["", "b"]), "01");
        assert_eq!(ordered(&["a", "b"], &["lost", "b"]), "01");
        assert_eq!(ordered(&["a", "b", "a"], &["a", "b", "a"]), "012");
    }
}
