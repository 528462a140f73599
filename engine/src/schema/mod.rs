//! JSON schemas as clients write them.
//!
//! A schema is first [read](Schema::read) into one plain dialect, and three things are made from that: a looser
//! schema that a grammar can enforce, a check of the finished reply, and the types of a tool's parameters.

mod check;
mod closed;
mod loosen;
mod pattern;
mod read;
#[cfg(test)]
mod tests;
mod types;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::check::{Check, Checker};
pub(crate) use self::loosen::Detail;
pub(crate) use self::types::{Parameters, Types};

type Members = Map<String, Value>;

/// A schema of draft 2020-12 that has only keywords which constrain, each well formed. Every reference is
/// `#/$defs/N`, and leads to `definitions[N]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Schema {
    root: Value,
    definitions: Vec<Value>,
}

/// The stack for compiling a schema or a grammar of this many bytes, which follows its references by recursion. Only
/// the pages that are used are ever resident.
pub(crate) fn stack_for(bytes: usize) -> usize {
    (16 << 20) + 2048 * bytes
}

/// How a keyword holds further schemas.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    One,
    List,
    ByName,
}

const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

fn holds(keyword: &str) -> Option<Holds> {
    match keyword {
        "additionalProperties" | "unevaluatedProperties" | "propertyNames" => Some(Holds::One),
        "items" | "unevaluatedItems" | "contains" | "not" | "if" | "then" | "else" => Some(Holds::One),
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Some(Holds::List),
        "properties" | "patternProperties" | "dependentSchemas" => Some(Holds::ByName),
        _ => None,
    }
}

impl Schema {
    /// As one JSON document.
    fn into_document(self) -> Value {
        let mut members = match self.root {
            Value::Object(members) => members,
            truth => Members::from_iter([("allOf".into(), vec![truth].into())]),
        };
        if !self.definitions.is_empty() {
            let numbered = self.definitions.into_iter().enumerate();
            members.insert("$defs".into(), numbered.map(|(number, schema)| (number.to_string(), schema)).collect());
        }
        members.into()
    }

    /// Changes every schema inside it, the inner ones first.
    fn change_each(&mut self, mut change: impl FnMut(&mut Members)) {
        change_from(&mut self.root, &mut change);
        for definition in &mut self.definitions {
            change_from(definition, &mut change);
        }
    }

    /// `start`, and each schema that describes the same value, through references too, once.
    fn in_place<'a>(&'a self, start: &'a Value) -> Vec<&'a Value> {
        let mut followed = std::collections::HashSet::new();
        let mut found = parts(start);
        let mut next = 0;
        while let Some(&schema) = found.get(next) {
            next += 1;
            if let Some(number) = referred(schema).filter(|&number| followed.insert(number)) {
                found.extend(parts(&self.definitions[number]));
            }
        }
        found
    }
}

/// Whether a keyword's schemas describe the same value as the schema that it stands in.
fn is_in_place(keyword: &str) -> bool {
    COMBINATIONS.contains(&keyword) || matches!(keyword, "then" | "else" | "dependentSchemas")
}

/// A schema, and those inside it that describe the same value.
fn parts(schema: &Value) -> Vec<&Value> {
    let inner = schema.as_object().into_iter().flat_map(direct_parts).flat_map(parts);
    std::iter::once(schema).chain(inner).collect()
}

fn direct_parts(members: &Members) -> impl Iterator<Item = &Value> {
    members.iter().filter(|(keyword, _)| is_in_place(keyword)).flat_map(|(keyword, value)| {
        match (holds(keyword), value) {
            (Some(Holds::List), Value::Array(schemas)) => schemas.iter().collect(),
            (Some(Holds::ByName), Value::Object(schemas)) => schemas.values().collect(),
            _ => vec![value],
        }
    })
}

/// The schemas that a keyword holds in its value.
fn held<'a>(keyword: &str, value: &'a mut Value) -> Vec<&'a mut Value> {
    match (holds(keyword), value) {
        (Some(Holds::One), schema) => vec![schema],
        (Some(Holds::List), Value::Array(schemas)) => schemas.iter_mut().collect(),
        (Some(Holds::ByName), Value::Object(schemas)) => schemas.values_mut().collect(),
        _ => Vec::new(),
    }
}

fn change_from(schema: &mut Value, change: &mut impl FnMut(&mut Members)) {
    let Value::Object(members) = schema else { return };
    for (keyword, value) in members.iter_mut() {
        for inner in held(keyword, value) {
            change_from(inner, change);
        }
    }
    change(members);
}

/// Adds a schema that must hold as well.
fn also(members: &mut Members, schema: Value) {
    if let Value::Array(all) = members.entry("allOf").or_insert(Value::Array(Vec::new())) {
        all.push(schema);
    }
}

const DEFINITIONS: &str = "#/$defs/";

/// The number of the definition that a schema refers to.
fn referred(schema: &Value) -> Option<usize> {
    schema["$ref"].as_str()?.strip_prefix(DEFINITIONS)?.parse().ok()
}
