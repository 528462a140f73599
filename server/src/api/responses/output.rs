//! A response, from its first item to its place in the store.

use std::sync::Arc;

use jumar::{Delta, Engine, Finish, Token, Usage};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::events::Events;
use super::item::{Item, Kind, Status};
use super::store::{Store, Stored, new_id};
use super::tools::Toolbox;
use crate::api::blocks::{Change, Cutter};
use crate::api::dialect::Heading;
use crate::api::fields::{Fields, Json};
use crate::api::lazy::{List, Member, Merged, Object};
use crate::api::logprobs::Speller;
use crate::api::{Service, write_json};

/// The fields of a request that its response repeats, each with what stands there if it was left out.
const REPEATED: &[(&str, &str)] = &[
    ("background", "false"),
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("prompt_cache_key", "null"),
    ("reasoning", "null"),
    ("temperature", "null"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_logprobs", "0"),
    ("top_p", "null"),
    ("truncation", r#""disabled""#),
    ("user", "null"),
];

/// A response under way.
pub(super) struct Output {
    /// Its id goes into the log, so the response has another.
    pub heading: Heading,
    id: String,
    engine: Engine,
    store: Arc<Store>,
    /// The JSON of the items that led to it, if it is to be stored.
    input: Option<Vec<Arc<str>>>,
    repeated: Vec<(&'static str, Box<RawValue>)>,
    toolbox: Toolbox,
    pub cutter: Cutter,
    items: Vec<Item>,
    /// Scored tokens whose text has not come yet.
    tokens: Vec<Token>,
    pub status: Status,
    usage: Option<Usage>,
    error: Value,
}

impl Output {
    pub fn new(
        service: &Service,
        fields: &Fields,
        heading: Heading,
        toolbox: Toolbox,
        input: Option<Vec<Arc<str>>>,
    ) -> Self {
        let repeat = |&(name, absent): &(&'static str, &str)| {
            // In JSON a raw line break is only ever layout. In an event it would end the data.
            let text = fields.peek(name).map_or(absent, Json::text).replace(['\r', '\n'], "");
            (name, RawValue::from_string(text).expect("the body was JSON"))
        };
        Self {
            heading,
            id: new_id(),
            engine: service.engine.clone(),
            store: Arc::clone(&service.responses),
            input,
            repeated: REPEATED.iter().map(repeat).collect(),
            toolbox,
            cutter: Cutter::default(),
            items: Vec::new(),
            tokens: Vec::new(),
            status: Status::InProgress,
            usage: None,
            error: Value::Null,
        }
    }

    /// The bytes of the request that it keeps. A stream opens with two more copies of the fields that are repeated.
    pub fn bytes(&self) -> usize {
        let repeated: usize = self.repeated.iter().map(|(_, json)| json.get().len()).sum();
        let input: usize = self.input.iter().flatten().map(|item| item.len()).sum();
        3 * repeated + input + self.toolbox.bytes()
    }

    /// Whether it has no item yet.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Adds what was generated, and tells of it if there is a stream.
    pub fn add(&mut self, delta: &Delta, shows_thoughts: bool, mut events: Option<Events>) {
        let speller = Speller { tokenizer: self.engine.tokenizer(), as_ids: false };
        self.tokens.extend_from_slice(&delta.tokens);
        for change in self.cutter.cut(delta, shows_thoughts) {
            if let Change::Open(block) = &change {
                self.items.push(Item::new(block.clone(), &self.toolbox, &self.id, self.items.len()));
            }
            let Some((index, item)) = self.items.iter_mut().enumerate().next_back() else { continue };
            match &change {
                Change::Open(_) => {}
                Change::Grow(more) => item.text += more,
                Change::Close { is_cut } => item.status = if *is_cut { Status::Incomplete } else { Status::Completed },
            }
            let known = item.tokens.len();
            match (&change, &item.kind) {
                (Change::Grow(_), Kind::Message) => item.tokens.append(&mut self.tokens),
                (Change::Grow(_), Kind::Call { .. }) => self.tokens.clear(),
                _ => {}
            }
            let Some(events) = &mut events else { continue };
            match &change {
                Change::Open(_) => events.open(index, item, speller),
                Change::Grow(more) => events.grow(index, item, more, &item.tokens[known..], speller),
                Change::Close { .. } => events.close(index, item, speller),
            }
        }
        if let Some(finish) = &delta.finish {
            self.status = if *finish == Finish::Length { Status::Incomplete } else { Status::Completed };
        }
    }

    /// Ends it. It is stored before its client hears of that, as the client may at once go on from it.
    pub fn end(&mut self, usage: Usage) {
        self.usage = Some(usage);
        let Some(input) = &self.input else { return };
        let mut body = Vec::new();
        write_json(&mut body, &self.wire());
        let text =
            |item: &Item| serde_json::to_string(&item.wire(self.speller())).expect("the keys are strings").into();
        let output = self.items.iter().map(text).collect();
        self.store.insert(&self.id, Stored { body: body.into_boxed_slice().into(), input: input.clone(), output });
    }

    /// Ends it with an error. It is not stored.
    pub fn fail(&mut self, error: Value) {
        self.status = Status::Failed;
        self.error = error;
        self.input = None;
        if let Some(open) = self.items.last_mut().filter(|item| item.status == Status::InProgress) {
            open.status = Status::Incomplete;
        }
    }

    /// The response as it stands.
    pub fn wire(&self) -> impl Serialize {
        let members = json!({
            "id": self.id,
            "object": "response",
            "created_at": self.heading.created,
            "model": self.heading.model,
            "status": self.status,
            "incomplete_details": (self.status == Status::Incomplete).then(|| json!({"reason": "max_output_tokens"})),
            "error": self.error,
            "usage": self.usage.map(counts),
            "store": self.input.is_some(),
            "service_tier": "default",
        });
        let output = Member("output", List(self.items.iter().map(|item| item.wire(self.speller()))));
        Merged(Merged(members, output), Object(self.repeated.iter().map(|(name, json)| (name, json))))
    }

    fn speller(&self) -> Speller<'_> {
        Speller { tokenizer: self.engine.tokenizer(), as_ids: false }
    }
}

fn counts(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    })
}
