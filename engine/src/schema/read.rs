//! Reads a schema of any draft, or in the dialect of OpenAPI or of another language's JSON writer.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{DEFINITIONS, Holds, Members, Schema, also, holds, pattern};

/// The formats that are enforced. Any other is only a remark.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Compiling follows references by recursion, at kilobytes of stack for each. The largest public schemas have hundreds.
const MAX_DEFINITIONS: usize = 4096;

impl Schema {
    /// Reads a schema, and gives its first fault with it. A keyword that is at fault is left out.
    pub fn read(document: &Value) -> (Self, Option<String>) {
        let mut reader =
            Reader { document, named: Vec::new(), targets: Vec::new(), numbers: HashMap::new(), fault: None };
        reader.find_names(document, document);
        reader.named.sort_by_key(|named| named.name);
        let root = reader.schema(document, document);
        // References are followed from a list, as a long chain of them would overflow the stack.
        let mut definitions = Vec::new();
        while let Some(&Place { schema, resource }) = reader.targets.get(definitions.len()) {
            definitions.push(reader.schema(schema, resource));
        }
        (Self { root, definitions }, reader.fault)
    }
}

/// A schema in the document, and the one that its own references start from.
#[derive(Clone, Copy)]
struct Place<'a> {
    schema: &'a Value,
    resource: &'a Value,
}

/// A schema with an `$id` or an anchor.
struct Named<'a> {
    name: &'a str,
    place: Place<'a>,
}

struct Reader<'a> {
    document: &'a Value,
    /// Sorted by name.
    named: Vec<Named<'a>>,
    /// What the references lead to, by their numbers.
    targets: Vec<Place<'a>>,
    numbers: HashMap<*const Value, usize>,
    fault: Option<String>,
}

impl<'a> Reader<'a> {
    fn find_names(&mut self, schema: &'a Value, resource: &'a Value) {
        let resource = own_resource(schema).unwrap_or(resource);
        for keyword in ["$id", "$anchor", "$dynamicAnchor"] {
            if let Some(name) = schema[keyword].as_str() {
                self.named.push(Named { name: name.trim_matches('#'), place: Place { schema, resource } });
            }
        }
        let members = schema.as_object().into_iter().flat_map(Members::values);
        for inner in members.chain(schema.as_array().into_iter().flatten()) {
            self.find_names(inner, resource);
        }
    }

    fn schema(&mut self, given: &'a Value, resource: &'a Value) -> Value {
        let members = match given {
            Value::Object(members) => members,
            Value::Bool(_) => return given.clone(),
            _ if is_empty(given) => return true.into(),
            _ => {
                self.fault.get_or_insert_with(|| "a schema must be an object, true or false".into());
                return true.into();
            }
        };
        let resource = own_resource(given).unwrap_or(resource);
        let mut plain = Members::new();
        for (keyword, value) in members.iter().filter(|(keyword, value)| !value.is_null() || *keyword == "const") {
            if let Err(problem) = self.keyword(keyword, value, Place { schema: given, resource }, &mut plain) {
                self.fault.get_or_insert_with(|| format!("`{keyword}` {problem}"));
            }
        }
        if given["nullable"] == true { json!({"anyOf": [plain, {"type": "null"}]}) } else { plain.into() }
    }

