//! Reads the file of requests a line at a time, so that its size does not matter and a bad line fails alone.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Encoding, UTF_8};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::api::{ApiError, Endpoint};

const BOM: &[u8] = "\u{feff}".as_bytes();

/// One line that is not blank.
pub struct Line {
    /// Its place in the file, from 1.
    pub number: usize,
    /// The client's name for it, or null if that could not be read.
    pub custom_id: Value,
    /// What it asks for.
    pub request: Result<(Endpoint, String), ApiError>,
}

#[derive(Deserialize)]
struct Members<'a> {
    #[serde(default)]
    custom_id: Value,
    #[serde(default)]
    method: Value,
    #[serde(default)]
    url: Value,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

/// The lines of a file that are not blank, each with its number.
pub struct Lines {
    reader: Box<dyn BufRead + Send>,
    number: usize,
    /// The most bytes of a line. Of a longer one, only one more is kept.
    limit: usize,
}

impl Lines {
    /// Reads from where `file` stands.
    pub fn new(file: File, limit: usize) -> io::Result<Self> {
        let mut reader: Box<dyn BufRead + Send> = Box::new(BufReader::new(file));
        if let Some((encoding, _)) = Encoding::for_bom(reader.fill_buf()?).filter(|&(encoding, _)| encoding != UTF_8) {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes)?;
            reader = Box::new(Cursor::new(encoding.decode(&bytes).0.into_owned()));
        }
        Ok(Self { reader, number: 0, limit })
    }

    /// Reads the next line into `line`, with any system's line end. Says whether there was one.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(!line.is_empty());
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = end.unwrap_or(buffer.len());
            line.extend_from_slice(&buffer[..length.min(self.limit + 1 - line.len())]);
            let is_return = buffer.get(length) == Some(&b'\r');
            self.reader.consume(length + usize::from(end.is_some()));
            if is_return && self.reader.fill_buf()?.first() == Some(&b'\n') {
                self.reader.consume(1);
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

impl Iterator for Lines {
    type Item = io::Result<(usize, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let mut line = Vec::new();
            self.number += 1;
            match self.read_line(&mut line) {
                Ok(true) if content(&line).is_empty() && line.len() <= self.limit => {}
                Ok(true) => return Some(Ok((self.number, line))),
                Ok(false) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

/// A line without the space around it. Files that were joined have a byte order mark where each began.
fn content(line: &[u8]) -> &[u8] {
    line.strip_prefix(BOM).unwrap_or(line).trim_ascii()
}

/// Refuses a file whose first line shows that it is JSON in another layout, in which every line would fail.
pub fn check_layout(first: &[u8]) -> Result<(), &'static str> {
    match content(first) {
        [b'[', ..] => Err("it is one JSON list, and each request must be a line; convert it with `jq -c '.[]'`"),
        b"{" => Err("its requests span several lines, and each must be one; convert it with `jq -c .`"),
        _ => Ok(()),
    }
}

impl Line {
    /// Understands line `number`, which may have `limit` bytes.
    pub fn parse(number: usize, bytes: &[u8], limit: usize) -> Self {
        let failed = |custom_id, error| Self { number, custom_id, request: Err(error) };
        if bytes.len() > limit {
            let message = format!("it is larger than the limit of {limit} bytes (--max-body-bytes)");
            return failed(leading_id(bytes), ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let Ok(text) = str::from_utf8(content(bytes)) else {
            return failed(leading_id(bytes), ApiError::bad_request("it is not UTF-8 text; save the file as UTF-8"));
        };
        if !text.starts_with('{') {
            return failed(Value::Null, ApiError::bad_request("it is not a JSON object"));
        }
        match serde_json::from_str::<Members>(text) {
            Ok(members) => Self { number, request: members.request(), custom_id: members.custom_id },
            Err(error) => {
                let cause = error.to_string().replace(" at line 1 column", " at column");
                failed(leading_id(bytes), ApiError::bad_request(format!("it is not valid JSON: {cause}")))
            }
        }
    }
}

impl Members<'_> {
    fn request(&self) -> Result<(Endpoint, String), ApiError> {
        if !self.custom_id.is_string() && !self.custom_id.is_number() {
            return Err(ApiError::bad_request("custom_id must be a string"));
        }
        if !self.method.is_null() && !self.method.as_str().is_some_and(|method| method.eq_ignore_ascii_case("POST")) {
            return Err(ApiError::bad_request("method must be POST"));
        }
        // Lines run in no fixed order, so none may change what the others find.
        let is_taken = |endpoint: &Endpoint| !matches!(endpoint, Endpoint::LoadAdapter | Endpoint::UnloadAdapter);
        let endpoint = self.url.as_str().and_then(Endpoint::at).filter(is_taken).ok_or_else(|| {
            let taken = Endpoint::PATHS.iter().filter(|(_, endpoint)| is_taken(endpoint));
            ApiError::bad_request(format!(
                "url must be one of {}",
                Vec::from_iter(taken.map(|&(path, _)| path)).join(", ")
            ))
        })?;
        Ok((endpoint, self.body.ok_or_else(|| ApiError::bad_request("body is required"))?.get().to_owned()))
    }
}

/// The `custom_id` of a line that cannot be read as a whole, if the line opens with that, as most do.
fn leading_id(line: &[u8]) -> Value {
    let pieces = [&b"{"[..], b"\"custom_id\"", b":"];
    let rest = pieces.into_iter().try_fold(content(line), |rest, piece| rest.trim_ascii_start().strip_prefix(piece));
    let id = rest.and_then(|rest| String::deserialize(&mut serde_json::Deserializer::from_slice(rest)).ok());
    id.into()
}
