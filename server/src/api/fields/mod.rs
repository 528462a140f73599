//! Takes typed fields out of a JSON body, and names the one that is wrong.
//!
//! A member stays a slice of the body until it is taken, so one that no route reads costs no memory. A null is an
//! absent field. As in vLLM, `5.0` and `"5"` pass for 5, and `"true"` and `1` for true.

mod json;
mod names;
mod types;

pub use self::json::{Allowance, Json, Kind};
pub use self::types::{CountOrAll, FromJson, Name, Prose};
use super::{ApiError, Result};

/// The members of an object that some route reads.
pub struct Fields<'a> {
    members: Vec<(&'static str, Json<'a>)>,
    /// The object's place in the body, as in `messages[2]`; empty for the body itself.
    path: String,
}

impl<'a> Fields<'a> {
    /// Reads a body.
    pub fn parse(body: &'a [u8], max_depth: usize, allowance: &'a Allowance<'a>) -> Result<Self> {
        let text = str::from_utf8(body).map_err(|_| ApiError::bad_request("the body must be encoded as UTF-8"))?;
        let text = text.trim_start_matches('\u{feff}');
        if json::extent(text).depth > max_depth {
            let message = format!("the JSON nests deeper than the limit of {max_depth} (--max-json-depth)");
            return Err(ApiError::bad_request(message));
        }
        let json = Json::new(text, allowance)
            .map_err(|error| ApiError::bad_request(format!("the body is not valid JSON: {error}")))?;
        if json.kind() != Kind::Object {
            return Err(ApiError::bad_request("the body must be a JSON object"));
        }
        Self::from_json(json, &String::new)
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
    pub fn peek(&self, member: &str) -> Option<Json<'a>> {
        debug_assert!(names::known(member).is_some(), "{member} must be added to the names that are kept");
        self.members.iter().find(|(name, _)| *name == member).map(|&(_, json)| json)
    }

    /// What kind of value a member is, if it is there.
    pub fn kind(&self, member: &str) -> Option<Kind> {
        self.peek(member).map(Json::kind)
    }

    /// A member, if it is there.
    pub fn take<T: FromJson<'a>>(&self, member: &str) -> Result<Option<T>> {
        self.peek(member).map(|json| T::from_json(json, &|| self.name(member))).transpose()
    }

    /// A member, or its type's zero: false, 0 or nothing.
    pub fn take_or_default<T: FromJson<'a> + Default>(&self, member: &str) -> Result<T> {
        self.take(member).map(Option::unwrap_or_default)
    }

    /// A member that must be there.
    pub fn require<T: FromJson<'a>>(&self, member: &str) -> Result<T> {
        self.take(member)?.ok_or_else(|| self.invalid(member, "is required"))
    }
}

impl<'a> FromJson<'a> for Fields<'a> {
    fn from_json(json: Json<'a>, name: Name) -> Result<Self> {
        let mut members = Vec::new();
        json.each_member(name, |key, value| {
            if let Some(key) = names::known(key) {
                // Of two members with one name the last counts, as in Python.
                members.retain(|&(other, _)| other != key);
                members.extend((value.kind() != Kind::Null).then_some((key, value)));
            }
            Ok(())
        })?;
        json.count(members.len(), name)?;
        Ok(Self { members, path: name() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::api::Budget;

    fn with_fields<T>(json: &str, read: impl FnOnce(Fields) -> T) -> T {
        let hold = Budget::new(usize::MAX, usize::MAX).hold();
        read(Fields::parse(json.as_bytes(), 4, &Allowance::new(12, &hold)).unwrap())
    }

    #[test]
    fn numbers_and_switches_are_read_as_pydantic_reads_them() {
        let json = r#"{"n": 1, "\u006e": 5.0, "seed": "5", "echo": "True", "stream": 0, "stop": null, "top_k": 5.5}"#;
        with_fields(&format!("\u{feff} {json}\r\n"), |body| {
            assert_eq!([body.take("n"), body.take("seed")], [Ok(Some(5usize)), Ok(Some(5usize))]);
            assert_eq!(["echo", "stream", "stop"].map(|name| body.take(name)), [Some(true), Some(false), None].map(Ok));
            assert!(body.take::<usize>("top_k").is_err());
        });
    }

    #[test]
    fn a_wrong_value_is_named_by_its_whole_path() {
        with_fields(r#"{"tools": [{}, {"tokens": [1, -2]}]}"#, |body| {
            let error = body.require::<Vec<Fields>>("tools").unwrap()[1].take::<Vec<usize>>("tokens").unwrap_err();
            assert_eq!(error, ApiError::invalid("tools[1].tokens[1]", "must be a whole number from 0, not -2"));
        });
    }

    #[test]
    fn only_values_that_are_kept_one_by_one_count_towards_their_limit() {
        let many = Value::from(vec![1; 20]);
        with_fields(&format!(r#"{{"unknown": {many}, "tokens": {many}, "schema": {many}}}"#), |body| {
            assert_eq!(body.require::<Vec<jumar::TokenId>>("tokens").unwrap().len(), 20);
            assert!(format!("{:?}", body.require::<Value>("schema")).contains("--max-json-values"));
        });
    }

    #[test]
    fn brackets_in_strings_do_not_count_as_depth() {
        assert_eq!(json::extent(r#"{"a": "[[\"[[\\", "b": [], "c": []}"#).depth, 2);
        assert_eq!(json::extent(r#"{"a": "\\", "b": [[]]}"#).depth, 3);
    }
}