    /// Writes into `plain` what one keyword of the schema at `place` demands.
    fn keyword(
        &mut self,
        keyword: &str,
        value: &'a Value,
        place: Place<'a>,
        plain: &mut Members,
    ) -> Result<(), String> {
        let Place { schema, resource } = place;
        let is_tuple = schema["items"].as_array().is_some_and(|items| !items.is_empty());
        let (keyword, value) = match keyword {
            "$ref" | "$dynamicRef" | "$recursiveRef" => ("$ref", self.reference(value, resource)?.into()),
            "items" if is_tuple => ("prefixItems", self.inner(Holds::List, value, resource)?),
            "additionalItems" if is_tuple => ("items", self.schema(value, resource)),
            "dependencies" => {
                for (name, demand) in value.as_object().into_iter().flatten() {
                    let demand =
                        if demand.is_array() { json!({"required": demand}) } else { self.schema(demand, resource) };
                    also(plain, json!({"dependentSchemas": {name: demand}}));
                }
                return Ok(());
            }
            "minimum" if schema["exclusiveMinimum"] == true => ("exclusiveMinimum", number(value)?),
            "maximum" if schema["exclusiveMaximum"] == true => ("exclusiveMaximum", number(value)?),
            _ => match holds(keyword) {
                Some(Holds::List | Holds::ByName) if is_empty(value) && keyword != "properties" => return Ok(()),
                Some(holds) => (keyword, self.inner(holds, value, resource)?),
                None => match assertion(keyword, value)? {
                    Some(value) => (keyword, value),
                    None => return Ok(()),
                },
            },
        };
        match (keyword, value) {
            // `dependencies` may have started the list.
            ("allOf", Value::Array(schemas)) => {
                for schema in schemas {
                    also(plain, schema);
                }
            }
            ("patternProperties", Value::Object(schemas)) => {
                let respelled = schemas.into_iter().map(|(names, schema)| (pattern::portable(&names), schema));
                plain.insert(keyword.into(), respelled.collect());
            }
            (_, value) => drop(plain.insert(keyword.into(), value)),
        }
        Ok(())
    }

    fn inner(&mut self, holds: Holds, value: &'a Value, resource: &'a Value) -> Result<Value, String> {
        Ok(match (holds, value) {
            (Holds::One, _) => self.schema(value, resource),
            (Holds::List, Value::Array(schemas)) => {
                schemas.iter().map(|schema| self.schema(schema, resource)).collect()
            }
            (Holds::List, _) => return Err("must be a list of schemas".into()),
            (Holds::ByName, Value::Object(schemas)) => {
                schemas.iter().map(|(name, schema)| (name.as_str(), self.schema(schema, resource))).collect()
            }
            (Holds::ByName, _) if is_empty(value) => Members::new().into(),
            (Holds::ByName, _) => return Err("must be an object".into()),
        })
    }

    /// The reference as the plain dialect writes it. Nothing is ever fetched.
    fn reference(&mut self, value: &Value, resource: &'a Value) -> Result<String, String> {
        let text = value.as_str().ok_or("must be a string")?;
        let place = self.resolve(text, resource).ok_or_else(|| {
            format!("leads to {:?}, which is not in the schema; other documents are never read", format!("{text:.100}"))
        })?;
        if self.targets.len() == MAX_DEFINITIONS && !self.numbers.contains_key(&std::ptr::from_ref(place.schema)) {
            return Err(format!("may lead to at most {MAX_DEFINITIONS} different schemas"));
        }
        let number = *self.numbers.entry(place.schema).or_insert_with(|| {
            self.targets.push(place);
            self.targets.len() - 1
        });
        Ok(format!("{DEFINITIONS}{number}"))
    }

    fn resolve(&self, reference: &str, resource: &'a Value) -> Option<Place<'a>> {
        let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_decode_str(fragment).decode_utf8().ok()?;
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.find(&fragment);
        }
        let starts = match address {
            // Writers that give inner schemas an `$id` often still mean the whole document.
            "" => [resource, self.document],
            _ => [self.find_resource(address, resource)?.schema; 2],
        };
        starts.into_iter().find_map(|resource| Some(Place { schema: resource.pointer(&fragment)?, resource }))
    }

    /// The schema with this `$id`, which may be written from that of `resource`.
    fn find_resource(&self, address: &str, resource: &Value) -> Option<Place<'a>> {
        self.find(address).or_else(|| {
            let base = url::Url::parse(resource["$id"].as_str()?).ok()?;
            self.find(base.join(address).ok()?.as_str())
        })
    }

    fn find(&self, name: &str) -> Option<Place<'a>> {
        let found = self.named.binary_search_by_key(&name, |named| named.name);
        found.ok().map(|index| self.named[index].place)
    }
}

