//! A JSON value that is still text, and the limit on how many values of a body may become anything else.

use std::cell::Cell;
use std::fmt;

use serde::Deserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_bytes::ByteBuf;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Name;
use crate::api::error::excerpt;
use crate::api::{ApiError, Hold, Result};

/// What one value of a message or a schema takes while a request is prepared, over all the forms that it has by then.
const VALUE_BYTES: usize = 512;

/// How many more values of a body may be kept. Each takes far more memory than its text.
pub struct Allowance<'a> {
    limit: usize,
    used: Cell<usize>,
    hold: &'a Hold,
}

impl<'a> Allowance<'a> {
    /// The values are also counted as memory in `hold`.
    pub fn new(limit: usize, hold: &'a Hold) -> Self {
        Self { limit, used: Cell::new(0), hold }
    }

    /// The most memory that `limit` values are counted for.
    pub fn bytes(limit: usize) -> usize {
        limit.saturating_mul(VALUE_BYTES)
    }
}

/// A valid JSON value, as it stands in the body.
#[derive(Clone, Copy)]
pub struct Json<'a> {
    text: &'a str,
    allowance: &'a Allowance<'a>,
}

/// A type of JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `null`
    Null,
    /// `true` or `false`
    Switch,
    /// Any number.
    Number,
    /// A string.
    Text,
    /// An array.
    List,
    /// An object.
    Object,
}

impl<'a> Json<'a> {
    pub(super) fn new(text: &'a str, allowance: &'a Allowance<'a>) -> serde_json::Result<Self> {
        Ok(Self { text: serde_json::from_str::<&RawValue>(text)?.get(), allowance })
    }

    /// Another text that is known to be valid JSON, whose values count against the same limit.
    pub fn beside<'b>(self, text: &'b str) -> Json<'b>
    where
        'a: 'b,
    {
        Json { text, allowance: self.allowance }
    }

    /// Its type.
    pub fn kind(self) -> Kind {
        kind_of(self.text)
    }

    /// The type of a list's first item.
    pub fn first_kind(self) -> Option<Kind> {
        self.text.strip_prefix('[').filter(|_| !self.is_blank()).map(|items| kind_of(items.trim_start()))
    }

    /// Whether it is false, or an empty string, list or object.
    pub fn is_blank(self) -> bool {
        let is_empty = self.text.strip_prefix(['[', '{']).is_some_and(|rest| rest.trim_start().len() == 1);
        is_empty || self.text == "false" || self.text == "\"\""
    }

    /// As the client wrote it.
    pub fn text(self) -> &'a str {
        self.text
    }

    /// The text of a string that holds JSON, or else its own text. The values in it count, as it will be parsed.
    pub fn unquoted(self, name: Name) -> Result<String> {
        let text = if self.kind() == Kind::Text { self.prose(name)? } else { self.text.to_owned() };
        self.count(extent(&text).values, name)?;
        Ok(text)
    }

    /// The text of a string that a client may have cut between the halves of a surrogate pair. Such a half becomes `�`.
    pub(super) fn prose(self, name: Name) -> Result<String> {
        if self.kind() != Kind::Text {
            return Err(self.mistyped(name, "a string"));
        }
        let bytes: ByteBuf = serde_json::from_str(self.text).map_err(|error| unreadable(name, &error))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// As a tree.
    pub(super) fn tree(self, name: Name) -> Result<Value> {
        self.count(extent(self.text).values, name)?;
        serde_json::from_str(self.text).map_err(|error| unreadable(name, &error))
    }

    /// The value, unless it is a list or an object.
    pub(super) fn scalar(self, name: Name) -> Result<Option<Value>> {
        if matches!(self.kind(), Kind::List | Kind::Object) {
            return Ok(None);
        }
        serde_json::from_str(self.text).map_err(|error| unreadable(name, &error)).map(Some)
    }

    /// Counts values of the body that are kept.
    pub fn count(self, values: usize, name: Name) -> Result<()> {
        let Allowance { limit, used, hold } = self.allowance;
        used.set(used.get() + values);
        if used.get() > *limit {
            let complaint = format!("takes the request past the limit of {limit} JSON values (--max-json-values)");
            return Err(ApiError::invalid(&name(), complaint));
        }
        hold.grow(Allowance::bytes(values))
    }

    /// The refusal of a value of the wrong type.
    pub(super) fn mistyped(self, name: Name, expected: &str) -> ApiError {
        let found = match self.kind() {
            Kind::List => "a list".to_owned(),
            Kind::Object => "an object".to_owned(),
            _ => excerpt(self.text),
        };
        ApiError::invalid(&name(), format!("must be {expected}, not {found}"))
    }

    /// Gives each item of a list to `take`, one at a time.
    pub fn each_item(self, name: Name, mut take: impl FnMut(Self) -> Result<()>) -> Result<()> {
        if self.kind() != Kind::List {
            return Err(self.mistyped(name, "a list"));
        }
        self.walk(name, &mut |_, item| take(item))
    }

    /// Gives each member of an object to `take`, one at a time.
    pub fn each_member(self, name: Name, mut take: impl FnMut(&str, Self) -> Result<()>) -> Result<()> {
        if self.kind() != Kind::Object {
            return Err(self.mistyped(name, "an object"));
        }
        self.walk(name, &mut take)
    }

    fn walk(self, name: Name, take: &mut dyn FnMut(&str, Self) -> Result<()>) -> Result<()> {
        let mut refusal = None;
        let mut take = |key: &str, raw: &'a RawValue| {
            refusal = take(key, Self { text: raw.get(), ..self }).err();
            refusal.is_none()
        };
        let walked = serde_json::Deserializer::from_str(self.text).deserialize_any(Walk(&mut take));
        walked.map_err(|error| refusal.unwrap_or_else(|| unreadable(name, &error)))
    }
}

/// Passes on each member or item, until the function says to stop.
struct Walk<'f, 'a>(&'f mut dyn FnMut(&str, &'a RawValue) -> bool);

impl<'a> Visitor<'a> for Walk<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> std::result::Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            if !self.0("", item) {
                return Err(de::Error::custom("an item was refused"));
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> std::result::Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry::<String, _>()? {
            if !self.0(&key, value) {
                return Err(de::Error::custom("a member was refused"));
            }
        }
        Ok(())
    }
}

/// The grammar of JSON allows half a surrogate pair, and numbers that no double holds.
fn unreadable(name: Name, error: &serde_json::Error) -> ApiError {
    ApiError::invalid(&name(), format!("is not valid JSON: {error}"))
}

fn kind_of(text: &str) -> Kind {
    match text.as_bytes().first() {
        Some(b'n') => Kind::Null,
        Some(b't' | b'f') => Kind::Switch,
        Some(b'"') => Kind::Text,
        Some(b'[') => Kind::List,
        Some(b'{') => Kind::Object,
        _ => Kind::Number,
    }
}

/// How deep and how large a JSON text is.
pub(super) struct Extent {
    pub depth: usize,
    /// At most.
    pub values: usize,
}

pub(super) fn extent(json: &str) -> Extent {
    let mut extent = Extent { depth: 0, values: 1 };
    let mut depth = 0usize;
    let mut in_string = false;
    let mut escaped = false;
    for byte in json.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' => {
                depth += 1;
                extent.depth = extent.depth.max(depth);
                extent.values += 1;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => extent.values += 1,
            _ => {}
        }
    }
    extent
}
