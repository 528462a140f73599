//! The numbered events of a streamed response.

use jumar::Token;
use serde::Serialize;
use serde_json::json;

use super::item::{Item, Kind};
use super::tools::Manner;
use crate::api::lazy::{Member, Merged};
use crate::api::logprobs::Speller;
use crate::api::stream::write_named;

/// Writes events, and numbers them.
pub(super) struct Events<'a> {
    pub out: &'a mut Vec<u8>,
    /// How many the stream has had.
    pub count: &'a mut usize,
}

impl Events<'_> {
    /// Writes the event `name`, with the members of `body`.
    pub fn write(&mut self, name: &str, body: impl Serialize) {
        write_named(self.out, name, Merged(Member("sequence_number", *self.count), body));
        *self.count += 1;
    }

    /// Tells of the new item at `index`.
    pub fn open(&mut self, index: usize, item: &Item, speller: Speller) {
        self.write_item("response.output_item.added", index, item, speller);
        if let Some(part) = item.part(speller) {
            self.write_within("response.content_part.added", index, item, Member("part", part));
        }
    }

    /// Tells of `more` text of an item, which these tokens brought.
    pub fn grow(&mut self, index: usize, item: &Item, more: &str, tokens: &[Token], speller: Speller) {
        let delta = Member("delta", more);
        match &item.kind {
            Kind::Reasoning => self.write_within("response.reasoning_text.delta", index, item, delta),
            Kind::Message => {
                let body = Merged(delta, Member("logprobs", speller.entries(tokens)));
                self.write_within("response.output_text.delta", index, item, body);
            }
            Kind::Call { callee, .. } if callee.manner == Manner::Function => {
                self.write_within("response.function_call_arguments.delta", index, item, delta);
            }
            // What the client gets of the others is known only when their arguments are whole.
            Kind::Call { .. } => {}
        }
    }

    /// Tells of all that an item has become.
    pub fn close(&mut self, index: usize, item: &Item, speller: Speller) {
        let text = Member("text", &item.text);
        match &item.kind {
            Kind::Reasoning => self.write_within("response.reasoning_text.done", index, item, text),
            Kind::Message => {
                let body = Merged(text, Member("logprobs", speller.entries(&item.tokens)));
                self.write_within("response.output_text.done", index, item, body);
            }
            Kind::Call { callee, .. } => match callee.manner {
                Manner::Function => {
                    let body = json!({"name": callee.name, "arguments": item.text});
                    self.write_within("response.function_call_arguments.done", index, item, body);
                }
                Manner::Custom => {
                    let input = item.input();
                    self.write_within("response.custom_tool_call_input.delta", index, item, Member("delta", &input));
                    self.write_within("response.custom_tool_call_input.done", index, item, Member("input", &input));
                }
                Manner::Search => {}
            },
        }
        if let Some(part) = item.part(speller) {
            self.write_within("response.content_part.done", index, item, Member("part", part));
        }
        self.write_item("response.output_item.done", index, item, speller);
    }

    fn write_item(&mut self, name: &str, index: usize, item: &Item, speller: Speller) {
        self.write(name, Merged(Member("output_index", index), Member("item", item.wire(speller))));
    }

    fn write_within(&mut self, name: &str, index: usize, item: &Item, body: impl Serialize) {
        let part = (!matches!(item.kind, Kind::Call { .. })).then_some(Member("content_index", 0));
        let place = Merged(Member("item_id", &item.id), Member("output_index", index));
        self.write(name, Merged(Merged(place, part), body));
    }
}
