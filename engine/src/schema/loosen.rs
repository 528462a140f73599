//! A schema that llguidance can compile, and that allows what the client's allows.
//!
//! It is stricter only in what nobody asks a model for, such as a leap second.

use serde_json::{Value, json};

use super::{COMBINATIONS, Members, Schema, also, pattern};

/// What may stand between two tokens of JSON. Without a bound, a model can write whitespace for ever.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";

/// llguidance holds bounds as doubles, which skip whole numbers from about here on.
const WIDEST_BOUND: f64 = 1e16;
/// A bound that is nearer to 0 takes an automaton with a state for each of its many digits.
const FINEST_BOUND: f64 = 1e-15;
/// A larger `maxLength` or `maxItems` is there to mean "any", and counting up to it would slow every mask.
const LARGEST_COUNT: u64 = 10_000;
/// Many maps can refer to one long list of keys, and each gets a copy. Beyond this, keys are left to the check.
const NAME_BYTES: usize = 256 << 10;

const STRUCTURE: [&str; 11] =
    ["$ref", "allOf", "anyOf", "oneOf", "type", "const", "enum", "properties", "required", "prefixItems", "items"];
const BOUNDS: [[&str; 2]; 2] = [["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]];
const UUID: &str = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$";

/// How much of a schema a grammar keeps. Where one cannot be compiled, the next is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    /// All that a grammar can express.
    Full,
    /// Types, properties and listed values.
    Structure,
    /// The same, without intersections, which cannot be worked out for schemas that hold themselves.
    Outline,
    /// The type of the whole.
    Type,
}

impl Detail {
    pub const LOOSER: [Self; 3] = [Self::Structure, Self::Outline, Self::Type];
}

impl Schema {
    /// What llguidance is to enforce of it.
    pub fn loosened(&self, detail: Detail) -> Value {
        let mut document = if detail == Detail::Type {
            self.root.get("type").map_or_else(|| json!({}), |types| json!({"type": types}))
        } else {
            let mut loose = self.clone();
            let mut room = NAME_BYTES;
            loose.change_each(|members| {
                if detail == Detail::Full && room > 0 {
                    room = room.saturating_sub(express_names(self, members));
                }
                loosen(members, detail);
            });
            loose.into_document()
        };
        document["x-guidance"] = json!({"whitespace_pattern": WHITESPACE, "coerce_one_of": true, "lenient": true});
        document
    }
}

fn loosen(members: &mut Members, detail: Detail) {
    let is_combined = |members: &Members| COMBINATIONS.iter().chain(&["$ref"]).any(|&name| members.contains_key(name));
    if let Some(rest) = members.shift_remove("unevaluatedProperties").filter(|_| !is_combined(members)) {
        let is_conditional = members.contains_key("if") || members.contains_key("dependentSchemas");
        members.entry("additionalProperties").or_insert(if is_conditional { true.into() } else { rest });
    }
    if detail == Detail::Full {
        express_text(members);
        express_bounds(members);
    }
    let keeps_patterns = members.get("patternProperties").and_then(Value::as_object).is_none_or(|schemas| {
        detail == Detail::Full && schemas.keys().all(|names| pattern::enforceable(names) == [names.as_str()])
    });
    members.retain(|keyword, value| match keyword.as_str() {
        keyword if STRUCTURE.contains(&keyword) => true,
        // Without the patterns, the names that they allow would count as additional.
        "patternProperties" | "additionalProperties" => keeps_patterns,
        _ => detail == Detail::Full && is_enforceable(keyword, value),
    });
    if detail == Detail::Outline {
        keep_one_operand(members);
    }
}

fn is_enforceable(keyword: &str, value: &Value) -> bool {
    match keyword {
        keyword if BOUNDS.as_flattened().contains(&keyword) => true,
        "maxLength" | "maxItems" | "maxProperties" => value.as_u64().is_some_and(|most| most <= LARGEST_COUNT),
        // The automaton has a state for each remainder.
        "multipleOf" => value.as_f64().is_some_and(|step| step <= 1e4 && (step * 1e4).fract() == 0.0),
        "minLength" | "minItems" | "minProperties" | "pattern" | "format" => true,
        _ => false,
    }
}

/// Moves each bound that is too wide or too fine outwards, to one that an automaton can hold.
fn express_bounds(members: &mut Members) {
    for ([inclusive, exclusive], inwards) in BOUNDS.into_iter().zip([1.0, -1.0]) {
        for keyword in [inclusive, exclusive] {
            let Some(bound) = members.get(keyword).and_then(Value::as_f64) else { continue };
            if bound == 0.0 || (FINEST_BOUND..=WIDEST_BOUND).contains(&bound.abs()) {
                continue;
            }
            members.shift_remove(keyword);
            let excludes_zero = bound * inwards > 0.0;
            let looser = match (bound.abs() > 1.0, excludes_zero) {
                (true, true) => json!({inclusive: WIDEST_BOUND * inwards}),
                (true, false) => continue,
                (false, true) => json!({exclusive: 0}),
                (false, false) => json!({inclusive: -FINEST_BOUND * inwards}),
            };
            also(members, looser);
        }
    }
}

/// Writes a string's `pattern`, and what llguidance lacks of its `format`, as patterns that an automaton can match.
fn express_text(members: &mut Members) {
    let given = members.shift_remove("pattern");
    let mut patterns = given.as_ref().and_then(Value::as_str).map_or(Vec::new(), pattern::enforceable);
    let format = members.get("format").and_then(Value::as_str).unwrap_or_default();
    match (format, format.strip_prefix("uuid")) {
        // It allows a 60th second in any minute.
        ("date-time", _) => patterns.push("^.{17}[0-5]".into()),
        ("time", _) => patterns.push("^.{6}[0-5]".into()),
        (_, Some(version)) if !version.is_empty() => {
            patterns.push(format!("^.{{14}}{version}.{{4}}[89ab]"));
            members.insert("format".into(), "uuid".into());
        }
        _ => {}
    }
    members.extend(patterns.pop().map(|pattern| ("pattern".into(), pattern.into())));
    for pattern in patterns {
        also(members, json!({"pattern": pattern}));
    }
}

/// Writes the `propertyNames` of a map as a pattern for its keys, and gives the bytes that it has read for that.
fn express_names(whole: &Schema, members: &mut Members) -> usize {
    // A pattern would also bind the values of named properties.
    let has_named = members.get("properties").and_then(Value::as_object).is_some_and(|named| !named.is_empty());
    let is_map = !has_named && !members.contains_key("patternProperties");
    let Some(names) = members.get("propertyNames").filter(|_| is_map) else { return 0 };
    let names = super::referred(names).map_or(names, |number| &whole.definitions[number]);
    let bytes = names.to_string().len();
    if let Some(keys) = keys(names) {
        let values = members.insert("additionalProperties".into(), false.into()).unwrap_or(true.into());
        members.insert("patternProperties".into(), keys.into_iter().map(|keys| (keys, values.clone())).collect());
    }
    bytes
}

/// A pattern for the keys that fit a schema, or no pattern if no key does. Nothing if any key may.
fn keys(names: &Value) -> Option<Vec<String>> {
    let listed = names["enum"].as_array().map(Vec::as_slice).or(names.get("const").map(std::slice::from_ref));
    if let Some(listed) = listed {
        let mut texts = listed.iter().filter_map(Value::as_str).peekable();
        return Some(if texts.peek().is_some() { vec![pattern::one_of(texts)] } else { Vec::new() });
    }
    let [fewest, most] = ["minLength", "maxLength"].map(|keyword| names.get(keyword).map(Value::to_string));
    let keys = match names["pattern"].as_str() {
        Some(given) => pattern::enforceable(given).pop()?,
        None if names["format"].as_str().is_some_and(|format| format.starts_with("uuid")) => UUID.into(),
        None if fewest.is_none() && most.is_none() => return None,
        None => format!("^(?s:.){{{},{}}}$", fewest.unwrap_or("0".into()), most.unwrap_or_default()),
    };
    Some(vec![keys])
}

/// Of all that a value must fit at once, keeps what says the most.
fn keep_one_operand(members: &mut Members) {
    let operands = ["$ref", "allOf", "anyOf", "oneOf"];
    if members.contains_key("properties") || members.contains_key("items") {
        members.retain(|keyword, _| !operands.contains(&keyword.as_str()));
    } else if let Some(kept) = operands.into_iter().find(|&keyword| members.contains_key(keyword)) {
        members.retain(|keyword, _| keyword == kept);
    }
    if let Some(Value::Array(all)) = members.get_mut("allOf") {
        all.truncate(1);
    }
}
