//! JSON files, and typed access to their members.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::bail;
use crate::{Error, Result, read_text};

pub(crate) type Object = Map<String, Value>;

/// Parses a JSON file that [`read_text`] can read. An error names the file, and the line where there is one.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    let parsed = serde_json::from_str(&text).or_else(|_| serde_json::from_str(&quote_non_finite(&text)));
    parsed.map_err(|error| Error::at(path, format_args!("is not valid JSON: {error}; repair it or download it again")))
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As strings they do harm only where a number is needed.
fn quote_non_finite(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let mut in_string = false;
    let mut escaped = false;
    while let Some(next) = text.chars().next() {
        match ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && text.starts_with(word)) {
            Some(word) => {
                quoted.extend(["\"", word, "\""]);
                text = &text[word.len()..];
            }
            None => {
                in_string ^= next == '"' && !escaped;
                escaped = next == '\\' && !escaped;
                quoted.push(next);
                text = &text[next.len_utf8()..];
            }
        }
    }
    quoted
}

/// Like [`read_json`], for a file that a folder need not have. A link that leads nowhere is still an error.
pub(crate) fn read_optional(path: &Path) -> Result<Option<Object>> {
    path.symlink_metadata().is_ok().then(|| read_json(path)).transpose()
}

/// The members of a JSON object. A null counts as absent, and an error names the key and its value.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a Object);

impl<'a> Fields<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// The member as `convert` understands it, which is described by `expected`.
    pub fn read<T>(self, key: &str, expected: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match convert(value) {
            Some(converted) => Ok(Some(converted)),
            None => bail!("`{key}` is {:.80}, but must be {expected}", value.to_string()),
        }
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn object(self, key: &str) -> Result<Option<Fields<'a>>> {
        self.read(key, "an object", |value| value.as_object().map(Fields))
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a positive number", |value| value.as_f64().filter(|&x| x > 0.0 && (x as f32).is_normal()))
    }

    pub fn size(self, key: &str, most: usize) -> Result<Option<usize>> {
        let expected = format!("a whole number from 1 to {most}");
        self.read(key, &expected, |value| whole(value).filter(|size| (1..=most).contains(size)))
    }

    pub fn required_size(self, key: &str, most: usize) -> Result<usize> {
        required(key, self.size(key, most)?)
    }

    /// A list of whole numbers; a lone number is a list of one.
    pub fn indices(self, key: &str) -> Result<Vec<usize>> {
        let list = self.read(key, "a whole number or a list of them", |value| match value {
            Value::Array(list) => list.iter().map(whole).collect(),
            lone => whole(lone).map(|index| vec![index]),
        })?;
        Ok(list.unwrap_or_default())
    }

    /// A list of strings; a lone string is a list of one.
    pub fn texts(self, key: &str) -> Result<Vec<&'a str>> {
        let list = self.read(key, "a list of strings", |value| match value {
            Value::Array(list) => list.iter().map(Value::as_str).collect(),
            lone => lone.as_str().map(|text| vec![text]),
        })?;
        Ok(list.unwrap_or_default())
    }
}

pub(crate) fn required<T>(key: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(format_args!("`{key}` is missing")))
}

/// Some writers save 4096 as 4096.0.
fn whole(value: &Value) -> Option<usize> {
    value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(x)).map(|x| x as usize)
}
