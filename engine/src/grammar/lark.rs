//! Writes texts in the syntax of Lark grammars.

use serde_json::Value;

/// A string as Lark and JSON both quote it.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Lark for any of these texts.
pub(super) fn one_of(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    texts.into_iter().map(|text| literal(text.as_ref())).collect::<Vec<_>>().join(" | ")
}
