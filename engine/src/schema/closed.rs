//! The arguments of a forced call.
//!
//! JSON Schema allows any further member unless it is told otherwise, but the function behind a tool takes only those
//! that it declares. Where an object is described in several parts, it is closed as a whole, since each part would
//! otherwise forbid the members of the others.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Members, Schema, also, direct_parts, held, is_in_place, parts, referred};

/// The keywords with which a schema speaks of members that it does not name.
const FURTHER_MEMBERS: [&str; 4] =
    ["additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"];

impl Schema {
    /// The schema of an object that has no undeclared members, unless the schema asks for them.
    pub fn into_arguments(mut self) -> Self {
        let shared = self.definitions_in_intersections();
        let declared = declared(&self.in_place(&self.root));
        for (number, definition) in self.definitions.iter_mut().enumerate() {
            close_from(definition, shared.contains(&number));
        }
        close_from(&mut self.root, true);

        let is_plain = parts(&self.root).len() == 1 && referred(&self.root).is_none();
        let mut root = if let Value::Object(root) = self.root { root } else { Members::new() };
        if let Some(declared) = declared {
            close(&mut root, declared, is_plain);
        }
        root.insert("type".into(), "object".into());
        Self { root: root.into(), definitions: self.definitions }
    }

    /// The definitions that describe only a part of some object.
    fn definitions_in_intersections(&mut self) -> HashSet<usize> {
        let mut references = Vec::new();
        self.change_each(|members| {
            if is_intersection(members) {
                let own = members.get("$ref").into_iter();
                let inner = direct_parts(members).flat_map(parts).filter_map(|part| part.get("$ref"));
                references.extend(own.chain(inner).map(|reference| json!({"$ref": reference})));
            }
        });
        self.in_place(&json!({"allOf": references})).into_iter().filter_map(referred).collect()
    }
}

/// Closes the objects inside a schema, and the schema itself unless it `is_part` of a larger description.
fn close_from(schema: &mut Value, is_part: bool) {
    let intersects = schema.as_object().is_some_and(is_intersection);
    let described = if intersects { parts(schema) } else { vec![&*schema] };
    let is_known = !is_part && described.iter().all(|part| referred(part).is_none());
    // An object that names no member is a map.
    let declared = is_known.then(|| declared(&described)).flatten().filter(|names| !names.is_empty());
    let Value::Object(members) = schema else { return };
    for (keyword, value) in members.iter_mut() {
        for inner in held(keyword, value) {
            close_from(inner, (is_part || intersects) && is_in_place(keyword));
        }
    }
    if let Some(declared) = declared {
        close(members, declared, !intersects);
    }
}

/// Every member that the parts of one description name, or none if one of them asks for further members.
fn declared(parts: &[&Value]) -> Option<Members> {
    let mut further = parts.iter().flat_map(|part| FURTHER_MEMBERS.iter().filter_map(|&keyword| part.get(keyword)));
    if further.any(|more| more != false) {
        return None;
    }
    let names = parts.iter().filter_map(|part| part.as_object()).flat_map(names);
    Some(names.map(|name| (name.to_owned(), true.into())).collect())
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
    let others = members.keys().filter(|&keyword| keyword == "$ref" || keyword != "allOf" && is_in_place(keyword));
    own + all + others.count() > 1
}

/// Allows only the `declared` members. A schema that `is_plain` has no other parts.
fn close(members: &mut Members, declared: Members, is_plain: bool) {
    if !is_plain {
        return also(members, json!({"properties": declared, "additionalProperties": false}));
    }
    if let Value::Object(properties) = members.entry("properties").or_insert(Members::new().into()) {
        for (name, anything) in declared {
            properties.entry(name).or_insert(anything);
        }
    }
    members.insert("additionalProperties".into(), false.into());
}
