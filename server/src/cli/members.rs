//! Reads the members of a flag's JSON. Launch lines write `true`, `"True"` and `1` alike, so each is read as text.

use serde_json::Value;

use super::values;

/// A string without its quotes, or any other value as JSON.
pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned())
}

/// A [`values::boolean`].
pub fn boolean(value: &Value) -> Result<bool, String> {
    values::boolean(&text(value)).ok_or_else(|| format!("expected true or false, not {value}"))
}

/// A [`values::count`].
pub fn count(value: &Value) -> Result<usize, String> {
    values::count(&text(value)).map_err(|_| format!("expected a whole number above 0, not {value}"))
}
