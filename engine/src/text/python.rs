//! A Jinja environment that behaves as the one in transformers does.

use std::ffi::CString;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

/// A template can build a value that is deeper than the stack, or that holds itself.
const MAX_DEPTH: usize = 256;

/// `fuel` bounds the instructions of one rendering, and `max_bytes` the result of one `tojson`.
pub(super) fn environment(fuel: u64, max_bytes: usize) -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_fuel(Some(fuel));
    environment.set_debug(false);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", move |value: &Value, options: Kwargs| to_json(value, &options, max_bytes));
    environment.add_filter("string", |value: Value| to_text(&value));
    environment.set_formatter(|output, _, value| Ok(output.write_str(to_text(value).as_str().unwrap_or_default())?));
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::Seq | ValueKind::String | ValueKind::Map)
    });
    environment
}

/// Turns `{% generation %}` blocks, which only mark text for training, into blocks that always render.
pub(super) fn without_generation_blocks(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        plain += "{%";
        match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => plain += &piece.replacen("generation", "if true", 1),
            Some("endgeneration") => plain += &piece.replacen("endgeneration", "endif", 1),
            _ => plain += piece,
        }
    }
    plain
}

pub(super) fn from_json(value: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::from(()),
        Json::Bool(truth) => Value::from(*truth),
        Json::Number(number) => number
            .as_i64()
            .map(Value::from)
            .or(number.as_u64().map(Value::from))
            .unwrap_or_else(|| number.as_f64().into()),
        Json::String(text) => Value::from(text),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(members) => Value::from_pairs(members.iter().map(|(name, value)| (name, from_json(value)))),
    }
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python's `str`.
fn to_text(value: &Value) -> Value {
    match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).map(float_repr).ok().into(),
        _ => value.to_string().into(),
    }
}

/// Python's `json.dumps`, with non-ASCII text kept by default.
fn to_json(value: &Value, options: &Kwargs, max_bytes: usize) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let ascii = flag("ensure_ascii")?;
    let sorted = flag("sort_keys")?;
    options.assert_all_used()?;
    let mut writer = JsonWriter { text: String::new(), indent, comma, colon, ascii, sorted, max_bytes };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct JsonWriter {
    text: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
    sorted: bool,
    max_bytes: usize,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len().saturating_add(self.indent.unwrap_or(0)) > self.max_bytes {
            return Err(failure("a value is too deep or too large for `tojson`"));
        }
        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.text += &float_repr(f64::try_from(value.clone())?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            kind => return Err(failure(format!("`tojson` cannot write a value that is {kind}"))),
        }
        Ok(())
    }

    fn container(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut entries: Vec<Value> = container.try_iter()?.take(self.max_bytes).collect();
        if is_map && self.sorted {
            entries.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, entry) in entries.iter().enumerate() {
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&entry.to_string());
                self.text += &self.colon;
                self.value(&container.get_item(entry)?, depth + 1)?;
            } else {
                self.value(entry, depth + 1)?;
            }
        }
        if !entries.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if !self.ascii || letter < '\x7f' {
                self.text.push(letter);
                continue;
            }
            for unit in letter.encode_utf16(&mut [0; 2]) {
                write!(self.text, "\\u{unit:04x}").expect("a string takes any text");
            }
        }
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// The local time, as C and Python format it.
fn strftime_now(format: &str) -> Result<String, Error> {
    let format = CString::new(format).map_err(|_| failure("a time format holds a NUL"))?;
    let mut text = [0u8; 512];
    // SAFETY: all zeros is a valid `tm`; every pointer is to a live local; `format` ends with a NUL; and `strftime`
    // writes no more than the length that it is given.
    let length = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut time);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &time)
    };
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}
