//! The JSON types that a function's parameters may have, for calls whose values are written without one.

use std::collections::HashMap;

use serde_json::Value;

use super::{Schema, referred};

/// A chain of references that is longer than this says nothing of the type.
const MAX_DEPTH: usize = 64;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Types {
    const NAMES: [&str; 7] = ["string", "integer", "fraction", "boolean", "null", "array", "object"];
    const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const ANY: Self = Self((1 << Self::NAMES.len()) - 1);

    /// The type of a JSON text.
    pub fn of_text(json: &str) -> Self {
        Self::named(match json.as_bytes().first() {
            Some(b'"') => "string",
            Some(b't' | b'f') => "boolean",
            Some(b'n') => "null",
            Some(b'[') => "array",
            Some(b'{') => "object",
            _ if json.contains(['.', 'e', 'E']) => "fraction",
            _ => "integer",
        })
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.and(other) != Self::NONE
    }

    fn named(name: &str) -> Self {
        if name == "number" {
            return Self::named("integer").or(Self::named("fraction"));
        }
        Self::NAMES.iter().position(|&known| known == name).map_or(Self::NONE, |bit| Self(1 << bit))
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The parameters of one function.
#[derive(Debug, Default)]
pub(crate) struct Parameters {
    declared: HashMap<String, Types>,
    /// The types of any other, if the schema gives them.
    others: Option<Types>,
}

impl Parameters {
    pub fn new(schema: &Schema) -> Self {
        let mut finder = Finder { schema, known: vec![None; schema.definitions.len()] };
        let mut parameters = Self::default();
        for part in schema.in_place(&schema.root) {
            for (name, described) in part["properties"].as_object().into_iter().flatten() {
                let types = finder.types(described, 0);
                let known = parameters.declared.entry(name.clone()).or_insert(types);
                // A part that only demands or restricts the parameter does not widen it.
                *known = if types == Types::ANY || *known == Types::ANY { known.and(types) } else { known.or(types) };
            }
            let patterned = part["patternProperties"].as_object().into_iter().flat_map(|schemas| schemas.values());
            for described in patterned.chain(part.get("additionalProperties").filter(|rest| *rest != false)) {
                parameters.others = Some(finder.types(described, 0).or(parameters.others.unwrap_or(Types::NONE)));
            }
        }
        parameters
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.declared.keys().map(|name| size_of::<(String, Types)>() + name.len()).sum::<usize>()
    }

    pub fn declares(&self, name: &str) -> bool {
        self.declared.contains_key(name)
    }

    /// Whether it may well take parameters that it does not name.
    pub fn is_open(&self) -> bool {
        self.declared.is_empty() || self.others.is_some()
    }

    /// What nothing is known of is a string.
    pub fn types(&self, name: &str) -> Types {
        self.declared.get(name).copied().or(self.others).unwrap_or(Types::STRING)
    }
}

struct Finder<'a> {
    schema: &'a Schema,
    /// The types of each definition that has been met.
    known: Vec<Option<Types>>,
}

impl Finder<'_> {
    fn types(&mut self, schema: &Value, depth: usize) -> Types {
        if depth > MAX_DEPTH {
            return Types::ANY;
        }
        let of_value = |value: &Value| Types::of_text(&value.to_string());
        let mut demands: Vec<Option<Types>> = vec![
            union(&schema["type"], |name| name.as_str().map_or(Types::NONE, Types::named)),
            union(&schema["enum"], of_value),
            schema.get("const").map(of_value),
            union(&schema["anyOf"], |case| self.types(case, depth + 1)),
            union(&schema["oneOf"], |case| self.types(case, depth + 1)),
            referred(schema).map(|number| self.definition(number, depth + 1)),
        ];
        demands.extend(schema["allOf"].as_array().into_iter().flatten().map(|part| Some(self.types(part, depth + 1))));
        demands.into_iter().flatten().fold(Types::ANY, Types::and)
    }

    fn definition(&mut self, number: usize, depth: usize) -> Types {
        if let Some(types) = self.known[number] {
            return types;
        }
        // A definition that leads back to itself adds nothing that way.
        self.known[number] = Some(Types::NONE);
        let types = self.types(&self.schema.definitions[number], depth);
        *self.known[number].insert(types)
    }
}

/// The types that any item of a list has, if it is a list.
fn union(list: &Value, types: impl FnMut(&Value) -> Types) -> Option<Types> {
    Some(list.as_array()?.iter().map(types).fold(Types::NONE, Types::or))
}
