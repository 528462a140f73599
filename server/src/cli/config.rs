//! `--config FILE`: a YAML mapping from flags to values. The command line wins over it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{ArgAction, Command};
use serde_json::Value;
use yaml_rust2::{Yaml, YamlLoader};

use super::spelling::opposite;
use super::values::boolean;
use crate::text_file;

/// The file that the last `--config` among `words` names.
pub fn named_in(words: &[OsString]) -> Option<PathBuf> {
    let flags = words.iter().take_while(|word| *word != "--").enumerate();
    let named = flags.filter_map(|(at, word)| match word.to_str()? {
        "--config" => words.get(at + 1).map(PathBuf::from),
        word => word.strip_prefix("--config=").map(PathBuf::from),
    });
    named.last()
}

/// The file's settings as words for `command`.
pub fn read(path: &Path, command: &Command) -> Result<Vec<OsString>, String> {
    text_file::read(path)
        .and_then(|text| words(&text, command))
        .map(|words| words.into_iter().map(OsString::from).collect())
        .map_err(|cause| format!("--config {}: {cause}", path.display()))
}

fn words(text: &str, command: &Command) -> Result<Vec<String>, String> {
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
    for (key, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
        let name = word(key).trim_start_matches('-').replace('_', "-");
        let arg = command.get_arguments().find(|arg| arg.get_long() == Some(&name));
        match (arg, value) {
            _ if name == "config" => return Err("a config file cannot name another".to_owned()),
            (Some(arg), _) if matches!(arg.get_action(), ArgAction::SetTrue) => {
                let given = word(value);
                let on = boolean(&given).ok_or_else(|| format!("`{name}` takes true or false, not `{given}`"))?;
                words.push(format!("--{}", if on { name } else { opposite(&name) }));
            }
            (Some(arg), Yaml::Array(items)) if arg.get_num_args().is_some_and(|range| range.max_values() > 1) => {
                words.extend(std::iter::once(format!("--{name}")).chain(items.iter().map(word)));
            }
            // clap refuses an unknown name, and suggests the nearest.
            _ => words.push(format!("--{name}={}", word(value))),
        }
    }
    Ok(words)
}

fn word(value: &Yaml) -> String {
    match value {
        Yaml::String(text) | Yaml::Real(text) => text.clone(),
        _ => json(value).to_string(),
    }
}

fn json(value: &Yaml) -> Value {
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