/// The schema itself, if it has an `$id` that references inside it start from.
fn own_resource(schema: &Value) -> Option<&Value> {
    schema["$id"].as_str().is_some_and(|id| !id.starts_with('#')).then_some(schema)
}

/// PHP writes an empty object as a list, Lua an empty list as an object, and Go either as null.
fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Members::is_empty)
}

/// The value of a keyword that holds no schema, or none if it demands nothing.
fn assertion(keyword: &str, value: &Value) -> Result<Option<Value>, String> {
    let is_names = |value: &Value| value.as_array().is_some_and(|names| names.iter().all(Value::is_string));
    let if_so = |sound: bool, problem: &str| if sound { Ok(Some(value.clone())) } else { Err(problem.to_owned()) };
    match keyword {
        "type" => types(value),
        "const" => Ok(Some(value.clone())),
        "enum" => if_so(value.is_array(), "must be a list"),
        // Draft 3 said it in the property, and draft 4 beside the bound.
        "required" | "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => Ok(None),
        "required" if is_empty(value) => Ok(None),
        "required" if !is_names(value) => Err("must be a list of names".into()),
        "required" => Ok(Some(distinct(value.as_array().into_iter().flatten().filter_map(Value::as_str)))),
        "dependentRequired" => {
            if_so(value.as_object().is_some_and(|lists| lists.values().all(is_names)), "must have lists of names")
        }
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => number(value).map(Some),
        "multipleOf" => if_so(value.as_f64().is_some_and(|step| step > 0.0), "must be a number above 0"),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" | "minContains"
        | "maxContains" => {
            let count = number(value)?.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
            // The cast saturates, and no reply has 2^32 of anything.
            Ok(Some((count.ok_or("must be a whole number from 0")? as u32).into()))
        }
        "uniqueItems" => Ok((value == true).then(|| value.clone())),
        "pattern" => Ok(Some(pattern::portable(value.as_str().ok_or("must be a string")?).into())),
        "format" => Ok(value.as_str().and_then(format)),
        _ => Ok(None),
    }
}

/// Google's schemas write their numbers as strings.
fn number(value: &Value) -> Result<Value, String> {
    let number = value.as_number().cloned().or_else(|| value.as_str()?.parse().ok());
    number.map(Value::Number).ok_or_else(|| "must be a number".into())
}

fn format(name: &str) -> Option<Value> {
    // pydantic adds the version of a UUID.
    let is_uuid = name.strip_prefix("uuid").is_some_and(|version| matches!(version.as_bytes(), [b'1'..=b'8']));
    (is_uuid || FORMATS.contains(&name)).then(|| name.into())
}

/// The names of types, which tools that were written from Python's signatures spell in its way.
fn types(value: &Value) -> Result<Option<Value>, String> {
    let mut names = Vec::new();
    for given in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        let name = if given.is_null() { "null" } else { given.as_str().ok_or("must be a name or a list of names")? };
        names.push(match name.to_ascii_lowercase().as_str() {
            "string" | "str" => "string",
            "integer" | "int" => "integer",
            "number" | "float" | "double" => "number",
            "boolean" | "bool" => "boolean",
            "array" | "list" | "tuple" => "array",
            "object" | "dict" => "object",
            "null" | "none" => "null",
            "any" | "" => return Ok(None),
            _ => return Err(format!("is {:?}, which is no type of JSON", format!("{name:.100}"))),
        });
    }
    Ok((!names.is_empty()).then(|| distinct(names)))
}

fn distinct<'a>(names: impl IntoIterator<Item = &'a str>) -> Value {
    let mut seen = std::collections::HashSet::new();
    names.into_iter().filter(|name| seen.insert(*name)).collect()
}
