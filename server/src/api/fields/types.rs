//! The types that a field can have.

use serde_json::{Map, Value};

use super::{Json, Kind};
use crate::api::Result;

/// Gives a value's full name. It is only worked out when it is needed, as a list may have a million items.
pub type Name<'a> = &'a dyn Fn() -> String;

/// A type that a field can have.
pub trait FromJson<'a>: Sized {
    /// Converts `json`, or says what it should have been.
    fn from_json(json: Json<'a>, name: Name) -> Result<Self>;
}

impl<'a> FromJson<'a> for Json<'a> {
    fn from_json(json: Json<'a>, _: Name) -> Result<Self> {
        Ok(json)
    }
}

impl FromJson<'_> for Value {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        json.tree(name)
    }
}

impl FromJson<'_> for String {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        if let Some(Value::String(text)) = json.scalar(name)? { Ok(text) } else { Err(json.mistyped(name, "a string")) }
    }
}

/// The text of a message. To refuse half a character in it would refuse every later turn too.
#[derive(Default)]
pub struct Prose(pub String);

impl FromJson<'_> for Prose {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        json.prose(name).map(Self)
    }
}

impl FromJson<'_> for Map<String, Value> {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        match json.tree(name)? {
            Value::Object(members) => Ok(members),
            // PHP writes an empty object as a list.
            _ if json.kind() == Kind::List && json.is_blank() => Ok(Map::new()),
            _ => Err(json.mistyped(name, "an object")),
        }
    }
}

impl<'a, T: FromJson<'a>> FromJson<'a> for Vec<T> {
    fn from_json(json: Json<'a>, name: Name) -> Result<Self> {
        let mut items = Vec::new();
        json.each_item(name, |item| {
            // A token id takes about as much memory as its text.
            if size_of::<T>() > size_of::<usize>() {
                json.count(1, name)?;
            }
            let item = T::from_json(item, &|| format!("{}[{}]", name(), items.len()))?;
            items.push(item);
            Ok(())
        })?;
        Ok(items)
    }
}

impl FromJson<'_> for bool {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        let on = match json.scalar(name)? {
            Some(Value::Bool(on)) => Some(on),
            Some(Value::String(text)) => text.to_lowercase().parse().ok(),
            Some(Value::Number(number)) => number.as_u64().filter(|number| *number <= 1).map(|number| number == 1),
            _ => None,
        };
        on.ok_or_else(|| json.mistyped(name, "true or false"))
    }
}

/// The digits of a number, which may be quoted.
fn digits(json: Json<'_>) -> &str {
    json.text().trim_matches('"').trim()
}

impl FromJson<'_> for f32 {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        let number = digits(json).parse::<f64>().ok().filter(|number| number.is_finite());
        number.map(|number| number as f32).ok_or_else(|| json.mistyped(name, "a number"))
    }
}

fn integer<T: TryFrom<i128>>(json: Json, name: Name, expected: &str) -> Result<T> {
    let whole = || digits(json).parse::<f64>().ok().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    let number = digits(json).parse::<i128>().ok().or_else(whole);
    number.and_then(|number| number.try_into().ok()).ok_or_else(|| json.mistyped(name, expected))
}

impl FromJson<'_> for i64 {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        integer(json, name, "a signed 64-bit integer")
    }
}

impl FromJson<'_> for usize {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        integer(json, name, "a whole number from 0")
    }
}

impl FromJson<'_> for jumar::TokenId {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        integer(json, name, "a token id")
    }
}

/// A count for which -1 means no limit.
#[derive(Clone, Copy, Debug)]
pub struct CountOrAll(pub Option<usize>);

impl FromJson<'_> for CountOrAll {
    fn from_json(json: Json, name: Name) -> Result<Self> {
        const EXPECTED: &str = "a whole number from 0, or -1";
        match integer::<i128>(json, name, EXPECTED)? {
            -1 => Ok(Self(None)),
            _ => integer(json, name, EXPECTED).map(Some).map(Self),
        }
    }
}
