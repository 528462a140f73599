//! The arguments of a forced call.
//!
//! JSON Schema allows any further member unless it is told otherwise, but the function behind a tool takes only those
//! that it declares.

use serde_json::{Value, json};

use super::{COMBINATIONS, Members, Schema, also};

/// The keywords with which a schema speaks of members that it does not name.
const FURTHER_MEMBERS: [&str; 4] =
    ["additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"];

impl Schema {
    /// The schema of an object that has no undeclared members, unless the schema asks for them.
    pub fn into_arguments(mut self) -> Self {
        let mut intersects = false;
        self.change_each(|members| intersects |= is_intersection(members));
        // Each side of an intersection, once closed, would forbid the members of the other.
        if !intersects {
            self.change_each(|members| {
                if names(members).next().is_some() {
                    close(members);
                }
            });
        }
        let declared = self.declared();
        let mut root = if let Value::Object(root) = self.root { root } else { Members::new() };
        let is_plain = !COMBINATIONS.iter().chain(&["$ref"]).any(|&keyword| root.contains_key(keyword));
        if is_plain {
            close(&mut root);
        } else if let Some(declared) = declared {
            also(&mut root, json!({"properties": declared, "additionalProperties": false}));
        }
        root.insert("type".into(), "object".into());
        Self { root: root.into(), definitions: self.definitions }
    }

    /// Every member that the whole may have, or none if it asks for further ones.
    fn declared(&self) -> Option<Members> {
        let parts: Vec<&Members> = self.in_place(&self.root).into_iter().filter_map(Value::as_object).collect();
        let asks_for_more =
            |part: &&Members| FURTHER_MEMBERS.iter().filter_map(|&keyword| part.get(keyword)).any(|more| more != false);
        if parts.iter().any(asks_for_more) {
            return None;
        }
        Some(parts.into_iter().flat_map(names).map(|name| (name.to_owned(), true.into())).collect())
    }
}

/// The members that a schema describes or demands.
fn names(members: &Members) -> impl Iterator<Item = &str> {
    let described = members.get("properties").and_then(Value::as_object).into_iter().flat_map(Members::keys);
    let demanded = members.get("required").and_then(Value::as_array).into_iter().flatten();
    described.map(String::as_str).chain(demanded.filter_map(Value::as_str))
}

fn is_intersection(members: &Members) -> bool {
    let own = usize::from(names(members).next().is_some());
    let all = members.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
    let others = ["$ref", "anyOf", "oneOf"].into_iter().filter(|&keyword| members.contains_key(keyword)).count();
    own + all + others > 1
}

fn close(members: &mut Members) {
    if FURTHER_MEMBERS.iter().any(|&keyword| members.contains_key(keyword)) {
        return;
    }
    let named: Vec<String> = names(members).map(str::to_owned).collect();
    if let Value::Object(properties) = members.entry("properties").or_insert(Members::new().into()) {
        for name in named {
            properties.entry(name).or_insert(true.into());
        }
    }
    members.insert("additionalProperties".into(), false.into());
}
