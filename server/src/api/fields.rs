//! Takes typed fields out of a JSON body, and names the one that is wrong.
//!
//! A null is an absent field. As in vLLM, `5.0` and `"5"` pass for 5, and `"true"` and `1` for true.

use hyper::StatusCode;
use serde_json::{Map, Value};

use super::error::excerpt;
use super::{ApiError, Result};

/// The members of an object that have not been taken yet.
#[derive(Debug)]
pub struct Fields {
    members: Map<String, Value>,
    /// The object's place in the body, as in `messages[2]`; empty for the body itself.
    path: String,
}

impl Fields {
    /// Reads a body.
    pub fn parse(body: &[u8], max_depth: usize) -> Result<Self> {
        let refuse = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        if nests_deeper(body, max_depth) {
            return Err(refuse(format!("the JSON nests deeper than the limit of {max_depth} (--max-json-depth)")));
        }
        match serde_json::from_slice(body) {
            Ok(Value::Object(members)) => Ok(Self { members, path: String::new() }),
            Ok(_) => Err(refuse("the body must be a JSON object".to_owned())),
            Err(_) if str::from_utf8(body).is_err() => Err(refuse("the body must be encoded as UTF-8".to_owned())),
            Err(error) => Err(refuse(format!("the body is not valid JSON: {error}"))),
        }
    }

    /// The full name of a member.
    pub fn name(&self, member: &str) -> String {
        if self.path.is_empty() { member.to_owned() } else { format!("{}.{member}", self.path) }
    }

    /// A refusal that names a member.
    pub fn invalid(&self, member: &str, complaint: impl std::fmt::Display) -> ApiError {
        ApiError::invalid(&self.name(member), complaint)
    }

    /// A member, left in place.
    pub fn peek(&self, member: &str) -> Option<&Value> {
        self.members.get(member).filter(|value| !value.is_null())
    }

    /// A member, if it is there.
    pub fn take<T: FromJson>(&mut self, member: &str) -> Result<Option<T>> {
        let value = self.members.swap_remove(member).filter(|value| !value.is_null());
        value.map(|value| T::from_json(value, &|| self.name(member))).transpose()
    }

    /// A member, or its type's zero: false, 0 or nothing.
    pub fn take_or_default<T: FromJson + Default>(&mut self, member: &str) -> Result<T> {
        self.take(member).map(Option::unwrap_or_default)
    }

    /// A member that must be there.
    pub fn require<T: FromJson>(&mut self, member: &str) -> Result<T> {
        self.take(member)?.ok_or_else(|| self.invalid(member, "is required"))
    }
}

fn nests_deeper(json: &[u8], most: usize) -> bool {
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    json.iter().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > most
    })
}

/// Gives a value's full name. It is only worked out when it is needed, as a list may have a million items.
pub type Name<'a> = &'a dyn Fn() -> String;

/// A type that a field can have.
pub trait FromJson: Sized {
    /// Converts `value`, or says what it should have been.
    fn from_json(value: Value, name: Name) -> Result<Self>;
}

/// The refusal of a value of the wrong type.
pub fn mistyped(value: &Value, name: Name, expected: &str) -> ApiError {
    let found = match value {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) => format!("{:?}", excerpt(text)),
        scalar => scalar.to_string(),
    };
    ApiError::invalid(&name(), format!("must be {expected}, not {found}"))
}

impl FromJson for Value {
    fn from_json(value: Value, _: Name) -> Result<Self> {
        Ok(value)
    }
}

impl FromJson for String {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        if let Value::String(text) = value { Ok(text) } else { Err(mistyped(&value, name, "a string")) }
    }
}

impl FromJson for Map<String, Value> {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        if let Value::Object(members) = value { Ok(members) } else { Err(mistyped(&value, name, "an object")) }
    }
}

impl FromJson for Fields {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        Ok(Self { members: Map::from_json(value, name)?, path: name() })
    }
}

impl<T: FromJson> FromJson for Vec<T> {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        let Value::Array(items) = value else { return Err(mistyped(&value, name, "a list")) };
        items.into_iter().enumerate().map(|(at, item)| T::from_json(item, &|| format!("{}[{at}]", name()))).collect()
    }
}

impl FromJson for bool {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        match &value {
            Value::Bool(on) => Some(*on),
            Value::String(text) => text.to_lowercase().parse().ok(),
            number => number.as_u64().filter(|number| *number <= 1).map(|number| number == 1),
        }
        .ok_or_else(|| mistyped(&value, name, "true or false"))
    }
}

impl FromJson for f32 {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        number
            .filter(|number| number.is_finite())
            .map(|number| number as f32)
            .ok_or_else(|| mistyped(&value, name, "a number"))
    }
}

fn integer<T: TryFrom<i128>>(value: &Value, name: Name, expected: &str) -> Result<T> {
    let whole = |number: f64| (number.fract() == 0.0).then_some(number as i128);
    match value {
        Value::Number(number) => number.as_i128().or_else(|| whole(number.as_f64()?)),
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    }
    .and_then(|number| number.try_into().ok())
    .ok_or_else(|| mistyped(value, name, expected))
}

impl FromJson for i64 {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        integer(&value, name, "a signed 64-bit integer")
    }
}

impl FromJson for usize {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        integer(&value, name, "a whole number from 0")
    }
}

impl FromJson for jumar::TokenId {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        integer(&value, name, "a token id")
    }
}

/// A count for which -1 means no limit.
#[derive(Clone, Copy, Debug)]
pub struct CountOrAll(pub Option<usize>);

impl FromJson for CountOrAll {
    fn from_json(value: Value, name: Name) -> Result<Self> {
        const EXPECTED: &str = "a whole number from 0, or -1";
        match integer::<i128>(&value, name, EXPECTED)? {
            -1 => Ok(Self(None)),
            _ => integer(&value, name, EXPECTED).map(Some).map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(json: &str) -> Fields {
        Fields::parse(json.as_bytes(), 4).unwrap()
    }

    #[test]
    fn numbers_and_switches_are_read_as_pydantic_reads_them() {
        let mut body =
            fields("\u{feff}{\"a\": 5.0, \"b\": \"5\", \"c\": \"True\", \"d\": 0, \"e\": null, \"f\": 5.5}\r\n");
        assert_eq!((body.take("a"), body.take("b")), (Ok(Some(5usize)), Ok(Some(5usize))));
        assert_eq!(
            (body.take("c"), body.take("d"), body.take::<bool>("e")),
            (Ok(Some(true)), Ok(Some(false)), Ok(None))
        );
        assert!(body.take::<usize>("f").is_err());
    }

    #[test]
    fn a_wrong_value_is_named_by_its_whole_path() {
        let mut items: Vec<Fields> = fields(r#"{"a": [{}, {"b": [1, -2]}]}"#).require("a").unwrap();
        let error = items[1].take::<Vec<usize>>("b").unwrap_err();
        assert_eq!(error, ApiError::invalid("a[1].b[1]", "must be a whole number from 0, not -2"));
    }

    #[test]
    fn brackets_in_strings_do_not_count_as_depth() {
        assert!(!nests_deeper(br#"{"a": "[[\"[[\\", "b": [], "c": []}"#, 2));
        assert!(nests_deeper(br#"{"a": "\\", "b": [[]]}"#, 2));
    }
}
