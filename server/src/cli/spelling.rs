//! Rewrites the spellings that vLLM's parser allows into the one that clap knows.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};
use serde_json::Value;

use super::values::Object;

/// Short flags of more than one letter.
const ABBREVIATIONS: &[(&str, &str)] = &[
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
    ("-dpl", "--data-parallel-size-local"),
    ("-dpr", "--data-parallel-start-rank"),
    ("-dpn", "--data-parallel-rank"),
    ("-dpa", "--data-parallel-address"),
    ("-dpp", "--data-parallel-rpc-port"),
    ("-ep", "--enable-expert-parallel"),
    ("-cc", "--compilation-config"),
    ("-sc", "--speculative-config"),
];

/// Expands abbreviations, turns underscores in flags into dashes, and gathers `--flag.key value` into `--flag=JSON`.
pub fn normalise(words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words = words.into_iter();
    let mut plain = Vec::new();
    let mut objects = BTreeMap::<String, Object>::new();
    let mut ended = false;
    while let Some(word) = words.next() {
        if word == "--" {
            ended = true;
            break;
        }
        let Some(text) = word.to_str().filter(|text| text.starts_with('-')) else {
            plain.push(word);
            continue;
        };
        let (flag, value) = text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value)));
        let (flag, path) = flag.split_once('.').map_or((flag, None), |(flag, path)| (flag, Some(path)));
        let flag = match ABBREVIATIONS.iter().find(|(short, _)| *short == flag) {
            Some((_, long)) => (*long).to_owned(),
            None if flag.starts_with("--") => flag.replace('_', "-"),
            None => {
                plain.push(word);
                continue;
            }
        };
        match (path, value) {
            (None, None) => plain.push(flag.into()),
            (None, Some(value)) => plain.push(format!("{flag}={value}").into()),
            (Some(path), value) => {
                let value = value.map(str::to_owned).or_else(|| words.next()?.into_string().ok()).unwrap_or_default();
                insert(objects.entry(flag).or_default(), path, serde_json::from_str(&value).unwrap_or(value.into()));
            }
        }
    }
    plain.extend(objects.into_iter().map(|(flag, object)| format!("{flag}={}", Value::Object(object)).into()));
    plain.extend(ended.then(|| "--".into()).into_iter().chain(words));
    plain
}

fn insert(object: &mut Object, path: &str, value: Value) {
    let Some((key, rest)) = path.split_once('.') else {
        object.insert(path.to_owned(), value);
        return;
    };
    let mut inner = match object.remove(key) {
        Some(Value::Object(inner)) => inner,
        _ => Object::new(),
    };
    insert(&mut inner, rest, value);
    object.insert(key.to_owned(), inner.into());
}

/// The name of the flag that undoes the switch `name`.
pub fn opposite(name: &str) -> String {
    name.strip_prefix("no-").map_or_else(|| format!("no-{name}"), str::to_owned)
}

/// Gives every switch `--x` a hidden `--no-x`, and the other way round. The later of the two wins.
pub fn with_opposites(command: Command) -> Command {
    let switches = command.get_arguments().filter(|arg| matches!(arg.get_action(), ArgAction::SetTrue));
    let opposites: Vec<Arg> = switches
        .filter_map(|arg| {
            let name = opposite(arg.get_long()?);
            Some(Arg::new(name.clone()).long(name).action(ArgAction::SetTrue).overrides_with(arg.get_id()).hide(true))
        })
        .collect();
    command.args(opposites)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(given: &str, expected: &str) {
        assert_eq!(normalise(given.split(' ').map(OsString::from)), expected.split(' ').collect::<Vec<_>>());
    }

    #[test]
    fn only_the_names_of_flags_are_rewritten() {
        check(
            "my_model --max_model_len=4_0 -tp 2 -dp=2",
            "my_model --max-model-len=4_0 --tensor-parallel-size 2 --data-parallel-size=2",
        );
        check("--seed -1 -0.5 -- --my_model", "--seed -1 -0.5 -- --my_model");
    }

    #[test]
    fn dotted_keys_become_one_object() {
        check("-cc.a_b.c=1 m -cc.a_b.d NONE", r#"m --compilation-config={"a_b":{"c":1,"d":"NONE"}}"#);
    }
}
