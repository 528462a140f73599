//! `--config FILE`: a YAML mapping from flags to values. The command line wins over it.

use std::ffi::OsString;
use std::path::Path;

use clap::Arg;
use serde_json::Value;
use yaml_rust2::{Yaml, YamlLoader};

use super::spelling::normalise;
use super::switches::{is_switch, opposite};
use super::values::boolean;
use super::vocabulary::Vocabulary;
use crate::text_file;

/// The file's settings as the words of a command line.
pub fn read(path: &Path, vocabulary: &Vocabulary) -> Result<Vec<OsString>, String> {
    text_file::read(path)
        .and_then(|text| words(&text, vocabulary))
        .and_then(|words| normalise(words.into_iter().map(OsString::from), vocabulary))
        .map_err(|cause| format!("--config {}: {cause}", path.display()))
}

fn words(text: &str, vocabulary: &Vocabulary) -> Result<Vec<String>, String> {
    let documents = YamlLoader::load_from_str(text).map_err(|error| {
        match text.lines().position(|line| line.contains('\u{a0}')) {
            Some(index) => format!("not valid YAML: {error}; retype the no-break spaces of line {}", index + 1),
            None => format!("not valid YAML: {error}"),
        }
    })?;
    let mut documents = documents.iter().filter(|document| !matches!(document, Yaml::Null | Yaml::BadValue));
    let settings = match (documents.next(), documents.next()) {
        (None, _) => return Ok(Vec::new()),
        (Some(Yaml::Hash(settings)), None) => settings,
        _ => return Err("expected one mapping, with lines such as `port: 8000`".to_owned()),
    };
    let mut words = Vec::new();
    for (key, value) in settings {
        let key = word(key);
        let key = key.trim_start_matches('-');
        match vocabulary.find(key)? {
            Some(arg) => words.extend(setting(arg, value)?),
            None if value.is_null() => {}
            // Either a dotted key, or an unknown one, for which clap suggests the nearest.
            None => words.push(format!("--{key}={}", word(value))),
        }
    }
    Ok(words)
}

/// The words that give the flag `arg` this value.
fn setting(arg: &Arg, value: &Yaml) -> Result<Vec<String>, String> {
    let name = arg.get_long().unwrap_or_default();
    let flag = format!("--{name}");
    let arity = arg.get_num_args().unwrap_or_default();
    let is_list = arity.max_values() > 1;
    let is_blank = value.is_null() || is_list && value.as_vec().is_some_and(Vec::is_empty);
    Ok(match value {
        // A template that left the key out must not leave the server open.
        _ if is_blank && name == "api-key" => return Err("`api-key` is empty".to_owned()),
        _ if is_blank => Vec::new(),
        _ if name == "config" => return Err("a config file cannot name another".to_owned()),
        _ if is_switch(arg) => {
            let given = word(value);
            let on = boolean(&given).ok_or_else(|| format!("`{name}` takes true or false, not `{given}`"))?;
            vec![if on { flag } else { format!("--{}", opposite(name)) }]
        }
        // `hf-token: true` asks for the saved token, which is the default.
        Yaml::Boolean(_) if arity.min_values() == 0 => Vec::new(),
        Yaml::Array(items) if is_list => std::iter::once(flag).chain(items.iter().map(word)).collect(),
        _ => vec![format!("{flag}={}", word(value))],
    })
}

fn word(value: &Yaml) -> String {
    match value {
        Yaml::String(text) | Yaml::Real(text) => text.clone(),
        _ => json(value).to_string(),
    }
}

/// The same data as JSON.
pub fn json(value: &Yaml) -> Value {
    match value {
        Yaml::String(text) => text.as_str().into(),
        Yaml::Real(_) => value.as_f64().into(),
        Yaml::Integer(number) => (*number).into(),
        Yaml::Boolean(on) => (*on).into(),
        Yaml::Array(items) => items.iter().map(json).collect(),
        Yaml::Hash(entries) => entries.iter().map(|(key, value)| (word(key), json(value))).collect(),
        Yaml::Null | Yaml::Alias(_) | Yaml::BadValue => Value::Null,
    }
}
