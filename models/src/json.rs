//! The small text files of a model folder, read as people really save them, and typed access to their JSON.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{At, bail};
use crate::{Error, Result};

/// Several times the largest tokenizer or index in use.
const MAX_TEXT_BYTES: u64 = 256 << 20;

pub(crate) type Object = Map<String, Value>;

/// Reads a text file in UTF-8 or, by its byte order mark, UTF-16. The mark is dropped and CRLF becomes LF.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).at(path)?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::at(
            path,
            format_args!("is larger than {} MiB; is it the right file?", MAX_TEXT_BYTES >> 20),
        ));
    }
    refuse_lfs_pointer(path, &bytes)?;
    let text = decode(bytes).ok_or_else(|| Error::at(path, "is not text in UTF-8; save or download it again"))?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

/// Parses a JSON file that [`read_text`] can read. An error names the file, and the line where there is one.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    let parsed = serde_json::from_str(&text).or_else(|_| serde_json::from_str(&quote_non_finite(&text)));
    parsed.map_err(|error| Error::at(path, format_args!("is not valid JSON: {error}; repair it or download it again")))
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As strings they do harm only where a number is needed.
fn quote_non_finite(mut text: &str) -> String {
    let (mut quoted, mut in_string, mut escaped) = (String::with_capacity(text.len()), false, false);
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

/// Opens a regular file. Opening a pipe would wait for ever.
pub(crate) fn open(path: &Path) -> Result<File> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => File::open(path).at(path),
        Ok(_) => Err(Error::at(path, "is not a regular file")),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::at(path, error)),
        Err(_) if path.is_symlink() => Err(Error::at(path, "is a link whose target is missing; copy with `cp -L`")),
        Err(_) => Err(Error::at(path, "is missing; check the folder, or download the model again")),
    }
}

/// Fails if `start`, the first bytes of a file, are what Git leaves in place of a file that it did not fetch.
pub(crate) fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::at(path, "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"));
    }
    Ok(())
}

fn decode(mut bytes: Vec<u8>) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
    };
    match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, ..] => String::from_utf8(bytes.split_off(3)).ok(),
        _ => String::from_utf8(bytes).ok(),
    }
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
